"""The parts of a synchronised BatchNorm on the CPU.

The values of the channels are worked on in NumPy. Each call into PyTorch would hand the GIL to
another device, which has just left the same collective, and then wait to get it back.

The stock kernel rounds the sums of a large image badly if its channels are last. So its columns
are taken as channels of their own, and pooled.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainbridge.engines.common.statistics import pool_moments
from trainbridge.values.trees import Array

_MOST_IN_ONE_SUM = 4096
_FEWEST_PIXELS = 8  # With fewer the stock backward is far faster if the channels are last.
_IN_NUMPY = {torch.float32: np.float32, torch.float64: np.float64}
_OF_WEIGHTS = [False, True, True]  # Which gradients the stock backward is to make.


def has_channels_last(x: Tensor) -> bool:
    return x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)


def rounds_badly(x: Tensor) -> bool:
    is_large_image = x.is_cpu and x.ndim == 4 and x.numel() > _MOST_IN_ONE_SUM * x.shape[1]
    return is_large_image and not x.is_contiguous() and has_channels_last(x)


def moments(x: Tensor, epsilon: float) -> Tensor:
    columns = _in_columns(x, x)
    mean, variance = torch.batch_norm_update_stats(columns, None, None, 0.0)
    table = np.empty((3, columns.shape[1]))
    table[0], table[1], table[2] = x.numel() // columns.shape[1], mean.numpy(), variance.numpy()
    if columns is x:
        return torch.from_numpy(table)
    with np.errstate(all="ignore"):  # The gradient check reports NaN.
        return torch.from_numpy(pool_moments(table.reshape(3, -1, x.shape[1]).swapaxes(0, 1)))


def statistics(pooled: Tensor, x: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    count, mean, variance = pooled.numpy()
    unbiased = variance * (count[0] / max(count[0] - 1, 1))
    with np.errstate(all="ignore"):
        return _tensors(x, mean, variance, unbiased, 1 / np.sqrt(variance + epsilon))


def output(x: Tensor, weight: Any, bias: Any, mean: Tensor, scale: Tensor) -> Tensor:
    (gain,) = _tensors(x, _gain(weight, scale))
    return _affine(x, gain, bias if bias is None or bias.dtype == x.dtype else bias.to(x), mean)


def gradient_sums(
    gradient: Tensor, x: Tensor, weight: Any, mean: Tensor, scale: Tensor
) -> tuple[Tensor, ...]:
    if x.ndim == 4 and 1 < x.shape[2] * x.shape[3] < _FEWEST_PIXELS:
        gradient, x = (each.contiguous(memory_format=torch.channels_last) for each in (gradient, x))
    columns = _in_columns(x, x)
    if columns is not x:
        mean = torch.from_numpy(np.tile(mean.numpy(), x.shape[3]))
    ones = _ones(columns.shape[1], x.dtype)
    _, centred, plain = torch.ops.aten.native_batch_norm_backward.default(
        _in_columns(gradient, x), columns, ones, None, None, mean, ones, True, 0.0, _OF_WEIGHTS
    )
    with np.errstate(all="ignore"):
        sums = np.array([plain.numpy(), centred.numpy()], float).reshape(2, -1, x.shape[1]).sum(1)
        return torch.from_numpy(sums), *_tensors(x, sums[1] * scale.numpy(), sums[0])


def input_gradient(
    gradient: Tensor, x: Tensor, weight: Any, mean: Tensor, scale: Tensor, *whole: Tensor
) -> Tensor:
    sums, pooled = (each.numpy() for each in whole)
    with np.errstate(all="ignore"):
        gain = _gain(weight, scale)
        shift, slope = -gain * sums / pooled[0]
        by_channel = gain.reshape(-1, *[1] * (x.ndim - 2))
        slope, shift, by_channel = _tensors(x, slope * scale.numpy() ** 2, shift, by_channel)
    return _affine(x, slope, shift, mean).addcmul_(gradient, by_channel)


def _affine(x: Tensor, slope: Tensor, shift: Any, mean: Tensor) -> Tensor:
    ones = _ones(x.shape[1], x.dtype)
    return torch.native_batch_norm(x, slope, shift, mean, ones, False, 0.0, 0.0)[0]


@cache
def _ones(count: int, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(np.ones(count, _IN_NUMPY[dtype]))


def _gain(weight: Any, scale: Tensor) -> Array:
    gain: Array = scale.numpy()
    if weight is not None:
        gain = gain * (weight if weight.dtype == scale.dtype else weight.to(scale)).numpy(
            force=True
        )
    return gain


def _tensors(like: Tensor, *arrays: Any) -> tuple[Any, ...]:
    dtype = _IN_NUMPY[like.dtype]
    return tuple([torch.from_numpy(array.astype(dtype)) for array in arrays])


def _in_columns(x: Tensor, like: Tensor) -> Tensor:
    if not rounds_badly(like):
        return x
    rows, channels, height, width = x.shape
    return x.permute(0, 2, 3, 1).reshape(rows * height, width * channels)
