"""The metrics that have names. Each is that of all the rows, however they come."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np

from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.contract.program import PassContext
from trainbridge.engines.contract.scores import Convention, OnHost, Score, ScoreContext
from trainbridge.errors import DataError
from trainbridge.scoring import counting
from trainbridge.scoring.classes import Classes, rearranged
from trainbridge.scoring.labels import labels_of
from trainbridge.scoring.losses import l1
from trainbridge.values.batch import Batch
from trainbridge.values.tallies import Arrays, Rule, Tally
from trainbridge.values.totals import Total
from trainbridge.values.trees import Array

StockMetric = Callable[[PassContext, Tensor, Convention], Score]
NAMES = "accuracy, f1, precision, recall, auc, top5 (or any k), perplexity, mae"
_ENOUGH_TO_DOUBT = 16


class _Exponential(Rule):
    def add(self, first: Arrays, second: Arrays) -> Arrays:
        return ()

    def value(self, arrays: Arrays, mean: float) -> float:
        return math.inf if mean > math.log(np.finfo(float).max) else math.exp(mean)


class _ByRowOrByElement(Rule):
    """Its array counts the right elements, all the elements, and the rows that are not one-hot."""

    def add(self, first: Arrays, second: Arrays) -> Arrays:
        return (first[0] + second[0],)

    def value(self, arrays: Arrays, mean: float) -> float:
        right, elements, odd_rows = arrays[0]
        return float(right / elements) if odd_rows else mean


class _LoneScores:
    """The loss has not said what they are, so they are taken for logits, if they may be that.

    It counts over shards and batches, of which each alone may be too small to tell.
    """

    def __init__(self) -> None:
        self._count, self._least, self._greatest = 0, math.inf, -math.inf

    def choose(self, classes: Classes, scores: Array, has_label_0: bool) -> Array:
        self._count += scores.size
        if scores.size:
            least, greatest = float(scores.min()), float(scores.max())
            self._least, self._greatest = min(self._least, least), max(self._greatest, greatest)
        if self._count >= _ENOUGH_TO_DOUBT and self._least >= 0 and 0.5 < self._greatest <= 1:
            raise DataError(
                "The model's scores all lie between 0 and 1, and the loss does not show whether "
                "they are probabilities or logits. Use a binary loss such as nn.BCELoss, or pass "
                "the metric as a function of (prediction, label)."
            )
        if classes.convention.regresses and has_label_0:  # With -1 and 1, zero is midway.
            raise DataError(
                "The loss draws the model's scores towards labels of 0 and 1, so they are neither "
                "logits nor probabilities. Use a binary loss such as nn.BCELoss, or pass the "
                "metric as a function of (prediction, label)."
            )
        return (scores > 0).reshape(classes.shape)


_BY_ROW_OR_BY_ELEMENT = _ByRowOrByElement("accuracy")
_EXPONENTIAL, _RANKING = _Exponential("perplexity"), counting.Ranking("auc")
_DECISIONS = {
    (measure, average): counting.Decisions(measure, average)
    for measure in ("f1", "precision", "recall")
    for average in get_args(counting.Average)
}


def named_metric(name: str) -> StockMetric | None:
    if top := re.fullmatch(r"top[_-]?([1-9]\d*)(_accuracy)?", name):
        return partial(top_k, int(top[1]))
    if decided := re.fullmatch(r"(f1|precision|recall)(?:_(macro|weighted|micro))?", name):
        return partial(decisions, _LoneScores(), decided[1], decided[2])
    if name == "accuracy":
        return partial(accuracy, _LoneScores())
    return {each.__name__: each for each in (auc, perplexity, mae)}.get(name)


def accuracy(
    lone: _LoneScores, context: PassContext, prediction: Tensor, convention: Convention
) -> Score:
    ops, classes = context.ops, Classes.of(prediction, context.shard, convention, columns="classes")
    if convention.is_binary and classes.axis is not None:
        readings = classes, replace(classes, axis=None)

        def on_host(batch: Batch) -> OnHost:
            return OnHost(partial(_of_many_labels, classes, [r.labels(batch) for r in readings]))

        return Score(prediction, on_host)
    if classes.axis is None and not convention.is_binary:

        def total(labels: Array, has_label_0: bool, found: Array) -> Total:
            chosen = lone.choose(classes, found, has_label_0)
            return Total(int((chosen == labels).sum()), int((labels >= 0).sum()))

        return Score(
            prediction, lambda b: OnHost(partial(total, classes.labels(b), 0 in labels_of(b)))
        )
    are_checked = convention.is_binary or convention.class_axis is not None  # By the loss.
    labels = context.put(classes.labels if are_checked else classes.checked_labels)
    right = ops.eq(classes.chosen(ops, prediction), labels)
    return Score(ops.sum(ops.cast(right, "int64")), partial(_count, classes))


def top_k(k: int, context: ScoreContext, prediction: Tensor, convention: Convention) -> Score:
    """Of equal scores the later class ranks higher, as in scikit-learn. NaN beats nothing."""
    ops = context.ops
    classes, axis, label, is_real = _class_labels(f"top{k}", context, prediction, convention)
    upright = [1 if each == axis else size for each, size in enumerate(classes.shape)]
    across = [size if each == axis else 1 for each, size in enumerate(classes.shape)]
    own = ops.reshape(ops.pick(prediction, label, axis), upright)
    numbers = context.put(lambda _: np.arange(classes.columns).reshape(across))
    tied = ops.mul(ops.eq(prediction, own), ops.lt(numbers, ops.reshape(label, upright)))
    beaten = ops.sum(ops.cast(ops.add(ops.lt(prediction, own), tied), "float32"), [axis])
    right = ops.mul(ops.cast(ops.gte(beaten, classes.columns - k), "int64"), is_real)
    return Score(ops.sum(right), partial(_count, classes))


def perplexity(context: ScoreContext, logits: Tensor, convention: Convention) -> Score:
    ops = context.ops
    classes, axis, label, is_real = _class_labels("perplexity", context, logits, convention)
    logarithms = ops.log(logits) if convention.are_probabilities else ops.log_softmax(logits, axis)
    likelihoods = ops.pick(logarithms, label, axis)
    mask = ops.cast(is_real, "float64")  # A product with it would keep the NaN of a padded place.
    summed = ops.sum(ops.where(ops.gt(mask, 0), ops.cast(likelihoods, "float64"), mask))

    def on_host(batch: Batch) -> OnHost:
        count = _count(classes, batch)
        return OnHost(lambda found: Total(-found.item(), count, Tally(_EXPONENTIAL)))

    return Score(summed, on_host)


def decisions(
    lone: _LoneScores,
    measure: str,
    average: str | None,
    context: PassContext,
    prediction: Tensor,
    convention: Convention,
) -> Score:
    """By default that of class 1 where there are two classes, and else the mean over classes."""
    classes = Classes.of(prediction, context.shard, convention)
    is_multi_label = classes.axis is None and classes.columns > 1
    has_two = classes.columns <= 2 and not is_multi_label
    rule = _DECISIONS[measure, average or ("binary" if has_two else "macro")]
    are_scores = classes.axis is None and not convention.is_binary

    def total(labels: Array, has_label_0: bool, found: Array) -> Total:
        found = lone.choose(classes, found, has_label_0) if are_scores else found
        chosen, real = found.astype(np.int64).reshape(labels.shape), labels >= 0
        if is_multi_label:
            table = counting.count_columns(chosen, labels)
        else:
            table = counting.count_classes(chosen[real], labels[real])
        return Total(0.0, int(real.sum()), Tally(rule, table))

    chosen = prediction if are_scores else classes.chosen(context.ops, prediction)
    return Score(
        chosen, lambda b: OnHost(partial(total, classes.checked_labels(b), 0 in labels_of(b)))
    )


def auc(context: ScoreContext, prediction: Tensor, convention: Convention) -> Score:
    """With over two classes, the mean over those that occur of each one's against the rest."""
    classes = Classes.of(prediction, context.shard, convention)

    def total(labels: Array, found: Array) -> Total:
        scores = classes.by_position(found)
        labels = labels.reshape(len(scores), -1)
        real = (labels >= 0).any(1)
        scores, labels = scores[real], labels[real]
        if classes.axis is not None and classes.columns == 2:
            scores = scores[:, 1:] - scores[:, :1]
        elif classes.axis is not None:
            are_logits = not ((scores >= 0).all() and np.allclose(scores.sum(1), 1, 0, 1e-5))
            scores = counting.log_odds(scores) if are_logits else _odds(scores)
            labels = (labels == np.arange(classes.columns)).astype(np.int64)
        tally = Tally(_RANKING, counting.count_scores(scores, labels))
        return Total(math.nan if np.isnan(scores).any() else 0.0, len(scores), tally)

    return Score(prediction, lambda batch: OnHost(partial(total, classes.checked_labels(batch))))


