"""DJL's update formulas on MXNet's fused operators."""

from typing import Any

import mxnet as mx
from mxnet import nd

from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.contract.step import Update
from trainbridge.engines.mxnet.gluon_trainer import BorrowedTrainer
from trainbridge.engines.mxnet.interfaces import for_us
from trainbridge.engines.mxnet.parameter_index import ParameterIndex
from trainbridge.errors import TrainBridgeError
from trainbridge.optimizers import (
    SGD,
    Adam,
    AdamW,
    ClipsAfterDecay,
    Formula,
    Optimizer,
    corrected_rate,
    moments_of,
)
from trainbridge.values.trees import Array


def make_optimizer(
    given: Any, model: Any, parameter_index: ParameterIndex
) -> tuple[Any, BorrowedTrainer | None]:
    """Take one of ours, one of MXNet's, a ``gluon.Trainer``, or a function that makes one."""
    made = given
    if callable(given):
        parameters = model.collect_params()
        parameters.update({p.name: p for p in parameter_index.parameters})
        made = given(parameters)
    if isinstance(made, Optimizer):
        return made, None
    if isinstance(made, (list, tuple)):
        raise TrainBridgeError(
            "Only PyTorch takes several optimizers. Give one, and set lr_mult on the parameters."
        )
    if isinstance(made, mx.gluon.Trainer):
        parameter_index.optimized &= set(made._params)
        return made._optimizer, BorrowedTrainer(made, parameter_index)
    if not isinstance(made, mx.optimizer.Optimizer):
        raise TrainBridgeError(
            f"The optimizer function returned a {type(made).__name__}. Have it return an "
            "mx.optimizer optimizer."
        )
    # For lr_mult and wd_mult, in the order that a gluon.Trainer would give them.
    made.param_dict = dict(sorted(enumerate(parameter_index.parameters), key=lambda p: p[1].name))
    return made, None


def new_state(optimizer: Any, index: int, weight: Tensor) -> Any:
    if not isinstance(optimizer, Optimizer):
        return optimizer.create_state_multi_precision(index, for_us(weight))
    return [nd.zeros_like(for_us(weight)) for _ in range(moments_of(optimizer))]


def apply_update(
    optimizer: Any,
    update: Update,
    scale: float,
    which: tuple[int, Any, int],
    weight: Tensor,
    gradient: Tensor,
    state: Any,
    rows: Array | None,
) -> None:
    """``which`` is the parameter's number, the parameter, and the number of this update of it.

    ``rows`` are those that a sparse gradient has touched. MXNet's optimizers leave the others.
    """
    index, parameter, count = which
    weight = for_us(weight)
    if not isinstance(optimizer, Optimizer):
        gradient *= scale
        if rows is not None:
            gradient = _only(rows, gradient)
        optimizer.update_multi_precision(index, weight, gradient, state)
        return
    rate, decay = (
        update.rate_of(index) * parameter.lr_mult,
        optimizer.weight_decay * parameter.wd_mult,
    )
    if optimizer.clip is not None:
        # Left to itself, adam_update would always clip after it has added the decay.
        gradient *= scale
        if isinstance(optimizer, ClipsAfterDecay):
            gradient += weight * decay
            decay = 0.0
        nd.clip(gradient, -optimizer.clip, optimizer.clip, out=gradient)
        scale = 1.0
    shared = {"lr": rate, "wd": decay, "rescale_grad": scale, "out": weight}
    if isinstance(optimizer, AdamW):
        weight *= 1 - rate * decay
        shared["wd"] = 0.0
    if isinstance(optimizer, Adam):
        shared["lr"] = corrected_rate(optimizer, rate, count, update.correction)
        betas = {"beta1": optimizer.beta1, "beta2": optimizer.beta2}
        nd.adam_update(weight, gradient, *state, epsilon=optimizer.eps, **betas, **shared)
    elif isinstance(optimizer, Formula):
        weight -= optimizer.change(gradient * scale + weight * decay, state, rate)
    elif isinstance(optimizer, SGD) and optimizer.momentum:
        nd.sgd_mom_update(weight, gradient, *state, momentum=optimizer.momentum, **shared)
    else:
        nd.sgd_update(weight, gradient, **shared)


def _only(rows: Array, gradient: Tensor) -> Tensor:
    if not rows.size:  # MXNet has no empty arrays.
        return nd.sparse.zeros("row_sparse", gradient.shape, gradient.context, gradient.dtype)
    indices = nd.array(rows, gradient.context, rows.dtype)
    parts = nd.take(gradient, indices), indices
    return nd.sparse.row_sparse_array(parts, gradient.shape, gradient.context)
