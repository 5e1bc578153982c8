"""Gluon's losses, which give one value per row. We check the labels, which MXNet would clip."""

from functools import partial
from typing import Any

from mxnet.gluon import loss as gluon_losses

from trainbridge.engines.contract.scores import Convention, Score, ScoreContext, Scorer
from trainbridge.engines.mxnet import operations as ops
from trainbridge.engines.mxnet.interfaces import for_us, for_user
from trainbridge.scoring.labels import class_target, real_target, single_prediction
from trainbridge.values.trees import Tree

_BINARY = (
    gluon_losses.HingeLoss,
    gluon_losses.SquaredHingeLoss,
    gluon_losses.LogisticLoss,
    gluon_losses.SigmoidBinaryCrossEntropyLoss,
)
_ELEMENTWISE = (
    *_BINARY,
    gluon_losses.L1Loss,
    gluon_losses.L2Loss,
    gluon_losses.HuberLoss,
    gluon_losses.KLDivLoss,
)


def read_loss(loss: Any) -> Scorer | None:
    if getattr(loss, "_batch_axis", None) != 0:
        return None
    if type(loss) is gluon_losses.SoftmaxCrossEntropyLoss:
        return Scorer(partial(_score, loss, loss._sparse_label), Convention(loss._axis))
    if type(loss) not in _ELEMENTWISE:
        return None
    threshold = 0.5 if getattr(loss, "_from_sigmoid", False) else 0.0
    is_binary = type(loss) in _BINARY
    convention = Convention(is_binary=is_binary, threshold=threshold, regresses=not is_binary)
    return Scorer(partial(_score, loss, False), convention)


def _score(loss: Any, sparse: bool, context: ScoreContext, output: Tree) -> Score:
    prediction = ops.widened(single_prediction(ops, output))
    if sparse:
        labels = ops.cast(class_target(context, prediction, loss._axis), prediction.dtype)
    else:
        labels = real_target(context, prediction)
    by_row = for_us(loss(for_user(prediction), for_user(labels)))
    return Score(ops.sum(by_row), by_row.size)
