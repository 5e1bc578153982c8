"""Losses and metrics as sums and weights, so that any split of the rows gives the same mean."""

import math
from base64 import b64decode, b64encode
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainbridge.values.tallies import Tally, pack, unpack


@dataclass(frozen=True)
class Total:
    """A sum, and the weight to divide it by. A weight of None asks for the plain sum."""

    sum: float
    weight: float | None
    tally: Tally | None = None  # Of a metric that is no mean.

    def __add__(self, other: "Total") -> "Total":
        # A resumed run may have given the name to another metric.
        if (self.tally or other.tally) and self._key != other._key:
            return other
        if self.weight is None or other.weight is None:
            summed, rest = (self, other) if self.weight is None else (other, self)
            # A batch with nothing to learn from may give 0 * x.sum() in place of a mean.
            return rest if rest.weight and not summed.sum else Total(self.sum + other.sum, None)
        tally = self.tally + other.tally if self.tally and other.tally else None
        return Total(self.sum + other.sum, self.weight + other.weight, tally)

    @property
    def scale(self) -> float:
        """The factor from summed gradients to the batch's. Rows of no weight teach nothing."""
        if self.weight is None:
            return 1.0
        return 1 / self.weight if self.weight else 0.0

    @property
    def value(self) -> float:
        if self.weight is None:
            return self.sum
        mean = self.sum / self.weight if self.weight else math.nan
        return self.tally.rule.value(self.tally.arrays, mean) if self.tally else mean

    @property
    def _key(self) -> str | None:
        return self.tally.rule.key if self.tally else None


Totals = dict[str, Total]


def add_up(parts: Iterable[Totals]) -> Totals:
    combined: Totals = {}
    for part in parts:
        for name, total in part.items():
            combined[name] = combined[name] + total if name in combined else total
    return combined


def to_plain(totals: Totals) -> dict[str, Any]:
    return {
        name: [t.sum, t.weight, *([b64encode(pack(t.tally)).decode()] if t.tally else ())]
        for name, t in totals.items()
    }


def from_plain(plain: dict[str, Any]) -> Totals:
    totals = {}
    for name, (summed, weight, *packed) in plain.items():
        tally = unpack(b64decode(packed[0])) if packed else None
        if tally or not packed:  # Else the run no longer has that metric.
            totals[name] = Total(summed, weight, tally)
    return totals


def values(totals: Totals) -> dict[str, float]:
    return {name: total.value for name, total in totals.items()}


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
