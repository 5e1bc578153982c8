import gc
import os
import threading
from importlib import metadata

import pytest
from packaging.requirements import Requirement

import cards
from commands import PROJECT, ROOT, run
from kits import GPU_KITS, KITS

# On a card, transformers would ask the hub for kernels.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests/startup")])
)
# These start no processes, so their files are short, and keep every worker busy to the end.
LAST = "cards", "conformance", "core", "everyday", "exact"


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name in LAST)


def pytest_collection_finish():
    gc.freeze()  # Or each collection walks through all the libraries.


def on_gpus(name):
    """Only PyTorch runs on simulated cards."""
    only_real = [] if name.startswith("torch") else [pytest.mark.real_gpu]
    return pytest.param(name, marks=[pytest.mark.gpu, *only_real])


def on_cpus(name):
    """That kit differs from "mxnet-copy" only in its contexts."""
    return pytest.param(name, marks=[pytest.mark.long] if name == "mxnet-twice" else [])


@pytest.fixture(params=[*map(on_cpus, KITS), *map(on_gpus, GPU_KITS)])
def kit(request, monkeypatch):
    """One engine on one kind of device. A test that takes it is part of the conformance suite."""
    made = (KITS | GPU_KITS)[request.param](monkeypatch)
    yield made
    if request.param == "mxnet-np":
        made.mx.npx.reset_np()


@pytest.fixture(params=["torch", on_gpus("torch-gpu")])
def torch_kit(request, monkeypatch):
    return (KITS | GPU_KITS)[request.param](monkeypatch)


@pytest.fixture
def gpus(monkeypatch):
    """A function from a count to so many devices. With too few cards, some serve twice."""
    return GPU_KITS["torch-gpu"](monkeypatch).devices


@pytest.fixture(autouse=True)
def trusted_links(monkeypatch):
    """Trying the links takes a child some seconds, so on simulated cards few tests do it."""
    if cards.are_on():
        monkeypatch.setenv("TRAINBRIDGE_TRUST_LINKS", "1")


@pytest.fixture(autouse=True)
def no_device_thread_outlives_its_test():
    yield
    leaked = [t.name for t in threading.enumerate() if t.name.startswith("trainbridge-")]
    assert not leaked


@pytest.fixture(scope="session")
def stand_in_library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    run("cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", ROOT / "tests/gpus/libcuda.c")
    return folder


@pytest.fixture
def stand_in_driver(stand_in_library, monkeypatch):
    """Gives child processes a driver with four GPUs, on which nothing can compute."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_in_library))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("trainbridge.devices.gpus._answers", {})


@pytest.fixture(scope="session")
def default_packages(tmp_path_factory):
    """A folder of links to what a plain `pip install` brings: NumPy 2, and no extra."""
    assert (ROOT / "build/numpy-2").is_dir(), "Run: make build/numpy-2"
    targets = {path.name: path for path in (ROOT / "build/numpy-2").glob("numpy*")}
    waiting, seen = [*map(Requirement, PROJECT["dependencies"])], set()
    while waiting:
        if (wanted := waiting.pop()).name == "numpy" or str(wanted) in seen:
            continue
        seen.add(str(wanted))
        installed = metadata.distribution(wanted.name)
        tops = {file.parts[0] for file in installed.files} - {"..", "__pycache__"}
        targets |= {top: installed.locate_file(top) for top in tops}
        for needed in map(Requirement, installed.requires or ()):
            extras = ({"extra": extra} for extra in wanted.extras or [""])
            if needed.marker is None or any(map(needed.marker.evaluate, extras)):
                waiting.append(needed)
    folder = tmp_path_factory.mktemp("default")
    for name, target in targets.items():
        (folder / name).symlink_to(target)
    return folder
