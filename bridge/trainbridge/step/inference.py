"""Passes with no backward: evaluation, prediction, and the runs that Java asks for."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

from trainbridge.engines.contract.audit import Findings
from trainbridge.engines.contract.program import Pass, Program
from trainbridge.engines.contract.step import Purpose
from trainbridge.ranks.world import World
from trainbridge.scoring.forecast import Forecast
from trainbridge.scoring.recount import recounts_of, with_true_weights
from trainbridge.step.missed_passes import Attendance
from trainbridge.step.passes import PassRunner
from trainbridge.values.batch import Batch
from trainbridge.values.scopes import NOTHING
from trainbridge.values.totals import Totals, add_up, as_one_batch, from_plain, of_shards, to_plain
from trainbridge.values.trees import Tree

_ALONE = World()


class InferencePasses(PassRunner):
    def compute(self, batch: Batch, program: Program, training: bool) -> None:
        """Run a program that keeps its own results, with no backward pass."""
        with self.using(batch, training):
            if training:
                self.group.sync(batch, Purpose.INFERENCE)
                self._pass(batch, program, self._cut(batch, program, True), True, self._infer)
            else:
                self._evaluate_own(batch, program)
        self.notices.give()

    def look(self, batch: Batch, program: Program, training: bool) -> None:
        """Do the same on this rank alone, and warn of nothing. Its values must be of no account."""
        steps = self.counters.steps
        with self.using(batch, training):
            self.group.sync(batch, Purpose.INFERENCE)
            if self.world.size > 1 and program.audit_key is not None:
                self._splitter.findings(batch, program, steps, training)
            cut = self._splitter.cut(batch, program, training, False, steps)._replace(cause=None)
            run = partial(self._infer, world=_ALONE)
            self._pass(batch, program, cut, training, run, with_ranks=False)

    def evaluate(self, batch: Batch | None, program: Program | None) -> Totals:
        """A rank that has run out passes no batch. No totals mean that all have."""
        own: Totals = {}
        with self.world.announcing(), self.using(batch, training=False):
            self._first_weights.take(batch)
            self.ranks.merge_statistics()
            if program is not None:
                own = self._evaluate_own(batch, program)
        if self.world.size > 1:
            own = self._of_all_ranks(own, batch, program)
        self.notices.give()
        return own

    def predict(self, batch: Batch, kind: type[Forecast] = Forecast) -> Tree:
        """It is this rank's own business."""
        program = kind()

        def run(shards: Sequence[Batch], plan: Pass) -> Tree:
            self._infer(shards, plan, _ALONE)
            return program.output(shards, plan.findings)

        with self.using(batch, training=False):
            self.group.sync(batch, Purpose.INFERENCE)
            cut = self._splitter.cut(batch, program, False, False, self.counters.steps)
            output = self._pass(batch, program, cut, False, run, with_ranks=False)
        self.notices.give()
        return output

    def audit_prediction(self, batch: Batch) -> Findings:
        with self.using(batch, training=False):
            self.group.sync(batch, Purpose.INFERENCE)
            return self._splitter.findings(batch, Forecast(), self.counters.steps)

    def predicting(self) -> AbstractContextManager[object]:
        """Hold it around all the passes of one prediction."""
        return NOTHING

    def _evaluate_own(self, batch: Batch | None, program: Program) -> Totals:
        if batch is None:
            return {}
        self.group.sync(batch, Purpose.INFERENCE)
        cut = self._cut(batch, program, training=False)
        return self._pass(batch, program, cut, False, self._totals_of)

    def _of_all_ranks(self, own: Totals, batch: Batch | None, program: Program | None) -> Totals:
        missed, is_whole = self._missed[False], batch is not None and not batch.has_rows
        report = to_plain(own), is_whole, int(batch is not None), missed.remedy
        each = self.world.exchange("an evaluation", report)
        totals, are_whole, passes, remedies = zip(*each, strict=True)
        try:
            if (attendance := Attendance(passes, remedies)).has_gaps:
                with self.world.announcing(), self.using():
                    missed.catch_up(attendance, program, partial(self.look, training=False))
        finally:
            missed.clear()
        return (add_up if any(are_whole) else of_shards)(map(from_plain, totals))

    def _totals_of(self, shards: Sequence[Batch], plan: Pass) -> Totals:
        totals = of_shards(self._infer(shards, plan))
        return with_true_weights(totals, map(self._weight_audits.settle, recounts_of(shards, plan)))

    def _infer(
        self, shards: Sequence[Batch], plan: Pass, world: World | None = None
    ) -> list[Totals]:
        def marked(shard: Batch, totals: Totals) -> Totals:
            own = plan.weighed.get(id(shard))
            return as_one_batch(totals, own.names, own.way, own.rows) if own else totals

        pairs = zip(self.group.replicas, shards, strict=False)
        tasks = [partial(replica.evaluate, shard, plan) for replica, shard in pairs]
        return [*map(marked, shards, self._run_pass(tasks, shards, plan, world))]
