"""A linear layer's forward and backward, from one function that multiplies."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainbridge.engines.torch import compat

Product = Callable[..., Tensor]  # It is called as ``functional.linear`` is.


def linear_by(
    product: Product, x: Tensor, weight: Tensor, bias: Tensor | None, then_relu: bool = False
) -> Tensor:
    """It saves the weight itself, and nothing that ``product`` has made of it."""
    y: Tensor = _Linear.apply(x, weight, bias, product, then_relu)  # type: ignore[no-untyped-call]
    return y


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, product: Product, relu: bool
    ) -> Tensor:
        # Only what backward will read, since the model is free to write over the rest.
        for_x, for_weight, *_ = ctx.needs_input_grad
        y: Tensor = compat.untraced(product, x, weight, bias)  # A trace calls all of this again.
        rectified = y.relu_() if relu else None  # oneDNN's own would turn NaN into 0.
        ctx.product = product
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None, rectified)
        return y.detach() if compat.is_view(y) else y  # A view could not be written to.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rectified = ctx.saved_tensors
        if rectified is not None:
            gradient = torch.ops.aten.threshold_backward.default(gradient, rectified, 0)
        rows = gradient.flatten(0, -2)
        return (
            None if weight is None else ctx.product(gradient, weight.T),
            None if x is None else ctx.product(rows.T, x.flatten(0, -2).T),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
            None,
            None,
        )
