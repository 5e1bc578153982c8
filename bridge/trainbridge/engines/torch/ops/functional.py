"""A function of weights and inputs, as a module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainbridge.engines.contract.native import Forward, weight_name
from trainbridge.values.trees import Array


class FunctionalModel(nn.Module):
    def __init__(
        self, forward: Forward, weights: Sequence[Array], statistics: Sequence[bool]
    ) -> None:
        super().__init__()
        # A closure, so that copies of this module share the function.
        self._function: Forward = lambda *arguments: forward(*arguments)
        self._names = [weight_name(*pair) for pair in enumerate(statistics)]
        for name, array, is_statistic in zip(self._names, weights, statistics, strict=True):
            # PyTorch's copy would leave this thread a pool. OpenMP then has more threads than
            # cores, and lets the devices' fall asleep between operations.
            weight = torch.from_numpy(array.copy())
            if is_statistic:
                self.register_buffer(name, weight)
            else:
                self.register_parameter(name, nn.Parameter(weight, array.dtype.kind == "f"))

    def set_trainable(self, flags: Sequence[bool]) -> None:
        for weight, flag in zip(self._weights(), flags, strict=True):
            if isinstance(weight, nn.Parameter) and weight.is_floating_point():
                weight.requires_grad_(flag)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._function(self._weights(), inputs)

    def _weights(self) -> list[Tensor]:
        tables: dict[str, Any] = self._parameters | self._buffers  # getattr is slow on a module.
        return [tables[name] for name in self._names]