def mae(context: ScoreContext, prediction: Tensor, convention: Convention) -> Score:
    if convention.shifts is not False:
        raise rearranged()
    return l1(context, prediction)


def _of_many_labels(classes: Classes, labels: list[Array], found: Array) -> Total:
    """Under a binary loss the labels may be one-hot classes or not, which only all of them tell."""
    numbers, bits = labels
    scores, real = found.reshape(classes.shape), bits >= 0
    right = (scores > classes.convention.threshold) == bits
    odd_rows = ((bits == 1).sum(classes.axis) != 1) & real.any(classes.axis)
    tally = Tally(_BY_ROW_OR_BY_ELEMENT, (np.array([right.sum(), real.sum(), odd_rows.sum()]),))
    return Total(int((scores.argmax(classes.axis) == numbers).sum()), numbers.size, tally)


def _odds(probabilities: Array) -> Array:
    with np.errstate(divide="ignore"):
        odds: Array = np.log(probabilities) - np.log1p(-np.minimum(probabilities, 1))
    return odds


def _count(classes: Classes, batch: Batch) -> int:
    return int(np.count_nonzero(classes.labels(batch) >= 0))


def _class_labels(
    name: str, context: ScoreContext, prediction: Tensor, convention: Convention
) -> tuple[Classes, int, Tensor, Tensor]:
    """Return the classes, their axis, labels that are all in range, and 1 where one is real."""
    classes = Classes.of(prediction, context.shard, convention, columns="classes")
    if classes.axis is None:
        raise DataError(
            f"The prediction has shape {classes.shape}, but {name} needs a score for each class. "
            "Use accuracy for a single logit."
        )
    ops, labels = context.ops, context.put(classes.checked_labels)
    is_real = ops.cast(ops.gte(labels, 0), "int64")
    return classes, classes.axis, ops.mul(labels, is_real), is_real
