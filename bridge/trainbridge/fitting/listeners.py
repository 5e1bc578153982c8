"""What hears how ``fit`` goes, on the thread that called it."""

import math
import warnings
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from trainbridge.errors import TrainBridgeError
from trainbridge.fitting.best import known_direction
from trainbridge.step.core import Core
from trainbridge.values.settings import non_negative, whole_number
from trainbridge.values.totals import StepResult


@dataclass
class Progress:
    """Where a run stands. A resumed run starts with the counts and the history that it had.

    Attributes:
        epochs: How many are asked for. None if ``max_steps`` alone ends the run.
        batches: In an epoch, if the data set knows.
        epoch: How many are finished.
        batch: How many of this epoch's are.
        step: The latest step's result.
        results: The loss and the metrics since the history's last entry.
        history: Each epoch's results, as ``fit`` returns them.
        steps: The updates of this run.
    """

    trainer: Any
    epochs: int | None
    batches: int | None
    epoch: int = 0
    batch: int = 0
    step: StepResult | None = None
    results: dict[str, float] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)
    stopped: bool = False
    _: KW_ONLY
    steps: int = 0
    max_steps: int | None = None
    stopped_now: bool = False
    # How many of the history's first entries are of other data, or of another loss.
    _unlike_results: int = field(default=0, init=False, repr=False)
    _core: Core = field(init=False, repr=False, compare=False)  # For our own listeners.

    def stop(self, *, now: bool = False) -> None:
        """End the run when the present epoch ends, or with ``validate_every`` the present stretch.

        ``now`` ends it after this step, with no validation, and a checkpoint to go on from.
        """
        self.stopped = True
        self.stopped_now |= now


class Listener:
    """Override what matters. A listener may call the trainer.

    If it has ``state_dict`` and ``load_state_dict``, a run's checkpoints hold its state. That is
    loaded after ``on_training_begin``.
    """

    def on_training_begin(self, progress: Progress) -> None:
        """Called before the first step, when any checkpoint has been loaded."""

    def on_gradients(self, progress: Progress, gradients: dict[str, Any]) -> None:
        """Read or edit in place the step's gradients, by name, before clipping and the update."""

    def on_training_batch(self, progress: Progress) -> None:
        """Called after each step."""

    def on_epoch(self, progress: Progress) -> None:
        """Called after validation, when an epoch's or a stretch's results end the history."""

    def on_training_end(self, progress: Progress) -> None:
        """Called however training ends."""


class EarlyStopping(Listener):
    """Stops when ``patience`` results have not bettered the best by more than ``min_improvement``.

    Without ``maximize``, less is better unless the result is a well-known metric such as accuracy.
    It judges from the history alone, so a resumed run stops where an unbroken one would.
    """

    def __init__(
        self,
        monitor: str = "validate_loss",
        patience: int = 3,
        *,
        min_improvement: float = 0.0,
        maximize: bool | None = None,
    ) -> None:
        maximize = bool(known_direction(monitor)) if maximize is None else maximize
        self._monitor = monitor
        self._patience = whole_number("patience", patience, least=1)
        self._min_improvement = non_negative("min_improvement", min_improvement)
        self._sign = -1 if maximize else 1
        if known_direction(monitor) == (not maximize):
            message = (
                f"EarlyStopping takes {'more' if maximize else 'less'} of {monitor} for better, so "
                f"it will stop a run that improves. Pass maximize={not maximize}."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._history: list[dict[str, float]] | None = None

    def on_epoch(self, progress: Progress) -> None:
        require_result(progress, self._monitor)
        if progress.history is not self._history:
            self._history, self._seen = progress.history, progress._unlike_results
            self._best, self._stalled = math.inf, 0
        for results in progress.history[self._seen :]:
            value = self._sign * results.get(self._monitor, math.nan)
            improved = value < self._best - self._min_improvement
            self._best, self._stalled = (value, 0) if improved else (self._best, self._stalled + 1)
        self._seen = len(progress.history)
        if self._stalled >= self._patience:
            progress.stop()


def keeps_state(owner: object) -> bool:
    return all(callable(getattr(owner, name, None)) for name in ("state_dict", "load_state_dict"))


def overrides(listener: object, method: str) -> bool:
    own = getattr(listener, method, None)
    return own is not None and getattr(own, "__func__", own) is not getattr(Listener, method)


def require_result(progress: Progress, name: str) -> float:
    if name not in progress.history[-1]:
        raise TrainBridgeError(
            f'There is no result "{name}" to watch. Pass validation data, or name one of '
            f"{', '.join(progress.history[-1])}."
        )
    return progress.history[-1][name]
