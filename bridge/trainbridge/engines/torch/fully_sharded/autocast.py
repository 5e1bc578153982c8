"""Linear layers under autocast, whose backward pass casts the weight again.

Autocast's own casts last until backward, so a device would hold the whole model in sixteen bits.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainbridge.engines.torch import compat
from trainbridge.engines.torch.modes.intercept import Intercept
from trainbridge.engines.torch.ops.linear import linear_by


def without_saved_casts() -> Intercept:
    return Intercept({functional.linear: _linear, torch.addmm: _addmm})


def _linear(function: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return (_narrowed if _is_cast(input, weight, bias) else function)(input, weight, bias)


def _addmm(function: Any, *arguments: Tensor, **named: Any) -> Any:
    """GPT-2's layers call it."""
    if len(arguments) == 3 and not named:
        bias, x, weight = arguments
        if _is_cast(x, weight, bias):
            return _narrowed(x, weight.T, bias)
    return function(*arguments, **named)


def _is_cast(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    is_gathered = type(weight) is nn.Parameter and weight.dtype is torch.float32
    is_plain = type(x) is Tensor and x.layout is torch.strided and not x.is_nested and x.ndim > 1
    is_a_layer = weight.ndim == 2 and (bias is None or bias.ndim == 1)
    is_narrowed = x.dtype in (torch.float32, torch.bfloat16, torch.float16)
    is_on = torch.is_autocast_enabled(x.device.type) and not compat.is_under_torch_func()
    return is_gathered and is_plain and is_a_layer and is_narrowed and is_on


def _narrowed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The weight that is saved is the one that ``fully_shard`` frees, and gathers for backward."""
    dtype = torch.get_autocast_dtype(x.device.type)
    return linear_by(_product, x.to(dtype), weight, None if bias is None else bias.to(dtype))


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(x, weight.to(x.dtype), bias)
