"""Programs compiled against DJL give real DJL's one-device numbers on our engine."""

import importlib.util
import os
import shutil
import socket
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from commands import DJL_OFFLINE, ROOT, run, trainbridge

PROGRAMS = Path(__file__).with_name("programs")
SHARED = ROOT / "tests/jvm/djl-programs"
RELEASES = ROOT / "djl/build/djl"
DJL = f"{ROOT}/build/djl/*:{RELEASES}/extensions/*"
QUICK_START = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
# Real DJL on one device takes its statistics from the whole batch.
OURS = ["-Dai.djl.default_engine=Trainbridge"]
EVERY_WAY = [
    ("PyTorch", 3),
    pytest.param("PyTorch", 1, marks=pytest.mark.long),
    pytest.param("MXNet", 3, marks=pytest.mark.long),
    pytest.param("MXNet", 1, marks=pytest.mark.long),
]


def results(text):
    found = defaultdict(list)
    for line in text.splitlines():
        assert not line.startswith("failed "), line
        if line.startswith("result "):
            _, name, *numbers = line.split()
            found[name] += map(float, numbers)
    return dict(found)


def close_to(expected, times=1):
    assert all(expected.values())
    return {name: pytest.approx(x * times, rel=1e-4, abs=1e-4) for name, x in expected.items()}


class Java:
    def __init__(self, folder):
        assert RELEASES.is_dir(), "Run: make test-java"
        models = [ROOT / "java/src/test/python", os.environ.get("PYTHONPATH")]
        self.folder = folder
        self.environment = os.environ | DJL_OFFLINE
        self.environment |= {
            "DJL_CACHE_DIR": str(folder),
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, models))),
            "TRAINBRIDGE_PYTHON": sys.executable,
        }
        found = trainbridge("classpath", "--djl", env=os.environ | {"CLASSPATH": DJL})
        self.jars = found.stdout.strip()
        sources = [*PROGRAMS.glob("*.java"), *SHARED.glob("*.java")]
        run("javac", "-J" + QUICK_START[0], "-cp", f"{self.jars}:{DJL}", "-d", folder, *sources)

    def on_real_djl(self, program):
        options = [*QUICK_START, "-Dai.djl.default_engine=MXNet", "-cp", f"{DJL}:{self.folder}"]
        mxnet = Path(importlib.util.find_spec("mxnet").origin).parent
        environment = self.environment | {"MXNET_LIBRARY_PATH": str(mxnet)}
        return results(run("java", *options, program, 1, self.folder, env=environment).stdout)

    def options(self, engine, djl=DJL):
        class_path = f"{self.jars}:{djl}:{self.folder}"
        return [*QUICK_START, *OURS, f"-Dtrainbridge.engine={engine}", "-cp", class_path]

    def on_ours(self, engine, *words, djl=DJL):
        return run("java", *self.options(engine, djl), *words, env=self.environment)


@pytest.fixture(scope="module")
def java(tmp_path_factory):
    return Java(tmp_path_factory.mktemp("classes"))


def by_engine(on_mxnet, file):
    """The file is what DJL's PyTorch engine prints, where that is something else."""
    return {"MXNet": on_mxnet, "PyTorch": on_mxnet | results((PROGRAMS / file).read_text())}


@pytest.fixture(scope="module")
def djls_kinds(java):
    return by_engine(java.on_real_djl("Kinds"), "kinds-on-pytorch.txt")


@pytest.fixture(scope="module")
def djls_loops(java):
    return by_engine(java.on_real_djl("Loops"), "loops-on-pytorch.txt")


@pytest.mark.parametrize(
    ("engine", "counts", "release"),
    [
        ("MXNet", [3], None),
        pytest.param("MXNet", [1], None, marks=pytest.mark.long),
        pytest.param("PyTorch", [1, 3], None, marks=pytest.mark.long),
        pytest.param("PyTorch", [3], "oldest", marks=pytest.mark.long),
        pytest.param("PyTorch", [3], "newest", marks=pytest.mark.long),
    ],
)
def test_unported_programs_print_what_djl_prints(java, engine, counts, release):
    djl = f"{RELEASES}/{release}/*" if release else DJL
    printed = java.on_ours(engine, "Shared", *counts, djl=djl).stdout
    expected = results((SHARED / "expected.txt").read_text())
    expected |= results((PROGRAMS / "views-on-pytorch.txt").read_text())
    assert results(printed) == close_to(expected, times=len(counts))
    assert printed.count(": right") == 6


