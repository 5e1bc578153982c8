"""Sums and weights that stay on their device until a step's one read-back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from trainbridge.engines.operations import Operations, Tensor
from trainbridge.values.batch import Batch
from trainbridge.values.totals import Total, Totals
from trainbridge.values.trees import Array, Tree

PADDING = -100  # The label that PyTorch and Hugging Face leave out of a loss.


@dataclass(frozen=True)
class OnHost:
    """Makes a shard's total from a tensor's values, flat and as doubles, once they are read."""

    total: Callable[[Array], Total]


class Score(NamedTuple):
    """A shard's sum and weight, each a tensor or a number. A weight of None means a plain sum.

    A weight that the host can tell from the labels is a function of a batch. It then holds for a
    replay on another shard, and gives the whole batch's weight without a word between devices.
    For a metric that is no mean, that function gives an ``OnHost``, and the sum is any tensor.
    """

    sum: Tensor
    weight: Tensor | Callable[[Batch], float | OnHost] | None


class CrossEntropy(NamedTuple):
    """One that a model has taken in its forward pass. A binary one has no divisor."""

    mean: Tensor
    divisor: Tensor
    labels: Tensor


class Feed(Protocol):
    """What a stock loss or metric needs of a replica's work."""

    @property
    def ops(self) -> Operations: ...

    @property
    def shard(self) -> Batch: ...

    def put(self, make: Callable[[Batch], Any], dtype: Any = None) -> Tensor: ...


@dataclass(frozen=True)
class Convention:
    """How a loss reads predictions and labels. The metrics follow it."""

    class_axis: int | None = None
    ignored_label: int | None = None
    is_binary: bool = False  # Every score is a yes or a no of its own.
    threshold: float = 0.0  # Above which a lone score means yes: 0 for a logit.
    shifts: bool | None = False  # Whether a position predicts the next label, if that is known.

    def is_padding(self, labels: Array) -> Array:
        ignored = PADDING if self.ignored_label is None else self.ignored_label
        padded: Array = (labels == PADDING) | (labels == ignored)
        return padded


@dataclass(frozen=True)
class Scorer:
    """A stock loss."""

    score: Callable[[Feed, Tree], Score]
    convention: Convention = Convention()


def settled(ops: Operations, scores: dict[str, Score], shard: Batch) -> dict[str, Score]:
    """Return scores that are fit to keep: with no graph behind them, and no function."""

    def plain(part: Any) -> Any:
        return ops.detach(part) if ops.is_tensor(part) else part(shard) if callable(part) else part

    return {name: Score(plain(score.sum), plain(score.weight)) for name, score in scores.items()}


def read_back(
    ops: Operations, shards: Iterable[dict[str, Score]], extra: Sequence[Tensor] = ()
) -> tuple[Totals, list[float]]:
    """Return the settled scores' totals and the ``extra`` scalars' values, in one transfer."""
    scores = [item for shard in shards for item in shard.items()]
    parts: list[Any] = [part for _, score in scores for part in score]
    places = [at for at, part in enumerate(parts) if ops.is_tensor(part)]
    has_arrays = OnHost in map(type, parts)
    read: Callable[..., list[Any]] = ops.read_arrays if has_arrays else ops.read_scalars
    values = read([*map(parts.__getitem__, places), *extra]) if places or extra else []
    for at, value in zip(places, values, strict=False):
        parts[at] = value
    number: Callable[[Any], float] = _only_number if has_arrays else float
    totals: Totals = {}
    for (name, _), summed, weight in zip(scores, parts[::2], parts[1::2], strict=True):
        if isinstance(weight, OnHost):
            total = weight.total(summed)
        else:
            total = Total(number(summed), None if weight is None else number(weight))
        totals[name] = totals[name] + total if name in totals else total
    return totals, list(map(number, values[len(places) :]))


def _only_number(value: Array | float) -> float:
    return float(value.item() if isinstance(value, np.ndarray) else value)
