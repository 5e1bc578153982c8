"""When one kind of pass is audited: ever more rarely, and whenever something is new."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

from trainbridge.audit.samples import kinds_of_rows, uneven_parts
from trainbridge.engines.contract.audit import Findings
from trainbridge.engines.contract.terms import LossHistory
from trainbridge.values.batch import Batch

_SURPRISES_BORNE = 8
_STEADY_AUDITS = {2 * 32**n for n in range(12)}  # For a pass that cannot change by itself.


@dataclass
class Schedule:
    findings: Findings = field(default_factory=Findings)
    is_refused: bool = False  # For good: a split that was wrong once may look right on other rows.
    is_divisible: bool = True  # Arrays that once shared no rows do so again only by chance.
    passes: int = 0
    fruitless_surveys: int = 0  # Of batches with new terms, for which they found no rule.
    loss_history: LossHistory = field(default_factory=LossHistory)
    _surprises: int = 0
    _is_due: bool = True
    _edits: Hashable = None
    _most_rows: int = 0
    _uneven: set[Hashable] = field(default_factory=set)
    _kinds_of_rows: set[Hashable] = field(default_factory=set)

    def next_audit(
        self, batch: Batch, edits: Hashable, must_retry: bool = False
    ) -> Literal["full", "light", "brief", None]:
        """A full one takes the whole batch as well as a few rows. A brief one may skip backward."""
        self.passes += 1
        self._watch_rows(batch)
        is_new = self._is_due or edits != self._edits or batch.rows > self._most_rows
        if self.is_divisible and not self.is_refused and (now := uneven_parts(batch, self._uneven)):
            is_new = True
            self._uneven |= now
        if is_new and (self.is_divisible or self._is_due or edits != self._edits):
            self._is_due, self._edits = False, edits
            self._most_rows = max(self._most_rows, batch.rows)
            return "full"
        if self.passes.bit_count() > 1:
            return "full" if must_retry else None
        if not self.findings.is_proven:
            return "full"
        if self.passes in _STEADY_AUDITS:
            return "light"
        return "brief" if self.findings.can_change else None

    def is_survey_due(self, batch: Batch) -> bool:
        """For a pass that is not split, whose loss only has to be understood."""
        self._watch_rows(batch)
        is_due, self._is_due = self._is_due, False
        return is_due

    def audit_soon(self) -> None:
        self._surprises += 1
        self._is_due = self._surprises <= _SURPRISES_BORNE or self._surprises.bit_count() == 1

    @property
    def is_often_surprised(self) -> bool:
        return self._surprises > max(_SURPRISES_BORNE, self.passes // 2)

    def _watch_rows(self, batch: Batch) -> None:
        """A count looks like the rows if each has one item, and like a constant if none has."""
        loss = self.findings.loss
        if batch.is_divisible and (loss.may_hide_a_count if loss else self._is_due):
            now = kinds_of_rows(batch)
            self._is_due |= not now <= self._kinds_of_rows
            self._kinds_of_rows |= now
