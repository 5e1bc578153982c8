"""Sums and weights that stay on their device until a step's one read-back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from trainbridge.engines.contract.operations import Operations, Tensor
from trainbridge.values.batch import Batch
from trainbridge.values.totals import Total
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


class SeenLoss(NamedTuple):
    """A call of one of the engine's own losses, inside the user's code."""

    name: str
    prediction: Tensor
    labels: Tensor
    ignored_label: int | None


class ScoreContext(Protocol):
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
    regresses: bool = False  # It draws a score towards its label, so that is no logit.
    shifts: bool | None = False  # Whether a position predicts the next label, if that is known.
    are_probabilities: bool = False  # The scores of the classes, which are else logits.

    def is_padding(self, labels: Array) -> Array:
        ignored = PADDING if self.ignored_label is None else self.ignored_label
        padded: Array = (labels == PADDING) | (labels == ignored)
        return padded


@dataclass(frozen=True)
class Scorer:
    """A stock loss."""

    score: Callable[[ScoreContext, Tree], Score]
    convention: Convention = Convention()
