"""Programs written against DJL give DJL's numbers, on one to four devices."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

from commands import DJL_OFFLINE, MXNET_WHEN_LONG, ROOT, run, trainbridge

PROGRAMS = {
    "Optimizers": ["default-adam", "adam-large-epsilon", "sgd-momentum-schedule", "sgd-decay-clip"],
    "HandLoop": ["hand-loop", "bare-gradient"],
    "OwnBlockAndLoss": ["gate"],
    "ResidualConv": ["residual"],
    "WideRegression": ["wide"],
}


def results(text):
    lines = [line.split() for line in text.splitlines() if line.startswith("result ")]
    return [(name, [float(number) for number in numbers]) for _, name, *numbers in lines]


EXPECTED = dict(results((ROOT / "tests/jvm/djl-programs/expected.txt").read_text()))


@pytest.mark.parametrize("engine", MXNET_WHEN_LONG)
@pytest.mark.parametrize(
    "program",
    [pytest.param(x, marks=[pytest.mark.long] if "Wide" in x else ()) for x in PROGRAMS],
)
def test_a_ported_program_prints_what_djl_prints(classes, program, engine):
    printed = results(trainbridge("java", "-cp", classes, "OnEachCount", program, engine).stdout)
    assert (
        printed
        == [(name, pytest.approx(EXPECTED[name], abs=1e-4)) for name in PROGRAMS[program]] * 4
    )


@pytest.mark.parametrize("engine", MXNET_WHEN_LONG)
def test_java_state_that_changes_between_steps_is_heeded(classes, engine):
    done = trainbridge("java", f"-Dtrainbridge.engine={engine}", "-cp", classes, "LiveState")
    assert done.stdout.count(": right") == 6


@pytest.mark.parametrize("version", [17, pytest.param(25, marks=pytest.mark.long)])
def test_the_ported_programs_print_the_same_under_plain_java(classes, version):
    homes = [
        file.parent
        for file in Path("/usr/lib/jvm").glob("*/release")
        if f'JAVA_VERSION="{version}' in file.read_text()
    ]
    if not homes:
        pytest.skip(f"There is no JDK {version} in /usr/lib/jvm")
    java = [
        homes[0] / "bin/java",
        f"-Dtrainbridge.python={sys.executable}",
        "-cp",
        f"{classes}:{trainbridge('classpath').stdout.strip()}",
    ]
    printed = run(*java, "EachProgram", *PROGRAMS).stdout
    wanted = [
        (name, pytest.approx(EXPECTED[name], abs=1e-4))
        for names in PROGRAMS.values()
        for name in names
    ]
    assert results(printed) == wanted * 2


@pytest.fixture(scope="module")
def real_djl(tmp_path_factory):
    """A function that runs the gallery on real DJL, with these further arguments."""
    folder = tmp_path_factory.mktemp("djl")
    assert (ROOT / "build/djl").is_dir(), "Run: make build/djl"
    class_path = f"{ROOT}/build/djl/*:{folder}"
    sources = [ROOT / f"tests/jvm/djl-programs/{name}.java" for name in ("Fixture", "Gallery")]
    run("javac", "-cp", class_path, "-d", folder, *sources)
    offline = {
        **os.environ,
        **DJL_OFFLINE,
        "DJL_CACHE_DIR": str(folder),
        "MXNET_LIBRARY_PATH": str(Path(importlib.util.find_spec("mxnet").origin).parent),
    }
    gallery = ["java", "-cp", class_path, "Gallery", "MXNet", 1]
    return lambda *more: results(run(*gallery, *more, env=offline).stdout)


@pytest.fixture(scope="module")
def djls_files(tmp_path_factory):
    return tmp_path_factory.mktemp("params")


@pytest.fixture(scope="module")
def djls_results(real_djl, djls_files):
    return [(name, pytest.approx(v, abs=1e-4)) for name, v in real_djl("save", djls_files)]


@pytest.mark.parametrize("engine", MXNET_WHEN_LONG)
def test_the_gallery_prints_what_real_djl_prints_here(classes, djls_results, engine):
    together = [result for result in djls_results if not result[0].endswith("alone")]
    printed = results(trainbridge("java", "-cp", classes, "OnEachCount", "Gallery", engine).stdout)
    assert len(together) > 30
    assert printed == djls_results + 3 * together


def test_parameter_files_pass_both_ways(classes, real_djl, djls_results, djls_files, tmp_path):
    gallery = ["java", "-cp", classes, "Gallery", "PyTorch", 1]
    trainbridge(*gallery, "save", tmp_path)
    ours = results(trainbridge(*gallery, "load", djls_files).stdout)
    for printed in (ours, real_djl("load", tmp_path)):
        loaded = {name[7:]: values for name, values in printed if name.startswith("loaded-")}
        assert len(loaded) > 15
        assert loaded == {name: values for name, values in djls_results if name in loaded}
