"""PyTorch's fused kernels, given a step's decision as numbers or as tensors on the device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainbridge.engines.torch import compat

Number = Any  # A float, or a tensor of one double.


class FusedGroup(NamedTuple):
    """Pieces of one type and one set of settings. The gradients are scratch space."""

    weights: list[Tensor]
    gradients: list[Tensor]
    moments: Sequence[list[Tensor]]


class Gate(NamedTuple):
    scale: Number  # Of the gradients.
    is_blocked: (
        Tensor | None
    )  # Set if the device has decided. Then a kernel may have to do nothing.


class Sgd(NamedTuple):
    """``torch.optim.SGD``'s formula."""

    rate: float
    weight_decay: float
    momentum: float
    dampening: float = 0.0
    nesterov: bool = False
    maximize: bool = False
    is_first_step: bool = False


class Adam(NamedTuple):
    """``torch.optim.Adam``'s formula, or ``AdamW``'s if it ``decouples`` the decay."""

    rate: float
    weight_decay: float
    betas: tuple[float, float]
    eps: float
    step: float
    decouples: bool
    maximize: bool = False


def sgd(group: FusedGroup, settings: Sgd, gate: Gate) -> None:
    like = group.weights[0]
    # The CPU's fused kernel does not move 16-bit weights. With no momentum it is also slower.
    if like.is_cpu and (like.itemsize < 4 or not settings.momentum):
        _unfused_sgd(group, settings, gate.scale)
        return
    compat.fused_sgd_(
        group.weights,
        group.gradients,
        group.moments[0] if settings.momentum else [],
        weight_decay=settings.weight_decay,
        momentum=settings.momentum,
        lr=settings.rate,
        dampening=settings.dampening,
        nesterov=settings.nesterov,
        maximize=settings.maximize,
        is_first_step=settings.is_first_step and bool(settings.momentum),
        **_gating(group, gate),
    )


def adam(group: FusedGroup, settings: Adam, gate: Gate) -> None:
    means, variances, *peaks = group.moments
    step = group.weights[0].new_full((), settings.step, dtype=torch.float32)
    (compat.fused_adamw_ if settings.decouples else compat.fused_adam_)(
        group.weights,
        group.gradients,
        means,
        variances,
        peaks[0] if peaks else [],
        [step] * len(means),
        lr=settings.rate,
        beta1=settings.betas[0],
        beta2=settings.betas[1],
        weight_decay=settings.weight_decay,
        eps=settings.eps,
        amsgrad=bool(peaks),
        maximize=settings.maximize,
        **_gating(group, gate),
    )


def scale_now(gradients: list[Tensor], gate: Gate) -> Gate:
    """Give the gradients a pass of their own, and return what is left for a kernel to do."""
    if isinstance(gate.scale, Tensor):
        compat.foreach_mul_(gradients, gate.scale.to(gradients[0].dtype.to_real()))
    elif gate.scale != 1:
        compat.foreach_mul_(gradients, gate.scale)
    return gate._replace(scale=1.0)


def _gating(group: FusedGroup, gate: Gate) -> dict[str, Any]:
    like = group.weights[0]
    if like.dtype == torch.float64:  # The kernels divide by a float32.
        gate = scale_now(group.gradients, gate)
    if isinstance(gate.scale, Tensor):
        divisor = gate.scale.reciprocal().float()
    elif gate.scale != 1:
        divisor = like.new_full((), 1 / gate.scale if gate.scale else math.inf, dtype=torch.float32)
    else:
        divisor = None
    is_blocked = None if gate.is_blocked is None else gate.is_blocked.float()
    return {"grad_scale": divisor, "found_inf": is_blocked}


def _unfused_sgd(group: FusedGroup, settings: Sgd, scale: float) -> None:
    weights, gradients, moments = group
    scale *= -1 if settings.maximize else 1
    if settings.momentum or settings.weight_decay:
        scale = scale_now(gradients, Gate(scale, None)).scale
    if settings.weight_decay:  # Taken off the weights by itself, a small decay is rounded away.
        compat.foreach_add_(gradients, weights, alpha=settings.weight_decay)
    if not settings.momentum:
        compat.foreach_add_(weights, gradients, alpha=-settings.rate * scale)
        return
    compat.foreach_mul_(moments[0], settings.momentum)
    kept = 1 if settings.is_first_step else 1 - settings.dampening
    compat.foreach_add_(moments[0], gradients, alpha=kept)
    if settings.nesterov:
        compat.foreach_add_(gradients, moments[0], alpha=settings.momentum)
    compat.foreach_add_(
        weights, gradients if settings.nesterov else moments[0], alpha=-settings.rate
    )
