"""What a synchronised BatchNorm knows of each channel, and how the devices pool that."""

from typing import Any, NamedTuple

from torch import Tensor

from trainbridge.engines.common.statistics import pool_moments
from trainbridge.engines.torch.device.exchange import Pooling, Rows, add_up


class Statistics(NamedTuple):
    """Of the whole batch."""

    values: Any  # How many a channel has. That may be on a card, where reading it costs a wait.
    mean: Tensor
    variance: Tensor
    unbiased: Tensor
    epsilon: float
    scale: Any = None  # One over the deviation, which CUDA's kernels take.


def _pair_of_moments(ours: Rows, theirs: Rows) -> Rows:
    count = ours[0] + theirs[0]
    share, gap = theirs[0] / max(count, 1), theirs[1] - ours[1]
    variance = ours[2].lerp(theirs[2], share).addcmul_(gap, gap, value=share * (1 - share))
    return count, ours[1].lerp(theirs[1], share), variance


def _pair_of_sums(ours: Rows, theirs: Rows) -> Rows:
    return ours[0] + theirs[0], ours[1] + theirs[1]


MOMENTS, SUMS = Pooling(_pair_of_moments, pool_moments), Pooling(_pair_of_sums, add_up)
