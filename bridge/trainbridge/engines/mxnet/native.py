"""A user's block as a function of its weights."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mxnet import autograd

from trainbridge.audit.object_graph import inside
from trainbridge.audit.writes import is_a_log
from trainbridge.engines.contract.native import NativeWeight, Run
from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.mxnet.inputs import argument_names, call_block
from trainbridge.engines.mxnet.interfaces import ids_of_arrays
from trainbridge.engines.mxnet.operations import cast, copy_into
from trainbridge.engines.mxnet.runtime import enqueueing
from trainbridge.engines.mxnet.saved_state import SavedState, differs
from trainbridge.values.trees import Tree, map_leaves

_HOLDING_USERS_CODE = ("Lambda", "HybridLambda", "SymbolBlock")
_borrowed = threading.local()  # Replicas are in one block at once, while they meet at a BatchNorm.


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
        self.writes_shared = False
        with enqueueing:
            for parameter in self._names:
                if not parameter._data and not parameter._deferred_init:
                    parameter.initialize()
                parameter.data = partial(_data, parameter)
                parameter.set_data = partial(_set_data, parameter)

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
        graph, weights = inside(self._block), ids_of_arrays(self._names)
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

    def save_shared(self, x: Tensor) -> Callable[[], None]:
        return self._saved().restore

    def __call__(
        self, weights: Sequence[Tensor | None], inputs: Tree, training: bool, run: Run | None = None
    ) -> Tree:
        _borrowed.weights = dict(zip(self._names, weights, strict=True))
        try:
            with autograd.train_mode() if training else autograd.predict_mode():
                reals = map_leaves(lambda x: cast(x, "float32"), inputs)
                return (run or call_block)(self._block, reals)
        finally:
            _borrowed.weights = {}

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
        saved, spares = self._saved(), [None if x is None else copy_into(None, x) for x in weights]
        try:
            outputs = self(spares, inputs, training, run)
            roles = [weight.role for weight in self.weights()]
            self.written |= {
                i
                for i, (x, spare) in enumerate(zip(weights, spares, strict=True))
                if x is not None and roles[i] != "statistic" and differs(spare, x)
            }
            self.writes_shared = self.writes_shared or _has_changed(saved)
        finally:
            saved.restore()
        return outputs, False

    def _saved(self) -> SavedState:
        return SavedState([self._block], (), self._names, puts_all_back=False)


def _has_changed(saved: SavedState) -> bool:
    is_outside = not all(map(is_a_log, saved.python.changed_outside()))
    return is_outside or bool(saved.changes()) or saved.wrote_shared()


def _assign(x: Tensor, values: Tensor) -> None:
    with autograd.pause():
        x[:] = values


def _data(parameter: Any, ctx: Any = None) -> Tensor:
    weight = getattr(_borrowed, "weights", {}).get(parameter)
    return type(parameter).data(parameter, ctx) if weight is None else weight


def _set_data(parameter: Any, data: Tensor) -> None:
    weight = getattr(_borrowed, "weights", {}).get(parameter)
    type(parameter).set_data(parameter, data) if weight is None else _assign(weight, data)
