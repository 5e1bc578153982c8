"""Adding batches' gradients to the pending step."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from trainbridge.audit.term_rules import number
from trainbridge.engines.contract.engine import Engine
from trainbridge.engines.contract.program import Pass, Program
from trainbridge.engines.contract.step import Purpose, Replica
from trainbridge.engines.contract.terms import Weighing
from trainbridge.errors import DeviceError
from trainbridge.ranks.world import World
from trainbridge.scoring import steady_weights
from trainbridge.scoring.recount import recounts_of
from trainbridge.step.inference import InferencePasses
from trainbridge.step.options import Options
from trainbridge.step.passes import Result
from trainbridge.step.records import FailedPass, LaunchedStep, PendingStep
from trainbridge.values.batch import Batch
from trainbridge.values.scopes import NOTHING
from trainbridge.values.totals import Totals, add_up


class TrainingPasses(InferencePasses):
    def __init__(
        self, engine: Engine, options: Options, world: World, objective: Program | None = None
    ) -> None:
        """``objective`` is what a rank with no rows runs in its step, if it has to run anything."""
        super().__init__(engine, options, world)
        self._objective = objective
        self.check = options.gradient_check(self.notices)
        self.pending, self.weighing = PendingStep(), Weighing()
        self.unsettled: LaunchedStep | None = None
        self._failed_here = False

    def train(
        self,
        batch: Batch,
        program: Program,
        is_last: bool | None = None,
        is_late: bool = False,
        accumulates: bool = False,
    ) -> None:
        """Run forward and backward on each device. The first two flags are ``Pass``'s hints.

        If the caller ``accumulates``, a batch that cannot be split waits to run beside the next.
        """
        if is_last is None:
            is_last = self.pending.passes + 1 == self.counters.passes_a_step
        if not self.pending.rows:
            steady_weights.begin_step(self.weighing)
        with self._adding(batch):
            self._first_weights.take(batch)
            self.group.sync(batch, Purpose.TRAINING)
            self._add(batch, program, is_last, is_late, accumulates)
            self._recount()
        self.notices.give()

    def drop_pending_step(self) -> None:
        self.pending = PendingStep()
        self._missed[True].clear()
        with suppress(DeviceError), self.using():  # A lost card holds nothing to keep.
            self._on_each(lambda replica: replica.discard())

    def pending_totals(self) -> Totals:
        """Read the pending step's totals early, at the price of one more wait."""
        return add_up(self._on_each(lambda replica: replica.pending_totals()))

    @property
    def backward_scale(self) -> float:
        """What the pending step's backward passes have multiplied their summed losses by."""
        return self.check.scale / (self._divisor() or 1.0)

    def failing_together(self) -> AbstractContextManager[None]:
        """Have a failure in this block drop the step on every rank, if there are others."""
        return NOTHING if self.world.size == 1 else self._announcing_batch()

    def _add(
        self, batch: Batch, program: Program, is_last: bool, is_late: bool, accumulates: bool
    ) -> None:
        pending, cut = self.pending, self._cut(batch, program, training=True)
        if accumulates and self._splitter.goes_side_by_side(cut):
            # The data may refill its arrays for the next batch.
            pending.waiting.append((deepcopy(batch), program, cut))
            weighing = self.weighing  # Batches cannot set it side by side.
            goes_first = program.has_own_loss and weighing.is_in_use and weighing.is_empty
            if is_last or goes_first or len(pending.waiting) == len(self.devices):
                self._train_waiting(is_last, is_late)
        else:
            self._train_waiting(False, is_late)
            hints = self._hints(is_last, is_late)
            self._pass(batch, program, cut, True, self._forward_backward, **hints)

    def _forward_backward(self, shards: Sequence[Batch], plan: Pass) -> None:
        group, pending = self.group, self.pending
        is_one_batch = plan.is_split or len(shards) == 1
        plans = [plan if is_one_batch else replace(plan, batch=shard) for shard in shards]
        each = zip(group.replicas, shards, plans, group.prepare_pass(shards, plan), strict=False)
        ended: dict[int, float] = {}  # Each shard's divisor, once its backward pass has.

        def train(index: int, replica: Replica, *arguments: Any) -> float:
            ended[index], seconds = timed(replica.train, *arguments)
            return seconds

        tasks = [partial(train, index, *own) for index, own in enumerate(each)]
        try:
            seconds = self._run_pass(tasks, shards, plan)
        except DeviceError as error:
            raise FailedPass(shards, plan, ended).noted_on(error) from error.__cause__
        # Counted only after the join, so a pending row is one whose backward pass finished.
        pending.rows += sum(shard.rows for shard in shards)
        pending.passes += 1 if is_one_batch else len(shards)
        pending.divisor = ended[0]
        pending.launching += self.counters.time_pass(seconds)
        pending.way = plan.is_split, plan.findings.loss_on_shards, plan.traits.needs_peers
        pending.way += (bool(plan.findings.loss and plan.findings.loss.is_sum),)
        if plan.program.has_own_loss:
            self._follow_weights(shards, plan)

    def _follow_weights(self, shards: Sequence[Batch], plan: Pass) -> None:
        known, pending, was_mixed = self.weighing, self.pending, self.weighing.is_mixed
        steady_weights.learn_from(plan, known)
        # The data may refill its arrays for the next batch.
        pending.recounts += (x._replace(batch=deepcopy(x.batch)) for x in recounts_of(shards, plan))
        if self.setup.always_splits:
            return
        if known.is_mixed and not was_mixed:
            self.pending_totals()  # That waits for the cards, so their counts can be read.
            steady_weights.require_counts_to_fit_rows(known, partial(number, self.operations))
        has_several = pending.passes > 1 or (self.world.size > 1 and not plan.batch.has_rows)
        if has_several:
            steady_weights.require_a_sum_to_stay_one(known)
            if known.is_mixed or not plan.batch.has_rows:
                pending.unit = zlib.crc32(steady_weights.unit_of(known).encode())

    def _recount(self) -> None:
        """A step's only batch is divided by its own count, whether or not that was raised."""
        pending = self.pending
        if pending.passes > 1 and steady_weights.goes_by_counts(self.weighing):
            pending.settled += map(self._weight_audits.settle, pending.recounts)
            pending.recounts.clear()

    def _train_waiting(self, is_last: bool, is_late: bool) -> None:
        """Run whole batches side by side, one on each device."""
        waiting, self.pending.waiting = self.pending.waiting, []
        if not waiting:
            return
        batch, program, cut = waiting[0]
        hints = self._hints(is_last, is_late)
        hints["divisor"] = hints["divisor"] or float(batch.rows)  # All must have the same.
        cut = cut._replace(shards=[each[0] for each in waiting], cause=None)
        self._pass(batch, program, cut, True, self._forward_backward, **hints)

    def _hints(self, is_last: bool, is_late: bool) -> dict[str, Any]:
        is_on_device = self.unsettled and self.check.loss_scale
        return {
            "weighing": self.weighing,
            "adds_gradients": True,
            "follows_others": self.pending.rows > 0,
            "is_last": is_last,
            "is_late": is_late,
            "divisor": self._divisor(),
            "loss_scale": None if is_on_device else self.check.scale,
        }

    def _divisor(self) -> float | None:
        """Ranks have not yet heard of each other's rows, so they go by an earlier step's."""
        if self.pending.divisor is None and self.world.size > 1:
            self.pending.divisor = self.counters.common_divisor
        return self.pending.divisor

    @contextmanager
    def _adding(self, batch: Batch | None) -> Iterator[None]:
        try:
            with self.failing_together(), self.using(batch, training=True):
                yield
        except BaseException:
            self.drop_pending_step()
            raise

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


def timed(function: Callable[..., Result], *arguments: object) -> tuple[Result, float]:
    began = perf_counter()
    return function(*arguments), perf_counter() - began
