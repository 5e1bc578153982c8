"""A rank with no rows has missed what a pass leaves in the model, such as a moving average.

The audit has shown that to be the same for any rows. So the rank runs a few of another's, and then
takes that one's buffers, which may hold statistics of the whole batch.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np

from trainbridge.engines.contract.checkpoint import Restore
from trainbridge.engines.contract.program import Pass, Program
from trainbridge.engines.contract.step import Group, Setup
from trainbridge.ranks.world import known_to_all
from trainbridge.scoring.forecast import Forecast
from trainbridge.scoring.objective import Objective
from trainbridge.step.splitter import refusal_between_ranks
from trainbridge.values.batch import Batch, for_sending

_ROWS_LENT = 2  # BatchNorm needs more than one.
_CANNOT_CATCH_UP = (
    "a rank has had no rows of a batch, and so has missed what the loss or the model keeps from "
    "it (cut the data so that each rank has rows of every batch)"
)
_CANNOT_TELL_WHICH = (
    "a rank has had only some of a step's batches, and which ones matters, since the model or the "
    "loss keeps a state (use fit, or cut the data so that each rank has rows of every batch)"
)


class Remedy(IntEnum):
    """What a rank must do that has missed a pass. Each includes those before it."""

    NOTHING = 0
    TAKE_BUFFERS = 1
    KNOW_WHICH = 2  # Of the step's batches, since each sees the state that the last has left.
    RUN_FORWARD = 3
    RUN_LOSS = 4
    REFUSE = 5


class Attendance(NamedTuple):
    """Of each rank, in a step or in one batch of an evaluation."""

    passes: Sequence[int]
    remedies: Sequence[int]

    @property
    def has_gaps(self) -> bool:
        return len(set(self.passes)) > 1 and any(self.remedies)

    def require_no_doubt_of_order(self) -> None:
        """A rank that has had none of the batches, or all, leaves no doubt."""
        if max(self.remedies) >= Remedy.KNOW_WHICH and set(self.passes) - {0, max(self.passes)}:
            raise known_to_all(refusal_between_ranks(_CANNOT_TELL_WHICH))


class MissedPasses:
    """Those of training, or those of evaluation."""

    def __init__(self, setup: Setup, group: Group) -> None:
        self._setup, self._group = setup, group
        self._sample: Batch | None = None
        self.remedy = Remedy.NOTHING  # For this rank's passes, since it was last cleared.

    def note(self, plan: Pass) -> None:
        self.remedy = max(self.remedy, self._for_state(plan), self._for_statistics(plan))
        if self.remedy >= Remedy.RUN_FORWARD and self._sample is None:
            self._sample = plan.batch.take(np.arange(_ROWS_LENT) % plan.batch.rows)

    def clear(self) -> None:
        self.remedy, self._sample = Remedy.NOTHING, None

    def catch_up(
        self,
        attendance: Attendance,
        objective: Program | None,
        run_alone: Callable[[Batch, Program], None],
    ) -> None:
        """Every rank calls it."""
        (passes, remedies), setup, store = attendance, self._setup, self._group.store
        if Remedy.REFUSE in remedies:
            raise known_to_all(refusal_between_ranks(_CANNOT_CATCH_UP))
        leader = int(np.argmax(passes))
        sample, buffers = setup.world.object_from(
            leader,
            "a missed pass",
            lambda: (self._sample and for_sending(self._sample), setup.run_on(0, store.buffers)),
        )
        if missed := passes[leader] - passes[setup.world.rank]:
            program = objective if objective and Remedy.RUN_LOSS in remedies else Forecast()
            for lent in [sample] * missed if sample else ():
                run_alone(lent, program)
            setup.run_on(0, partial(store.load, Restore(buffers=buffers)))

    def _for_state(self, plan: Pass) -> Remedy:
        setup, findings = self._setup, plan.findings
        if plan.program.has_left_state:
            return Remedy.NOTHING if setup.always_splits else Remedy.REFUSE
        if plan.program.audit_key is None or not findings.is_proven or setup.always_splits:
            return Remedy.NOTHING
        if not isinstance(plan.program, Objective):  # Only Java can run its graph again.
            is_harmless = findings.is_stateless or findings.keeps_only_statistics
            return Remedy.NOTHING if is_harmless else Remedy.REFUSE
        if findings.loss_remembers_rows:
            return Remedy.REFUSE
        has_state = findings.loss_has_state or not findings.is_stateless
        if setup.shards_weights:  # Every rank runs as many passes.
            return Remedy.KNOW_WHICH if has_state and plan.training else Remedy.NOTHING
        if has_state:
            return Remedy.RUN_LOSS if findings.loss_has_state else Remedy.RUN_FORWARD
        return Remedy.NOTHING

    def _for_statistics(self, plan: Pass) -> Remedy:
        is_seen = plan.findings.has_statistics and not self._setup.shards_weights
        has_any = is_seen or (plan.gathers and self._group.traits.has_statistics)  # As Java's.
        is_shared = has_any and plan.training and self._setup.sync_batch_norm
        return Remedy.TAKE_BUFFERS if is_shared else Remedy.NOTHING
