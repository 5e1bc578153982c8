"""The MXNet engine's side of the contract."""

from collections.abc import Sequence

import mxnet as mx

from trainbridge.devices import VisibleGpus
from trainbridge.engines.contract import Forward
from trainbridge.engines.mxnet import operations
from trainbridge.engines.mxnet.functional import FunctionalModel as functional_model  # noqa: N813
from trainbridge.engines.mxnet.group import MxnetGroup as group  # noqa: N813
from trainbridge.engines.mxnet.losses import native_scorer
from trainbridge.engines.mxnet.native import NativeFunction as native_function  # noqa: N813
from trainbridge.engines.mxnet.runtime import enqueueing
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
    if not mx.runtime.Features().is_enabled("CUDA"):
        return VisibleGpus(0, "this MXNet has no CUDA. Install mxnet-cu112 in place of mxnet.")
    try:
        return VisibleGpus(mx.context.num_gpus())
    except mx.MXNetError as error:
        return VisibleGpus(0, f"MXNet cannot reach CUDA: {error} Check the driver.")


def compute(forward: Forward, inputs: Sequence[Array]) -> list[Array]:
    with enqueueing:
        outputs = forward((), [operations.on_context(array, mx.cpu()) for array in inputs])
    return [operations.to_numpy(output) for output in outputs]
