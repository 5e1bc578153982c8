"""Audits that only find what a whole batch weighs. They prove nothing about a split."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from trainbridge.audit.auditor import Auditor
from trainbridge.audit.comparison import Comparison
from trainbridge.audit.samples import repeated
from trainbridge.audit.schedule import Schedule
from trainbridge.engines.contract.audit import Findings, Manner, Rehearsal
from trainbridge.engines.contract.program import Program
from trainbridge.engines.contract.step import Group, Setup
from trainbridge.engines.contract.terms import ByTerms, Doubt
from trainbridge.scoring.recount import Recount, uncounted
from trainbridge.values.batch import Batch

_FRUITLESS_BORNE = 8


class WeightAudits:
    def __init__(self, setup: Setup, group: Group) -> None:
        self._setup, self._group = setup, group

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
            raise uncounted("ranks cannot count it again")
        if recount.doubt.true_weight is not None:
            return recount.doubt

        def run_over(times: int, a_pass_later: bool = False) -> Comparison | None:
            batch, subject = repeated(recount.batch, times), recount.program.audited
            where = self._group.rehearsal, subject, batch, recount.training, 1, Findings()
            return Auditor(*where, with_gradients=False).run_live(a_pass_later)

        doubt: Doubt = self._setup.run_on(0, partial(recount.settled, run_over))
        return doubt

    def _inside_a_pass(self, manner: Manner) -> AbstractContextManager[Rehearsal]:
        return self._group.rehearsal(manner._replace(is_inside_a_pass=True))
