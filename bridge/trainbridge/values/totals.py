"""Losses and metrics as sums and weights, so that any split of the rows gives the same mean."""

import math
from base64 import b64decode, b64encode
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from trainbridge.values.tallies import Tally, pack, unpack

SUMMED, BY_ROWS = "sum", "rows"  # Ways of weighing a batch. Any other names a mean's count.


class Batches(NamedTuple):
    """Those that a loss is of. Beside any that are weighed in another way, they count by rows."""

    way: str
    rows: int
    by_rows: float  # The sum of each one's value times its rows.
    is_zero: bool


@dataclass(frozen=True)
class Total:
    """A sum, and the weight to divide it by. A weight of None asks for the plain sum."""

    sum: float
    weight: float | None
    tally: Tally | None = None  # Of a metric that is no mean.
    batches: Batches | None = None  # Of a loss whose terms may differ from batch to batch.
    floor: float = 0.0  # To which the loss raises a smaller count.

    def __add__(self, other: "Total") -> "Total":
        if self.batches and other.batches:
            return _of_both(self, self.batches, other, other.batches)
        # A resumed run may have given the name to another metric.
        if (self.tally or other.tally) and self._key != other._key:
            return other
        if self.weight is None or other.weight is None:
            summed, rest = (self, other) if self.weight is None else (other, self)
            # A batch with nothing to learn from may give 0 * x.sum() in place of a mean.
            return rest if rest.weight and not summed.sum else Total(self.sum + other.sum, None)
        tally = self.tally + other.tally if self.tally and other.tally else None
        floor = max(self.floor, other.floor)
        return Total(self.sum + other.sum, self.weight + other.weight, tally, floor=floor)

    @property
    def divisor(self) -> float | None:
        return max(self.weight or 0, self.floor) if self.floor else self.weight

    @property
    def scale(self) -> float:
        """The factor from summed gradients to the batch's. Rows of no weight teach nothing."""
        if self.weight is None:
            return 1.0
        return 1 / self.divisor if self.divisor else 0.0

    @property
    def value(self) -> float:
        if self.weight is None:
            return self.sum
        mean = self.sum / self.divisor if self.divisor else math.nan
        return self.tally.rule.value(self.tally.arrays, mean) if self.tally else mean

    @property
    def _key(self) -> str | None:
        return self.tally.rule.key if self.tally else None


Totals = dict[str, Total]


def as_one_batch(totals: Totals, names: Container[str], way: str, rows: int) -> Totals:
    """Mark the loss and its named terms as one batch's, or one step's."""

    def marked(total: Total) -> Total:
        by_rows = total.sum * total.scale * rows
        return replace(total, batches=Batches(way, rows, by_rows, not totals["loss"].sum))

    return {name: marked(total) if name in names else total for name, total in totals.items()}


def of_shards(parts: Iterable[Totals]) -> Totals:
    """Add up the parts of one batch."""
    totals = add_up(parts)
    if (batches := totals["loss"].batches if "loss" in totals else None) is None:
        return totals
    names = [name for name, total in totals.items() if total.batches]
    return as_one_batch(totals, names, batches.way, batches.rows)


def add_up(parts: Iterable[Totals]) -> Totals:
    combined: Totals = {}
    for part in parts:
        for name, total in part.items():
            combined[name] = combined[name] + total if name in combined else total
    return combined


def to_plain(totals: Totals) -> dict[str, Any]:
    def more(total: Total) -> list[Any]:
        if total.tally:
            return [b64encode(pack(total.tally)).decode()]
        return [[*total.batches]] if total.batches else []

    return {name: [total.sum, total.weight, *more(total)] for name, total in totals.items()}


def from_plain(plain: dict[str, Any]) -> Totals:
    totals = {}
    for name, (summed, weight, *more) in plain.items():
        match more:
            case [str(packed)]:
                if tally := unpack(b64decode(packed)):  # Else the run no longer has that metric.
                    totals[name] = Total(summed, weight, tally)
            case _:
                totals[name] = Total(summed, weight, None, Batches(*more[0]) if more else None)
    return totals


def values(totals: Totals) -> dict[str, float]:
    return {name: total.value for name, total in totals.items()}


def _of_both(first: Total, ours: Batches, second: Total, theirs: Batches) -> Total:
    rows, by_rows = ours.rows + theirs.rows, ours.by_rows + theirs.by_rows
    both = partial(Batches, rows=rows, by_rows=by_rows, is_zero=ours.is_zero and theirs.is_zero)
    if ours.way == theirs.way != BY_ROWS:
        return replace(replace(first, batches=None) + second, batches=both(ours.way))
    # A batch with nothing to learn from may give 0 * x.sum(), or a plain zero, in place of a mean.
    pairs = (first, ours, second, theirs.way), (second, theirs, first, ours.way)
    for total, batches, rest, way in pairs:
        if batches.is_zero and batches.way == SUMMED:
            return rest
        if way == SUMMED and total.floor and not total.weight:  # That floor was a constant.
            return Total(total.value + rest.sum, None, None, both(SUMMED))
        is_padding = batches.way == BY_ROWS or way == SUMMED or not total.weight
        if batches.is_zero and is_padding and way != BY_ROWS:
            return replace(rest, batches=both(way))
    return Total(by_rows, rows, None, both(BY_ROWS))


@dataclass(frozen=True)
class StepResult:
    """The loss and the metrics over all the rows of one step, from before its update."""

    loss: float
    metrics: dict[str, float]
    rows: int
    skipped: bool
    rate: float = math.nan  # Of the first group of parameters, for an engine's own optimizer.
    gradient_norm: float = math.nan  # Before any clipping.


class Stepped(NamedTuple):
    totals: Totals
    rows: int
    updated: bool
    rate: float
    norm: float

    def result(self) -> StepResult:
        metrics = values(self.totals)
        loss = metrics.pop("loss")
        return StepResult(loss, metrics, self.rows, not self.updated, self.rate, self.norm)
