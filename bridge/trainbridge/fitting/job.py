"""What the loops train and evaluate. They take a turn for each batch, so others get a word in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from trainbridge.engines.contract import Program, Scheduler
from trainbridge.errors import TrainBridgeError
from trainbridge.fitting.best import Best
from trainbridge.fitting.samplers import Samplers
from trainbridge.step.core import Core, GradientEditor
from trainbridge.values.batch import Batch
from trainbridge.values.scopes import NOTHING
from trainbridge.values.totals import Stepped, Totals


@dataclass(frozen=True)
class Job:
    core: Core
    training: Program
    validation: Program
    samplers: Samplers = field(default_factory=Samplers)

    def step(self) -> Stepped:
        with self.core.turn(), self._scheduling():
            return self.core.step(self.training)

    def step_of_fit(self, edit: GradientEditor | None, with_statistics: bool) -> Stepped | None:
        """The caller has the turn."""
        with self._scheduling():
            return self.core.step_if_any(
                self.training, edit=edit, patient=True, with_statistics=with_statistics
            )

    @contextmanager
    def whole_step(self) -> Iterator[None]:
        """A step that is cut short between its batches must not become a part of the next."""
        try:
            yield
        except BaseException:
            with self.core.turn(if_closed=True):
                if self.core.is_open:
                    self.core.drop_pending_step()
            raise

    def evaluate(self, batch: Batch | None) -> Totals:
        with self.core.turn():
            return self.core.evaluate(batch, self.validation)

    def after_result(self, value: float) -> None:
        with self.core.turn():
            if self._scheduler:
                self._scheduler.after_result(value)

    def require_scheduler_to_agree(self, best: Best) -> None:
        if self._scheduler and self._scheduler.maximizes not in (None, best.maximize):
            raise TrainBridgeError(
                f"{self._scheduler.kind} and fit disagree on whether more of {best.monitor} is "
                "better. Change the scheduler's mode, or pass fit the monitor that it is to watch."
            )

    @property
    def _scheduler(self) -> Scheduler | None:
        return self.core.group.store.scheduler

    def _scheduling(self) -> AbstractContextManager[None]:
        return self._following_updates(scheduler) if (scheduler := self._scheduler) else NOTHING

    @contextmanager
    def _following_updates(self, scheduler: Scheduler) -> Iterator[None]:
        """The schedule follows the updates: not a skipped step, but one that Ctrl-C came into."""
        steps = self.core.steps
        try:
            yield
        finally:
            if self.core.steps > steps:
                scheduler.after_update()
