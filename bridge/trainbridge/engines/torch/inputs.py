"""Bringing a batch's inputs to a device, in the types that the model expects."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from trainbridge.engines.contract import Forward
from trainbridge.engines.torch.operations import host_tensor
from trainbridge.trees import Array, Tree, map_leaves

_NEED_REALS = (nn.Linear, nn.modules.conv._ConvNd, nn.modules.batchnorm._NormBase, nn.LayerNorm)
_NEED_INDICES = (nn.Embedding, nn.EmbeddingBag)


class FunctionalModel(nn.Module):
    """A function of parameters and inputs, as a module."""

    def __init__(self, forward: Forward, weights: Sequence[Array]) -> None:
        super().__init__()
        # A closure, so that copies of this module share the function.
        self._function: Forward = lambda *arguments: forward(*arguments)
        for index, array in enumerate(weights):
            self.register_parameter(f"p{index}", nn.Parameter(torch.tensor(array)))

    def set_trainable(self, flags: Sequence[bool]) -> None:
        for parameter, flag in zip(self.parameters(), flags, strict=True):
            parameter.requires_grad_(flag)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._function(list(self._parameters.values()), inputs)


def input_placer(model: nn.Module, device: torch.device) -> Callable[[Tree], Tree]:
    """Reals take the model's precision. Integers stay integers, unless that is sure to fail."""
    real = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    first_layer = _first_layer(model)

    def place(array: Array | Tensor) -> Tensor:
        tensor = array if isinstance(array, Tensor) else host_tensor(array)
        if isinstance(model, FunctionalModel):
            return tensor.to(device)
        if tensor.is_floating_point() or isinstance(first_layer, _NEED_REALS):
            return tensor.to(device, real)
        return tensor.to(device, torch.int64 if isinstance(first_layer, _NEED_INDICES) else None)

    return lambda inputs: map_leaves(place, inputs)


def _first_layer(module: nn.Module) -> nn.Module:
    if type(module) is not nn.Sequential:
        return module
    return _first_layer(next((m for m in module if not isinstance(m, nn.Flatten)), nn.Identity()))
