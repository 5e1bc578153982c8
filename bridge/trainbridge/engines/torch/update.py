"""DJL's update formulas on PyTorch's fused kernels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainbridge.engines.contract import Update
from trainbridge.optimizers import SGD, Adam, AdamW, Optimizer


class Slot:
    """A piece of a weight, with the buffers that every step reuses for it."""

    def __init__(self, weight: Tensor, copies: list[Tensor], optimizer: object) -> None:
        self.weight = weight
        self.copies = copies
        # Made before the check, so that running out of memory cannot stop an update halfway.
        count = optimizer._moments if isinstance(optimizer, Optimizer) else 0
        self.moments = [torch.zeros_like(weight) for _ in range(count)]


class Summed(NamedTuple):
    """A slot's gradient in one step, laid out as its weight. The update may overwrite it."""

    parameter: int
    slot: Slot
    gradient: Tensor


def apply_update(optimizer: Optimizer, update: Update, reached: Sequence[Summed]) -> None:
    # A fused kernel takes one type at a time.
    for dtype in {gradient.dtype for _, _, gradient in reached}:
        alike = [summed for summed in reached if summed.gradient.dtype == dtype]
        weights = [slot.weight for _, slot, _ in alike]
        gradients = [gradient for _, _, gradient in alike]
        moments = [list(kind) for kind in zip(*(s.slot.moments for s in alike), strict=True)]
        scale = update.scale
        # The kernels divide by a float32, which would cost doubles their precision.
        if optimizer.clip is not None or dtype == torch.float64:
            torch._foreach_mul_(gradients, scale)
            scale = 1.0
        if optimizer.clip is not None:
            for gradient in gradients:
                gradient.clamp_(-optimizer.clip, optimizer.clip)
        scaled = Update(update.number, update.rate, scale)
        if isinstance(optimizer, Adam):
            _adam(optimizer, scaled, weights, gradients, moments)
        elif isinstance(optimizer, SGD):
            _sgd(optimizer, scaled, weights, gradients, moments)


def _sgd(
    sgd: SGD,
    update: Update,
    weights: list[Tensor],
    gradients: list[Tensor],
    moments: list[list[Tensor]],
) -> None:
    step = update.rate * update.scale
    if not moments:
        if sgd.weight_decay:
            torch._foreach_mul_(weights, 1 - update.rate * sgd.weight_decay)
        torch._foreach_add_(weights, gradients, alpha=-step)
        return
    if weights[0].dtype == torch.float64:
        torch._foreach_mul_(gradients, step)
        step = 1.0
    # DJL keeps the rate inside the momentum, so it goes in with the scale and the decay.
    torch._fused_sgd_(
        weights,
        gradients,
        moments[0],
        weight_decay=update.rate * sgd.weight_decay,
        momentum=sgd.momentum,
        lr=1.0,
        dampening=0.0,
        nesterov=False,
        maximize=False,
        is_first_step=False,
        grad_scale=_divisor(step, weights[0]),
    )


def _adam(
    adam: Adam,
    update: Update,
    weights: list[Tensor],
    gradients: list[Tensor],
    moments: list[list[Tensor]],
) -> None:
    kernel = torch._fused_adamw_ if isinstance(adam, AdamW) else torch._fused_adam_
    means, variances = moments
    kernel(
        weights,
        gradients,
        means,
        variances,
        [],
        [_scalar(update.number, weights[0])] * len(weights),
        lr=update.rate,
        beta1=adam.beta1,
        beta2=adam.beta2,
        weight_decay=adam.weight_decay,
        # PyTorch adds epsilon after the bias correction, and DJL before it.
        eps=adam.eps / math.sqrt(1 - adam.beta2**update.number),
        amsgrad=False,
        maximize=False,
        grad_scale=_divisor(update.scale, weights[0]),
    )


def _divisor(scale: float, like: Tensor) -> Tensor | None:
    return None if scale == 1 else _scalar(1 / scale if scale else math.inf, like)


def _scalar(value: float, like: Tensor) -> Tensor:
    return like.new_full((), value, dtype=torch.float32)
