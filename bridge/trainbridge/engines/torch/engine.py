"""The PyTorch engine's side of the contract."""

import sys
import zlib
from typing import Any

import torch

from trainbridge.devices.gpus import Build, count_if_started, visible_to
from trainbridge.devices.names import VisibleGpus
from trainbridge.engines.contract.native import ShardedModel
from trainbridge.engines.contract.step import Group, Setup
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.device.bare import BareDevice as bare_device  # noqa: N813
from trainbridge.engines.torch.device.draws import Draws as draws  # noqa: N813
from trainbridge.engines.torch.device.draws import seeded
from trainbridge.engines.torch.group import TorchGroup
from trainbridge.engines.torch.io.export import export
from trainbridge.engines.torch.io.native import NativeFunction as native_function  # noqa: N813
from trainbridge.engines.torch.io.trace import TorchTracer as tracer  # noqa: N813
from trainbridge.engines.torch.modes.training import prepare_for_training
from trainbridge.engines.torch.ops import operations
from trainbridge.engines.torch.ops.functional import FunctionalModel as functional_model  # noqa: N813
from trainbridge.engines.torch.ops.losses import stock_scorer as read_loss
from trainbridge.errors import TrainBridgeError

__all__ = [
    "bare_device",
    "build",
    "draws",
    "entropy",
    "export",
    "functional_model",
    "group",
    "is_sharded",
    "load_script",
    "native_function",
    "operations",
    "read_loss",
    "seeded",
    "sharded_model",
    "tracer",
    "visible_gpus",
]

keeps_threads = False


def build() -> Build:
    remedy = "Install a CUDA build, as pytorch.org describes."
    return Build(
        "PyTorch", str(torch.__version__), torch.version.cuda, compat.cuda_architectures(), remedy
    )


def visible_gpus() -> VisibleGpus:
    if torch.version.hip:
        remedy = "Only NVIDIA's are supported. Ask for cpu:0, or install a CUDA build."
        return VisibleGpus(0, f"PyTorch is built for AMD's GPUs, with ROCm. {remedy}", wasted=True)
    # Once CUDA has started here, it no longer heeds CUDA_VISIBLE_DEVICES.
    started = count_if_started() if torch.version.cuda else None
    return visible_to(build()) if started is None else VisibleGpus(started)


def is_sharded(model: torch.nn.Module) -> bool:
    """Whoever has sharded it has imported what takes a second to."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return any(isinstance(module, kind) for module in model.modules())


def group(setup: Setup) -> Group:
    prepare_for_training(setup.model)
    if not setup.shards_weights:
        return TorchGroup(setup)
    from trainbridge.engines.torch.fully_sharded.group import GroupOfShards

    return GroupOfShards(setup)


def sharded_model(*arguments: Any, **named: Any) -> ShardedModel:
    from trainbridge.engines.torch.fully_sharded.functional import ShardedFunctionalModel

    return ShardedFunctionalModel(*arguments, **named)


def load_script(file: str) -> torch.nn.Module:
    try:
        script: torch.nn.Module = torch.jit.load(file, map_location="cpu")
    except (RuntimeError, ValueError) as error:
        raise TrainBridgeError(
            f"{file} is not TorchScript that this PyTorch can read: {error} Save the model with "
            "torch.jit.save, and not with torch.save."
        ) from error
    # DJL switches all the layers, also one that was saved in eval mode by itself.
    return script.train() if getattr(script, "training", False) else script


def entropy() -> int:
    return zlib.crc32(torch.get_rng_state().numpy().tobytes())
