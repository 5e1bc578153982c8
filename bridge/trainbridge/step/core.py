"""The step: split, run, join, reduce, check, update. Python, Java, ``fit`` and ranks all use it."""

import math
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import NamedTuple, TypeVar

import numpy as np

from trainbridge.engines.contract import Engine, Pass, Peers, Program, Reading, Replica, Update
from trainbridge.engines.operations import Tensor
from trainbridge.errors import DeviceError, GradientError, TrainBridgeError
from trainbridge.optimizers import Optimizer, rate_of
from trainbridge.ranks.world import World, known_to_all
from trainbridge.step.agreement import Agreed, Agreement
from trainbridge.step.check import GradientCheck, Judged, LossScale, Verdict
from trainbridge.step.first_weights import FirstWeights
from trainbridge.step.options import Options
from trainbridge.step.pace import Pace
from trainbridge.step.peers import Circle
from trainbridge.step.splitter import Splitter, joined_outputs
from trainbridge.step.workers import Meeting, Workers
from trainbridge.values.batch import Batch
from trainbridge.values.scopes import NOTHING
from trainbridge.values.timings import Timings
from trainbridge.values.totals import Stepped, Total, Totals, add_up, from_plain, to_plain
from trainbridge.values.trees import Array, Tree

Result = TypeVar("Result")
# Reads or edits, in place, the whole batch's gradients by name.
GradientEditor = Callable[[dict[str, Tensor]], None]


@dataclass
class _Pending:
    rows: int = 0
    passes: int = 0
    divisor: float | None = None
    launching: float = 0.0  # Seconds.


class _Reduced(NamedTuple):
    readings: Sequence[Reading]
    totals: Totals
    judged: Judged
    is_final: bool  # Whether the update may follow at once.
    at: float  # The time.

    @property
    def loss(self) -> Total:
        return self.totals["loss"]


