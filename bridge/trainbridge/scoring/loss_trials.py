"""Trying the user's loss on scores and labels that are made up, to see how it reads them."""

import math
import statistics
from dataclasses import dataclass, replace

import numpy as np

from trainbridge.audit.comparison import Comparison, Subject
from trainbridge.audit.term_rules import number
from trainbridge.engines.contract.scores import PADDING, Convention
from trainbridge.scoring.classes import shifted
from trainbridge.scoring.labels import are_whole_numbers
from trainbridge.values.trees import Array


@dataclass(frozen=True)
class LossTrials:
    """All but the first need a loss function, since a model's own loss takes no other scores."""

    comparison: Comparison
    subject: Subject
    scores: Array
    labels: Array

    def uses_first_label(self) -> bool:
        """Nothing comes before the first, so a loss that predicts the next label cannot use it."""
        labels, losses = self.labels, set()
        for label in (labels[labels >= 0].min(), labels.max(), labels[:, 1 % labels.shape[1]]):
            edited = labels.copy()
            edited[:, 0] = label
            losses.add(self._loss(None, edited))
        return len(losses) > 1

    def shifts_elements(self) -> bool:
        """Tell whether each score is for the next label, as a forecast's may be."""
        x, y = self.scores, self.labels
        unused, used = ((_rolled(x, ends[0]), _rolled(y, ends[1])) for ends in [(-1, 0), (0, -1)])
        return self._loss(x, y) == self._loss(*unused) != self._loss(*used)

    def by_slopes(self) -> Convention | None:
        """Against a label of 0, a loss of probabilities is far steeper near 1 than near 0."""
        labels = self.labels
        is_one_hot = labels.size > len(labels) and (labels.sum(-1) == 1).all()
        if is_one_hot or not np.isin(labels, (0, 1)).all():
            return None

        def loss(score: float) -> float:
            return self._loss(np.full_like(self.scores, score), np.zeros_like(labels))

        near_0, above_0, below_1, near_1 = map(loss, (0.001, 0.1, 0.9, 0.999))
        ratio = (above_0 - near_0) / (near_1 - below_1) if near_1 > below_1 else 1
        if 0 <= ratio < 0.85:  # A straight line could be either.
            return Convention(is_binary=True, threshold=0.5 if ratio < 0.15 else 0.0)
        return Convention(regresses=True) if loss(-1) > near_0 else None

    def with_class_axis(self, convention: Convention) -> Convention:
        """It is the one on which a high score for each label lowers the loss most."""
        shape, labels = self.scores.shape, self.labels

        def gain(axis: int) -> float:
            marks = np.moveaxis(np.equal.outer(labels, np.arange(shape[axis])), -1, axis)
            right = (marks.astype(self.scores.dtype) + 1 / shape[axis]) / 2  # Probabilities too.
            worse, better = (self._loss(x, labels) for x in (np.roll(right, 1, axis), right))
            return 0.0 if math.isclose(worse, better, rel_tol=1e-3) else worse - better

        axes = {1, len(shape) - 1} if are_whole_numbers(labels) and len(shape) > 1 else ()
        fitting = (axis for axis in axes if shape[:axis] + shape[axis + 1 :] == labels.shape)
        gains = {axis: gain(axis) for axis in fitting if labels.max() < shape[axis]}
        if max(gains.values(), default=0) < 0:  # As with distances.
            return replace(convention, shifts=None)
        is_second = len(gains) > 1 and gains[1] > gains[len(shape) - 1]
        return replace(convention, class_axis=1) if is_second else convention

    def with_padding(self, convention: Convention) -> Convention:
        """Zero, or a label at an end of the rows, is padding if the loss ignores its scores."""
        scores, labels = self.scores, self.labels
        if convention.ignored_label is not None or scores.shape[:2] != labels.shape:
            return convention

        def aligned(given: Array) -> Array:
            return shifted(given) if convention.shifts else given

        def is_ignored(label: int) -> bool:
            given = labels.copy()
            if label not in aligned(given):  # Later batches may have padding.
                given[:, -1] = label
            places = aligned(given) == label
            edited = scores + places[..., None] * np.arange(scores.shape[2], dtype=scores.dtype)
            return self._loss(scores, given) == self._loss(edited, given)

        ends = (int(statistics.mode(labels[:, end])) for end in (0, -1))
        ignored = [*filter(is_ignored, {0, *ends} - {PADDING})]
        if len(ignored) > 1:
            return replace(convention, shifts=None)
        return replace(convention, ignored_label=next(iter(ignored), None))

    def _loss(self, scores: Array | None, labels: Array) -> float:
        """With no scores, the model makes them."""
        comparison, subject = self.comparison, self.subject
        sample, rows = comparison.sample, comparison.all_rows
        if sample.labels is None:
            batch = replace(sample, inputs=sample.inputs | {"labels": labels})
        else:
            batch = replace(sample, labels=labels)
        try:
            with comparison.rehearsal.running(batch, rows, comparison.coin) as context:
                if scores is None:
                    output = subject.forward(context, rows)
                else:
                    output = context.put(lambda _: scores)
                return number(context.ops, subject.loss(context, output)[0])
        finally:
            comparison.rehearsal.restore()


def _rolled(x: Array, column: int) -> Array:
    """Give one column's values to other rows."""
    edited = x.copy()
    edited[:, column] = np.roll(x[:, column], 1, 0)
    return edited
