"""How the batch statistics of several replicas, or of several ranks, become one."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from trainbridge.values.trees import Array


class Merge(IntEnum):
    MEAN = 0  # By rows.
    LEAST = 1
    GREATEST = 2
    LEADER = 3  # A count, or what the replicas have agreed on already.


def merged(copies: Sequence[Array], rows: Sequence[float], rules: Array, leader: int) -> Array:
    """Merge flat statistics. A copy that has seen no rows has no say."""
    active = np.stack([copy for copy, count in zip(copies, rows, strict=True) if count])
    with np.errstate(invalid="ignore"):
        mean = np.average(active, axis=0, weights=[count for count in rows if count])
    least, greatest = active.min(0), active.max(0)
    # What all agree on must come through exactly, infinities included.
    choices = [np.where(least == greatest, least, mean), least, greatest, copies[leader]]
    chosen: Array = np.choose(rules, choices)
    return chosen


def pool_moments(stacked: Any) -> Any:
    """From several groups' tables of counts, means and variances, make that of all their values.

    It takes a NumPy array or a PyTorch tensor.
    """
    if len(stacked) == 1:
        return stacked[0]
    counts, means, _ = stacked.swapaxes(0, 1)
    count = counts.sum(0)
    shares = counts / count.clip(min=1)
    pooled = (shares[:, None] * stacked).sum(0)
    pooled[0] = count
    pooled[2] += (shares * (means - pooled[1]) ** 2).sum(0)
    return pooled
