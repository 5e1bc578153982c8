"""Bringing a batch's inputs to a context, in the types that the model expects."""

import inspect
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np

from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.mxnet.functional import FunctionalModel
from trainbridge.engines.mxnet.interfaces import for_user
from trainbridge.engines.mxnet.operations import as_gluon_expects, on_context
from trainbridge.errors import DataError
from trainbridge.values.batch import arrays_of, on_host, unpacked
from trainbridge.values.reading import OF_MXNET
from trainbridge.values.trees import Tree, call_with


class InputTypes:
    """Gluon makes reals of NumPy's arrays. Its own keep their types, if the model takes those.

    So do masks under ``mx.np``, which has truth values.
    """

    def __init__(self, real: Any, has_masks: bool) -> None:
        self._real, self._has_masks = real, has_masks
        self.keeps: dict[Hashable, bool] = {}  # By an input's name and type, as runs have shown.

    def untried(self, inputs: Tree) -> list[Hashable]:
        named = ((name, x.dtype) for name, entry in _entries(inputs) for x in arrays_of(entry))
        keys = dict.fromkeys(key for key in named if self._may_keep(key[1]))
        return [key for key in keys if key not in self.keeps]

    def place(self, name: Hashable, context: mx.Context, array: Any) -> Tensor:
        keeps = self.keeps.get((name, array.dtype))
        if keeps and self._is_its_own(array.dtype):
            return for_user(on_context(array, context, array.dtype.type))
        real = np.float32 if keeps else self._real
        return for_user(as_gluon_expects(on_host(array), context, real))

    def _may_keep(self, dtype: Any) -> bool:
        """Sixteen bits hold whole numbers, such as ids, only up to 2,048."""
        return self._is_its_own(dtype) or np.dtype(self._real) == np.float16 != dtype

    def _is_its_own(self, dtype: Any) -> bool:
        if getattr(dtype, "metadata", None) == OF_MXNET:
            return bool(dtype != self._real)
        return self._has_masks and dtype == np.bool_


def run_block(block: Any, inputs: Tree, context: mx.Context, types: InputTypes) -> Tree:
    def placed(name: Hashable, entry: Tree) -> Tree:
        if isinstance(block, FunctionalModel):
            return unpacked(partial(on_context, context=context), entry)
        return unpacked(partial(types.place, name, context), entry)

    with context:
        by_name = {name: placed(name, entry) for name, entry in _entries(inputs)}
        if isinstance(inputs, dict):
            return call_block(block, by_name)
        return call_block(
            block, tuple(by_name.values()) if isinstance(inputs, tuple) else by_name[0]
        )


def call_block(block: Any, inputs: Tree) -> Tree:
    """Call a block. It takes no keywords, so names are matched to its forward's own."""
    if not isinstance(inputs, dict):
        return call_with(block, inputs)
    wanted = argument_names(block)[: len(inputs)]
    if set(wanted) != set(inputs):
        raise DataError(
            f"x has the keys {list(inputs)}, but the model's first arguments are {wanted}. Use "
            "those names, or pass a tuple."
        )
    return block(*(inputs[name] for name in wanted))


def argument_names(block: Any) -> list[str]:
    hybrid = isinstance(block, mx.gluon.HybridBlock)
    names = list(inspect.signature(block.hybrid_forward if hybrid else block.forward).parameters)
    return names[hybrid:]


def _entries(inputs: Tree) -> Iterable[tuple[Hashable, Tree]]:
    if isinstance(inputs, dict):
        return inputs.items()
    return enumerate(inputs if isinstance(inputs, tuple) else (inputs,))
