"""A user's block as a function of its weights."""

from collections.abc import Sequence
from typing import Any

from mxnet import autograd

from trainbridge.audit.object_graph import inside
from trainbridge.audit.watch import PythonState
from trainbridge.engines.contract.native import NativeWeight, Run
from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.mxnet.inputs import argument_names, call_block
from trainbridge.engines.mxnet.operations import cast
from trainbridge.engines.mxnet.runtime import enqueueing
from trainbridge.values.trees import Tree, map_leaves

_HOLDING_USERS_CODE = ("Lambda", "HybridLambda", "SymbolBlock")


def named_parameters(block: Any) -> dict[str, Any]:
    """Use the names of save_parameters, which do not depend on what else the process has built."""
    named: dict[str, Any] = block._collect_params_with_prefix()
    return named | {
        name: p for name, p in block.collect_params().items() if p not in named.values()
    }


class NativeFunction:
    def __init__(self, block: Any) -> None:
        self._block = block
        self._names = {parameter: name for name, parameter in named_parameters(block).items()}
        self.written: frozenset[int] = frozenset()
        with enqueueing:
            for parameter in self._names:
                if not parameter._data and not parameter._deferred_init:
                    parameter.initialize()

    def argument_names(self) -> list[str]:
        return argument_names(self._block)

    def weights(self) -> list[NativeWeight]:
        described = []
        for parameter, name in self._names.items():
            values = parameter._data[0] if parameter._data else None
            if "running" in parameter.name:
                described.append(NativeWeight(name, "statistic", values))
            else:
                described.append(
                    NativeWeight(
                        name, "frozen" if parameter.grad_req == "null" else "trainable", values
                    )
                )
        return described

    def unsaved(self) -> list[Any]:
        graph = inside(self._block)
        weights = {id(x) for p in self._names for x in (*(p._data or ()), *(p._grad or ()))}
        return [x for x in (*graph.tensors, *graph.arrays) if id(x) not in weights]

    def settle(self, inputs: Tree) -> None:
        if not all(parameter._data for parameter in self._names):
            self([None] * len(self._names), inputs, training=False)

    def model_beside(self, x: Tensor) -> object:
        return self._block

    def state_beside(self, x: Tensor) -> None:
        """There is only one block."""

    def take_up(self, state: object, x: Tensor, for_looks: bool = False) -> None:
        pass

    def __call__(
        self, weights: Sequence[Tensor | None], inputs: Tree, training: bool, run: Run | None = None
    ) -> Tree:
        # The caller holds the enqueueing lock, so no other thread sees the borrowed weights.
        borrowed = [(p, x) for p, x in zip(self._names, weights, strict=True) if x is not None]
        for parameter, weight in borrowed:
            parameter.data = lambda _context=None, weight=weight: weight
        try:
            with autograd.train_mode() if training else autograd.predict_mode():
                reals = map_leaves(lambda x: cast(x, "float32"), inputs)
                return (run or call_block)(self._block, reals)
        finally:
            for parameter, _ in borrowed:
                del parameter.data

    rehearse = __call__

    def look(
        self, weights: Sequence[Tensor | None], inputs: Tree, training: bool, run: Run | None = None
    ) -> tuple[Tree, bool]:
        """Reads cannot be watched here, so only Gluon's own layers are known to make none."""
        layers: list[Any] = []
        self._block.apply(layers.append)
        are_stock = all(
            kind.__module__.startswith("mxnet.") and kind.__name__ not in _HOLDING_USERS_CODE
            for kind in map(type, layers)
        )
        if are_stock:
            return self(weights, inputs, training, run), True
        state = PythonState(inside(self._block), ())
        try:
            return self(weights, inputs, training, run), False
        finally:
            state.restore()
