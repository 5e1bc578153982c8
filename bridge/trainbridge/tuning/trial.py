"""What an objective is given, and what a search returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from trainbridge.errors import TrainBridgeError
from trainbridge.fitting.best import known_direction
from trainbridge.fitting.listeners import Listener, Progress, require_result
from trainbridge.values.batch import on_host
from trainbridge.values.settings import whole_number


class Pruned(BaseException):
    """Not an Exception, so that an objective's own handlers let it pass."""


@dataclass(frozen=True)
class Trial:
    """What an objective is given: values to try, devices, and a folder and a seed of its own."""

    number: int
    params: dict[str, Any]
    devices: list[str]
    dir: Path
    seed: int
    _should_prune: Callable[[float, int, bool | None], bool] = field(repr=False)

    def report(self, value: object, step: int) -> None:
        """Tell the search how the trial is doing. If it is to be pruned, this does not return."""
        self._report(value, step, None)

    def _report(self, value: object, step: int, maximize: bool | None) -> None:
        if self._should_prune(plain_number(value), whole_number("step", step, least=0), maximize):
            raise Pruned


class ReportToTrial(Listener):
    """Reports one of each epoch's results, so that a poor trial can be pruned.

    ``maximize`` says whether more of it is better. By default a loss or a well-known metric goes
    its own way, and any other result the search's.
    """

    def __init__(
        self, trial: Trial, monitor: str = "validate_loss", *, maximize: bool | None = None
    ) -> None:
        self._trial = trial
        self._monitor = monitor
        self._maximize = known_direction(monitor) if maximize is None else bool(maximize)

    def on_epoch(self, progress: Progress) -> None:
        value = require_result(progress, self._monitor)
        self._trial._report(value, len(progress.history), self._maximize)


@dataclass(frozen=True)
class TrialResult:
    """A pruned trial's value is the last that it reported, and a failed one's is NaN."""

    number: int
    params: dict[str, Any]
    value: float
    state: Literal["complete", "pruned", "failed"]
    dir: Path  # Its output is in trial.log there.
    cause: str | None  # Why it failed.


@dataclass(frozen=True)
class SearchResult:
    """Every trial's result, and Optuna's study."""

    trials: list[TrialResult]
    study: Any

    @property
    def best(self) -> TrialResult:
        """The best of the complete trials."""
        complete = [trial for trial in self.trials if trial.state == "complete"]
        if not complete:
            last = self.trials[-1]
            raise TrainBridgeError(
                f"No trial is complete. The last was {last.state}: {last.cause}. "
                f"See trial.log in {last.dir}."
            )
        choose = max if self.study.direction.name == "MAXIMIZE" else min
        return choose(complete, key=lambda trial: trial.value)


def plain_number(value: Any) -> float:
    if hasattr(value, "requires_grad"):
        value = on_host(value.detach().cpu())
    array = np.asarray(value.asnumpy() if hasattr(value, "asnumpy") else value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise TrainBridgeError(f"A trial gave {value!r:.80} as its value. Give one number.")
    return float(array.item())
