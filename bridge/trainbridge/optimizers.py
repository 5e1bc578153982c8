"""Optimizers by DJL's formulas. These are descriptions: the engines hold the state.

``lr`` is a number, or a function from the update's number, counted from 1, to its rate. Each
gradient element is first clipped to ``[-clip, clip]``; weight decay comes after, biases included.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from trainbridge.errors import TrainBridgeError
from trainbridge.values.settings import non_negative

Rate = float | Callable[[int], float]


@dataclass(frozen=True)
class Optimizer:
    """What our optimizers share."""

    lr: Rate
    _: KW_ONLY
    weight_decay: float = 0.0
    clip: float | None = None

    def __post_init__(self) -> None:
        if not callable(self.lr):
            non_negative("lr", self.lr)
        non_negative("weight_decay", self.weight_decay)
        if self.clip is not None and non_negative("clip", self.clip) == 0:
            raise TrainBridgeError("clip is 0, which would erase every gradient. Use None.")


@dataclass(frozen=True)
class SGD(Optimizer):
    """``s = momentum * s + lr * g; w -= s``, with ``weight_decay * w`` added to ``g``."""

    momentum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        non_negative("momentum", self.momentum)


@dataclass(frozen=True)
class Adam(Optimizer):
    """``w -= lr * sqrt(1 - b2^t) / (1 - b1^t) * m / (sqrt(v) + eps)``; decay is added to ``g``.

    ``t`` counts the updates of each weight, so a layer that is unfrozen late starts afresh.
    """

    lr: Rate = 1e-3
    _: KW_ONLY
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        non_negative("beta1", self.beta1, below=1)
        non_negative("beta2", self.beta2, below=1)
        non_negative("eps", self.eps)


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with the decay taken from the weights instead: ``w -= lr * weight_decay * w``."""

    _: KW_ONLY
    weight_decay: float = 0.01


@dataclass(frozen=True)
class Formula(Optimizer, ABC):
    """One of Java's, which has no fused kernel. It uses only operators that both engines have."""

    @property
    @abstractmethod
    def moments(self) -> int: ...

    @abstractmethod
    def change(self, gradient: Any, moments: Sequence[Any], rate: Any) -> Any:
        """Move the moments in place, and return what to take from the weight."""


@dataclass(frozen=True)
class NAG(Formula):
    momentum: float = 0.9
    moments = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        non_negative("momentum", self.momentum)

    def change(self, gradient: Any, moments: Sequence[Any], rate: Any) -> Any:
        step = gradient * rate
        return _decayed(moments[0], self.momentum, step) * self.momentum + step


@dataclass(frozen=True)
class Adagrad(Formula):
    eps: float = 1e-8
    moments = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        non_negative("eps", self.eps)

    def change(self, gradient: Any, moments: Sequence[Any], rate: Any) -> Any:
        return gradient * rate / (_decayed(moments[0], 1, gradient * gradient) + self.eps).sqrt()


@dataclass(frozen=True)
class Adadelta(Formula):
    rho: float = 0.9
    eps: float = 1e-8
    moments = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        non_negative("rho", self.rho, below=1)
        non_negative("eps", self.eps)

    def change(self, gradient: Any, moments: Sequence[Any], rate: Any) -> Any:
        squares = _averaged(moments[0], self.rho, gradient * gradient)
        step = gradient * ((moments[1] + self.eps) / (squares + self.eps)).sqrt()
        _averaged(moments[1], self.rho, step * step)
        return step * rate


@dataclass(frozen=True)
class RMSProp(Formula):
    """As in DJL, only the centred form has momentum."""

    rho: float = 0.9
    eps: float = 1e-8
    momentum: float = 0.9
    centered: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        non_negative("rho", self.rho, below=1)
        non_negative("eps", self.eps)
        non_negative("momentum", self.momentum)

    @property
    def moments(self) -> int:
        return 3 if self.centered else 1

    def change(self, gradient: Any, moments: Sequence[Any], rate: Any) -> Any:
        squares = _averaged(moments[0], self.rho, gradient * gradient)
        if not self.centered:
            return gradient * rate / (squares + self.eps).sqrt()
        mean = _averaged(moments[1], self.rho, gradient)
        # Rounding can take the variance of a steady gradient below zero.
        step = gradient * rate / ((squares - mean * mean).relu() + self.eps).sqrt()
        return _decayed(moments[2], self.momentum, step)


class ClipsAfterDecay:
    """Marks an optimizer that follows DJL's MXNet engine. Only our MXNet engine heeds it."""


def named(name: str, clips_after_decay: bool = False, **settings: Any) -> Optimizer:
    """Make the optimizer of a Java trainer, whose rate comes with each step."""
    kind = globals()[name]
    made: Optimizer = (type(name, (kind, ClipsAfterDecay), {}) if clips_after_decay else kind)(
        0.0, **settings
    )
    return made


def _decayed(moment: Any, kept: float, term: Any) -> Any:
    moment *= kept
    moment += term
    return moment


def _averaged(moment: Any, kept: float, term: Any) -> Any:
    return _decayed(moment, kept, term * (1 - kept))


def moments_of(optimizer: object) -> int:
    """Say how many running averages one of ours keeps for each weight."""
    if isinstance(optimizer, SGD):
        return 1 if optimizer.momentum else 0
    if isinstance(optimizer, Formula):
        return optimizer.moments
    return 2 if isinstance(optimizer, Adam) else 0


def kind_of(optimizer: Optimizer) -> str:
    """Name what must agree for one optimizer to take over another's state."""
    if isinstance(optimizer, Formula):
        return ("centred " if optimizer.moments == 3 else "") + type(optimizer).__name__
    return type(optimizer).__name__ + (" with momentum" if moments_of(optimizer) == 1 else "")


def is_ours(kind: str) -> bool:
    return not kind.startswith(("PyTorch's ", "MXNet's "))


def require_engines_own(optimizer: object) -> None:
    if isinstance(optimizer, Optimizer):
        raise TrainBridgeError(
            "A scheduler needs an optimizer of the engine's own. Pass that too, or give ours a "
            "function from trainbridge.schedules as its lr."
        )


def rate_of(optimizer: Optimizer, update: int) -> float:
    rate = optimizer.lr(update) if callable(optimizer.lr) else optimizer.lr
    return non_negative(f"The learning rate of update {update}", rate)


def corrected_rate(adam: Adam, rate: float, updates: int, given: float | None) -> float:
    """Fold both bias corrections into the rate of a weight's ``updates``-th update."""
    if given is not None:
        return rate * given
    return rate * math.sqrt(1 - adam.beta2**updates) / (1 - adam.beta1**updates)
