"""DJL's blocks, losses, evaluators and transforms give on our engine what they give on its own."""

import importlib.util
import os
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from commands import DJL_OFFLINE, ENGINES, ROOT, run, trainbridge

PARTS = ROOT / "tests/jvm/djl-parts"
SHORT_LIVED = "-XX:TieredStopAtLevel=1"  # Nothing here runs often enough to repay more compiling.


def results(text):
    """By part, a list of what it gave: a name, a type and shape, and values."""
    found = defaultdict(list)
    for line in text.splitlines():
        assert not line.startswith("failed "), line
        if line.startswith("result "):
            _, part, name, kind, *values = line.split()
            found[part].append((name, kind, np.array(values, float)))
    return found


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """The class path of the program, and an environment in which DJL stays offline."""
    folder = tmp_path_factory.mktemp("parts")
    assert (ROOT / "build/djl").is_dir(), "Run: make build/djl"
    class_path = f"{ROOT}/build/djl/*:{folder}"
    run("javac", f"-J{SHORT_LIVED}", "-cp", class_path, "-d", folder, *PARTS.glob("*.java"))
    caches = {"DJL_CACHE_DIR": str(folder), "XDG_CACHE_HOME": str(folder)}
    return class_path, {**os.environ, **DJL_OFFLINE, **caches, "CLASSPATH": class_path}


@pytest.fixture(scope="module")
def djls(parts):
    class_path, offline = parts
    mxnet = {"MXNET_LIBRARY_PATH": str(Path(importlib.util.find_spec("mxnet").origin).parent)}
    java = ["java", SHORT_LIVED, "-Dai.djl.default_engine=MXNet", "-cp", class_path]
    on_mxnet = results(run(*java, "Parts", 1, "(?!pt-).*", env=offline | mxnet).stdout)
    on_pytorch = results((PARTS / "pytorch-engine.txt").read_text())
    return {"MXNet": on_pytorch | on_mxnet, "PyTorch": on_mxnet | on_pytorch}


@pytest.mark.parametrize("engine", ENGINES)
def test_every_part_gives_djls_values_and_gradients_on_two_devices(parts, djls, engine):
    class_path, offline = parts
    jars = trainbridge("classpath", "--djl", env=offline).stdout.strip()
    settings = [
        "-Dai.djl.default_engine=Trainbridge",
        f"-Dtrainbridge.engine={engine}",
    ]
    java = ["java", SHORT_LIVED, *settings, "-cp", f"{class_path}:{jars}"]
    ours = results(trainbridge(*java, "Parts", 2, ".*", env=offline).stdout)
    assert len(djls[engine]) > 100
    assert ours.keys() == djls[engine].keys()
    for part, expected in djls[engine].items():
        if not part.endswith("-on-" + ("mxnet" if engine == "PyTorch" else "pytorch")):
            assert_same(part, ours[part], expected)


def assert_same(part, ours, expected):
    assert [each[:2] for each in ours] == [each[:2] for each in expected], part
    for (name, _, actual), (_, _, wanted) in zip(ours, expected, strict=True):
        tolerance = 1e-4 * max(1, abs(wanted).max())
        np.testing.assert_allclose(actual, wanted, 0, tolerance, err_msg=f"{part}: {name}")
