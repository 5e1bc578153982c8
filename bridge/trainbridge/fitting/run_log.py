"""What the listeners that log share: a fresh run hides no other, and a resumed one goes on."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from numbers import Real
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakKeyDictionary

from trainbridge.fitting.listeners import Listener, Progress
from trainbridge.values.settings import whole_number

_OUR_TAGS = ("loss", "rate", "gradient_norm")
# For each trainer and place, its run and its last step there, so that a further fit goes on.
_last_runs: WeakKeyDictionary[Any, dict[object, tuple[str, int]]] = WeakKeyDictionary()


def name_for_a_run() -> str:
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:6]}"


class Log(Protocol):
    run: str

    def close(self) -> None: ...


class Curves(Log, Protocol):
    def add(self, step: int, scalars: Mapping[str, float]) -> None: ...

    def flush(self) -> None: ...


Opened = TypeVar("Opened", bound=Log)


class RunLog(Listener, ABC, Generic[Opened]):
    """Rank 0 alone writes."""

    def __init__(self, place: object) -> None:
        self._place = type(self), place
        self._log: Opened | None = None
        self._run: str | None = None

    def state_dict(self) -> dict[str, str | None]:
        return {"run": self._log.run if self._log else self._run}

    def load_state_dict(self, state: Mapping[str, str | None]) -> None:
        self._run = state["run"]

    def on_training_begin(self, progress: Progress) -> None:
        self._first_step = progress.trainer.steps
        run, last_step = _last_runs.get(progress.trainer, {}).get(self._place, (None, 0))
        self._run = run if self._first_step >= last_step else None

    def on_training_batch(self, progress: Progress) -> None:
        self._opened(progress)

    def on_training_end(self, progress: Progress) -> None:
        if log := self._log:
            self._log, self._run = None, log.run
            runs = _last_runs.setdefault(progress.trainer, {})
            runs[self._place] = log.run, progress.trainer.steps
            log.close()

    @abstractmethod
    def _open(self, run: str | None, steps_so_far: int) -> Opened:
        """``run`` names the one to go on with, or is None for a new one."""

    def _opened(self, progress: Progress) -> Opened | None:
        """Not when training begins, since a resumed run's state is loaded only after that."""
        if self._log is None and progress.trainer.rank == 0:
            self._log = self._open(self._run, self._first_step)
        return self._log


class CurveLog(RunLog[Curves], ABC):
    def __init__(self, place: object, every: int) -> None:
        super().__init__(place)
        self._every = whole_number("every", every, least=1)

    def on_training_batch(self, progress: Progress) -> None:
        step, log = progress.step, self._opened(progress)
        if log and step and not step.skipped and progress.trainer.steps % self._every == 0:
            ours = zip(_OUR_TAGS, (step.loss, step.rate, step.gradient_norm), strict=True)
            scalars = {f"batch/{name}": value for name, value in ours}
            for name, value in step.metrics.items():
                scalars[f"batch_metrics/{name}" if name in _OUR_TAGS else f"batch/{name}"] = value
            log.add(progress.trainer.steps, scalars)

    def on_epoch(self, progress: Progress) -> None:
        if log := self._opened(progress):
            results = progress.history[-1].items()  # A listener may have added text.
            scalars = {f"epoch/{name}": float(x) for name, x in results if is_a_number(x)}
            log.add(progress.trainer.steps, scalars)
            log.flush()


def is_a_number(value: object) -> bool:
    is_a_scalar = getattr(value, "shape", None) == ()  # As NumPy's strings are too.
    return isinstance(value, Real) or (is_a_scalar and not isinstance(value, str))
