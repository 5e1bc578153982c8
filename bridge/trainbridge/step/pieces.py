"""Cutting a batch that does not fit into pieces, where an audit shows that the update is the same.

Pieces run one after another, so unlike shards they cannot exchange anything inside a pass.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import partial

import numpy as np

from trainbridge.audit.auditor import Auditor
from trainbridge.audit.samples import kind_of, spread_rows
from trainbridge.audit.schedule import Schedule
from trainbridge.engines.contract.audit import Findings
from trainbridge.engines.contract.program import Program
from trainbridge.engines.contract.step import Group, Setup
from trainbridge.errors import UnsplittableError, is_out_of_memory
from trainbridge.values.batch import Batch, arrays_of

_LEAST_AUDITED = 3
_LESS_MEMORY = 'precision="bf16" and activation checkpointing need less memory'
OTHER_RESULT = (
    f"{_LESS_MEMORY}, and more devices share a batch that can be split. Smaller batches "
    "fit too, but even if accumulated they give another result"
)
_MAYBE_THE_SAME = (
    f"{_LESS_MEMORY}. So do smaller batches, which if accumulated give the same result where the "
    "loss is one sum or mean over independent rows"
)


class NoPiecesError(Exception):
    """Its arguments are why a batch cannot be run in pieces, and what to do instead."""


class Pieces:
    """How large a piece may be, for each kind of batch that has once not fitted."""

    def __init__(self, setup: Setup, training: bool) -> None:
        self._setup, self._training = setup, training
        # In values and not in rows, so that shorter rows make longer pieces.
        self._limits: dict[Hashable, float] = {}
        self._schedules: defaultdict[Hashable, Schedule] = defaultdict(Schedule)

    def are_due(self, batch: Batch) -> bool:
        if not self._limits or not batch.is_divisible or batch.carried_a_graph:
            return False
        return self.most_rows(batch) * len(self._setup.devices) < batch.rows

    def most_rows(self, batch: Batch) -> int:
        limit = self._limits.get(kind_of(batch))
        return batch.rows if limit is None else max(1, int(limit / _values_in_a_row(batch) + 1e-6))

    def halve(self, batch: Batch, rows: int) -> None:
        """So many of its rows have not fitted."""
        if not batch.is_divisible:
            why = batch.why_whole or "its arrays share no axis of rows"
            raise NoPiecesError(why, f"Use smaller batches; {_LESS_MEMORY} too")
        if (rows := min(rows, self.most_rows(batch))) <= 1:
            remedy = f"Use shorter rows or a smaller model; {_LESS_MEMORY} too"
            raise NoPiecesError("even one row does not fit", remedy)
        self._limits[kind_of(batch)] = math.ceil(rows / 2) * _values_in_a_row(batch)

    def forget(self, batch: Batch) -> None:
        self._limits.pop(kind_of(batch), None)

    def rounds(self, batch: Batch, parts: Iterable[Batch], least_rows: int) -> list[list[Batch]]:
        """Return the pieces that run side by side, round by round."""
        devices, pieces = len(self._setup.devices), []
        for part in parts:
            count = math.ceil(part.rows / self.most_rows(batch))
            pieces += part.split(math.ceil(count / devices) * devices, least_rows)
        return [pieces[start : start + devices] for start in range(0, len(pieces), devices)]

    def proof(self, group: Group, batch: Batch, program: Program) -> Findings:
        """Audit as many rows as fit, whatever ``split`` says, or raise ``NoPiecesError``."""
        if program.audit_key is None:  # It keeps rows apart by its own rules.
            return Findings(is_proven=True)
        schedule = self._schedules[program.audit_key, kind_of(batch)]
        if depth := schedule.next_audit(batch, group.traits.edits, not schedule.findings.is_proven):
            self._audit(group, batch, program, schedule, is_full=depth == "full")
        findings, traits = schedule.findings, group.traits
        normalises = traits.least_training_rows > 1
        is_unseen = not (self._setup.sync_batch_norm and findings.is_stateless)
        if findings.has_statistics or (self._training and normalises and is_unseen):
            why = "BatchNorm takes" if normalises or traits.synchronises else "the model keeps"
            raise NoPiecesError(f"{why} statistics of the whole batch", OTHER_RESULT)
        if findings.obstacle or not findings.is_stateless:
            why = findings.obstacle or "forward keeps a state, which each piece would change"
            raise NoPiecesError(why, OTHER_RESULT)
        if findings.why_one_device and len(self._setup.devices) > 1:
            raise NoPiecesError(findings.why_one_device, _MAYBE_THE_SAME)
        if findings.least_rows > self.most_rows(batch):
            raise NoPiecesError("the model fails on one row, and two do not fit", _LESS_MEMORY)
        return findings

    def audit_soon(self, batch: Batch, program: Program) -> None:
        self._schedules[program.audit_key, kind_of(batch)].audit_soon()

    def _audit(
        self, group: Group, batch: Batch, program: Program, schedule: Schedule, is_full: bool
    ) -> None:
        rehearse, earlier = group.rehearsal, schedule.findings
        rows = max(self.most_rows(batch), _LEAST_AUDITED)
        while True:
            sample = spread_rows(batch, min(rows, batch.rows))
            auditor = Auditor(rehearse, program.audited, sample, self._training, 2, earlier)
            findings = self._setup.run_on(0, partial(auditor.prove, is_full))
            if not auditor.has_failed:
                break
            if rows == _LEAST_AUDITED or not is_out_of_memory(Exception(findings.obstacle)):
                raise NoPiecesError(findings.obstacle, _MAYBE_THE_SAME)
            rows = _LEAST_AUDITED  # It has halved any larger sample itself.
        may_pass = findings.is_proven and findings.is_stateless and not findings.has_statistics
        if auditor.saw_nan:  # That proves nothing, and the gradient check will refuse the step.
            schedule.audit_soon()
        elif is_full and may_pass:
            findings = self._setup.run_on(0, partial(auditor.on_many_rows, batch, findings))
        schedule.findings = earlier if auditor.saw_nan and earlier.is_proven else findings


class Counts:
    """What a loss of several terms divides by. A forward pass over all the pieces counts it."""

    def __init__(self) -> None:
        self._totals: dict[str, list[float]] | None = None
        self._seen: list[tuple[str, Sequence[float]]] = []

    def __call__(self, topic: str, own: Sequence[float]) -> Sequence[float]:
        self._seen.append((topic, own))
        return own if self._totals is None else self._totals.get(topic, own)

    def end_pass(self) -> None:
        """Call it after the counting, and again after the training."""
        seen, self._seen = self._seen, []
        if len({topic for topic, _ in seen}) > 1:
            raise UnsplittableError("the loss has other terms on some pieces than on others")
        topic, totals = seen[0][0], np.sum([own for _, own in seen], 0).tolist()
        if self._totals and not np.allclose(self._totals.get(topic, math.nan), totals, 1e-5):
            raise UnsplittableError("the loss has several terms, and their counts are random")
        self._totals = {topic: totals}


def _values_in_a_row(batch: Batch) -> float:
    arrays = arrays_of((batch.inputs, batch.labels))
    return max(sum(math.prod(x.shape) for x in arrays), 1) / batch.rows
