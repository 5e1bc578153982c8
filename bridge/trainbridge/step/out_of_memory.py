"""Going on, in pieces, with a batch that has run out of memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from trainbridge.engines.contract.engine import Engine
from trainbridge.engines.contract.program import Divisible, Pass, Program, ProgramTraits
from trainbridge.engines.contract.step import Purpose
from trainbridge.errors import DeviceError, TrainBridgeError, UnsplittableError, is_out_of_memory
from trainbridge.ranks.world import World, is_known_to_all
from trainbridge.scoring.steady_weights import for_shards
from trainbridge.step.options import Options
from trainbridge.step.pieces import OTHER_RESULT, Counts, NoPiecesError, Pieces
from trainbridge.step.records import FailedPass, PendingStep
from trainbridge.step.training import TrainingPasses
from trainbridge.values.batch import Batch
from trainbridge.values.totals import Totals, of_shards

_ALONE = ProgramTraits(graph_key=None, needs_peers=False)
_WITH_RANKS = (
    "the ranks exchange values inside each pass, for a loss that has several terms, or is a "
    "function and not RowWise"
)


class _Shortage(NamedTuple):
    """An error's words. The error itself would hold the memory of its pass."""

    place: str = "A device"
    cause: str = ""
    failed: FailedPass | None = None  # None if nothing was being added, as in an audit.

    @classmethod
    def of(cls, error: TrainBridgeError) -> "_Shortage | None":
        failed = FailedPass.taken_from(error)
        if not is_out_of_memory(error) or is_known_to_all(error):
            return None
        place, found, _ = str(error).partition(" is out of memory")
        return cls(place, str(error.__cause__ or ""), failed) if found else cls()

    def error(self, why: str, remedy: str = OTHER_RESULT) -> DeviceError:
        return DeviceError(
            f"{self.place} is out of memory, and the batch cannot be run in pieces: {why}. "
            f"{remedy}. {self.cause}"
        )


@dataclass
class _Work:
    """One batch, and what remains of it."""

    batch: Batch
    is_last: bool
    is_late: bool
    begins_the_step: bool
    left: list[Batch]
    shortage: _Shortage


