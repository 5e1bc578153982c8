"""Finding out how the user's own loss reads predictions and labels, for the stock metrics."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from trainbridge.audit.comparison import Comparison, Subject
from trainbridge.audit.term_rules import number
from trainbridge.engines.contract.scores import PADDING, Convention, SeenLoss
from trainbridge.errors import DataError
from trainbridge.scoring.classes import shifted
from trainbridge.scoring.labels import labels_of, single_prediction
from trainbridge.values.batch import Batch, on_host
from trainbridge.values.trees import Array

_OF_CLASSES = ("cross_entropy", "nll_loss")
_BINARY = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
_OF_DISTANCES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")


def find_convention(
    comparison: Comparison, subject: Subject, is_function: bool
) -> Convention | None:
    """Return None if this sample cannot tell."""
    try:
        with comparison.running(comparison.all_rows) as (context, output):
            ops, labels = context.ops, labels_of(comparison.sample)
            scores = ops.to_numpy(single_prediction(ops, output)).copy()
            subject.loss(context, output)
            seen = [
                each._replace(prediction=ops.to_numpy(each.prediction), labels=on_host(each.labels))
                for each in context.seen_losses
            ]
    except DataError:  # The metric itself will say what it lacks.
        return Convention()
    finally:
        comparison.rehearsal.restore()
    if np.isnan(scores).any():
        return None
    convention = _as_seen(seen, scores)
    if _are_within(scores) and scores.ndim > 1 and np.allclose(scores.sum(-1), 1, 0, 1e-4):
        convention = replace(convention, are_probabilities=scores.shape[-1] > 1)
    if scores.ndim > 2 and labels.ndim == 2 and labels.dtype.kind in "iu":
        shifts = _shifts_as_seen(seen, scores, labels)
        if shifts is None and len(np.unique(labels[labels >= 0])) > 1:
            shifts = False if _uses_first_label(comparison, subject, labels) else None
        convention = replace(convention, shifts=shifts)
    of_scores = [each for each in seen if each.prediction.size == scores.size]
    if any(_are_other_classes(each, labels) for each in of_scores) and not convention.shifts:
        return replace(convention, shifts=None)
    with suppress(RuntimeError, TypeError, AttributeError, IndexError, ValueError):
        if is_function and scores.size == labels.size:
            return _by_slopes(comparison, subject, scores, labels) or convention
        if is_function and labels.ndim == 2 and scores.ndim == 3 and convention.shifts is not None:
            return _with_padding(comparison, subject, scores, labels, convention)
    return convention


def _as_seen(seen: list[SeenLoss], scores: Array) -> Convention:
    for name, prediction, _, ignored in seen:
        if name in _BINARY and prediction.size == scores.size:
            taken = prediction.ravel() if name == _BINARY[0] else _sigmoid(prediction.ravel())
            are_logits = np.allclose(taken, _sigmoid(scores.ravel()), 0, 1e-3)
            if scores.max() <= 0 and _are_logarithms(scores.ravel(), taken):
                return Convention(is_binary=True, threshold=math.log(0.5))
            return Convention(
                is_binary=True, threshold=0.5 * (_are_within(scores) and not are_logits)
            )
        if name in _OF_CLASSES:
            axis = 1 if np.array_equal(prediction, scores) else None
            return Convention(axis, None if ignored == PADDING else ignored)
    drawn = (each.prediction.ravel() for each in seen if each.name in _OF_DISTANCES)
    regresses = any(np.array_equal(prediction, scores.ravel()) for prediction in drawn)
    return Convention(regresses=regresses)


def _are_logarithms(scores: Array, probabilities: Array) -> bool:
    """Far below zero, a sigmoid is an exponential too."""
    fits = partial(np.allclose, probabilities, rtol=1e-5, atol=0)
    return fits(np.exp(scores)) and not fits(np.exp(scores) / (1 + np.exp(scores)))


def _are_within(scores: Array) -> bool:
    return bool(scores.min() >= 0 and scores.max() <= 1)


def _sigmoid(x: Array) -> Array:
    halves: Array = np.tanh(x / 2) / 2
    return halves + 0.5


def _are_other_classes(seen: SeenLoss, labels: Array) -> bool:
    """Tell whether the loss numbers the classes in a way of its own."""
    if (
        seen.name not in _OF_CLASSES
        or seen.labels.size != labels.size
        or seen.labels.dtype.kind == "f"
    ):
        return False
    taken, given = seen.labels.ravel(), labels.ravel()
    is_real = (taken != seen.ignored_label) & (given != PADDING)
    is_rearranged = np.array_equal(np.sort(taken), np.sort(given))  # As under mixup.
    if labels.ndim == 2 and labels.shape[1] > 1 and not np.array_equal(taken, given):
        # A roll along each row keeps the same labels too.
        is_rearranged &= not np.array_equal(taken.reshape(labels.shape)[:, :-1], labels[:, 1:])
    return not (is_rearranged or np.array_equal(taken[is_real], given[is_real]))


def _with_padding(
    comparison: Comparison, subject: Subject, scores: Array, labels: Array, convention: Convention
) -> Convention:
    """A label that ends a row is padding if the loss takes no notice of the scores for it."""
    aligned = shifted(labels) if convention.shifts else labels
    ends, counts = np.unique(labels[:, -1], return_counts=True)
    is_end = aligned == (label := int(ends[counts.argmax()]))
    if convention.ignored_label is not None or scores.shape[:2] != labels.shape or not is_end.any():
        return convention
    edited = scores + is_end[..., None] * np.arange(scores.shape[2], dtype=scores.dtype)
    losses = {_loss_on(comparison, subject, comparison.sample, x) for x in (scores, edited)}
    return replace(convention, ignored_label=label) if len(losses) == 1 else convention


def _shifts_as_seen(seen: list[SeenLoss], scores: Array, labels: Array) -> bool | None:
    ways = (False, scores, labels), (True, scores[:, :-1], labels[:, 1:])
    for each in (each for each in seen if each.name in _OF_CLASSES):
        total = each.prediction.sum(dtype=float)
        fitting = {
            shifts
            for shifts, prediction, target in (*ways, (True, scores, shifted(labels)))
            if np.array_equal(target.ravel(), each.labels.ravel())
            and np.isclose(prediction.sum(dtype=float), total, 1e-9)
        }
        if len(fitting) == 1:
            return fitting.pop()
    return None


def _uses_first_label(comparison: Comparison, subject: Subject, labels: Array) -> bool:
    """Nothing comes before the first, so a loss that predicts the next label cannot use it."""
    sample, losses = comparison.sample, set()
    for label in (labels[labels >= 0].min(), labels.max(), labels[:, 1 % labels.shape[1]]):
        edited = labels.copy()
        edited[:, 0] = label
        if sample.labels is None:
            batch = replace(sample, inputs=sample.inputs | {"labels": edited})
        else:
            batch = replace(sample, labels=edited)
        losses.add(_loss_on(comparison, subject, batch))
    return len(losses) > 1


def _by_slopes(
    comparison: Comparison, subject: Subject, scores: Array, labels: Array
) -> Convention | None:
    """Against a label of 0, a loss of probabilities is far steeper near 1 than near 0."""
    is_one_hot = labels.size > len(labels) and (labels.sum(-1) == 1).all()
    if is_one_hot or not np.isin(labels, (0, 1)).all():
        return None
    batch = replace(comparison.sample, labels=np.zeros_like(labels))
    near_0, above_0, below_1, near_1 = (
        _loss_on(comparison, subject, batch, np.full_like(scores, score))
        for score in (0.001, 0.1, 0.9, 0.999)
    )
    ratio = (above_0 - near_0) / (near_1 - below_1) if near_1 > below_1 else 1
    if 0 <= ratio < 0.85:  # A straight line could be either.
        return Convention(is_binary=True, threshold=0.5 if ratio < 0.15 else 0.0)
    return None


def _loss_on(comparison: Comparison, subject: Subject, batch: Batch, scores: Any = None) -> float:
    rehearsal, rows = comparison.rehearsal, comparison.all_rows
    try:
        with rehearsal.running(batch, rows, comparison.coin) as context:
            is_given = scores is not None
            output = context.put(lambda _: scores) if is_given else subject.forward(context, rows)
            return number(context.ops, subject.loss(context, output)[0])
    finally:
        rehearsal.restore()
