"""The loop over steps. What it does next follows from its state, so it can start anywhere."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

from trainbridge.errors import DeviceError, GradientError, TrainBridgeError, WorkerError
from trainbridge.fitting.average import WeightAverage
from trainbridge.fitting.best import Best
from trainbridge.fitting.csv_log import CsvLog
from trainbridge.fitting.data_marks import is_read_whole
from trainbridge.fitting.display import Display
from trainbridge.fitting.feed import Feed
from trainbridge.fitting.interrupts import Interrupts
from trainbridge.fitting.listeners import Listener, Progress, overrides, require_result
from trainbridge.fitting.mlflow import MLflow
from trainbridge.fitting.passes import require_batches, run_pass
from trainbridge.fitting.plan import Plan
from trainbridge.fitting.profiler import Profiler
from trainbridge.fitting.programs import Programs
from trainbridge.fitting.replay import Batches
from trainbridge.fitting.run_checkpointer import RunCheckpointer
from trainbridge.fitting.run_memory import RunMemory
from trainbridge.fitting.run_state import RunState
from trainbridge.fitting.tensorboard import TensorBoard
from trainbridge.step.core import Core
from trainbridge.step.records import LaunchedStep, StepRequest
from trainbridge.values.batch import Batch
from trainbridge.values.totals import Stepped, Totals, add_up, values

_MOST_SKIPPED = 1000
_ONLY_RECORDING = Display, TensorBoard, CsvLog, MLflow, Profiler  # They may hear of a step late.


class Run:
    def __init__(
        self,
        trainer: object,
        core: Core,
        programs: Programs,
        plan: Plan,
        listeners: Sequence[Listener],
    ) -> None:
        self._programs, self._core, self._world = programs, core, core.world
        self._plan, self._listeners = plan, listeners
        self._interrupts = Interrupts(has_ranks=self._world.size > 1)
        resumable = plan.folder is not None
        self._feed = Feed(core, plan.train, programs, self._interrupts, resumable)
        self._progress = Progress(trainer, plan.epochs, self._feed.length, max_steps=plan.max_steps)
        self._progress._core = core
        averages = [each for each in listeners if isinstance(each, WeightAverage)]
        if len(averages) > 1:
            raise TrainBridgeError("Only one WeightAverage can be validated. Pass one.")
        self._average = averages[0] if averages else None
        loss = "train_loss" if plan.validation is None else "validate_loss"
        self._state = RunState(self._progress, Best(plan.monitor or loss, plan.maximize))
        self._require_scheduler_to_agree()
        self._checkpointer: RunCheckpointer | None = None
        self._editors = [each for each in listeners if overrides(each, "on_gradients")]
        self._is_first_step, self._skipped_in_a_row = True, 0
        self._unreported: tuple[LaunchedStep, int] | None = None  # With its number of batches.

    def go(self) -> list[dict[str, float]]:
        plan, progress = self._plan, self._progress
        with self._world.announcing(), ExitStack() as ending:
            if plan.folder is not None:
                run = self._core, self._programs, plan
                memory = RunMemory(*run, self._state, self._feed, self._listeners)
                self._checkpointer = RunCheckpointer(*run, memory, self._interrupts)
                ending.enter_context(self._checkpointer.holding(plan.folder))
            self._agree_on_listeners()
            for listener in self._listeners:
                listener.on_training_begin(progress)
                ending.callback(listener.on_training_end, progress)
            if self._checkpointer:
                self._checkpointer.begin(has_work=not self._is_over())
            self._train()
            self._merge_statistics()
            self._world.exchange("the end of a fit")  # So that all hear of a late failure.
        if plan.is_by_steps_alone and not (self._has_made_its_steps() or progress.stopped):
            self._core.notices.warn(
                f"The training data is a one-shot iterator, and ran out after {progress.steps} of "
                f"{plan.max_steps} steps. Pass data that can be gone over again, such as a list."
            )
        return progress.history

    def _agree_on_listeners(self) -> None:
        """Either kind changes what the ranks say in a step, even if only one rank has it."""
        users = [each for each in self._listeners if type(each) not in _ONLY_RECORDING]
        own = [bool(self._editors), any(overrides(each, "on_training_batch") for each in users)]
        ranks = self._world.exchange("the start of a fit", own)
        self._edits, self._is_watched = any(edits for edits, _ in ranks), any(map(any, ranks))

    def _is_over(self) -> bool:
        progress, epochs = self._progress, self._plan.epochs
        if progress.stopped_now or (epochs is not None and progress.epoch >= epochs):
            return True
        if self._has_made_its_steps(-1):  # A later fit of this program has gone further.
            return True
        return (progress.stopped or self._has_made_its_steps()) and not self._state.has_new_steps

    def _has_made_its_steps(self, more: int = 0) -> bool:
        most = self._plan.max_steps
        return most is not None and self._progress.steps + more >= most

    def _ends_a_stretch(self, more_steps: int = 0) -> bool:
        every, steps = self._plan.validate_every, self._progress.steps + more_steps
        is_due = every is not None and steps // every > self._state.steps_at_results // every
        return is_due or self._has_made_its_steps(more_steps)

    def _train(self) -> None:
        try:
            with self._world.announcing():
                while not self._is_over():
                    self._advance()
                self._report()
        except BaseException as error:
            self._wind_up(all_ranks_know=isinstance(error, Exception))
            raise

    def _wind_up(self, all_ranks_know: bool) -> None:
        """A step that is cut short must not join the next, and the one before it still counts."""
        core = self._core
        with core.turn(if_closed=True), suppress(DeviceError, WorkerError):
            if core.is_open:
                core.drop_pending_step()
                core.settle()
                if all_ranks_know:
                    self._report()

    def _advance(self) -> None:
        if self._ends_a_stretch():
            self._sum_up(all(self._world.exchange("a stretch's end", self._feed.is_used_up())))
            return
        with self._returnable():
            step = self._step()
        if step is not None:
            saves = self._is_save_due(step)
            if saves or self._ends_a_stretch(1) or not step.request.is_late:
                self._report()
                self._save(saves)
            return
        require_batches(self._progress.batch > 0, "training")
        if self._plan.validate_every is None or self._progress.epoch + 1 == self._plan.epochs:
            self._sum_up(ends_epoch=True)
        else:
            self._end_epoch()

    def _step(self) -> LaunchedStep | None:
        """A rank that has run out goes on stepping, with no rows, until all have."""
        core, feed, taken, has_rows = self._core, self._feed, self._feed.taken, False
        for left in reversed(range(self._plan.accumulate)):
            batch = feed.take()
            # Nothing is fetched in turn, since the data's own threads may call the trainer.
            with core.turn():
                if batch is not None:
                    program, accumulates = self._programs.training, self._plan.accumulate > 1
                    core.train(batch, program, not left, self._is_late(), accumulates)
                    has_rows = True
                # Where the host is to wait for the step, it has the next batch on its way first.
                waits = core.group.traits.is_async and not self._is_late()
                # Not before an update or a listener that could change it, though.
                is_fixed = is_read_whole(self._plan.train) and not self._is_watched
                looks_ahead = waits and (left or (is_fixed and not self._ends_a_stretch(1)))
                if feed.has_ended or not (left or looks_ahead):
                    return self._launch(has_rows, feed.taken - taken)
            if looks_ahead:
                feed.look_ahead()
        with core.turn():
            return self._launch(has_rows, feed.taken - taken)

    def _is_late(self) -> bool:
        return self._core.group.traits.decides_on_device and not self._is_watched

    def _launch(self, has_rows: bool, batches: int) -> LaunchedStep | None:
        self._report()  # The step before. The cards have this one's passes to go on with.
        request = StepRequest(
            self._programs.training.names,
            edit=self._edit if self._edits else None,
            allows_zeros=True,
            with_statistics=self._is_watched,
            is_late=not self._is_watched,
            signal=self._interrupts.pending,
            gaps_come_last=True,
        )
        step = self._core.launch_step(request)
        if has_rows and step is None:
            raise TrainBridgeError(
                "Another thread took or dropped the step that fit was in the middle of. Do not "
                "train or load beside a fit."
            )
        self._unreported = (step, max(batches, 1)) if step else None
        return step

    def _edit(self, gradients: dict[str, Any]) -> None:
        for listener in self._editors:
            listener.on_gradients(self._progress, gradients)

    def _report(self) -> None:
        """Read the results of the last step that was launched, and let the listeners hear them."""
        if self._unreported is None:
            return
        core, state, progress = self._core, self._state, self._progress
        step, batches = self._unreported
        try:
            with core.turn():
                stepped = core.record(step)
        finally:
            if step.judged is not None and core.unsettled is not step:
                self._unreported = None
        state.totals = add_up([state.totals, stepped.totals if stepped.updated else {}])
        state.attempts += 1
        progress.steps += stepped.updated
        progress.batch += batches
        progress.step, progress.results = stepped.result(), values(state.totals)
        for listener in self._listeners:
            listener.on_training_batch(progress)
        if advice := core.counters.host_bound.advice() or core.counters.batch_norm.advice():
            core.notices.warn(advice)
        self._require_an_end(stepped)
        if self._checkpointer and self._is_first_step:
            self._is_first_step = False
            self._checkpointer.check_states()

    def _is_save_due(self, step: LaunchedStep) -> bool:
        every, attempts = self._plan.checkpoint_every, self._state.attempts + 1
        signalled = step.signal if self._world.size > 1 else self._interrupts.pending
        return self._checkpointer is not None and bool(
            signalled or (every and attempts % every == 0)
        )

    def _save(self, is_due: bool) -> None:
        """A listener may have asked for a stop, or have been signalled, in the meantime."""
        is_signalled = self._world.size == 1 and self._interrupts.pending
        if self._checkpointer and (is_due or is_signalled or self._progress.stopped_now):
            self._checkpointer.save()

    def _require_scheduler_to_agree(self) -> None:
        best, group = self._state.best, self._core.group
        if group.traits.scheduler_maximizes not in (None, best.maximize):
            raise TrainBridgeError(
                f"{group.store.plain_state().scheduler_kind} and fit disagree on whether more of "
                f"{best.monitor} is better. Change the scheduler's mode, or pass fit the monitor "
                "that it is to watch."
            )

    def _require_an_end(self, stepped: Stepped) -> None:
        self._skipped_in_a_row = 0 if stepped.updated else self._skipped_in_a_row + 1
        if self._plan.max_steps is not None and self._skipped_in_a_row >= _MOST_SKIPPED:
            raise GradientError(
                f"The last {_MOST_SKIPPED} steps were all skipped, so max_steps may never be "
                "reached. Look for labels that are all padding, or for NaN in the data or weights."
            )

    def _sum_up(self, ends_epoch: bool) -> None:
        """Validate, add to the history, let the listeners hear of it, and save."""
        state, progress = self._state, self._progress
        self._core.check.require_learning()
        self._merge_statistics()
        results = self._results() if state.has_new_steps else None
        if ends_epoch:
            self._end_epoch()
        if results is not None:
            progress.history.append(results)
            state.attempts_at_results, state.steps_at_results = (
                state.attempts,
                progress.steps,
            )
            state.totals = {}
            if self._checkpointer:
                self._checkpointer.memory.note_results()
            for listener in self._listeners:
                listener.on_epoch(progress)
        # Judged only now, since a listener may add results of its own.
        monitor = state.best.monitor
        watched = None if results is None else results.get(monitor)
        if watched is not None:
            with self._core.turn():
                self._core.group.record_result(watched)
        if self._checkpointer:
            is_best = results is not None and state.best.is_bettered_by(results)
            self._checkpointer.save(best=is_best, as_best=self._as_validated)
        if results is not None and self._plan.monitor:
            require_result(progress, monitor)

    def _results(self) -> dict[str, float]:
        results = {f"train_{name}": value for name, value in values(self._state.totals).items()}
        if (validation := self._plan.validation) is None:
            return results
        with self._returnable(), self._as_validated():
            through: Callable[[Batches], Batches] = self._interrupts.during
            if self._checkpointer:
                through = self._checkpointer.memory.validation.watching(
                    through, not self._progress.history
                )
            read = self._programs.read
            found = run_pass(validation, "validation", self._world, self._evaluate, read, through)
        return results | {f"validate_{name}": value for name, value in found.items()}

    def _evaluate(self, batch: Batch | None) -> Totals:
        # Ranks finish the pass instead: they have no step here at which to agree on stopping.
        if self._checkpointer and self._interrupts.pending and self._world.size == 1:
            with self._average._lifted() if self._average else nullcontext():
                self._checkpointer.save()
        with self._core.turn():
            return self._core.evaluate(batch, self._programs.validation)

    def _as_validated(self) -> AbstractContextManager[None]:
        return self._average.applied() if self._average else nullcontext()

    def _end_epoch(self) -> None:
        self._feed.end_epoch()
        self._progress.epoch, self._progress.batch = self._progress.epoch + 1, 0

    def _returnable(self) -> AbstractContextManager[None]:
        return self._checkpointer.returnable() if self._checkpointer else nullcontext()

    def _merge_statistics(self) -> None:
        with self._core.turn():
            self._core.ranks.merge_statistics()