@pytest.mark.parametrize(("engine", "devices"), EVERY_WAY)
def test_the_kind_of_each_of_djls_examples_trains_as_on_djl(java, djls_kinds, engine, devices):
    done = java.on_ours(engine, "Kinds", devices, java.folder)
    assert len({name.split("/")[0] for name in djls_kinds[engine]}) == 17
    assert results(done.stdout) == close_to(djls_kinds[engine])
    # Only DeepAR's scaler mixes rows before a layer.
    assert done.stderr.count("Passes run whole") == (devices > 1)


@pytest.mark.parametrize(("engine", "devices"), EVERY_WAY)
def test_optimizers_and_loops_by_hand_train_as_on_djl(java, djls_loops, engine, devices):
    done = java.on_ours(engine, "Loops", devices, java.folder)
    assert results(done.stdout) == close_to(djls_loops[engine])
    assert "WARNING" not in done.stderr


def test_two_ranks_share_out_the_rows_of_an_unchanged_program(java, djls_loops, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    launch = ["--nproc-per-node=2", *place, "--redirects=1", f"--log-dir={tmp_path}", "--no-python"]
    program = ["java", *java.options("PyTorch"), "Job", tmp_path]
    run(sys.executable, "-m", "torch.distributed.run", *launch, *program, env=java.environment)
    expected = djls_loops["PyTorch"] | results((SHARED / "expected.txt").read_text())
    first, second = (file.read_text() for file in tmp_path.glob("**/stdout.log"))
    for output in (first, second):
        printed = results(output)
        assert len(printed) == 9
        assert printed == close_to({name: expected[name] for name in printed})
        assert "The ranks have different batches" in output
        assert "variance 1.000" in output
    passes = {tuple(line.split()[:2]) for line in (tmp_path / "rows").read_text().splitlines()}
    assert passes == {("7", "0"), ("6", "1")}


def test_python_is_replaced_after_a_crash_and_ends_with_the_last_model_or_the_application(java):
    crash, lost, *ends = java.on_ours("PyTorch", "Lifetimes").stdout.splitlines()

    assert crash == "it serves after a crash: true"
    assert "the only copy of an array" in lost
    assert ends == ["it ends with the last model", "it ends with its application"]


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("work", "rounds"), [("loads", 1000), ("steps", 200_000)])
def test_memory_stays_flat_over_many_loads_and_many_predictions(java, work, rounds):
    # A fixed, touched heap, so that only a leak can move the resident size.
    heap = "-Xms512m", "-Xmx512m", "-XX:+AlwaysPreTouch"
    report = java.on_ours("PyTorch", *heap, "Reloads", work, rounds).stdout

    for sizes in zip(*(map(int, line.split()) for line in report.splitlines()), strict=True):
        assert sizes[-1] - sizes[4] < 20_000, report


@pytest.mark.long
def test_an_export_of_djls_blocks_predicts_as_they_do(java, tmp_path):
    printed = results(java.on_ours("PyTorch", "Exported", 2, tmp_path).stdout)
    x = np.sin(np.arange(80, dtype=np.float32)).reshape(5, 1, 4, 4)
    (served,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": x})
    assert printed == close_to({"exported/outputs": served.ravel().tolist()})


@pytest.mark.long
def test_the_maven_example_learns(java, tmp_path):
    if not shutil.which("mvn"):
        pytest.skip("There is no Maven")
    shutil.copytree(ROOT / "examples/djl-project", tmp_path / "project")
    shutil.copy(ROOT / "examples/OnDjl.java", tmp_path)
    maven = ["mvn", "--quiet", f"-Dmaven.repo.local={ROOT}/build/repository"]
    done = run(*maven, "compile", "exec:java", cwd=tmp_path / "project", env=java.environment)
    assert "[0, 1, 1, 0]" in done.stdout


def test_without_djls_jar_the_command_says_where_to_put_it(tmp_path):
    places = {name: str(tmp_path) for name in ("HOME", "GRADLE_USER_HOME", "XDG_CACHE_HOME")}
    done = trainbridge("classpath", "--djl", status=1, env=os.environ | places | {"CLASSPATH": ""})
    assert "Put api-0.36.0.jar in CLASSPATH" in done.stderr
