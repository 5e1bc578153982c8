"""Running the command line as a user would. No JVM starts in pytest, whose handlers crash it."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TRAINBRIDGE = [sys.executable, "-m", "trainbridge"]
ENGINES = ["PyTorch", "MXNet"]
# For slow tests of what the engines share.
MXNET_WHEN_LONG = ["PyTorch", pytest.param("MXNet", marks=pytest.mark.long)]
FASHION = Path("/usr/share/datasets/fashion-mnist")
needs_fashion = pytest.mark.skipif(not FASHION.is_dir(), reason="apt install dataset-fashion-mnist")
# Otherwise DJL would report home, and download engines of its own.
DJL_OFFLINE = {"DJL_OFFLINE": "true", "OPT_OUT_TRACKING": "true"}
COUNTING = """
import os, runpy, torch
replay = torch.cuda.CUDAGraph.replay
torch.cuda.CUDAGraph.replay = lambda self: (os.write(2, b"replayed\\n"), replay(self))
runpy.run_module("trainbridge", run_name="__main__")
"""


def run(*words, status=0, **options):
    command = list(map(str, words))
    if "java" in command and "-cp" in command:  # It ends before an optimising compiler would pay.
        command.insert(command.index("java") + 1, "-XX:TieredStopAtLevel=1")
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert status in (None, done.returncode), done.stdout + done.stderr
    return done


def trainbridge(*words, **options):
    return run(*TRAINBRIDGE, *words, **options)


def with_replays(*words, **options):
    """Return how a command went, and how many graphs it replayed."""
    done = run(sys.executable, "-c", COUNTING, *words, **options)
    assert "eagerly" not in done.stderr, done.stderr
    return done, done.stderr.count("replayed")


def torchrun(*words, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    return run(
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        *place,
        *words,
        **options,
    )


def run_with_ray(home, *words):
    """Run with loopback alone, and so that Ray asks no cloud's metadata address."""
    isolated = [
        "unshare",
        "--net",
        "--map-root-user",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("Ray is started only in a network namespace of its own, and none can be made")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return run(*isolated, *words, env=os.environ | settings | {"HOME": str(home)})


def compile_java(sources, classes, *class_path):
    entries = [trainbridge("classpath").stdout.strip(), *map(str, class_path)]
    run("javac", "-cp", os.pathsep.join(entries), "-d", classes, *sources)
    return classes


def readme_example(language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]


def final_accuracy(demo):
    label, _, accuracy = demo.stdout.splitlines()[-1].partition(": ")
    assert label == "Validation accuracy"
    return float(accuracy)


def await_end(process):
    """Take a process's folder in /proc. An orphan may stay there as a zombie."""
    deadline = time.monotonic() + 30
    with suppress(FileNotFoundError, ProcessLookupError):
        while "zombie" not in (process / "status").read_text():
            assert time.monotonic() < deadline, f"{process} is still running"
            time.sleep(0.01)
