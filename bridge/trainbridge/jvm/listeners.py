"""Python's own listeners, hearing of a loop that Java runs."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

from trainbridge.fitting.average import WeightAverage
from trainbridge.fitting.csv_log import CsvLog
from trainbridge.fitting.listeners import Listener, Progress
from trainbridge.fitting.mlflow import MLflow
from trainbridge.fitting.profiler import Profiler
from trainbridge.fitting.run_log import RunLog
from trainbridge.step.core import Core
from trainbridge.values.totals import StepResult

_KINDS = {kind.__name__: kind for kind in (WeightAverage, CsvLog, MLflow, Profiler)}


class _FailedInJavaError(Exception):
    """Listeners tell how a fit has ended by the error that is under way."""


class _Trainer:
    """What listeners ask of a trainer. Java's outlasts its cores."""

    def __init__(self, core: Core) -> None:
        self.core = core

    @property
    def steps(self) -> int:
        return self.core.counters.steps

    @property
    def rank(self) -> int:
        return self.core.world.rank


class JavaListeners:
    """Those of one of Java's trainers. ``settings`` has each class's keyword arguments."""

    def __init__(self, engine: str, settings: Mapping[str, Mapping[str, Any]]) -> None:
        self._engine = engine
        self._all: list[Listener] = [_KINDS[kind](**own) for kind, own in settings.items()]
        self._logs = {type(x).__name__: x for x in self._all if isinstance(x, RunLog)}
        self._average = next((x for x in self._all if isinstance(x, WeightAverage)), None)
        self._progress = Progress(None, None, None)
        self._keys: Mapping[str, str] = {}  # The core's key for each of Java's names.
        self._lending: ExitStack | None = None  # While the model has the average.

    def follow(self, core: Core, keys: Mapping[str, str], replaced: Collection[str]) -> None:
        """Take on a core. The averages of weights that have been ``replaced`` begin again."""
        progress = self._progress
        if progress.trainer is None:
            progress.trainer, progress._core, self._keys = _Trainer(core), core, keys
            for listener in self._all:
                listener.on_training_begin(progress)
        elif core is not progress._core:
            self.take_average_back()
            kept = {name: x for name, x in self._averages().items() if name not in replaced}
            progress.trainer.core, progress._core, self._keys = core, core, keys
            self._average_from(kept)

    def note_step(self, step: StepResult) -> None:
        self.take_average_back()  # After a step, the model keeps what it has.
        self._progress.step = step
        for listener in self._all:
            listener.on_training_batch(self._progress)

    def note_epoch(self, results: dict[str, float]) -> None:
        self._progress.epoch += 1
        self._progress.history = [results]
        for listener in self._all:
            listener.on_epoch(self._progress)

    def lend_average(self) -> None:
        if self._lending is None:
            with ExitStack() as lending:
                lending.enter_context(self.with_average())
                self._lending = lending.pop_all()

    def take_average_back(self) -> None:
        lending, self._lending = self._lending, None
        if lending:
            lending.close()

    def with_average(self) -> AbstractContextManager[None]:
        return self._average.applied() if self._average else nullcontext()

    def with_own_weights(self) -> AbstractContextManager[None]:
        return self._average._lifted() if self._average and self._lending else nullcontext()

    def state(self) -> dict[str, Any]:
        return {
            "engine": self._engine,
            "averages": self._averages(),
            "epoch": self._progress.epoch,
            "logs": {kind: log.state_dict() for kind, log in self._logs.items()},
        }

    def restore(self, state: Mapping[str, Any] | None, resumes: bool) -> None:
        """Only a run that ``resumes`` goes on in its logs."""
        # The engines hold stacked recurrent layers in different orders.
        fits = state is not None and state["engine"] == self._engine
        if self._average and not (state and fits and state["averages"]):
            self._progress._core.notices.warn(
                f"The checkpoint has no average of the weights on {self._engine}, so that begins "
                "again."
            )
        self._average_from(state["averages"] if state and fits else {})
        for kind, log in self._logs.items():
            log.on_training_end(self._progress)
            log.on_training_begin(self._progress)
            if state and resumes and kind in state["logs"]:
                log.load_state_dict(state["logs"][kind])
        if state and resumes:
            self._progress.epoch = state["epoch"]

    def close(self, has_failed: bool = False) -> None:
        """The model keeps the weights that it has."""
        if self._average:
            self._average._keep()
        self.take_average_back()
        listeners, self._all, self._logs, self._average = self._all, [], {}, None
        with suppress(_FailedInJavaError), ExitStack() as ending:
            for listener in listeners if self._progress.trainer else ():
                ending.callback(listener.on_training_end, self._progress)
            if has_failed:
                raise _FailedInJavaError

    def _averages(self) -> dict[str, Any]:
        held = self._average.state_dict()["averages"] if self._average else {}
        return {name: held[key] for name, key in self._keys.items() if key in held}

    def _average_from(self, by_name: Mapping[str, Any]) -> None:
        if self._average:
            self._average.on_training_begin(self._progress)
            held = {key: by_name[name] for name, key in self._keys.items() if name in by_name}
            self._average.load_state_dict({"averages": held})
