"""What follows the shards and runs once, cut off from their graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trainbridge.engines.contract.scores import Score
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.modes import intercept
from trainbridge.engines.torch.ops.operations import as_tensor
from trainbridge.errors import UnsplittableError
from trainbridge.values.scopes import NOTHING
from trainbridge.values.trees import Array

_A_SHARD = 0  # Stands, among the ids of a value's leaves, for a part of a shard's own graph.


class TorchHead:
    def __init__(
        self,
        seed_for: Callable[[Score, bool], Tensor | None],
        device: torch.device,
        parameters: Sequence[Tensor],
    ) -> None:
        self._seed_for, self._device = seed_for, device
        self._parameters = parameters
        self._homes: dict[int, torch.device] = {}  # Of the taken tensors, by id.
        self._first_node = compat.next_node_number()

    def take(self, x: Tensor | Array, like: Tensor) -> Tensor:
        source = as_tensor(x).detach()
        taken = source.to(self._device, like.dtype)
        self._homes[id(taken)] = source.device
        return taken.requires_grad_(like.requires_grad)

    def backward(self, loss: Score, taken: Sequence[Tensor], trains: bool) -> list[Tensor | None]:
        if (seed := self._seed_for(loss, True)) is not None:
            with NOTHING if trains else _leaving_gradients(self._parameters):
                compat.backward((loss.sum,), (seed,))
        return [None if x.grad is None else x.grad.to(self._homes[id(x)]) for x in taken]

    def uses_a_shard(self, loss: Tensor) -> bool:
        return _A_SHARD in self._leaves_under(loss)

    def guarding(self) -> intercept.Intercept:
        """Refuse a derivative of one output by another, or by a weight: the cut would lose it."""

        def grad(function: Any, outputs: Any, inputs: Any, *rest: Any, **named: Any) -> Any:
            used = self._leaves_under(outputs) & self._homes.keys()
            by = self._leaves_under(inputs)
            by_outputs = by & self._homes.keys()
            if (by_outputs and used - by_outputs) or (used and by & set(map(id, self._parameters))):
                raise UnsplittableError("the loss differentiates through the model")
            return function(outputs, inputs, *rest, **named)

        return intercept.Intercept({torch.autograd.grad: grad})

    def _leaves_under(self, values: Any) -> set[int]:
        tensors = [
            x for x in compat.tree_leaves(values) if isinstance(x, Tensor) and x.requires_grad
        ]
        leaves = {id(x) for x in tensors if x.is_leaf}
        pending: list[Any] = [x.grad_fn for x in tensors]
        own_nodes, seen = range(self._first_node, compat.next_node_number()), set()
        while pending:
            if (node := pending.pop()) is None or node in seen:
                continue
            seen.add(node)
            if hasattr(node, "variable"):
                leaves.add(id(node.variable))
            elif compat.node_number(node) in own_nodes:
                pending += (following for following, _ in node.next_functions)
            else:
                leaves.add(_A_SHARD)
        return leaves


@contextmanager
def _leaving_gradients(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Sharded weights hold those of the step's earlier batches."""
    pending = [x.grad for x in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in zip(parameters, pending, strict=True):
            parameter.grad = gradient
