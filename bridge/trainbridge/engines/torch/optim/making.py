"""Taking what a user gives as the optimizer, and refusing what a step cannot drive."""

import inspect
from typing import Any

import torch
from torch import nn

from trainbridge.engines.torch.copies.parameter_index import loss_parameters, optimized_by
from trainbridge.engines.torch.optim.serialization import move_state_to_weights
from trainbridge.engines.torch.optim.several import SeveralOptimizers
from trainbridge.errors import TrainBridgeError
from trainbridge.optimizers import Optimizer

_PLAINER = "Use an optimizer that needs only the gradients, such as Adam."


def make_optimizer(given: Any, model: nn.Module, loss: object) -> Any:
    """Take one of ours, one or a list of PyTorch's, or a function from the parameters to those."""
    if isinstance(given, Optimizer):
        return given
    parameters = [*model.parameters(), *loss_parameters(model, loss).values()]
    is_a_function = callable(given) and not isinstance(given, torch.optim.Optimizer)
    made = given(parameters) if is_a_function else given
    if isinstance(made, Optimizer):
        return made
    members = list(made) if isinstance(made, (list, tuple)) and made else [made]
    for member in members:
        _require_only_gradients(member)
        if not isinstance(member, torch.optim.Optimizer):
            found = "The optimizer function returned" if is_a_function else "The optimizer has"
            raise TrainBridgeError(
                f"{found} a {type(member).__name__}. Give a torch.optim optimizer, or a list of "
                "those. Ours take all the weights, and so cannot be in a list."
            )
        if not set(optimized_by(member) or ()) & set(parameters):
            raise TrainBridgeError(
                f"The optimizer {type(member).__name__} has none of this model's parameters, so it "
                "would train nothing. Make it again, after the model."
            )
        move_state_to_weights(member)  # Adagrad and others make it before the model has moved.
    return members[0] if len(members) == 1 else SeveralOptimizers(members)


def _require_only_gradients(optimizer: Any) -> None:
    name, step = type(optimizer).__name__, getattr(optimizer, "step", None)
    closure = inspect.signature(step).parameters.get("closure") if step else None
    # Sharpness-aware ones call their closure optional, and fail without it.
    if (closure and closure.default is closure.empty) or hasattr(optimizer, "second_step"):
        raise TrainBridgeError(
            f"{name} needs a closure that runs the model again, which a step cannot give it. "
            + _PLAINER
        )
    if getattr(optimizer, "is_second_order", False):
        raise TrainBridgeError(f"{name} needs the gradients' own graph, which is freed. {_PLAINER}")
    groups = getattr(optimizer, "param_groups", ())
    if hasattr(optimizer, "train_mode") or any("train_mode" in group for group in groups):
        raise TrainBridgeError(
            f"{name} is schedule-free: it has other weights for evaluation than for training, so "
            "the wrong ones would be validated and saved. Use AdamW, and give fit a WeightAverage."
        )
