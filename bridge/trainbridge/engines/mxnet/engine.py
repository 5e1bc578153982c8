"""The MXNet engine's side of the contract."""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import mxnet as mx

from trainbridge.devices.gpus import Build, visible_to
from trainbridge.devices.names import Device, VisibleGpus
from trainbridge.engines.contract.step import Setup
from trainbridge.engines.mxnet import operations
from trainbridge.engines.mxnet.bare import BareDevice as bare_device  # noqa: N813
from trainbridge.engines.mxnet.functional import FunctionalModel as functional_model  # noqa: N813
from trainbridge.engines.mxnet.group import MxnetGroup
from trainbridge.engines.mxnet.losses import read_loss
from trainbridge.engines.mxnet.native import NativeFunction as native_function  # noqa: N813
from trainbridge.engines.mxnet.randomness import Draws as draws  # noqa: N813
from trainbridge.engines.mxnet.randomness import seeded
from trainbridge.errors import TrainBridgeError
from trainbridge.values.trees import Tree

__all__ = [
    "bare_device",
    "build",
    "draws",
    "entropy",
    "export",
    "functional_model",
    "group",
    "is_sharded",
    "keeps_threads",
    "load_script",
    "native_function",
    "operations",
    "read_loss",
    "seeded",
    "sharded_model",
    "tracer",
    "visible_gpus",
]

keeps_threads = True  # MXNet never frees the 5 MB or so that it takes for each.


def build() -> Build:
    remedy = "Install mxnet-cu112 in place of mxnet."
    if not mx.runtime.Features().is_enabled("CUDA"):
        return Build("MXNet", mx.__version__, None, [], remedy)
    # MXNet cannot be asked, so these are the facts of its last wheel.
    architectures = ["sm_50", "sm_60", "sm_70", "sm_80", "sm_86"]
    return Build("MXNet", mx.__version__, "11.2", architectures, remedy)


def visible_gpus() -> VisibleGpus:
    return visible_to(build())


def is_sharded(model: object) -> bool:
    return False


def group(setup: Setup) -> MxnetGroup:
    if setup.shards_weights:
        raise TrainBridgeError("shard_weights uses PyTorch's fully_shard. Use a PyTorch model.")
    return MxnetGroup(setup)


def sharded_model(*_: object, **__: object) -> NoReturn:
    raise TrainBridgeError("trainbridge.shardWeights needs PyTorch. Remove trainbridge.engine.")


def load_script(file: str) -> NoReturn:
    raise TrainBridgeError(f"{file} is TorchScript, which needs the PyTorch engine.")


def entropy() -> None:
    """MXNet's generators cannot be read."""


def export(
    model: object, example: Tree, file: Path, names: Sequence[str] = (), free: Sequence[int] = ()
) -> None:
    raise TrainBridgeError(
        "Only PyTorch modules and models built in Java can be exported. For a Gluon block, use "
        "its own export and then mxnet.onnx."
    )


def tracer(devices: Sequence[Device]) -> NoReturn:
    raise TrainBridgeError(
        "The Profiler is PyTorch's. For a Gluon block use mx.profiler, which sees every thread."
    )
