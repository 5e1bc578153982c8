"""The parts of a synchronised BatchNorm on a card, with CUDA's fused kernels. None waits."""

from typing import Any

import torch
from torch import Tensor

_LEAST_EPSILON = 1e-20


def moments(x: Tensor, epsilon: float) -> Tensor:
    epsilon = max(epsilon, _LEAST_EPSILON)
    mean, scale = torch.stack(torch.batch_norm_stats(x, epsilon)).double()
    count = torch.full_like(mean, x.numel() // x.shape[1])
    return torch.stack([count, mean, (scale.pow(-2) - epsilon).clamp_(min=0)])


def statistics(pooled: Tensor, x: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    count, mean, variance = pooled.to(torch.promote_types(x.dtype, torch.float32))
    unbiased = variance * (count / (count - 1).clamp_(min=1))
    return mean, variance, unbiased, (variance + epsilon).rsqrt_()


def output(x: Tensor, weight: Any, bias: Any, mean: Tensor, scale: Tensor) -> Tensor:
    return torch.batch_norm_elemt(x, weight, bias, mean, scale, 0.0)


def gradient_sums(
    gradient: Tensor, x: Tensor, weight: Any, mean: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    given = gradient, x, mean, scale, weight, True, False, False
    plain, centred, *_ = torch.batch_norm_backward_reduce(*given)
    return torch.stack([plain, centred]).double(), centred * scale, plain


def input_gradient(
    gradient: Tensor, x: Tensor, weight: Any, mean: Tensor, scale: Tensor, *whole: Tensor
) -> Tensor:
    sums, pooled = whole
    plain, centred = (sums / pooled[0]).to(mean.dtype)
    once = torch.ones(1, dtype=torch.int32, device=x.device)
    return torch.batch_norm_backward_elemt(gradient, x, mean, scale, weight, plain, centred, once)
