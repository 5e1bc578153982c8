"""Cutting a batch where an audit has shown that to be right, and keeping it whole elsewhere."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from trainbridge.audit.auditor import Auditor
from trainbridge.audit.samples import kind_of
from trainbridge.audit.schedule import Schedule
from trainbridge.engines.contract.audit import Findings
from trainbridge.engines.contract.program import Program
from trainbridge.engines.contract.step import Group, Setup
from trainbridge.errors import TrainBridgeError
from trainbridge.ranks.world import is_known_to_all, known_to_all
from trainbridge.step.workers import Workers
from trainbridge.values.batch import Batch

_TRUSTED = Findings(is_proven=True)
_NO_ROWS = "the batch's arrays share no axis of rows"
_SIDE_BY_SIDE = "To use every device, have fit accumulate batches, which then run side by side"
_AS_DDP = (
    'split="always" (in Java, optSplit or trainbridge.split) gives each device its own rows in '
    "any case, as DDP does"
)


class Cut(NamedTuple):
    shards: list[Batch]
    findings: Findings
    is_split: bool  # Here, or between the ranks.
    schedule: Schedule
    cause: str | None = None  # Of a whole pass that the user should hear of.


class Splitter:
    def __init__(self, setup: Setup, group: Group, workers: Workers) -> None:
        self._setup, self._group, self._workers = setup, group, workers
        self._devices = len(setup.devices)
        self._schedules: defaultdict[Hashable, Schedule] = defaultdict(Schedule)
        self._least_training_rows: int | None = None  # None if the last such pass was whole.
        self._uploaded: tuple[Batch, list[Batch]] | None = None

    def cut(
        self, batch: Batch, program: Program, training: bool, with_ranks: bool, steps: int
    ) -> Cut:
        if training:
            require_no_graph(batch)
        key = program.audit_key
        is_shared = with_ranks or self._devices > 1
        if key is None or not (is_shared or program.has_own_loss):
            cut = self._shards(batch, _TRUSTED, Schedule(), training, with_ranks)
        else:
            schedule = self._schedules[key, training, kind_of(batch)]
            schedule.is_divisible &= batch.has_rows
            can_be_cut = is_shared and batch.is_divisible and batch.rows > 1
            if schedule.is_divisible and (with_ranks or can_be_cut):
                cut = self._audited(batch, program, schedule, training, with_ranks, steps)
            else:
                cut = self._whole(batch, program, schedule, training, with_ranks)
        return self._with_uploads(batch, cut) if training else cut

    def findings(
        self, batch: Batch, program: Program, steps: int, training: bool = False
    ) -> Findings:
        """Audit a pass, even if there is only one device."""
        schedule = self._schedules[program.audit_key, training, kind_of(batch)]
        if batch.is_divisible:
            self._audit(batch, program, schedule, training, steps)
        return schedule.findings

    def whole_after(self, surprise: Exception, batch: Batch, cut: Cut, with_ranks: bool) -> Cut:
        """A split pass has met something that its audit had not."""
        cut.schedule.audit_soon()
        if with_ranks:
            refusal = refusal_between_ranks(str(surprise))
            raise (known_to_all(refusal) if is_known_to_all(surprise) else refusal) from None
        cause = str(surprise) if cut.schedule.is_often_surprised else None
        if cause:
            cut.schedule.is_refused = True
            cut.schedule.findings = replace(cut.findings, obstacle=cause, is_proven=False)
        return Cut([batch], cut.findings, False, cut.schedule, cause)

    def goes_side_by_side(self, cut: Cut) -> bool:
        is_alone = self._setup.world.size == 1
        return cut.cause is not None and cut.findings.may_go_side_by_side and is_alone

    def warn_of(self, cut: Cut, training: bool) -> None:
        if cut.cause is None:
            return
        remedies = [_SIDE_BY_SIDE] if training and cut.findings.may_go_side_by_side else []
        remedies += [_AS_DDP] if cut.schedule.is_divisible or cut.shards[0].why_whole else []
        self._setup.notices.whole(cut.cause, f"{'. Or '.join(remedies or ['Use one device'])}.")

    def upload(self, batch: Batch) -> None:
        least_rows = self._least_training_rows or batch.rows
        pairs = zip(self._group.replicas, batch.split(self._devices, least_rows), strict=False)
        tasks = [partial(replica.upload, shard) for replica, shard in pairs]
        self._uploaded = batch, self._workers.run(tasks)

    def _audited(
        self,
        batch: Batch,
        program: Program,
        schedule: Schedule,
        training: bool,
        with_ranks: bool,
        steps: int,
    ) -> Cut:
        auditor = self._audit(batch, program, schedule, training, steps)
        findings = schedule.findings
        if with_ranks and findings.obstacle:
            if auditor and auditor.has_failed:
                self._setup.run_on(0, auditor.raise_own_error)
            raise refusal_between_ranks(findings.obstacle)
        if findings.why_one_device and not with_ranks:  # A rank is known to keep its own values.
            return Cut([batch], findings, False, schedule, findings.why_one_device)
        if with_ranks or findings.is_proven or self._setup.always_splits:
            return self._shards(batch, findings, schedule, training, with_ranks)
        return Cut([batch], findings, False, schedule, findings.obstacle)

    def _audit(
        self, batch: Batch, program: Program, schedule: Schedule, training: bool, steps: int
    ) -> Auditor | None:
        # Inference has no gradients to show what a gate will let through once it has opened.
        edits = self._group.traits.edits, training or steps.bit_length()
        has_failed = bool(schedule.findings.obstacle) and not schedule.is_refused
        must_retry = has_failed and self._setup.world.size > 1
        if not (depth := schedule.next_audit(batch, edits, must_retry)):
            return None
        auditor, earlier = self._auditor(batch, program, schedule, training), schedule.findings
        if self._setup.always_splits or schedule.is_refused:
            surveyed = self._run(partial(auditor.survey, True))
            findings = replace(surveyed, obstacle=earlier.obstacle)
        else:
            auditor.is_brief = depth == "brief"
            findings = self._run(partial(auditor.prove, depth == "full"))
            schedule.is_refused = bool(findings.obstacle) and not auditor.has_failed
            is_alone = self._setup.world.size == 1  # Between ranks no pass can run whole.
            if auditor.saw_nan or (auditor.saw_no_items and is_alone):  # That proves nothing.
                goes_on = findings.is_proven and not is_alone
                unproven = replace(findings, obstacle=None, is_proven=goes_on)
                findings = earlier if earlier.is_proven else unproven
                schedule.is_refused = False
            if auditor.saw_nan or auditor.saw_no_items or auditor.has_failed:
                schedule.audit_soon()
        schedule.findings = findings
        return auditor

    def _whole(
        self, batch: Batch, program: Program, schedule: Schedule, training: bool, with_ranks: bool
    ) -> Cut:
        """Between ranks too, batches that have no rows go side by side."""
        is_shared = not schedule.is_divisible and (with_ranks or self._devices > 1)
        if is_shared:
            is_due = schedule.next_audit(batch, self._group.traits.edits) is not None
        else:
            is_due = program.has_own_loss and schedule.is_survey_due(batch)
        if is_due:
            auditor = self._auditor(batch, program, schedule, training)
            is_divisible = schedule.is_divisible and batch.is_divisible
            schedule.findings = self._run(partial(auditor.survey, is_divisible))
        findings = schedule.findings
        if with_ranks and training and not (findings.is_stateless or self._setup.always_splits):
            raise refusal_between_ranks(f"{_NO_ROWS}, and forward keeps a state")
        cause = (batch.why_whole or _NO_ROWS) if is_shared and self._devices > 1 else None
        return Cut([batch], findings, False, schedule, cause)

    def _auditor(
        self, batch: Batch, program: Program, schedule: Schedule, training: bool
    ) -> Auditor:
        where = self._group.rehearsal, program.audited, batch, training, self._devices
        return Auditor(*where, schedule.findings, with_ranks=self._setup.world.size > 1)

    def _run(self, audit: Callable[[], Findings]) -> Findings:
        findings: Findings = self._setup.run_on(0, audit)
        return findings

    def _shards(
        self, batch: Batch, findings: Findings, schedule: Schedule, training: bool, with_ranks: bool
    ) -> Cut:
        shards = batch.split(self._devices, self._least_rows(findings, training))
        return Cut(shards, findings, with_ranks or len(shards) > 1, schedule)

    def _least_rows(self, findings: Findings, training: bool) -> int:
        return max(findings.least_rows, self._group.traits.least_training_rows if training else 1)

    def _with_uploads(self, batch: Batch, cut: Cut) -> Cut:
        self._least_training_rows = None if cut.cause else self._least_rows(cut.findings, True)
        uploaded, self._uploaded = self._uploaded, None
        if uploaded and uploaded[0] is batch and len(uploaded[1]) == len(cut.shards):
            return cut._replace(shards=uploaded[1])
        return cut


def require_no_graph(batch: Batch) -> None:
    if batch.carried_a_graph:
        raise TrainBridgeError(
            "The batch carries a graph, which the trainer would cut off, so whatever made it "
            "would get no gradient. Make that a part of the model, or detach the batch."
        )


def refusal_between_ranks(cause: str) -> TrainBridgeError:
    return TrainBridgeError(
        f"The ranks cannot give one device's result, because {cause}. Use one process, or pass "
        'split="always" (in Java, optSplit or trainbridge.split) to have each rank see only its '
        "own rows, as DDP does."
    )
