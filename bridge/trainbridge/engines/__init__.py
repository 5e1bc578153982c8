"""Finds an engine by name or by model, and imports it only then."""

import importlib
import sys
from typing import Any, cast

from trainbridge.engines.contract import Engine
from trainbridge.errors import TrainBridgeError

_REMEDIES = {
    "torch": "Install PyTorch with: pip install torch",
    "mxnet": 'Install trainbridge with its "mxnet" extra, or "mxnet-cu112" for GPUs.',
}
_PACKAGES = {"pytorch": "torch", "mxnet": "mxnet"}


def by_name(name: str) -> Engine:
    if name.lower() not in _PACKAGES:
        raise TrainBridgeError(f'There is no engine called "{name}". Use "PyTorch" or "MXNet".')
    package = _PACKAGES[name.lower()]
    try:
        return cast(Engine, importlib.import_module(f"{__name__}.{package}.engine"))
    except (ImportError, OSError, AttributeError) as error:
        raise TrainBridgeError(
            f"The {name} engine cannot be loaded: {error}. {_REMEDIES[package]}"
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
