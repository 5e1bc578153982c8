"""Showing that no operation of a run mixes rows, so that none could as the values change.

Outputs and gradients do not show mixing behind a gate that is shut. The operations' own results do.
"""

import re
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from trainbridge.engines.torch import compat

_LAYERS = re.compile(
    r"(add|b|badd?b)?mm|convolution|embedding|native_(layer|group)_norm|_(safe_|log_)?softmax"
    r"|(max|_?(adaptive_)?avg)_pool\dd.*|_scaled_dot_product_.*|upsample_.*|constant_pad_nd"
    r"|cat|mean|sum|arange|select|slice|split(_with_sizes)?|expand"
)
_PLAIN = re.compile(
    r"t|transpose|permute|(_unsafe_)?view|(un)?squeeze|detach|alias|lift_fresh|copy_|_to_copy"
    r"|(new_)?(empty|ones|zeros)(_like|_strided)?"
)


class Norms:
    """Those of a layer's results on the shards make up the whole's, unless it mixes rows."""

    def __init__(self) -> None:
        self.values: list[float] | None = []

    def give_up(self) -> None:
        """Something may read values, draw them or move rows about, which no norm would show."""
        self.values = None

    def note(self, op: Any, result: Any) -> None:
        if self.values is None or (kind := _kind_of(op)) == "plain":
            return
        x = next(iter(result), None) if isinstance(result, (tuple, list)) else result
        if kind == "layer" and type(x) is Tensor and _has_plain_values(x):
            self.values.append(float(torch.linalg.vector_norm(x.detach().float())))
        else:
            self.give_up()


def _has_plain_values(x: Tensor) -> bool:
    is_special = x.is_meta or x.is_nested or x.is_quantized or x.is_complex()
    return x.layout is torch.strided and not is_special


@cache
def _kind_of(op: Any) -> Literal["plain", "layer", "unknown"]:
    name, _ = compat.schema_of(op)
    reads_values = torch.Tag.data_dependent_output in op.tags
    if (torch.Tag.pointwise in op.tags and not reads_values) or _PLAIN.fullmatch(name):
        return "plain"
    return "layer" if _LAYERS.fullmatch(name) else "unknown"