class Core:
    """Callers hold ``turn`` around each call, or around several that belong together."""

    def __init__(self, engine: Engine, options: Options, world: World) -> None:
        self.world = world
        self.devices = options.devices
        self.steps = self.skipped_steps = 0
        self.timings = Timings([0.0] * len(self.devices))
        # With ranks, the weight of the last step, which all know before they have met.
        self.common_divisor = 1.0
        # What a caller with a schedule of its own adds to each update. The rate is not read.
        self.terms = Update(0.0, 1.0)
        self._operations = engine.operations
        self._pending = _Pending()
        self._passes_last_step = 1
        self._failed_here = False
        self._turn = threading.RLock()
        self._workers = Workers(self.devices, engine.keeps_threads)
        self._stop_workers = weakref.finalize(self, self._workers.close)
        try:
            with world.announcing():
                self._start(engine, options)
        except BaseException:
            self._stop_workers()
            raise

    @property
    def is_open(self) -> bool:
        return self._stop_workers.alive

    @contextmanager
    def turn(self, *, if_closed: bool = False) -> Iterator[None]:
        if self._workers.includes_this_thread():
            raise TrainBridgeError(
                "The trainer was called from inside its own model, loss or metric, and would "
                "wait for itself. Make the call between batches."
            )
        with self._turn:
            if not (if_closed or self.is_open):
                raise TrainBridgeError(
                    "This trainer is closed. Its model holds the weights; make a new trainer "
                    "from it."
                )
            yield

    def train(self, batch: Batch, program: Program, last: bool | None = None) -> None:
        """Add a batch's gradients to the pending step. ``last`` hints that the step comes next."""
        pending = self._pending
        if last is None:
            last = pending.passes + 1 == self._passes_last_step
        try:
            with self.failing_together(), self.group.in_use(training=True):
                self._first_weights.take(batch)
                shards, plan = self._plan(batch, program, training=True, last=last)
                for index, task in self.group.begin_pass(shards, plan).items():
                    self._workers.run([task], first=index)
                divisors, seconds = zip(*self._run(_timed_training, shards, plan), strict=True)
        except BaseException:
            self.drop_pending_step()
            raise
        # Counted only after the join, so a pending row is one whose backward pass finished.
        pending.rows += batch.rows
        pending.passes += 1
        pending.divisor = divisors[0]
        pending.launching += max(seconds)
        for index, spent in enumerate(seconds):
            self.timings.compute[index] += spent
        self.notices.give()

    def step(
        self, program: Program, *, edit: GradientEditor | None = None, patient: bool = False
    ) -> Stepped:
        if self._failed_here:  # The other ranks were told of that in their own step.
            self._failed_here = False
            raise GradientError("This step was dropped on every rank, because its batch failed.")
        if (stepped := self.step_if_any(program, edit=edit, patient=patient)) is None:
            raise GradientError(
                "step() found no finished backward pass. Train on a batch first; "
                "a step or a failed batch leaves nothing pending."
            )
        return stepped

    def step_if_any(
        self,
        program: Program,
        *,
        edit: GradientEditor | None = None,
        patient: bool = False,
        with_statistics: bool = True,
    ) -> Stepped | None:
        """Reduce, check and update, unless no rank has any rows.

        A ``patient`` loop has more batches to come, so one that teaches nothing is no error. A loop
        that calls ``merge_statistics`` before anyone reads them can do without ``with_statistics``.
        """
        number, began, self._failed_here = self.steps + 1, perf_counter(), False
        if not self._pending.rows and self.world.size == 1:
            return None
        try:
            with self.world.announcing(), self.group.in_use():
                rate = self._rate_of(number)
                agreed = self._finish_sums(program, with_statistics)
                if not agreed.rows:
                    return None
                # A loss that reaches no weight at all will not do better on the next batch.
                patient = patient and bool(self.check.seen_non_zero or agreed.reached.any())
                reduced = self._reduce_and_update(agreed, rate, edit, patient)
            self._count(reduced, began)
            self.check.conclude(reduced.judged, reduced.loss, patient)
        except BaseException as error:
            if isinstance(error, GradientError):
                known_to_all(error)  # All the ranks have reached one verdict.
            self.drop_pending_step()
            raise
        if self.steps < number:
            self.skipped_steps += 1
            self.drop_pending_step()
        self._pending = _Pending()
        self.notices.give()
        return Stepped(reduced.totals, agreed.rows, self.steps == number, rate, reduced.judged.norm)

    def drop_pending_step(self) -> None:
        self._pending = _Pending()
        with suppress(DeviceError):  # A ruined card has been reported, and holds nothing to keep.
            self._on_each(lambda replica: replica.discard())

    def pending_totals(self) -> Totals:
        """Read the pending step's totals early, at the price of one more read-back."""
        return add_up(self._on_each(lambda replica: replica.pending_totals()))

    @property
    def has_pending_step(self) -> bool:
        return self._pending.rows > 0

    @property
    def backward_scale(self) -> float:
        """What the pending step's backward passes have multiplied their summed losses by."""
        return self._loss_scale() / (self._divisor() or 1.0)

    def take_gradients(self, program: Program) -> tuple[dict[str, Array], Total]:
        """End the pending step without an update, and return its gradients and its loss.

        The batch statistics stay as its passes left them. Every rank must call it.
        """
        try:
            with self.world.announcing(), self.group.in_use():
                agreed = self._finish_sums(program, with_statistics=True)
                readings = self._on_each(lambda replica: replica.reduce())
                loss = (agreed.totals or add_up(reading.totals for reading in readings))["loss"]
                show = partial(self.group.show_gradients, loss.scale / self.backward_scale)
                shown, to_numpy = self.on_first(show).items(), self._operations.to_numpy
                gradients = self.on_first(lambda: {name: to_numpy(g).copy() for name, g in shown})
                statistics = self.group.statistics
                moved = self.on_first(statistics.flat) if statistics else None
        finally:
            self.drop_pending_step()
        if statistics and moved is not None:
            self.on_model(partial(statistics.assign, moved))
        return gradients, loss

    def compute(self, batch: Batch, program: Program, training: bool) -> None:
        """Run a program that keeps its own results, with no backward pass, on this rank alone."""
        with self.group.in_use(training=training):
            self._run(lambda replica: replica.evaluate, *self._plan(batch, program, training))
        self.notices.give()

    def evaluate(self, batch: Batch | None, program: Program) -> Totals:
        """None is the batch of a rank that has run out. No totals mean that all have."""
        own: Totals = {}
        with self.world.announcing(), self.group.in_use(training=False):
            self._first_weights.take(batch)
            self.merge_statistics()
            if batch is not None:
                shards, plan = self._plan(batch, program, training=False)
                own = add_up(self._run(lambda replica: replica.evaluate, shards, plan))
        if self.world.size > 1:
            own = add_up(map(from_plain, self.world.exchange("an evaluation", to_plain(own))))
        self.notices.give()
        return own

    def predict(self, batch: Batch, program: Program, *, whole: bool = False) -> Tree:
        """Outputs that cannot be joined exactly come from one device, as do ``whole`` ones."""
        with self.group.in_use(training=False):
            self.prepare(batch)
            shards, findings = self._splitter.split_to_predict(batch, program, whole)
            plan = Pass(program, batch, False, findings, self.notices, meets=False)
            outputs = self._run(lambda replica: replica.predict, shards, plan)
            if len(shards) > 1:
                if (joined := joined_outputs(outputs, shards, findings)) is not None:
                    return joined
                outputs = self._run(lambda replica: replica.predict, [batch], plan)
            return outputs[0]

    def upload(self, batch: Batch) -> None:
        """Start to bring the next training batch to the devices, while they are still busy."""
        self._splitter.upload(batch)

    def prepare(self, batch: Batch | None) -> None:
        if not self.group.is_ready():
            describe = None if batch is None else lambda _: batch.describe()
            self._workers.run([partial(self.group.prepare, batch)], describe)

    def merge_statistics(self) -> None:
        """Every rank must call it. It costs nothing if the last step brought the statistics."""
        if self.world.size > 1:
            self.on_first(self._agreement.merge_statistics)

    def relay_signal(self, number: int) -> int:
        """Have the next step tell all ranks of a signal, or 0. Return what the last told them."""
        self._agreement.own_signal = number
        return self._agreement.any_signal

    def own_rows(self, rows: int) -> slice:
        """Return this rank's part of a training batch that all have."""
        return self.world.own_rows(rows, self.group.least_training_rows)

    def on_first(self, task: Callable[[], Result]) -> Result:
        return self._workers.run([task])[0]

    def on_model(self, task: Callable[[], Result]) -> Result:
        """Read or write the model, after all that the caller and the devices have done to it."""
        with self.group.in_use():
            return self.on_first(task)

    def failing_together(self) -> AbstractContextManager[None]:
        """Have a failure in this block drop the step on every rank, if there are others."""
        return NOTHING if self.world.size == 1 else self._announcing_batch()

    def close(self) -> None:
        """Wait for a call in progress, drop any pending step, and stop the threads."""
        with self.turn(if_closed=True):
            if not self.is_open:
                return
            try:
                self.drop_pending_step()
                self.on_model(self.group.close)
            except DeviceError as error:
                warnings.warn(f"The model was left on its card. {error}", RuntimeWarning, 3)
            finally:
                self._stop_workers()
                del self.group, self._splitter, self._agreement, self._first_weights

    @contextmanager
    def _announcing_batch(self) -> Iterator[None]:
        try:
            with self.world.announcing():
                yield
        except Exception:
            self._failed_here = True
            self.drop_pending_step()
            raise
        self._failed_here = False

    def _start(self, engine: Engine, options: Options) -> None:
        # All the ranks shuffle alike, and each replica of each has a random stream of its own.
        seed = engine.entropy() if options.seed is None else options.seed
        common = self.world.from_first("the seed", lambda: np.random.SeedSequence(seed).entropy)
        self.shuffling = np.random.default_rng(np.random.SeedSequence(common, spawn_key=[0]))
        setup = options.setup(self.world, common)
        self.notices = setup.notices
        scale = LossScale() if setup.precision == "fp16" else None
        self.check = GradientCheck(
            options.strict_gradients,
            options.skip_non_finite,
            options.clip_norm,
            scale,
            self.notices,
        )
        self.group = engine.group(setup)
        self.pace = Pace(setup)
        self._splitter = Splitter(setup, self.group, self._workers)
        self._agreement = Agreement(self.world, self.group)
        self._on_each(lambda replica: replica.start())
        self.on_model(self.group.open)
        self._first_weights = FirstWeights(setup, self.group, self._workers)
        self.notices.give()

    def _plan(
        self, batch: Batch, program: Program, training: bool, last: bool = False
    ) -> tuple[list[Batch], Pass]:
        self.prepare(batch)
        shards, findings = self._splitter.split(batch, program, training)
        has_company = len(shards) > 1 or self.world.size > 1
        meets = has_company and (program.needs_peers or (training and self.group.synchronises))
        scaling = self._divisor(), self._loss_scale()
        return shards, Pass(program, batch, training, findings, self.notices, meets, last, *scaling)

    def _run(
        self,
        method: Callable[[Replica], Callable[[Batch, Pass, Peers], Result]],
        shards: Sequence[Batch],
        plan: Pass,
    ) -> list[Result]:
        """Run a pass, with each shard on its own device's thread, and join them all."""
        circle = Circle(len(shards), self.world)
        tasks = [
            partial(circle.run, index, partial(method(replica), shard, plan))
            for index, (replica, shard) in enumerate(zip(self.group.replicas, shards, strict=False))
        ]
        results = self._workers.run(tasks, context=lambda index: shards[index].describe())
        if self.group.needs_merging(plan.training):
            self.on_first(partial(self.group.merge, [shard.rows for shard in shards]))
        return results

    def _finish_sums(self, program: Program, with_statistics: bool) -> Agreed:
        """End all the summing of buckets, in this process and between the ranks."""
        self._first_weights.take(None)
        if not self.group.is_ready(for_step=True):
            self.on_first(partial(self.group.prepare, None))
        pending, reducer = self._pending, self.group.reducer
        if self.world.size > 1:
            own = pending.rows, pending.passes, self.steps, self.pending_totals()
            sum_step = self._agreement.sum_step
            return self.on_first(partial(sum_step, *own, program.names, with_statistics))
        reached = reducer.reached()
        if reducer.has_work:
            self.on_first(partial(reducer.finish, reached))
        return Agreed(pending.rows, {}, reached)

    def _reduce_and_update(
        self, agreed: Agreed, rate: float, edit: GradientEditor | None, patient: bool
    ) -> _Reduced:
        replicas, number, terms = self.group.replicas, self.steps + 1, self.terms
        unit = (self._divisor() or 1.0) / self._loss_scale()
        edits = edit is not None or self.group.has_gradient_hooks
        # Ranks may round a norm differently, which matters only if it scales the update.
        shares_norm = self.world.size > 1 and (edits or self.check.clip_norm is not None)

        def judge(readings: Sequence[Reading]) -> _Reduced:
            totals = agreed.totals or add_up([reading.totals for reading in readings])
            loss = totals["loss"]
            judged = self.check.judge(_magnitude(readings), unit * loss.scale, loss, patient)
            is_final = not (edits or shares_norm) and _weights_agree(readings)
            return _Reduced(readings, totals, judged, is_final, perf_counter())

        def update(judged: Judged, replica: Replica) -> None:
            if judged.verdict is Verdict.UPDATE:
                replica.update(Update(rate, judged.scale * terms.scale, *terms[2:]))
                # Noted on a worker, so that the count stays true if the caller is interrupted.
                if replica is replicas[0]:
                    self.steps = number

        def reduce(index: int) -> _Reduced | None:
            reduced = meeting.attend(index, replicas[index].reduce)
            if reduced and reduced.is_final:
                update(reduced.judged, replicas[index])
            return reduced

        meeting = Meeting(len(replicas), judge)
        reduced = self._workers.run([partial(reduce, index) for index in range(len(replicas))])[0]
        assert reduced is not None  # Else a worker has failed, and that has been raised.
        if self.steps == number:
            return reduced

        # The step has a reason to stop between the sum and the update.
        magnitude, scale = _magnitude(reduced.readings), unit * reduced.loss.scale
        if not _weights_agree(reduced.readings):
            self.on_model(self.group.follow_unseen_edit)
        if edits and reduced.judged.verdict is not Verdict.SKIP:
            magnitude, scale = self._edit_gradients(edit, scale), 1.0
        # A rank that failed while summing has sent NaN, and says why at this meeting.
        if shares_norm or (self.world.size > 1 and not math.isfinite(magnitude)):
            magnitude = float(self.world.gather("a check", np.array([magnitude]))[0][0])
        judged = self.check.judge(magnitude, scale, reduced.loss, patient)
        self._on_each(partial(update, judged))
        return reduced._replace(judged=judged)

    def _edit_gradients(self, edit: GradientEditor | None, scale: float) -> float:
        gradients = self.on_model(partial(self.group.show_gradients, scale))
        try:
            if edit is not None:
                edit(gradients)
        finally:
            self.on_model(self.group.take_gradients)
        return _magnitude(self._on_each(lambda replica: replica.reduce()))

    def _count(self, reduced: _Reduced, began: float) -> None:
        waits = [reading.waited for reading in reduced.readings]
        for index, seconds in enumerate(waits):
            self.timings.compute[index] += seconds
        self.timings.steps += 1
        self.timings.reduce += reduced.at - began - max(waits)
        self.timings.update += perf_counter() - reduced.at
        self.pace.note(self._pending.launching, max(waits))
        self._passes_last_step = self._pending.passes or self._passes_last_step
        if (weight := reduced.loss.weight) and math.isfinite(weight):
            self.common_divisor = abs(weight)

    def _rate_of(self, number: int) -> float:
        optimizer = self.group.optimizer
        return (
            rate_of(optimizer, number)
            if isinstance(optimizer, Optimizer)
            else self.group.native_rate()
        )

    def _divisor(self) -> float | None:
        return self.common_divisor if self.world.size > 1 else self._pending.divisor

    def _loss_scale(self) -> float:
        return self.check.loss_scale.value if self.check.loss_scale else 1.0

    def _on_each(self, action: Callable[[Replica], Result]) -> list[Result]:
        return self._workers.run([partial(action, replica) for replica in self.group.replicas])


def _timed_training(replica: Replica) -> Callable[[Batch, Pass, Peers], tuple[float, float]]:
    def train(shard: Batch, plan: Pass, peers: Peers) -> tuple[float, float]:
        began = perf_counter()
        return replica.forward_backward(shard, plan, peers), perf_counter() - began

    return train


def _magnitude(readings: Sequence[Reading]) -> float:
    return math.hypot(*[reading.magnitude for reading in readings])


def _weights_agree(readings: Sequence[Reading]) -> bool:
    return len({r.weights_mark for r in readings if r.weights_mark is not None}) < 2
