"""PyTorch's loss modules as a sum and a weight, so that shards add up to their one-device value."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainbridge.engines.contract.scores import (
    Convention,
    Score,
    ScoreContext,
    Scorer,
)
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.ops import operations as ops
from trainbridge.scoring.labels import (
    are_distributions,
    checked_binary,
    class_target,
    count_labels,
    labels_of,
    real_target,
    shaped_as,
    single_prediction,
)
from trainbridge.values.batch import Batch
from trainbridge.values.trees import Array, Tree

_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss)
_BINARY_LOSSES = (nn.BCELoss, nn.BCEWithLogitsLoss)
_BY_ROW = (nn.MultiLabelMarginLoss, nn.MultiLabelSoftMarginLoss)


def stock_scorer(loss: object) -> Scorer | None:
    if not isinstance(loss, nn.Module) or compat.source_of_forward(loss) != nn.MSELoss.__module__:
        return None
    if any(compat.forward_hooks(loss)):  # They expect the module's own reduction.
        return None
    if isinstance(loss, _CLASS_LOSSES):
        score = partial(_score_classes, loss, _ClassWeight(loss))
        return Scorer(score, Convention(1, getattr(loss, "ignore_index", None)))
    is_binary = isinstance(loss, (*_BINARY_LOSSES, nn.MultiLabelSoftMarginLoss, nn.SoftMarginLoss))
    threshold = 0.5 if isinstance(loss, nn.BCELoss) else 0.0
    convention = Convention(is_binary=is_binary, threshold=threshold, regresses=not is_binary)
    return Scorer(partial(_score_elements, loss), convention)


class _ClassWeight:
    """What a class loss divides by for its mean."""

    def __init__(self, loss: Any) -> None:
        self._loss = loss
        self._known: tuple[Any, Array] = None, np.zeros(0)

    def __call__(self, batch: Batch) -> float:
        labels = labels_of(batch)
        counted = labels[labels != self._loss.ignore_index]
        if (weight := self._loss.weight) is None:
            return int(counted.size)
        mark = weight.data_ptr(), compat.version(weight)
        if weight.is_cpu or self._known[0] != mark:  # Reading a GPU's would be a wait.
            self._known = mark, ops.to_numpy(weight)
        # A label that is out of range is for its own shard to report.
        return float(self._known[1].take(counted.astype(np.int64), mode="clip").sum(dtype=float))


def _summing(loss: Any, context: ScoreContext) -> Any:
    """Return the loss as it is now, but summing, and with its class weights on this device."""
    summing = copy.copy(loss)
    placed = {
        name: x if x is None else context.put(partial(_buffer_of, loss, name))
        for name, x in compat.own_buffers(loss).items()
    }
    vars(summing).update(reduction="sum", _buffers=placed)
    return summing


def _buffer_of(loss: nn.Module, name: str, _: Batch) -> Any:
    return ops.widened(getattr(loss, name))


def _score_classes(
    loss: Any, class_weight: _ClassWeight, context: ScoreContext, output: Tree
) -> Score:
    logits = ops.widened(single_prediction(ops, output))
    weight: Callable[[Batch], float]
    if are_distributions(labels_of(context.shard), logits.shape, 1):
        target, classes = real_target(context, logits), logits.shape[1]
        weight = positions = partial(_count_positions, classes)
    else:
        target = class_target(context, logits, 1, getattr(loss, "ignore_index", None))
        positions = partial(_count_positions, 1)
        weight = positions if isinstance(loss, nn.MultiMarginLoss) else class_weight
    divisor = {"sum": None, "mean": weight, "none": positions}[loss.reduction]
    return Score(_summing(loss, context)(logits, target), divisor)


def _score_elements(loss: Any, context: ScoreContext, output: Tree) -> Score:
    prediction: Tensor = ops.widened(single_prediction(ops, output))
    if isinstance(loss, nn.MultiLabelMarginLoss):
        shape = tuple(prediction.shape)
        target = context.put(lambda batch: shaped_as(labels_of(batch), shape), torch.int64)
    else:
        check = checked_binary if isinstance(loss, _BINARY_LOSSES) else np.asarray
        target = real_target(context, prediction, check)
    by_row = isinstance(loss, _BY_ROW) or loss.reduction == "batchmean"
    weight = _count_rows if by_row else count_labels
    summed = _summing(loss, context)(prediction, target)
    return Score(summed, None if loss.reduction == "sum" else weight)


def _count_positions(classes: int, batch: Batch) -> float:
    return count_labels(batch) // classes


def _count_rows(batch: Batch) -> int:
    return batch.rows
