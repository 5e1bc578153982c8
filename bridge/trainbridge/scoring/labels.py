"""Fitting labels to a prediction. They are checked here because engines clip or crash."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from trainbridge.engines.contract.operations import Operations, Tensor
from trainbridge.engines.contract.scores import PADDING, ScoreContext
from trainbridge.errors import DataError
from trainbridge.values.batch import Batch, is_array, on_host
from trainbridge.values.outputs import named_part
from trainbridge.values.trees import Array, Tree

# For so few labels and classes, a set is quicker than NumPy's five calls.
_FEW, _FEW_CLASSES = 256, 1024


def single_prediction(ops: Operations, output: Tree) -> Tensor:
    """Return the one tensor that a stock loss or metric compares with the labels."""
    prediction = output if ops.is_tensor(output) else named_part(output, "logits")
    if not ops.is_tensor(prediction):
        raise DataError(
            f"The model returned a {type(output).__name__}, but this loss or metric needs one "
            "tensor. Pass a function of (prediction, label) that picks it out."
        )
    return prediction


def labels_of(batch: Batch) -> Array:
    """Return the one array of labels: y, or else what a dict of inputs calls its labels."""
    if isinstance(batch.labels, np.ndarray):
        return batch.labels
    if batch.labels is None and has_labels_inside(batch):
        return on_host(batch.inputs["labels"])
    found = "missing" if batch.labels is None else f"a {type(batch.labels).__name__}"
    raise DataError(
        f"y is {found}, but this loss or metric needs one array. Pass one, or a function of "
        "(prediction, label)."
    )


def has_labels_inside(batch: Batch) -> bool:
    return isinstance(batch.inputs, dict) and is_array(batch.inputs.get("labels"))


def count_labels(batch: Batch) -> int:
    return labels_of(batch).size


def shaped_as(labels: Array, shape: Sequence[int]) -> Array:
    """Reshape labels, and never broadcast them: a column against a row would give a square."""
    if labels.size != math.prod(shape):
        raise DataError(
            f"The labels have shape {labels.shape}, but the prediction needs {tuple(shape)}. "
            "Check the size of the model's last layer and the shape of y."
        )
    return labels.reshape(shape)


def are_distributions(labels: Array, prediction_shape: Sequence[int], axis: int) -> bool:
    """Tell one-hot rows and class probabilities from class numbers."""
    return labels.shape == tuple(prediction_shape) and labels.ndim > 1 and labels.shape[axis] > 1


def class_numbers(
    labels: Array, prediction_shape: Sequence[int], axis: int, ignored: int | None = None
) -> Array:
    """Return checked int64 labels, shaped as the prediction less its class axis."""
    positions = list(prediction_shape)
    if len(positions) < 2:
        raise DataError(
            f"The prediction has shape {tuple(positions)}, with no axis for the classes. Have the "
            "model return one score per class, or use a binary loss."
        )
    classes = positions.pop(axis)
    labels = shaped_as(labels, positions)
    check_classes(labels, classes, ignored)
    return labels.astype(np.int64)


def check_classes(labels: Array, classes: int, ignored: int | None = None) -> None:
    if labels.size <= _FEW and _few_classes(classes).issuperset(labels.ravel().tolist()):
        return
    valid = (labels >= 0) & (labels < classes)
    if labels.dtype.kind == "f":
        valid &= labels == np.floor(labels)
    if ignored is not None:
        valid |= labels == ignored
    if not valid.all():
        label, remedy = labels[~valid][0], "Mend the data, or widen the layer."
        if label == PADDING:
            remedy = "If it marks padding, use nn.CrossEntropyLoss, or Trainbridge.pretrainedLoss."
        raise DataError(
            f"The label {label} is out of range: there are {classes} classes, so "
            f"labels and ids are whole numbers from 0 to {classes - 1}. {remedy}"
        )


@lru_cache(16)
def _few_classes(classes: int) -> frozenset[int]:
    return frozenset(range(min(classes, _FEW_CLASSES)))


def checked_binary(labels: Array, signs: bool = False) -> Array:
    valid = np.abs(labels) == 1 if signs else (labels >= 0) & (labels <= 1)
    if not valid.all():
        expected = "of -1 or 1" if signs else "from 0 to 1"
        raise DataError(f"The label {labels[~valid][0]} is out of range. Give labels {expected}.")
    return labels


def real_target(
    context: ScoreContext, prediction: Tensor, check: Callable[[Array], Array] = np.asarray
) -> Tensor:
    """Place the labels in the prediction's shape and type."""
    shape = tuple(prediction.shape)
    dtype = prediction.dtype if "float" in str(prediction.dtype) else None
    return context.put(lambda batch: shaped_as(check(labels_of(batch)), shape), dtype)


def class_target(
    context: ScoreContext, logits: Tensor, axis: int, ignored: int | None = None
) -> Tensor:
    shape = tuple(logits.shape)
    return context.put(lambda batch: class_numbers(labels_of(batch), shape, axis, ignored))


def are_whole_numbers(labels: Array) -> bool:
    """Gluon's classes are floats."""
    return labels.dtype.kind in "iu" or (labels.dtype.kind == "f" and not (labels % 1).any())
