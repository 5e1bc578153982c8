"""DJL's update formulas on MXNet's fused operators."""

import math
from typing import Any

from mxnet import nd

from trainbridge.engines.contract import Update
from trainbridge.engines.operations import Tensor
from trainbridge.optimizers import SGD, Adam, AdamW, Optimizer


def new_state(optimizer: Any, index: int, weight: Tensor) -> Any:
    if not isinstance(optimizer, Optimizer):
        return optimizer.create_state_multi_precision(index, weight)
    return [nd.zeros_like(weight) for _ in range(optimizer._moments)]


def apply_update(
    optimizer: Any, update: Update, index: int, weight: Tensor, gradient: Tensor, state: Any
) -> None:
    if not isinstance(optimizer, Optimizer):
        gradient *= update.scale
        optimizer.update_multi_precision(index, weight, gradient, state)
        return
    scale = update.scale
    if optimizer.clip is not None:
        # Left to itself, adam_update would clip after it has added the decay.
        gradient *= scale
        nd.clip(gradient, -optimizer.clip, optimizer.clip, out=gradient)
        scale = 1.0
    shared = {"lr": update.rate, "wd": optimizer.weight_decay, "rescale_grad": scale, "out": weight}
    if isinstance(optimizer, AdamW):
        weight *= 1 - update.rate * optimizer.weight_decay
        shared["wd"] = 0.0
    if isinstance(optimizer, Adam):
        beta1, beta2 = optimizer.beta1, optimizer.beta2
        shared["lr"] *= math.sqrt(1 - beta2**update.number) / (1 - beta1**update.number)
        nd.adam_update(
            weight, gradient, *state, beta1=beta1, beta2=beta2, epsilon=optimizer.eps, **shared
        )
    elif isinstance(optimizer, SGD) and optimizer.momentum:
        nd.sgd_mom_update(weight, gradient, *state, momentum=optimizer.momentum, **shared)
    else:
        nd.sgd_update(weight, gradient, **shared)
