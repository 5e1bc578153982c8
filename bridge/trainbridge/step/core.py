"""The step. Python, Java, ``fit`` and ranks all use it.

``train`` has added batches' gradients to the pending step. Five calls then end it, in this order:
``finish_reduction``, ``measure``, ``decide``, ``apply`` and ``record``.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter

from trainbridge.engines.contract.checkpoint import Restore
from trainbridge.engines.contract.program import Peers
from trainbridge.engines.contract.step import Decision, Measurement, Purpose, Update
from trainbridge.errors import DeviceError, GradientError
from trainbridge.scoring.recount import at_their_floors, with_true_weights
from trainbridge.scoring.steady_weights import goes_by_counts, way_in_use
from trainbridge.step.gradient_check import Verdict
from trainbridge.step.missed_passes import Attendance
from trainbridge.step.out_of_memory import PassesThatFit
from trainbridge.step.rank_sync import Agreed
from trainbridge.step.records import LaunchedStep, PendingStep, StepRequest
from trainbridge.step.training import timed
from trainbridge.values.totals import SUMMED, Stepped, Total, Totals, add_up, as_one_batch
from trainbridge.values.trees import Array


class Core(PassesThatFit):
    def step(self, request: StepRequest) -> Stepped:
        if self._failed_here:  # The other ranks were told of that in their own step.
            self._failed_here = False
            raise GradientError("This step was dropped on every rank, because its batch failed.")
        if (launched := self.launch_step(request)) is None:
            raise GradientError(
                "step() found no finished backward pass. Train on a batch first; "
                "a step or a failed batch leaves nothing pending."
            )
        return self.record(launched)

    def launch_step(self, request: StepRequest) -> LaunchedStep | None:
        """Make the first four calls, unless no rank has rows. A late step waits for no card."""
        if self.pending.waiting:
            with self._adding(None):
                self._train_waiting(True, request.is_late and self.group.traits.decides_on_device)
                self._recount()
        began, self._failed_here = perf_counter(), False
        if not self.pending.rows and self.world.size == 1:
            return None
        try:
            with self.world.announcing(), self.using():
                self.settle()
                update = request.update or Update(self.group.learning_rate(self.counters.steps + 1))
                request, agreed = self._finish_reduction(request)
                if not agreed.rows:
                    self.drop_pending_step()
                    return None
                rule = self.check.rule(self._divisor() or 1.0, request.allows_zeros)
                of_all = agreed.rows, agreed.signal, agreed.totals, way_in_use(self.weighing)
                waits = [0.0] * len(self.devices)
                step = LaunchedStep(request, update, rule, self.pending, *of_all, waits, began)
                if request.edit is not None:
                    self._edit_gradients(step)
                self._on_all(self._measure_decide_apply, step)
        except BaseException:
            self._end_work()  # An interrupt may have come once the update was under way.
            raise
        self.pending, step.launched = PendingStep(), perf_counter()
        if request.is_late:
            self._divisor()  # Fixed now, since ranks with no rows would ask only after the record.
        return step

    def record(self, step: LaunchedStep) -> Stepped:
        """Read a step's results, and raise if it was refused. Every rank must call it."""
        with self.world.announcing():
            if step.request.is_late:
                # First, so that a rank whose card has failed says so before any waits for it.
                step.totals = self.ranks.add_up(self._own_totals(step))
            self.settle()
        assert step.judged is not None
        self.counters.follow_divisor(step.judged.loss)
        self.check.require_good(step.judged)
        self.notices.give()
        updated = step.judged.verdict is Verdict.UPDATE
        return Stepped(_marked(step), step.rows, updated, step.update.rate, step.judged.norm)

    def settle(self) -> None:
        """Wait for the last step, and count it. One rank may do so alone."""
        if (step := self.unsettled) is None:
            return
        assert step.decision is not None
        if step.request.is_late:
            self._own_totals(step)
            with self._workers.watching_cards():
                step.decision.grounds()  # With ranks, these arrive after the totals.
        allows_zeros = step.request.allows_zeros
        step.judged = self.check.judge(step.rule, *step.decision.grounds(), allows_zeros)
        self.unsettled = None
        self.check.count(step.judged, allows_zeros)
        self.counters.count(step, self.group.traits.is_async)
        self.group.record(step.judged.verdict is Verdict.UPDATE)

    def take_gradients(self, names: Sequence[str]) -> tuple[dict[str, Array], Total]:
        """End the pending step without an update, and return its gradients and its loss.

        The batch statistics stay as its passes left them. Every rank must call it.
        """
        group, to_numpy = self.group, self.operations.to_numpy
        try:
            with self.world.announcing(), self.using():
                _, agreed = self._finish_reduction(StepRequest(names))
                self.world.exchange("reading the gradients")
                loss = (agreed.totals or self.pending_totals())["loss"]
                with group.whole_gradients(loss.scale / self.backward_scale) as whole:
                    gradients = self.on_model(lambda: {n: to_numpy(g) for n, g in whole.items()})
                moved = group.statistics().flat if group.traits.has_statistics else None
        finally:
            self.drop_pending_step()
        self.on_model(partial(group.store.load, Restore(statistics=moved)))
        return gradients, loss

    def _finish_reduction(self, request: StepRequest) -> tuple[StepRequest, Agreed]:
        """Also return the request as this model and these gradients let it be carried out."""
        self._first_weights.take(None)
        self.group.sync(None, Purpose.STEP)
        reduction = self.group.reduction()
        if reduction.has_gradient_hooks and request.edit is None:
            request = request._replace(edit=lambda _: None)
        if request.is_late and (request.edit or not self.group.traits.decides_on_device):
            request = request._replace(is_late=False)
        missed, steps = self._missed[True], self.counters.steps
        agreed = self.ranks.agree(
            request, reduction, self.pending, steps, self.pending_totals, missed.remedy
        )
        if isinstance(agreed, Attendance):
            if not request.gaps_come_last:
                agreed.require_no_doubt_of_order()
            missed.catch_up(agreed, self._objective, partial(self.look, training=True))
            self.pending.passes = max(agreed.passes)  # So the ranks agree on the second try.
            return self._finish_reduction(request)
        missed.clear()
        if self.pending.settled and goes_by_counts(self.weighing):  # Only the host knows of them.
            totals = at_their_floors(with_true_weights(self.pending_totals(), self.pending.settled))
            request, agreed = request._replace(is_late=False), agreed._replace(totals=totals)
        if agreed.rows:
            self.group.finish_reduction(agreed.reached)
        # A loss that reaches no weight at all will not do better on the next batch.
        if request.allows_zeros and not (self.check.seen_non_zero or agreed.reached.any()):
            can_tell = self.world.size == 1 and agreed.rows
            is_padding = can_tell and (agreed.totals or self.pending_totals())["loss"].weight == 0
            request = request._replace(allows_zeros=bool(is_padding))
        return request, agreed

    def _measure_decide_apply(self, step: LaunchedStep, index: int, peers: Peers) -> None:
        """The middle three calls, on each device's own thread."""
        replica = self.group.replicas[index]
        measurement = step.measurements[index] = replica.measure()
        if step.request.is_late:
            decision = replica.decide(measurement, step.rule, peers)
        else:
            decision = self._decide_on_host(step, index, measurement, peers)
        step.decided = perf_counter()
        replica.apply(step.update, decision, peers)
        if index == 0:
            step.decision, self.unsettled = decision, step

    def _decide_on_host(
        self, step: LaunchedStep, index: int, measurement: Measurement, peers: Peers
    ) -> Decision:
        def decide(parts: list[tuple[float, Totals]]) -> list[Decision]:
            magnitudes, totals = zip(*parts, strict=True)
            magnitude = self.ranks.whole_magnitude(math.hypot(*magnitudes))
            step.totals = step.totals or add_up(totals)
            grounds = magnitude, step.totals["loss"]
            judged = step.judged = self.check.judge(step.rule, *grounds, step.request.allows_zeros)
            is_blocked = judged.verdict is not Verdict.UPDATE
            return [Decision(judged.scale, is_blocked, lambda: grounds)] * len(parts)

        own, step.waits[index] = timed(lambda: (measurement.magnitude(), measurement.totals()))
        return peers.gather("the gradient check", own, decide)

    def _edit_gradients(self, step: LaunchedStep) -> None:
        """Hooks and listeners get the whole batch's gradients, on the caller's thread."""

        def judge(step: LaunchedStep, index: int, peers: Peers) -> None:
            self._decide_on_host(step, index, self.group.replicas[index].measure(), peers)

        self._on_all(judge, step)
        if step.request.edit and step.judged and step.judged.verdict is not Verdict.SKIP:
            loss = step.judged.loss
            with self.group.whole_gradients(step.rule.unit * loss.scale) as gradients:
                step.request.edit(gradients)
            step.rule = step.rule._replace(unit=loss.weight or 1.0)

    def _own_totals(self, step: LaunchedStep) -> Totals:
        """A late step's one wait for each card."""
        if step.own_totals is None:
            reads = [partial(timed, m.totals) for _, m in sorted(step.measurements.items())]
            totals, step.waits[:] = zip(*self._workers.run(reads), strict=True)
            step.own_totals = add_up(totals)
        return step.own_totals

    def _on_all(self, part: Callable[[LaunchedStep, int, Peers], None], step: LaunchedStep) -> None:
        self._run_together([partial(part, step, index) for index in range(len(self.devices))])

    def _end_work(self) -> None:
        self.drop_pending_step()
        with suppress(DeviceError):
            self.settle()


def _marked(step: LaunchedStep) -> Totals:
    """An epoch's steps may be weighed in other ways, as a step's batches may."""
    way = SUMMED if step.totals["loss"].weight is None else step.way
    of_loss = step.totals.keys() - step.request.names[1:]
    return as_one_batch(step.totals, of_loss, way, step.rows) if way else step.totals
