"""The PyTorch engine's side of the contract."""

from collections.abc import Sequence

import torch

from trainbridge.devices import VisibleGpus
from trainbridge.engines.contract import Forward
from trainbridge.engines.torch import operations
from trainbridge.engines.torch.functional import FunctionalModel as functional_model  # noqa: N813
from trainbridge.engines.torch.group import TorchGroup as group  # noqa: N813
from trainbridge.engines.torch.losses import native_scorer
from trainbridge.engines.torch.native import NativeFunction as native_function  # noqa: N813
from trainbridge.trees import Array

__all__ = [
    "compute",
    "functional_model",
    "group",
    "native_function",
    "native_scorer",
    "operations",
    "visible_gpus",
]


def visible_gpus() -> VisibleGpus:
    if not torch.backends.cuda.is_built():
        return VisibleGpus(0, f"PyTorch {torch.__version__} has no CUDA. Install a CUDA build.")
    return VisibleGpus(torch.cuda.device_count())


def compute(forward: Forward, inputs: Sequence[Array]) -> list[Array]:
    outputs = forward((), [operations.host_tensor(array) for array in inputs])
    return [operations.to_numpy(output) for output in outputs]
