"""Copying a model for another device, so that nothing in the copy still points at the original."""

import copy
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from trainbridge.audit.object_graph import MISSING, ObjectGraph, contents_of_cell
from trainbridge.engines.torch.copies import scripts
from trainbridge.errors import TrainBridgeError

Memo = dict[int, Any]  # From an original's id to its copy.


def tensor_for(x: Tensor, home: torch.device, device: torch.device, *, shared: bool) -> Tensor:
    """What lies beside the model goes to ``device``. What the user keeps elsewhere stays there."""
    data = x.data if shared else x.data.to(device if x.device == home else x.device, copy=True)
    if not isinstance(x, nn.Parameter):
        return data.requires_grad_(x.requires_grad and x.is_leaf)
    parameter = nn.Parameter(data, x.requires_grad)
    vars(parameter).update(vars(x) | vars(parameter))
    return parameter


def copy_model(model: nn.Module, device: torch.device) -> nn.Module:
    """Return a copy with weights of its own."""
    graph = scripts.object_graph_of(model)
    home = home_of(model)
    memo = copy_with(model, graph, lambda x: tensor_for(x, home, device, shared=False))
    copied: nn.Module = memo[id(model)]
    return copied


def home_of(model: nn.Module) -> torch.device:
    return next((x.device for x in (*model.parameters(), *model.buffers())), torch.device("cpu"))


def copy_with(
    model: object,
    graph: ObjectGraph,
    convert: Callable[[Tensor], Tensor],
    known: Memo | None = None,
) -> Memo:
    """``known`` has the parts that have copies already."""
    memo: Memo = (known or {}) | {id(x): convert(x) for x in graph.tensors}
    memo |= {id(array): array for array in graph.arrays}  # Read only, as far as anyone can tell.
    parts = {id(x) for x in (*graph.holders, *graph.tensors)}
    if known and graph.code:
        parts |= {key for key, x in known.items() if id(x) != key}
    closures: list[tuple[FunctionType, FunctionType]] = []
    for code in graph.code:
        _plan_code(code, parts, memo, closures)
    try:
        copy.deepcopy(model, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise TrainBridgeError(
            f"The model cannot be copied for each device: {error}. Keep locks, files and the like "
            "outside the model, or give it a __deepcopy__."
        ) from error
    for function, copied in closures:
        _fill(function, copied, memo)
    scripts.complete_copies(graph, memo)
    return memo


def flatten_recurrent_weights(model: nn.Module) -> None:
    """cuDNN wants each RNN's weights in one piece, and else copies them on every call."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def _plan_code(
    code: Any, parts: set[int], memo: Memo, closures: list[tuple[FunctionType, FunctionType]]
) -> bool:
    """Tell whether code refers to the model. Its copy then refers to the copy, and shares the rest.

    So ``lambda x: self.layer(x)`` runs this device's layer, and a hook fills the user's own list.
    """
    if id(code) in parts:
        return True
    if id(code) in memo:
        return memo[id(code)] is not code
    memo[id(code)] = code
    if isinstance(code, MethodType):
        held = [code.__self__]
    elif isinstance(code, partial):
        held = [code.func, *code.args, *code.keywords.values()]
    elif isinstance(code, FunctionType):
        held = [*map(contents_of_cell, code.__closure__ or ()), *(code.__defaults__ or ())]
    else:
        return False
    refers = [_plan_code(value, parts, memo, closures) for value in held]
    if not any(refers):
        return False
    if isinstance(code, FunctionType):
        pairs = zip(code.__closure__ or (), refers, strict=False)
        cells = tuple(CellType() if own else cell for cell, own in pairs)
        memo[id(code)] = FunctionType(code.__code__, code.__globals__, code.__name__, None, cells)
        closures.append((code, memo[id(code)]))
    else:
        del memo[id(code)]  # deepcopy knows how to bind these again.
    return True


def _fill(function: FunctionType, copied: FunctionType, memo: Memo) -> None:
    for cell, new in zip(function.__closure__ or (), copied.__closure__ or (), strict=True):
        if new is not cell and (value := contents_of_cell(cell)) is not MISSING:
            new.cell_contents = copy.deepcopy(value, memo)
    copied.__defaults__ = tuple(copy.deepcopy(value, memo) for value in function.__defaults__ or ())
    copied.__kwdefaults__ = function.__kwdefaults__
    vars(copied).update(vars(function))