class PassesThatFit(TrainingPasses):
    def __init__(
        self, engine: Engine, options: Options, world: World, objective: Program | None = None
    ) -> None:
        super().__init__(engine, options, world, objective)
        self._pieces, self._evaluated_pieces = Pieces(self.setup, True), Pieces(self.setup, False)

    def _add(
        self, batch: Batch, program: Program, is_last: bool, is_late: bool, accumulates: bool
    ) -> None:
        is_first, shortage = not (self.pending.rows or self.pending.waiting), None
        if not self._pieces.are_due(batch):
            try:
                return super()._add(batch, program, is_last, is_late, accumulates)
            except TrainBridgeError as error:
                if not ((shortage := _Shortage.of(error)) and isinstance(program, Divisible)):
                    raise
                if shortage.failed and shortage.failed.plan.batch is not batch:  # Side by side.
                    raise
        work = _Work(batch, is_last, is_late, is_first, [batch], shortage or _Shortage())
        try:
            return self._in_pieces(work, program, has_failed=shortage is not None)
        except NoPiecesError as refusal:
            self._pieces.forget(batch)
            raise work.shortage.error(*refusal.args) from None

    def _evaluate_own(self, batch: Batch | None, program: Program) -> Totals:
        """It adds nothing to a step, so it can always begin again."""
        pieces, shortage = self._evaluated_pieces, _Shortage()
        while True:
            try:
                if batch is None or not pieces.are_due(batch):
                    return super()._evaluate_own(batch, program)
                return self._evaluate_in_pieces(batch, program)
            except (NoPiecesError, UnsplittableError) as refusal:
                assert batch is not None
                pieces.forget(batch)
                raise shortage.error(*refusal.args) from None
            except TrainBridgeError as error:
                if not (batch and isinstance(program, Divisible) and (met := _Shortage.of(error))):
                    raise
                shortage = met
            try:
                pieces.halve(batch, math.ceil(batch.rows / len(self.devices)))
            except NoPiecesError as refusal:
                pieces.forget(batch)
                raise shortage.error(*refusal.args) from None

    def _evaluate_in_pieces(self, batch: Batch, program: Program) -> Totals:
        assert isinstance(program, Divisible)
        self.group.sync(batch, Purpose.INFERENCE)
        program = program.in_pieces(self.world.size > 1)
        rounds, plan, counts = self._prepare(self._evaluated_pieces, batch, [batch], program, False)
        totals = of_shards(own for shards in rounds for own in self._infer(shards, plan()))
        if counts:
            counts.end_pass()
        return totals

    def _prepare(
        self, pieces: Pieces, batch: Batch, left: list[Batch], program: Program, training: bool
    ) -> tuple[list[list[Batch]], Callable[..., Pass], Counts | None]:
        """Return the rounds of pieces, what plans one, and any counts that the loss needs."""
        findings = pieces.proof(self.group, batch, program)
        weighing = self.weighing if training else None
        findings = for_shards(weighing, findings) if weighing else findings
        counts = Counts() if program.traits(findings).needs_peers else None
        if counts and self.world.size > 1:
            raise UnsplittableError(_WITH_RANKS)
        rounds = pieces.rounds(batch, left, findings.least_rows)
        first_shard = None if self.world.rank else rounds[0][0]
        where = program, _ALONE, batch, training, findings, self.notices
        plan = partial(
            Pass, *where, is_split=True, first_shard=first_shard, all_sum=counts, weighing=weighing
        )
        if counts:
            for shards in rounds:
                self._infer(shards, plan())
            counts.end_pass()
        return rounds, plan, counts

    def _in_pieces(self, work: _Work, program: Program, has_failed: bool) -> None:
        assert isinstance(program, Divisible)
        try:
            program = program.in_pieces(self.world.size > 1)
            if has_failed:
                self._recover(work, program)
            self._train_waiting(False, work.is_late)
            passes = self.pending.passes
            while not self._try_the_rest(work, program):
                self._recover(work, program)
        except UnsplittableError as surprise:
            self._pieces.audit_soon(work.batch, program)
            raise NoPiecesError(str(surprise)) from None
        self.pending.passes = passes + 1
        message = (
            "A batch did not fit in memory, so such batches are now trained in pieces of at most "
            f"{self._pieces.most_rows(work.batch)} rows a device. The update is the same."
        )
        self.notices.note("pieces", RuntimeWarning(message))

    def _try_the_rest(self, work: _Work, program: Program) -> bool:
        try:
            rounds, plan, counts = self._prepare(self._pieces, work.batch, work.left, program, True)
            for index, shards in enumerate(rounds):
                work.left = [piece for later in rounds[index:] for piece in later]
                hints = self._hints(work.is_last and shards is rounds[-1], work.is_late)
                del hints["follows_others"]
                self._forward_backward(shards, plan(**hints))
        except DeviceError as error:
            if (shortage := _Shortage.of(error)) is None:
                raise
            work.shortage = shortage
            return False
        if counts:
            counts.end_pass()
        return True

    def _recover(self, work: _Work, program: Program) -> None:
        """Keep what of a failed pass is good, and leave the rest for smaller pieces."""
        batch, failed = work.batch, work.shortage.failed
        are_clean = self._on_each(lambda replica: replica.forget_failed_pass())
        if failed is None:
            self._pieces.halve(batch, math.ceil(batch.rows / len(self.devices)))
            return
        shards, plan, ended = failed
        undone = [index for index in range(len(shards)) if index not in ended]
        self._pieces.halve(batch, shards[min(undone, default=0)].rows)
        is_spoilt = plan.has_begun_backward and not (undone and all(are_clean[i] for i in undone))
        # A part of such a loss is right only beside all the others.
        is_joint = plan.traits.needs_peers or plan.all_sum is not None
        has_added = bool(ended) or sum(part.rows for part in work.left) < batch.rows
        if is_spoilt or (is_joint and has_added):
            self._pieces.proof(self.group, batch, program)  # A refusal has the better remedy.
            self._begin_again(work)
            return
        self.pending.rows += sum(shards[index].rows for index in ended)
        self.pending.divisor = next(iter(ended.values()), self.pending.divisor)
        later = [] if work.left[0] is batch else work.left[len(shards) :]
        work.left = [*(shards[index] for index in undone), *later]

    def _begin_again(self, work: _Work) -> None:
        if not work.begins_the_step:
            raise DeviceError(
                f"{work.shortage.place} ran out of memory in the middle of backward. That spoilt "
                "the gradients of the step's earlier batches, so the step was dropped. Train on "
                f"them again: this trainer now cuts such batches smaller. {work.shortage.cause}"
            )
        self._on_each(lambda replica: replica.discard())
        self.pending, work.left = PendingStep(divisor=self.pending.divisor), [work.batch]
