"""Finds an engine by name or by model, and imports it only then."""

import gc
import importlib
import re
import sys
from importlib.util import find_spec
from typing import Any, cast

from trainbridge.engines.contract.engine import Engine
from trainbridge.errors import TrainBridgeError, WorkerError, how_to_get
from trainbridge.ranks.membership import is_in_a_job
from trainbridge.ranks.world import World

NAMES = ("PyTorch", "MXNet")
_CUDA_LIBRARIES = (
    "mxnet-cu112 needs the driver, CUDA 11, cuDNN 8 and NCCL 2. Put them on LD_LIBRARY_PATH, or "
    "install plain mxnet in its place."
)
_REMEDIES = {
    "torch": "Install PyTorch with: pip install torch",
    "mxnet": f'{how_to_get("mxnet")} For GPUs, take "mxnet-cu112" instead.',
}
_PACKAGES = {"pytorch": "torch", "mxnet": "mxnet"}


def by_name(name: str) -> Engine:
    if name.lower() not in _PACKAGES:
        raise TrainBridgeError(f'There is no engine called "{name}". Use "PyTorch" or "MXNet".')
    package = _PACKAGES[name.lower()]
    pauses = gc.isenabled() and package not in sys.modules
    try:
        if pauses:  # Collecting takes a quarter of such an import's time, and finds nothing.
            gc.disable()
        return cast(Engine, importlib.import_module(f"{__name__}.{package}.engine"))
    except (ImportError, OSError, AttributeError) as error:
        lacks_cuda = package == "mxnet" and re.search(r"lib(cu|nccl|nv)\w*\.so", str(error))
        remedy = _CUDA_LIBRARIES if lacks_cuda else _REMEDIES[package]
        raise TrainBridgeError(f"The {name} engine cannot be loaded: {error}. {remedy}") from error
    finally:
        if pauses:
            gc.enable()


def is_installed(name: str) -> bool:
    return find_spec(_PACKAGES[name.lower()]) is not None


def is_loaded(name: str) -> bool:
    return _PACKAGES[name.lower()] in sys.modules


def join_world(timeout: float | None) -> World:
    """Join the other ranks of a job, if there are any. Without a timeout, stay alone."""
    if timeout is None or not is_in_a_job():
        return World()
    by_name("PyTorch")
    try:
        return World(importlib.import_module("trainbridge.ranks.link").TorchLink(timeout), timeout)
    except (RuntimeError, ValueError) as error:
        raise WorkerError(
            f"The ranks did not all meet in {timeout:g} s: {error} Check MASTER_ADDR and "
            "MASTER_PORT, and that every rank makes this trainer."
        ) from error


def import_mxnet() -> Any:
    """Import and return ``mxnet``, which fails unaided from NumPy 1.24 and from Python 3.12."""
    by_name("MXNet")
    return sys.modules["mxnet"]


def for_model(model: object) -> Engine:
    # Whoever built the model has imported its framework, so there is no need to try either.
    if "torch.nn" in sys.modules and isinstance(model, sys.modules["torch.nn"].Module):
        return by_name("PyTorch")
    if "mxnet.gluon" in sys.modules and isinstance(model, sys.modules["mxnet.gluon"].Block):
        return by_name("MXNet")
    raise TrainBridgeError(
        f"The model is a {type(model).__name__}. Give a torch.nn.Module or a Gluon block."
    )
