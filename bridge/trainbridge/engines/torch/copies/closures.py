"""What the user's code reads outside the model. The replicas share it, but a graph freezes it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from trainbridge.audit.object_graph import ObjectGraph, Variable, outside
from trainbridge.audit.watch import Watch
from trainbridge.engines.torch.copies.reach import whole_reach
from trainbridge.engines.torch.copies.tensors import TensorWatch
from trainbridge.engines.torch.ops.losses import stock_scorer


class ClosureWatch:
    def __init__(
        self, model: ObjectGraph, callables: Sequence[object], home: torch.device, is_wary: bool
    ) -> None:
        whole = whole_reach(model, callables) if is_wary else None
        found, self._home = whole or outside(model, callables), home
        # A stock loss's class weights are inputs of a graph, wherever they are.
        stock = (each for each in callables if isinstance(each, nn.Module) and stock_scorer(each))
        inputs = {id(buffer) for loss in stock for buffer in loss.buffers()}
        self._holders = Watch(found.holders)
        tensors = [x for x in found.tensors if id(x) not in inputs]
        self._tensors = TensorWatch(tensors)
        # An edit through .data would not show.
        self.sees_all = bool(whole) and not any(x.is_cpu for x in (*tensors, *model.tensors))
        self.generators, self.code = found.generators, found.followed

    def unchanged(self) -> bool:
        return self._holders.unchanged() and self._tensors.unchanged()

    def was_assigned(self) -> bool:
        return not self._holders.unchanged()

    def unseen_by_graphs(self) -> str | None:
        """Name a change. A graph does read the present values of tensors on its own device."""
        for holder, _, new in self._holders.changes():
            return name_of_change(holder, new)
        if self._tensors.moved() or any(x.device != self._home for x in self._tensors.changed()):
            return "a tensor that its code refers to"
        return None


def name_of_change(holder: Any, new: Mapping[Any, Any]) -> str:
    if isinstance(holder, Variable):
        return f"the variable {holder.name}"
    keys = [key for key in new if isinstance(key, str)]
    return f"{type(holder).__name__}.{keys[0]}" if keys else f"a {type(holder).__name__} in it"
