"""Linear layers under autocast, whose backward pass casts the weight again.

Autocast's own casts last until backward, so a device would hold the whole model in sixteen bits.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainbridge.engines.torch import compat
from trainbridge.engines.torch.modes.intercept import Intercept


def without_saved_casts() -> Intercept:
    return Intercept({functional.linear: _linear, torch.addmm: _addmm})


class _Linear(torch.autograd.Function):
    """The weight that it saves is the one that ``fully_shard`` frees, and gathers for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        return functional.linear(x, weight.to(x.dtype), bias).detach()  # No view, so writable.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), rows = ctx.saved_tensors, gradient.flatten(0, -2)
        return (
            None if weight is None else gradient @ weight.to(gradient.dtype),
            None if x is None else rows.T @ x.flatten(0, -2),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


def _linear(function: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return (_product if _is_cast(input, weight, bias) else function)(input, weight, bias)


def _addmm(function: Any, *arguments: Tensor, **named: Any) -> Any:
    """GPT-2's layers call it."""
    if len(arguments) == 3 and not named:
        bias, x, weight = arguments
        if _is_cast(x, weight, bias):
            return _product(x, weight.T, bias)
    return function(*arguments, **named)


def _is_cast(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    is_gathered = type(weight) is nn.Parameter and weight.dtype is torch.float32
    is_plain = type(x) is Tensor and x.layout is torch.strided and not x.is_nested and x.ndim > 1
    is_a_layer = weight.ndim == 2 and (bias is None or bias.ndim == 1)
    is_narrowed = x.dtype in (torch.float32, torch.bfloat16, torch.float16)
    is_on = torch.is_autocast_enabled(x.device.type) and not compat.is_under_torch_func()
    return is_gathered and is_plain and is_a_layer and is_narrowed and is_on


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = torch.get_autocast_dtype(x.device.type)
    bias = None if bias is None else bias.to(dtype)
    product: Tensor = _Linear.apply(x.to(dtype), weight, bias)  # type: ignore[no-untyped-call]
    return product
