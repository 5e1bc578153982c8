"""Programs written against DJL give DJL's numbers, on one to four devices."""

import importlib.util
import os
from pathlib import Path

import pytest

from commands import ENGINES, ROOT, run, trainbridge

PROGRAMS = {
    "Optimizers": ["default-adam", "adam-large-epsilon", "sgd-momentum-schedule", "sgd-decay-clip"],
    "OwnBlockAndLoss": ["gate"],
    "ResidualConv": ["residual"],
    "WideRegression": ["wide"],
}


def results(text):
    lines = [line.split() for line in text.splitlines() if line.startswith("result ")]
    return [(name, [float(number) for number in numbers]) for _, name, *numbers in lines]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_ported_program_prints_what_djl_prints(classes, program, engine):
    expected = dict(results((ROOT / "tests/jvm/djl-programs/expected.txt").read_text()))
    printed = results(trainbridge("java", "-cp", classes, "OnEachCount", program, engine).stdout)
    assert (
        printed
        == [(name, pytest.approx(expected[name], abs=1e-4)) for name in PROGRAMS[program]] * 4
    )


@pytest.fixture(scope="module")
def real_djls_gallery(tmp_path_factory):
    folder = tmp_path_factory.mktemp("djl")
    assert (ROOT / "build/djl").is_dir(), "Run: make build/djl"
    class_path = f"{ROOT}/build/djl/*:{folder}"
    sources = [ROOT / f"tests/jvm/djl-programs/{name}.java" for name in ("Fixture", "Gallery")]
    run("javac", "-cp", class_path, "-d", folder, *sources)
    # Otherwise DJL would report home, and download an MXNet of its own.
    offline = os.environ | {
        "DJL_OFFLINE": "true",
        "OPT_OUT_TRACKING": "true",
        "DJL_CACHE_DIR": str(folder),
        "MXNET_LIBRARY_PATH": str(Path(importlib.util.find_spec("mxnet").origin).parent),
    }
    return results(run("java", "-cp", class_path, "Gallery", "MXNet", 1, env=offline).stdout)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_gallery_prints_what_real_djl_prints_here(classes, real_djls_gallery, engine):
    alone = [(name, pytest.approx(values, abs=1e-4)) for name, values in real_djls_gallery]
    together = [result for result in alone if not result[0].endswith("alone")]
    printed = results(trainbridge("java", "-cp", classes, "OnEachCount", "Gallery", engine).stdout)
    assert len(together) > 30
    assert printed == alone + 3 * together
