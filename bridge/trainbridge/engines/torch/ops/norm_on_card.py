"""The parts of a synchronised BatchNorm on a card, with CUDA's fused kernels. None waits."""

from typing import Any

import torch
from torch import Tensor

from trainbridge.engines.torch.device.exchange import Rows
from trainbridge.engines.torch.ops.norm_statistics import Statistics

_LEAST_EPSILON = 1e-20


def moments(x: Tensor, epsilon: float) -> Rows:
    epsilon = max(epsilon, _LEAST_EPSILON)
    mean, scale = torch.batch_norm_stats(x, epsilon)
    variance = (scale.double().pow(-2) - epsilon).clamp_(min=0)
    return x.numel() // x.shape[1], mean, variance.to(mean.dtype)


def statistics(epsilon: float, count: Any, mean: Tensor, variance: Tensor) -> Statistics:
    unbiased = variance * (count / (count - 1).clamp_(min=1))
    return Statistics(count, mean, variance, unbiased, epsilon, (variance + epsilon).rsqrt_())


def output(x: Tensor, weight: Any, bias: Any, whole: Statistics) -> Tensor:
    return torch.batch_norm_elemt(x, weight, bias, whole.mean, whole.scale, 0.0)


def gradient_sums(gradient: Tensor, x: Tensor, weight: Any, whole: Statistics) -> Rows:
    given = gradient, x, whole.mean, whole.scale, weight, True, False, False
    plain, centred, *_ = torch.batch_norm_backward_reduce(*given)
    return centred * whole.scale, plain


def input_gradient(
    gradient: Tensor, x: Tensor, weight: Any, whole: Statistics, of_weight: Tensor, of_bias: Tensor
) -> Tensor:
    plain, centred = of_bias / whole.values, of_weight / (whole.scale * whole.values)
    once = torch.ones(1, dtype=torch.int32, device=x.device)
    given = gradient, x, whole.mean, whole.scale, weight
    return torch.batch_norm_backward_elemt(*given, plain, centred, once)
