"""Bringing a batch's inputs to a context, in the types that the model expects."""

import inspect
from collections.abc import Sequence
from typing import Any

import mxnet as mx

from trainbridge.batch import on_host
from trainbridge.engines.contract import Forward
from trainbridge.engines.mxnet.operations import as_gluon_expects, on_context
from trainbridge.engines.mxnet.runtime import enqueueing
from trainbridge.engines.operations import Tensor
from trainbridge.errors import DataError
from trainbridge.trees import Array, Tree, call_with, map_leaves


class FunctionalModel(mx.gluon.Block):
    """A function of parameters and inputs, as a block."""

    def __init__(self, forward: Forward, weights: Sequence[Array]) -> None:
        super().__init__(prefix="")
        self._function = forward
        self._weights = []
        with enqueueing:
            for index, array in enumerate(weights):
                weight = self.params.get(f"p{index}", shape=array.shape or (1,), dtype=array.dtype)
                weight.initialize(mx.init.Zero())
                weight.set_data(on_context(array, mx.cpu()))
                self._weights.append(weight)

    def set_trainable(self, flags: Sequence[bool]) -> None:
        with enqueueing:
            for weight, flag in zip(self._weights, flags, strict=True):
                weight.grad_req = "write" if flag else "null"

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._function([weight.data(inputs[0].context) for weight in self._weights], inputs)


def run_block(block: Any, inputs: Tree, context: mx.Context, real: object) -> Tree:
    def place(array: Any) -> Tensor:
        if isinstance(block, FunctionalModel):
            return on_context(array, context)
        return as_gluon_expects(on_host(array), context, real)

    placed = map_leaves(place, inputs)
    if isinstance(placed, dict):
        placed = _in_argument_order(block, placed)
    with context:
        return call_with(block, placed)


def _in_argument_order(block: Any, inputs: dict[str, Tree]) -> tuple[Tree, ...]:
    """A Gluon block takes no keywords, so names are matched to its forward's own."""
    hybrid = isinstance(block, mx.gluon.HybridBlock)
    names = list(inspect.signature(block.hybrid_forward if hybrid else block.forward).parameters)
    wanted = names[hybrid:][: len(inputs)]
    if set(wanted) != set(inputs):
        raise DataError(
            f"x has the keys {list(inputs)}, but the model's first arguments are {wanted}. Use "
            "those names, or pass a tuple."
        )
    return tuple(inputs[name] for name in wanted)
