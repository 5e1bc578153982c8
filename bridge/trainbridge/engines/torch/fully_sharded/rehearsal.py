"""An audit's runs of a sharded model. Every rank makes the same ones, on the same sample."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from trainbridge.engines.contract.audit import Manner, Trace
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.fully_sharded.layer_order import require_one_backward
from trainbridge.engines.torch.fully_sharded.shards import local
from trainbridge.engines.torch.fully_sharded.wrapping import sharded_layers
from trainbridge.engines.torch.ops.operations import to_numpy
from trainbridge.engines.torch.pass_context import ReplicaContext
from trainbridge.engines.torch.rehearsal import TorchRehearsal, sketch_of
from trainbridge.errors import UnsplittableError
from trainbridge.values.trees import Array


class RehearsalOnShards(TorchRehearsal):
    def __init__(self, replica: ReplicaContext, manner: Manner) -> None:
        super().__init__(replica, manner)
        self._layers = sharded_layers(replica.module)
        self.is_rough |= any(map(compat.gathers_in_sixteen_bits, self._layers))

    def gradient_sketch(self, scalar: Any) -> dict[str, Array]:
        """Each rank sketches its shards, and all get all, so that they come to one verdict."""
        world = self._replica.setup.world
        require_one_backward(self._layers, [scalar], world)
        if not (isinstance(scalar, Tensor) and scalar.requires_grad):
            return {}
        compat.backward((scalar,), (torch.ones_like(scalar),))
        sketches = {}
        with compat.without_dispatch_modes(), compat.without_function_modes():
            for name, weight in self._replica.module.named_parameters():
                if weight.grad is not None:
                    own = local(weight.grad)
                    sketches[name] = to_numpy(sketch_of(own)) if own.numel() else np.zeros(0, "f4")
                    weight.grad = None
            ranks, _ = world.across("an audit's gradients", list(sketches.values()))
        return dict(zip(sketches, map(np.concatenate, zip(*ranks, strict=True)), strict=True))

    def trace(self) -> Trace:
        for layer in self._layers:  # Else the whole weights would seem to have been written.
            layer.reshard()
        return super().trace()

    def restore(self) -> None:
        self._layers[0].reset_iter_state()
        for weight in self._replica.parameters:
            weight.grad = None
        super().restore()


@contextmanager
def refusing_writes(model: nn.Module) -> Iterator[None]:
    """What forward writes to a gathered weight is lost when that is freed."""
    versions: dict[Tensor, tuple[str, int]] = {}

    def note(layer: nn.Module, _: Any) -> None:
        for name, x in layer.named_parameters():
            if not isinstance(x, DTensor):
                versions.setdefault(x, (name, compat.version(x)))

    with ExitStack() as stack:
        for layer in sharded_layers(model):
            stack.callback(layer.register_forward_pre_hook(note).remove)
        yield
    for x, (name, version) in versions.items():
        if compat.version(x) != version:
            raise UnsplittableError(f"forward writes the sharded weight {name}, which is lost")
