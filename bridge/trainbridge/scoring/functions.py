"""A user's own loss or metric function."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from trainbridge.engines.contract.program import PassContext
from trainbridge.engines.contract.scores import Score
from trainbridge.errors import TrainBridgeError, UnsplittableError
from trainbridge.scoring.named_losses import Loss, added_up
from trainbridge.scoring.weighing import weigh_shard, weigh_whole
from trainbridge.values.batch import Batch
from trainbridge.values.outputs import parts_of
from trainbridge.values.trees import Tree


@dataclass(frozen=True)
class RowWise:
    """Declares that a loss or metric treats each row by itself, and returns their mean or each one.

    It then runs on every device, so large outputs need not be gathered on one.
    """

    function: Callable[..., Any]

    def __call__(self, prediction: Any, label: Any) -> Any:
        return self.function(prediction, label)


class Function:
    """Its methods take the batch whose labels to use, or None for the shard's."""

    def __init__(self, function: Callable[..., Any], is_row_wise: bool, is_loss: bool) -> None:
        self._function, self.is_row_wise, self._is_loss = function, is_row_wise, is_loss
        self._narrows_labels = False

    def scores(
        self, name: str, context: PassContext, output: Tree, batch: Batch | None
    ) -> dict[str, Score]:
        """Return its score under this name, and those of a loss's named terms."""
        plan, rows = context.plan, (batch or context.shard).rows
        is_shard = batch is None and plan.is_split
        loss, *weight = self.values(context, output, batch)
        if weight and self._is_loss and is_shard and plan.findings.is_proven and plan.findings.loss:
            raise UnsplittableError("the loss has begun to return (sum, weight)")
        if weight:
            return {name: Score(loss.total, *weight)}
        if self._is_loss:
            return weigh_shard(context, loss) if is_shard else weigh_whole(context, loss, rows)
        count, summed = math.prod(getattr(loss.total, "shape", ())), _summed(context, loss.total)
        return {name: Score(summed * rows, rows) if count == 1 else Score(summed, count)}

    def values(
        self, context: PassContext, output: Tree, batch: Batch | None
    ) -> tuple[Loss] | tuple[Loss, Any]:
        """Return its value, or its sum and its weight."""
        result = self._call(context, output, batch)
        if self._is_loss and isinstance(result, Mapping):
            terms = {name: _averaged(context, _checked(context, x)) for name, x in result.items()}
            return (added_up(context, terms),)
        if isinstance(result, tuple) and len(result) == 2:
            summed, weight = result
            weight = None if weight is None else _summed(context, _checked(context, weight))
            return Loss(_summed(context, _checked(context, summed))), weight
        _checked(context, result)
        if not self._is_loss:
            return (Loss(result),)
        if not context.plan.batch.has_rows and _is_several(context, result):
            # On MXNet, nothing could tell later that this mean is one.
            return Loss(context.ops.sum(context.ops.widened(result))), math.prod(result.shape)
        return (Loss(_averaged(context, result)),)

    def _call(self, context: PassContext, output: Tree, batch: Batch | None) -> Any:
        """Labels keep their precision, unless the function cannot mix it with the prediction's."""

        def call(like: Any) -> Any:
            labels = context.labels(batch, like)
            return context.call(self._function, output, labels, with_terms=self._is_loss)

        if not self._narrows_labels:
            try:
                return call(None)
            except RuntimeError:
                if not _has_wider_labels(context, output):
                    raise
        result = call(_first_real(context, output))
        self._narrows_labels = True
        return result


def _checked(context: PassContext, x: Any) -> Any:
    if not (context.ops.is_tensor(x) or isinstance(x, Real)):
        raise TrainBridgeError(
            f"A loss or metric returned a {type(x).__name__}. Have it return a mean over rows, a "
            "tensor with one value per row, or (sum, weight). A loss may also return a dict of "
            "the first two."
        )
    return x


def _is_several(context: PassContext, x: Any) -> bool:
    return context.ops.is_tensor(x) and not context.ops.is_scalar(x)


def _summed(context: PassContext, x: Any) -> Any:
    return context.ops.sum(x) if _is_several(context, x) else x


def _averaged(context: PassContext, x: Any) -> Any:
    if not _is_several(context, x):
        return x
    return context.call(lambda: context.ops.widened(x).mean(), with_terms=True)


def _has_wider_labels(context: PassContext, output: Tree) -> bool:
    like, labels = _first_real(context, output), parts_of(context.shard.labels, _is_numeric)
    reals = (y.dtype.name for y in labels.values() if _is_numeric(y) and y.dtype.kind == "f")
    return like is not None and any(not str(like.dtype).endswith(f".{y}") for y in reals)


def _is_numeric(value: object) -> bool:
    return hasattr(value, "dtype")


def _first_real(context: PassContext, output: Tree) -> Any:
    parts = parts_of(output, context.ops.is_tensor).values()
    return next((x for x in parts if context.ops.is_tensor(x) and "float" in str(x.dtype)), None)
