"""The one rule by which a fit is the run in its folder: the same model, data, validation, loss."""

import math
from dataclasses import dataclass, field
from typing import Any

from trainbridge.engines.contract.checkpoint import PlainState
from trainbridge.fitting.best import Best
from trainbridge.fitting.data_marks import (
    DataMark,
    begins_with,
    holds_its_rows,
    length_of,
    mark_of_data,
    mark_of_plain_values,
)
from trainbridge.fitting.definition import Definition, change_in
from trainbridge.fitting.passes import Dataset
from trainbridge.fitting.plan import Plan
from trainbridge.fitting.run_state import best_in
from trainbridge.storage.file import Contents
from trainbridge.storage.snapshot import state_in


@dataclass
class Changes:
    """How a fit differs from the run in its folder."""

    refused: list[str] = field(default_factory=list)  # Unless the user has asked to go on.
    has_other_scores: bool = False  # Than those that chose the best so far.
    has_other_batches: bool = False
    has_other_loss: bool = False
    is_unproven: bool = False  # Something could not be compared, so it may be another run.

    def add(self, change: str, *, of_scores: bool) -> None:
        self.refused.append(change)
        self.has_other_scores |= of_scores


class RunIdentity:
    """What a checkpoint does not record is taken to be the same."""

    def __init__(self, plan: Plan, definition: Definition, best: Best) -> None:
        self._plan, self._definition, self._best = plan, definition, best
        self._train = mark_of_data(plan.train)
        self._outgrown: list[DataMark] = []
        self._validation = None if plan.validation is None else mark_of_data(plan.validation)
        self._plain = [mark_of_plain_values(data) for data in (plan.train, plan.validation)]

    @property
    def judges_training(self) -> bool:
        return not self._best.monitor.startswith("validate_")

    @property
    def knows_training(self) -> bool:
        """Whether the data's mark alone shows that it is the same."""
        return bool(self._train.checksum) and holds_its_rows(self._plan.train)

    @property
    def knows_validation(self) -> bool:
        data, mark = self._plan.validation, self._validation
        return data is not None and bool(mark and mark.checksum) and holds_its_rows(data)

    def of_rank(self) -> dict[str, Any]:
        marks = {"data": self._train, "outgrown": self._outgrown, "validation": self._validation}
        return marks | {"plain": self._plain}

    def compare(self, contents: Contents, own: PlainState, rank: int, size: int) -> Changes:
        changes, record = Changes(), contents.record or {}
        ranks = state_in(contents, "ranks") or []
        # On another number of ranks, the same rows make other batches.
        stored = ranks[rank if len(ranks) == size else 0] if ranks else {}
        same_ranks = len(ranks) in (0, size)
        if rank == 0:  # A loss may hold its rank's number.
            self._compare_definition(changes, state_in(contents, "definition"))
        self._compare_monitor(changes, best_in(record["position"]))
        if stored or rank == 0:
            self._compare_training(changes, stored, record["position"], same_ranks)
        if "validation" in stored:
            self._compare_validation(changes, stored["validation"], same_ranks)
        if "plain" in stored and not changes.refused:
            self._compare_plain_values(changes, stored["plain"])
        if (kind := record.get("scheduler", own.scheduler_kind)) != own.scheduler_kind:
            change = f"its scheduler was {kind}, and is {own.scheduler_kind}"
            changes.add(change, of_scores=False)
        return changes

    def _compare_definition(self, changes: Changes, then: Definition | None) -> None:
        if then is None:
            return
        now = self._definition
        if unlike := sorted(set(then["layers"]) ^ set(now["layers"])):
            change = f"its model had other layers (only one of the two has {', '.join(unlike)})"
            changes.add(change, of_scores=False)
        elif "numbers" in then and (how := change_in(then["numbers"], now["numbers"])):
            changes.add(f"its model {how}", of_scores=False)
        monitor = self._best.monitor
        for name in dict.fromkeys(("train_loss", "validate_loss", monitor)):
            is_known = name in then["scores"] and name in now["scores"]
            if is_known and (how := change_in(then["scores"][name], now["scores"][name])):
                role = "loss" if name == "train_loss" else name
                if role != "validate_loss" or f"its loss {how}" not in changes.refused:
                    changes.refused.append(f"its {role} {how}")
                changes.has_other_loss |= name == "train_loss"
                # A listener's own result may follow from any of them.
                changes.has_other_scores |= name == monitor or monitor not in now["scores"]

    def _compare_plain_values(self, changes: Changes, stored: list[Any]) -> None:
        for use, then, now in zip(("trained", "validated"), stored, self._plain, strict=True):
            if then and now and then[0] == now[0] and then[1] != now[1]:
                of_scores = self.judges_training == (use == "trained")
                changes.add(f"it was {use} on other data", of_scores=of_scores)
                changes.has_other_batches |= use == "trained"

    def _compare_monitor(self, changes: Changes, then: dict[str, Any]) -> None:
        is_same = (then["monitor"], then["maximize"]) == (self._best.monitor, self._best.maximize)
        if not is_same and then["least"] is not None:
            side = "most" if then["maximize"] else "least"
            changes.add(f"its best was the one of {side} {then['monitor']}", of_scores=True)

    def _compare_training(
        self, changes: Changes, stored: dict[str, Any], position: dict[str, Any], same_ranks: bool
    ) -> None:
        data, now = self._plan.train, self._train
        then = DataMark(*stored["data"]) if stored else now
        if not stored and position["batches"] != now.batches:  # Format 1 has only this count.
            then = DataMark(position["batches"], None, 0)
        changes.has_other_batches = then.batches != now.batches
        self._outgrown = [DataMark(*each) for each in stored.get("outgrown", ())]
        if now in self._outgrown and position["epoch"] >= (self._plan.epochs or math.inf):
            changes.has_other_batches = True  # An earlier fit of this program, with nothing to do.
            return
        has_grown = False
        if not _is_same(data, then, now, same_ranks):
            has_grown = _has_grown(data, then, now)
            if not has_grown:
                change = f"it was trained on other data{_sizes(then, now)}"
                changes.add(change, of_scores=self.judges_training)
                changes.has_other_batches = True
                return
            self._outgrown.append(then)
            changes.has_other_scores |= self.judges_training
            changes.has_other_batches = True
        if position["batch"] and changes.has_other_batches:
            new = "has grown" if has_grown else f"has {now.batches}"
            change = f"it stopped inside an epoch of {then.batches} batches, but this data {new}"
            changes.add(change, of_scores=False)

    def _compare_validation(self, changes: Changes, stored: Any, same_ranks: bool) -> None:
        data, now = self._plan.validation, self._validation
        if data is None or now is None or stored is None:
            if (now is None) != (stored is None):
                had = "no validation data" if stored is None else "validation data"
                changes.add(f"it had {had}", of_scores=not self.judges_training)
        elif not _is_same(data, then := DataMark(*stored), now, same_ranks):
            change = f"it was validated on other data{_sizes(then, now)}"
            changes.add(change, of_scores=not self._best.monitor.startswith("train_"))


def _is_same(data: Dataset, then: DataMark, now: DataMark, same_ranks: bool) -> bool:
    if then.rows is None and now.rows is not None and then.batches == now.batches:
        return begins_with(data, then)
    if then[1:] != now[1:]:
        return False
    is_rebatched = bool(now.checksum and now.rows) and _takes_every_row(data, now)
    return then.batches == now.batches or is_rebatched or not same_ranks


def _has_grown(data: Dataset, then: DataMark, now: DataMark) -> bool:
    is_longer = (now.rows or now.batches or 0) > (then.rows or then.batches or 0)
    return is_longer and _takes_every_row(data, now) and begins_with(data, then)


def _takes_every_row(data: Dataset, mark: DataMark) -> bool:
    """Else the rows are unread, or a sampler may have chosen others of the same data set."""
    is_unsampled = not hasattr(data, "sampler") or length_of(data.sampler) == mark.rows
    return is_unsampled and holds_its_rows(data)


def _sizes(then: DataMark, now: DataMark) -> str:
    if then.rows and now.rows and then.rows != now.rows:
        return f" ({then.rows} rows, not {now.rows})"
    return "" if then.batches == now.batches else f" ({then.batches} batches, not {now.batches})"
