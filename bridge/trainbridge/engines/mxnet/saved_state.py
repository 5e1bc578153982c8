"""All that a run of the user's code may change. MXNet shows no write, so arrays are copied."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from mxnet.gluon import Parameter, ParameterDict
from mxnet.metric import EvalMetric

from trainbridge.audit.object_graph import inside
from trainbridge.audit.replacing import replaced
from trainbridge.audit.watch import PythonState
from trainbridge.engines.mxnet.interfaces import ids_of_arrays
from trainbridge.engines.mxnet.operations import is_tensor
from trainbridge.engines.mxnet.parameter_index import ParameterIndex
from trainbridge.values.trees import Array


class SavedState:
    """Raises ``ValueError`` if it finds what cannot be put back."""

    def __init__(
        self, parts: Sequence[Any], callables: Sequence[object], index: ParameterIndex
    ) -> None:
        self._index, self._indexed = index, set(index.parameters)
        self.python = python = _python_state(parts, callables)
        found = python.around.seen.values()
        parameters = {x for x in found if isinstance(x, Parameter)} | self._indexed
        parameters.update(p for x in found if isinstance(x, ParameterDict) for p in x.values())
        held = ids_of_arrays(parameters)
        loose = (x for x in (*python.own.tensors, *python.around.tensors) if id(x) not in held)
        self._arrays = [(x, x.asnumpy()) for x in loose if is_tensor(x)]
        self._weights: list[tuple[Any, Array]] = []
        self._generator: Any = None
        for parameter in parameters:
            self._save(parameter)

    def keep_initialised(self, parameter: Any) -> None:
        """Go back only to its first values, and to what its initializer has left of NumPy's."""
        self._save(parameter)
        self._generator = np.random.get_state()

    def moved_weights(self) -> list[tuple[Any, Array]]:
        return [(p, now) for p, old in self._weights if differs(now := p._data[0].asnumpy(), old)]

    def wrote_shared(self) -> bool:
        """Tell whether an array was written of which the devices have only one."""
        moved = any(differs(x.asnumpy(), old) for x, old in self._arrays)
        return moved or self.python.wrote_an_array()

    def restore(self) -> None:
        for parameter, old in self._weights:
            if differs(parameter._data[0].asnumpy(), old):
                self._index.written.add(parameter)
                for array in parameter._data:
                    array[:] = old
        for array, old in self._arrays:
            if differs(array.asnumpy(), old):
                array[:] = old
        self.python.restore()
        if self._generator:
            np.random.set_state(self._generator)

    def _save(self, parameter: Any) -> None:
        if parameter not in self._indexed:
            self._arrays += ((x, x.asnumpy()) for x in parameter._data or ())
        elif parameter._data:
            self._weights.append((parameter, parameter._data[0].asnumpy()))


@contextmanager
def on_initialising(note: Callable[[Any], None]) -> Iterator[None]:
    """Hear of each deferred parameter that gets its values, before forward can write it."""
    finish = Parameter._finish_deferred_init

    def finish_and_note(parameter: Any) -> None:
        if parameter._deferred_init:
            finish(parameter)
            note(parameter)

    with replaced(Parameter, "_finish_deferred_init", finish_and_note):
        yield


def differs(now: Array, old: Array) -> bool:
    return not np.array_equal(now, old, equal_nan=now.dtype.kind == "f")


def _python_state(parts: Sequence[Any], callables: Sequence[object]) -> PythonState:
    own = inside(*parts)
    # Once a parameter has values, it keeps them.
    own.holders = [x for x in own.holders if not (isinstance(x, Parameter) and x._deferred_init)]
    state = PythonState(own, callables)
    # Outside the model, a library's objects are not entered.
    outer = (x for key, x in state.around.seen.items() if key not in own.seen)
    held = inside(*(x for x in outer if isinstance(x, EvalMetric))).holders
    metrics = [vars(x) for x in held if isinstance(x, EvalMetric)]
    return PythonState(own, [*callables, *metrics]) if metrics else state
