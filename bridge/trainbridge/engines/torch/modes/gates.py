"""Telling whether an operation may help to switch the mixing of rows on, once values have changed.

That takes a number from several rows, a comparison, or a value that Python reads. Layers and
elementwise arithmetic give none of these. Any operation that is not known here may.
"""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from trainbridge.engines.torch import compat

_LAYERS = re.compile(
    r"(add|b|badd?b)?mm|convolution|embedding|native_(layer|group)_norm|_(safe_|log_)?softmax"
    r"|(max|_?(adaptive_)?avg)_pool\dd.*|_scaled_dot_product_.*|upsample_.*|constant_pad_nd"
    r"|cat|copy_|_to_copy|_unsafe_view|(new_)?(empty|ones|zeros)(_like|_strided)?|arange"
)
_COMPARISONS = re.compile(r"(eq|ne|lt|le|gt|ge|where|logical_.*|bitwise_.*|masked_fill)_?")


def may_gate(op: Any, arguments: Sequence[Any]) -> bool:
    if op in (torch.ops.aten.mean.dim, torch.ops.aten.sum.dim_IntList):
        x, axes, *_ = arguments
        return not axes or 0 in axes or -x.ndim in axes
    return not _is_plain(op)


@cache
def _is_plain(op: Any) -> bool:
    name, _ = compat.schema_of(op)
    if torch.Tag.pointwise in op.tags:
        return not _COMPARISONS.fullmatch(name) and torch.Tag.data_dependent_output not in op.tags
    return bool(op.is_view or _LAYERS.fullmatch(name))
