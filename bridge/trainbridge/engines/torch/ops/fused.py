"""The usual patterns of Java's graphs, each in as few kernels as PyTorch has for it."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from trainbridge.engines.torch import compat

_LARGEST_SCORE = 1e37


def attention(
    queries: Tensor, keys: Tensor, values: Tensor, scale: Tensor | float, divides: bool
) -> Tensor:
    if (factor := _factor_for_fused_kernel(queries, keys, scale, divides)) is not None:
        return functional.scaled_dot_product_attention(queries, keys.mT, values, scale=factor)
    scores = queries @ keys / scale if divides else queries @ keys * scale
    return (scores.float() if scores.itemsize < 4 else scores).softmax(-1) @ values


def _factor_for_fused_kernel(
    queries: Tensor, keys: Tensor, scale: Tensor | float, divides: bool
) -> float | None:
    # On a card that kernel's gradient differs from run to run.
    if not queries.is_cpu or torch.is_autocast_enabled("cpu"):
        return None
    if (isinstance(scale, Tensor) and scale.requires_grad) or not (number := float(scale)) > 0:
        return None
    factor = 1 / number if divides else number
    # It gives zeros for a row of scores that are all NaN, so none may be.
    norms = compat.foreach_norm([queries.detach(), keys.detach()])
    return factor if math.prod(map(float, norms)) * max(factor, 1) < _LARGEST_SCORE else None


def add_in_place(x: Tensor, y: Tensor) -> Tensor:
    is_alike = isinstance(y, Tensor) and y.dtype == x.dtype
    return x.add_(y) if is_alike and _is_own_memory(x) else x + y


def relu_in_place(x: Tensor) -> Tensor:
    return x.relu_() if _is_own_memory(x) else x.relu()


def _is_own_memory(x: Tensor) -> bool:
    """Backward would go through an edit of a view with a copy of all of it."""
    return not (torch.is_grad_enabled() and compat.is_view(x))
