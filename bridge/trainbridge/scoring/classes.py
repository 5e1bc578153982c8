"""A prediction and its labels as a classifier's metrics read them, which is as the loss does."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trainbridge.engines.contract.operations import Operations, Tensor
from trainbridge.engines.contract.scores import PADDING, Convention
from trainbridge.errors import DataError
from trainbridge.scoring.labels import (
    are_distributions,
    check_classes,
    labels_of,
    shaped_as,
)
from trainbridge.values.batch import Batch
from trainbridge.values.trees import Array


@dataclass(frozen=True)
class Classes:
    """It holds no tensor and no labels, so a captured graph may keep it for other shards."""

    shape: tuple[int, ...]  # The prediction's.
    axis: int | None  # None where every score is a yes or a no of its own.
    convention: Convention

    @staticmethod
    def of(
        prediction: Tensor,
        batch: Batch,
        convention: Convention,
        columns: Literal["as the loss", "classes"] = "as the loss",
    ) -> "Classes":
        shape = tuple(prediction.shape) or (1,)
        axis = convention.class_axis
        if axis is None:  # The last, unless the labels fit only PyTorch's place for it.
            given = labels_of(batch).shape
            axis = 1 if given == shape[:1] + shape[2:] != shape[:-1] else -1
        axis %= len(shape)
        are_apart = convention.is_binary and columns == "as the loss"
        is_lone = len(shape) == 1 or shape[axis] == 1
        return Classes(shape, None if is_lone or are_apart else axis, convention)

    @property
    def positions(self) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(self.shape) if axis != self.axis)

    @property
    def columns(self) -> int:
        """How many classes there are, or how many labels of yes or no a row has."""
        if self.axis is not None:
            return self.shape[self.axis]
        return self.shape[1] if len(self.shape) == 2 else 1

    def chosen(self, ops: Operations, prediction: Tensor) -> Tensor:
        if self.axis is not None:
            return ops.argmax(prediction, self.axis)
        return ops.cast(ops.gt(prediction, self.convention.threshold), "int64")

    def labels(self, batch: Batch) -> Array:
        """Return each position's class, or -1 for padding."""
        labels = aligned_labels(batch, self.convention)
        if self.axis is not None and are_distributions(labels, self.shape, self.axis):
            labels = labels.argmax(self.axis)
        labels = shaped_as(labels, self.positions)
        numbers = labels > 0.5 if self.axis is None else np.maximum(labels, np.int8(-1))
        return np.where(self.convention.is_padding(labels), -1, numbers.astype(np.int64))

    def checked_labels(self, batch: Batch) -> Array:
        numbers, given = self.labels(batch), labels_of(batch)
        if self.axis is None:
            if not (valid := np.abs(given.reshape(self.shape)[numbers >= 0]) <= 1).all():
                raise DataError(
                    f"{np.count_nonzero(~valid)} labels are neither 0 nor 1, but the model gives "
                    "one score for each. Have it return a score for each class."
                )
        elif given.size == math.prod(self.positions):
            check_classes(
                given[(given >= 0) & (given != self.convention.ignored_label)], self.columns
            )
        elif not np.allclose(given.sum(self.axis), 1, atol=0.01):
            raise DataError(
                "The labels have a column for each class, but a row does not add up to 1. For "
                'several labels to a row, use a binary loss such as "binary_cross_entropy".'
            )
        return numbers

    def by_position(self, scores: Array) -> Array:
        """Lay a prediction's values out with a row for each position."""
        scores = scores.reshape(self.shape)
        scores = scores if self.axis is None else np.moveaxis(scores, self.axis, -1)
        return scores.reshape(-1, self.columns)


def aligned_labels(batch: Batch, convention: Convention) -> Array:
    """Put each label at the position that predicts it."""
    labels = labels_of(batch)
    if convention.shifts is None:
        raise rearranged()
    return shifted(labels) if convention.shifts else labels


def rearranged() -> DataError:
    return DataError(
        "The loss rearranges its labels, or favours low scores, so a metric cannot tell which "
        "score is for which. Pass the metric as a function of (output, label)."
    )


def shifted(labels: Array) -> Array:
    return np.concatenate([labels[:, 1:], np.full((len(labels), 1), PADDING)], 1)
