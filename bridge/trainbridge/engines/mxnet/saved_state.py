"""All that a run of the user's code may change. MXNet shows no write, so arrays are copied."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import autograd
from mxnet.gluon import Parameter, ParameterDict
from mxnet.metric import EvalMetric

from trainbridge.audit.object_graph import inside, is_layer
from trainbridge.audit.replacing import replaced
from trainbridge.audit.watch import Change, PythonState
from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.mxnet.interfaces import CACHES, for_us, ids_of_arrays
from trainbridge.engines.mxnet.operations import is_tensor
from trainbridge.engines.mxnet.stillness import held

_GLUONS_OWN = mx.Context, Parameter, mx.gluon.block._BlockScope


class SavedState:
    """It leaves out the ``weights`` until it is told to keep them.

    Where it ``puts_all_back``, it raises ``ValueError`` if it finds what it cannot.
    """

    def __init__(
        self,
        parts: Sequence[Any],
        callables: Sequence[object],
        weights: Iterable[Any],
        puts_all_back: bool = True,
    ) -> None:
        self.python = python = _python_state(parts, callables, puts_all_back)
        self._own, found = set(weights), python.around.seen.values()
        others = {x for x in found if isinstance(x, Parameter)}
        others.update(p for x in found if isinstance(x, ParameterDict) for p in x.values())
        known = ids_of_arrays(others | self._own)
        loose = (x for x in (*python.own.tensors, *python.around.tensors) if id(x) not in known)
        self._arrays = [(x, _copy(x)) for x in loose if is_tensor(x) and 0 not in x.shape]
        self._weights: list[tuple[Any, Tensor]] = []
        self.written: set[Any] = set()  # The weights that it has had to put back.
        self._generator: Any = None
        self.keep(others - self._own)

    def keep(self, parameters: Iterable[Any]) -> None:
        for parameter in (p for p in parameters if p._data):
            if parameter in self._own:
                self._weights.append((parameter, _copy(parameter._data[0])))
            else:
                self._arrays += ((x, _copy(x)) for x in parameter._data)

    def keep_initialised(self, parameter: Any) -> None:
        """Go back only to its first values, and to what its initializer has left of NumPy's."""
        self.keep([parameter])
        self._generator = np.random.get_state()

    def changes(self) -> list[Change]:
        """Return those inside the model, but for what Gluon keeps for itself."""
        return users_changes(self.python.changes())

    def moved_weights(self) -> list[Any]:
        return [p for p, old in self._weights if differs(p._data[0], old)]

    def wrote_shared(self) -> bool:
        """Tell whether an array was written of which the devices have only one."""
        return any(differs(*pair) for pair in self._arrays) or self.python.wrote_an_array()

    def restore(self) -> None:
        moved = [(p, old) for p, old in self._weights if differs(p._data[0], old)]
        self.written.update(parameter for parameter, _ in moved)
        pairs = [(x, old) for p, old in moved for x in p._data]
        with autograd.pause():
            for array, old in (*pairs, *(pair for pair in self._arrays if differs(*pair))):
                old.copyto(array)
        self.python.restore()
        if self._generator:
            np.random.set_state(self._generator)


@contextmanager
def on_initialising(note: Callable[[Any], None]) -> Iterator[None]:
    """Hear of each deferred parameter that gets its values, before forward can write it."""
    finish = Parameter._finish_deferred_init

    def finish_and_note(parameter: Any) -> None:
        if parameter._deferred_init:
            with held(None):  # Its initializer may draw.
                finish(parameter)
            note(parameter)

    with replaced(Parameter, "_finish_deferred_init", finish_and_note):
        yield


def users_changes(changes: Iterable[Change]) -> list[Change]:
    kept = []
    for holder, old, new in changes:
        own = {key: x for key, x in new.items() if not _is_gluons(holder, key)}
        if own or not (new or is_layer(holder) or isinstance(holder, _GLUONS_OWN)):
            kept.append((holder, old, own))
    return kept


def _is_gluons(holder: Any, key: object) -> bool:
    if is_layer(holder):
        return key in CACHES
    return isinstance(holder, _GLUONS_OWN) and key != "_grad_req"


def differs(now: Tensor, old: Tensor) -> bool:
    """A sparse array may be too large to be made dense."""
    now, old = (x if for_us(x).stype == "default" else x.data for x in (now, old))
    return bool(now.asnumpy().tobytes() != old.asnumpy().tobytes())


def _copy(x: Tensor) -> Tensor:
    with autograd.pause():
        return x.copyto(mx.cpu())


def _python_state(
    parts: Sequence[Any], callables: Sequence[object], puts_all_back: bool
) -> PythonState:
    own = inside(*parts)
    # Once a parameter has values, it keeps them.
    own.holders = [x for x in own.holders if not (isinstance(x, Parameter) and x._deferred_init)]
    state = PythonState(own, callables, puts_all_back)
    # Outside the model, a library's objects are not entered.
    outer = (x for key, x in state.around.seen.items() if key not in own.seen)
    found = inside(*(x for x in outer if isinstance(x, EvalMetric))).holders
    metrics = [vars(x) for x in found if isinstance(x, EvalMetric)]
    return PythonState(own, [*callables, *metrics], puts_all_back) if metrics else state
