"""A rank with no rows has missed what a pass leaves in the model, such as a moving average.

The audit has shown that to be the same for any rows. So the rank runs a few of another's, and then
takes that one's buffers, which may hold statistics of the whole batch.
"""

import pickle
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial

import numpy as np

from trainbridge.engines.contract.checkpoint import Restore
from trainbridge.engines.contract.program import Pass
from trainbridge.engines.contract.step import Group, Setup
from trainbridge.ranks.world import known_to_all
from trainbridge.scoring.objective import Objective
from trainbridge.step.splitter import refusal_between_ranks
from trainbridge.values.batch import Batch, on_the_host

_ROWS_LENT = 2  # BatchNorm needs more than one.
_CANNOT_CATCH_UP = (
    "a rank has had no rows of a batch, and so has missed what the loss or the model keeps from "
    "it (cut the data so that each rank has rows of every batch)"
)


class Left(IntEnum):
    """What a pass leaves behind."""

    NOTHING = 0
    STATISTICS = 1
    A_STATE = 2
    A_STATE_OF_ITS_ROWS = 3  # Or any other that cannot be made again.


class MissedPasses:
    """Those of training, or those of evaluation."""

    def __init__(self, setup: Setup, group: Group) -> None:
        self._setup, self._group = setup, group
        self._sample: Batch | None = None
        self.left = Left.NOTHING  # By this rank's passes, since it last cleared that.

    def note(self, plan: Pass) -> None:
        left = self._left_by(plan)
        self.left = max(self.left, left)
        if left is Left.A_STATE:
            self._sample = plan.batch.first_rows(_ROWS_LENT)

    def clear(self) -> None:
        self.left, self._sample = Left.NOTHING, None

    def catch_up(
        self, passes: Sequence[int], left: Sequence[int], run_alone: Callable[[Batch], None]
    ) -> None:
        """Every rank calls it, with what all have reported."""
        setup, store, leader = self._setup, self._group.store, int(np.argmax(passes))
        if Left.A_STATE_OF_ITS_ROWS in left:
            raise known_to_all(refusal_between_ranks(_CANNOT_CATCH_UP))
        sent = b""
        if setup.world.rank == leader:
            sample = self._sample and on_the_host(self._sample)
            sent = pickle.dumps((sample, setup.run_on(0, store.buffers)))
        ranks = setup.world.gather_arrays("a missed pass", [np.frombuffer(sent, np.uint8)])
        if missed := passes[leader] - passes[setup.world.rank]:
            # The ranks of a job trust each other, as PyTorch's own collectives of objects do.
            sample, buffers = pickle.loads(ranks[leader][0].tobytes())
            for _ in range(missed if sample else 0):
                run_alone(sample)
            setup.run_on(0, partial(store.load, Restore(weights=buffers)))

    def _left_by(self, plan: Pass) -> Left:
        setup, findings = self._setup, plan.findings
        if plan.program.audit_key is None or not findings.is_proven or setup.always_splits:
            return Left.NOTHING
        is_from_python = isinstance(plan.program, Objective)
        if findings.loss_has_state or not (findings.is_stateless or is_from_python):
            return Left.A_STATE_OF_ITS_ROWS
        if setup.shards_weights or not is_from_python:  # All run each pass, or merge statistics.
            return Left.NOTHING
        if not findings.is_stateless:
            return Left.A_STATE
        has_statistics = findings.has_statistics and plan.training and setup.sync_batch_norm
        return Left.STATISTICS if has_statistics else Left.NOTHING


def is_any_behind(passes: Sequence[int], left: Sequence[int]) -> bool:
    return len(set(passes)) > 1 and any(left)
