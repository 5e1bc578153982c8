"""The parts of a synchronised BatchNorm on the CPU.

The devices leave a collective together, and each call into PyTorch then hands the GIL from one to
another. The layer before has also pushed every kernel's code out of the cache, which costs more
than a pass over a small image. So the calls are few, and use the same few kernels.

The stock kernel rounds the sums of a large image badly if its channels are last. So its columns
are taken as channels of their own, and pooled.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from trainbridge.engines.torch.device.exchange import Rows
from trainbridge.engines.torch.ops.norm_statistics import Statistics

_MOST_IN_ONE_SUM = 4096
_FEWEST_PIXELS = 8  # With fewer the stock backward is far faster if the channels are last.
_OF_WEIGHTS = [False, True, True]  # Which gradients the stock backward is to make.
_stock_backward = torch.ops.aten.native_batch_norm_backward.default


def has_channels_last(x: Tensor) -> bool:
    return x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)


def rounds_badly(x: Tensor) -> bool:
    is_large_image = x.is_cpu and x.ndim == 4 and x.numel() > _MOST_IN_ONE_SUM * x.shape[1]
    return is_large_image and not x.is_contiguous() and has_channels_last(x)


def moments(x: Tensor, epsilon: float) -> Rows:
    columns, channels = _in_columns(x) if rounds_badly(x) else x, x.shape[1]
    mean, variance = torch.batch_norm_update_stats(columns, None, None, 0.0)
    if columns is not x:
        between, mean = torch.var_mean(mean.view(-1, channels), 0, correction=0)
        variance = variance.view(-1, channels).mean(0).add_(between)
    return x.numel() // channels, mean, variance


def statistics(epsilon: float, count: Any, mean: Tensor, variance: Tensor) -> Statistics:
    count = float(count[0]) if isinstance(count, Tensor) else count
    unbiased = torch.add(variance, variance, alpha=1 / max(count - 1, 1))
    return Statistics(count, mean, variance, unbiased, epsilon)


def output(x: Tensor, weight: Any, bias: Any, whole: Statistics) -> Tensor:
    return _normalised(x, _like(x, weight), _like(x, bias), whole.mean, whole)


def gradient_sums(gradient: Tensor, x: Tensor, _: Any, whole: Statistics) -> Rows:
    if x.ndim == 4 and 1 < x.shape[2] * x.shape[3] < _FEWEST_PIXELS:
        gradient, x = (each.contiguous(memory_format=torch.channels_last) for each in (gradient, x))
    columns, mean, variance = x, whole.mean, whole.variance
    if rounds_badly(x):
        gradient, columns = _in_columns(gradient), _in_columns(x)
        mean, variance = (torch.cat([each] * x.shape[3]) for each in (mean, variance))
    weight = mean  # It must have one, whose values count only for the input's gradient.
    given = gradient, columns, weight, mean, variance, None, None
    _, *sums = _stock_backward(*given, False, whole.epsilon, _OF_WEIGHTS)
    return sums if columns is x else [each.view(-1, x.shape[1]).sum(0) for each in sums]


def input_gradient(
    gradient: Tensor, x: Tensor, weight: Any, whole: Statistics, of_weight: Tensor, of_bias: Tensor
) -> Tensor:
    through_statistics = _normalised(x, of_weight, of_bias, whole.mean, whole)
    rest = torch.add(gradient, through_statistics, alpha=-1 / whole.values, out=through_statistics)
    return _normalised(rest, _like(x, weight), None, _zeros(x.shape[1], x.dtype), whole)


def _normalised(x: Tensor, weight: Any, bias: Any, mean: Tensor, whole: Statistics) -> Tensor:
    given = x, weight, bias, mean, whole.variance
    return torch.batch_norm(*given, False, 0.0, whole.epsilon, False)


def _like(x: Tensor, weight: Tensor | None) -> Tensor | None:
    return weight if weight is None or weight.dtype == x.dtype else weight.to(x)


@cache
def _zeros(count: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(count, dtype=dtype, device="cpu")


def _in_columns(x: Tensor) -> Tensor:
    rows, channels, height, width = x.shape
    return x.permute(0, 2, 3, 1).reshape(rows * height, width * channels)
