"""Finding out how the user's own loss reads predictions and labels, for the stock metrics."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from trainbridge.audit.comparison import Comparison, Subject
from trainbridge.engines.contract.scores import PADDING, Convention, SeenLoss
from trainbridge.errors import DataError
from trainbridge.scoring.classes import Classes, shifted
from trainbridge.scoring.labels import are_whole_numbers, labels_of, single_prediction
from trainbridge.scoring.loss_trials import LossTrials
from trainbridge.values.batch import on_host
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
    convention, trials = _as_seen(seen, scores), LossTrials(comparison, subject, scores, labels)
    axis = Classes.of(scores, comparison.sample, convention, columns="classes").axis
    if axis and _are_within(scores) and np.allclose(scores.sum(axis), 1, 0, 1e-4):
        convention = replace(convention, are_probabilities=True)
    if scores.ndim > 2 and labels.ndim == 2 and are_whole_numbers(labels):
        shifts = _shifts_as_seen(seen, scores, labels)
        if shifts is None and len(np.unique(labels[labels >= 0])) > 1:
            shifts = False if trials.uses_first_label() else None
        convention = replace(convention, shifts=shifts)
    of_scores = [each for each in seen if each.prediction.size == scores.size]
    renumbers = any(_are_other_classes(each, labels) for each in of_scores)
    if (renumbers and not convention.shifts) or _shifts_elements_as_seen(seen, scores, labels):
        return replace(convention, shifts=None)
    return _as_tried(convention, trials, seen, scores, labels) if is_function else convention


def _as_tried(
    convention: Convention, trials: LossTrials, seen: list[SeenLoss], scores: Array, labels: Array
) -> Convention:
    """A function can be called on other scores and labels, though it may fail on them."""
    with suppress(RuntimeError, TypeError, AttributeError, IndexError, ValueError):
        if _has_a_score_for_each_step(scores, labels) and trials.shifts_elements():
            return replace(convention, shifts=None)
        if scores.size == labels.size:
            is_sure = _were_given_to(_BINARY, seen, scores)
            return convention if is_sure else trials.by_slopes() or convention
        if convention.shifts is False and convention.class_axis is None:
            convention = trials.with_class_axis(convention)
        if labels.ndim == 2 and scores.ndim == 3 and convention.shifts is not None:
            return trials.with_padding(convention)
    return convention


def _has_a_score_for_each_step(scores: Array, labels: Array) -> bool:
    has_steps = labels.ndim > 1 and labels.shape[1] > 1
    return has_steps and scores.size == labels.size and scores.shape[:2] == labels.shape[:2]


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
    return Convention(regresses=_were_given_to(_OF_DISTANCES, seen, scores))


def _were_given_to(losses: tuple[str, ...], seen: list[SeenLoss], scores: Array) -> bool:
    given = (each.prediction.ravel() for each in seen if each.name in losses)
    return any(np.array_equal(prediction, scores.ravel()) for prediction in given)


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


def _shifts_elements_as_seen(seen: list[SeenLoss], scores: Array, labels: Array) -> bool:
    if not _has_a_score_for_each_step(scores, labels):
        return False
    shift = scores[:, :-1].ravel(), labels[:, 1:].ravel()
    taken = ((each.prediction.ravel(), each.labels.ravel()) for each in seen)
    return any(all(map(np.array_equal, pair, shift)) for pair in taken)
