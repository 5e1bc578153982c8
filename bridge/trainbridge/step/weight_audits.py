"""Audits that only find what a batch weighs. They prove nothing about a split."""

import math
from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from trainbridge.audit.auditor import Auditor
from trainbridge.audit.comparison import Comparison
from trainbridge.audit.schedule import Schedule
from trainbridge.engines.contract.audit import Findings, Manner, Rehearsal
from trainbridge.engines.contract.program import Pass, Program
from trainbridge.engines.contract.step import Group, Setup
from trainbridge.engines.contract.terms import ByTerms, Doubt
from trainbridge.errors import UnsplittableError
from trainbridge.scoring.doubts import RAISED
from trainbridge.scoring.recount import Recount, RunLive, UncountedError, true_weight
from trainbridge.values.batch import Batch

_FRUITLESS_BORNE = 8


class WeightAudits:
    def __init__(self, setup: Setup, group: Group) -> None:
        self._setup, self._group = setup, group
        self._least_weights: dict[Hashable, float] = {}  # No floor is above these.

    def survey(
        self, batch: Batch, program: Program, schedule: Schedule, training: bool
    ) -> ByTerms | None:
        """Find the rules of a pass's new terms, on its own thread and before its backward.

        A pass cannot be taken back instead, since no audit has seen what those terms write.
        """
        if schedule.fruitless_surveys >= _FRUITLESS_BORNE:
            return None
        known = schedule.findings
        where = self._inside_a_pass, program.audited, batch, training, 1, known
        rules = Auditor(*where, with_gradients=False).survey(batch.is_divisible).loss or known.loss
        schedule.fruitless_surveys += rules == known.loss
        if not known.is_proven:
            schedule.findings = replace(known, loss=rules)
        return rules

    def settle(self, recount: Recount) -> Doubt:
        if self._setup.world.size > 1:
            raise UncountedError("ranks cannot count it again")
        doubt, batch, program, training = recount
        run = partial(self.run_live, program, training)
        return doubt._replace(true_weight=true_weight(doubt, batch, run))

    def confirm_counts(self, plan: Pass, run: RunLive) -> None:
        """Its shards have been divided by each other's counts, so all must be true."""
        for shard, doubt in sorted(plan.doubts, key=lambda each: each[1].weight):
            key = plan.program.audit_key, plan.training, doubt.place
            if doubt.weight > self._least_weights.get(key, math.inf):
                continue
            try:
                if true_weight(doubt, shard, run) < doubt.weight:
                    raise UnsplittableError(RAISED)
            except UncountedError as error:
                raise UnsplittableError(f"{RAISED}, and {error.cause}") from None
            self._least_weights[key] = doubt.weight

    def run_live(
        self, program: Program, training: bool, batch: Batch, a_pass_later: bool = False
    ) -> Comparison | None:
        where = self._group.rehearsal, program.audited, batch, training, 1, Findings()
        run = partial(Auditor(*where, with_gradients=False).run_live, a_pass_later)
        comparison: Comparison | None = self._setup.run_on(0, run)
        return comparison

    def _inside_a_pass(self, manner: Manner) -> AbstractContextManager[Rehearsal]:
        return self._group.rehearsal(manner._replace(is_inside_a_pass=True))
