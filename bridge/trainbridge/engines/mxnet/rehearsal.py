"""Runs of the user's own block that can be taken back.

MXNet lets nobody hold a draw still. So dropout is turned off, and a block that draws anything else
is not split.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import autograd, nd

from trainbridge.audit.host_draws import still_host_draws
from trainbridge.audit.joins import Sketch
from trainbridge.audit.object_graph import ATOMS
from trainbridge.audit.replacing import replaced
from trainbridge.audit.watch import Watch, left_in
from trainbridge.engines.contract.audit import Findings, Manner, Trace, Written
from trainbridge.engines.contract.program import Pass
from trainbridge.engines.contract.scores import Score
from trainbridge.engines.mxnet.interfaces import blocks_of
from trainbridge.engines.mxnet.operations import is_tensor
from trainbridge.engines.mxnet.pass_context import MxnetPassContext, ReplicaContext
from trainbridge.engines.mxnet.saved_state import SavedState, differs, on_initialising
from trainbridge.engines.mxnet.sync_layers import meetings_set_aside
from trainbridge.values.batch import Batch
from trainbridge.values.scopes import NOTHING
from trainbridge.values.trees import Array

_SET_ASIDE = {"_active": False, "_rate": 0, "_dropout": 0}


@contextmanager
def rehearsing(
    replica: ReplicaContext, manner: Manner, pending: dict[int, Any]
) -> Iterator["MxnetRehearsal"]:
    with replica.turn(), ExitStack() as stack:
        rehearsal = MxnetRehearsal(replica, manner, pending, stack)
        stack.enter_context(meetings_set_aside(manner.training))
        stack.enter_context(still_host_draws(rehearsal.draw_on_host))
        for owner, name in ((nd, "Dropout"), (mx.npx, "dropout")):
            stack.enter_context(replaced(owner, name, lambda data, *_, **__: data))
        try:
            yield rehearsal
        finally:
            rehearsal.restore()


class MxnetRehearsal:
    collectives: Sequence[str] = ()

    def __init__(
        self, replica: ReplicaContext, manner: Manner, pending: dict[int, Any], ending: ExitStack
    ) -> None:
        """``pending`` has the step's gradients so far, which make way for a backward pass."""
        self._records, self._pending = manner.with_gradients, pending
        self._replica, self._ending, index = replica, ending, replica.parameter_index
        self.is_rough, self.drew, self._coin = index.real == np.float16, False, 0.5
        # A BatchNorm that is no layer cannot be set aside, but may be meant for each device.
        self._trains = manner.training and (replica.setup.sync_batch_norm or not index.statistics())
        self._parts: list[Any] = []
        self.include(replica.setup.model)
        ending.enter_context(on_initialising(lambda p: self._state.keep_initialised(p)))

    def draw_on_host(self) -> float:
        self.drew = True
        return self._coin

    def include(self, part: Any) -> None:
        if any(part is known for known in self._parts):
            return
        self._parts.append(part)
        replica, setup = self._replica, self._replica.setup
        must_meet = setup.is_split and setup.sync_batch_norm
        if must_meet and part is not setup.model:  # A block in a graph from Java.
            replica.sync_layers.add(part)
            replica.sync_layers.take_over()
        for block in blocks_of(part):
            self._set_aside(vars(block), _SET_ASIDE)
            if not must_meet:
                self._set_aside(getattr(block, "_kwargs", {}), {"use_global_stats": True})
        self._state = SavedState(self._parts, setup.callables, replica.parameter_index.parameters)
        self._state.keep(replica.parameter_index.parameters)

    @contextmanager
    def running(
        self, sample: Batch, rows: range, coin: float, meddle: Callable[[], None] | None = None
    ) -> Iterator[MxnetPassContext]:
        """No replica can meddle in another's forward pass, since they take turns."""
        shard = sample if len(rows) == sample.rows else sample.take(slice(rows.start, rows.stop))
        shard, self._coin = shard if shard.is_divisible else deepcopy(shard), coin
        none: Any = None
        plan = Pass(none, none, sample, False, Findings(), self._replica.setup.notices)
        self._context = MxnetPassContext(self._replica, shard, plan, none, self._pending, False)
        recording = autograd.record if self._records else autograd.pause
        with self._state.python.guarding(), recording(self._trains):
            yield self._context

    def unwatched(self) -> AbstractContextManager[object]:
        return NOTHING

    def gradient_sketch(self, scalar: Any) -> dict[str, Array]:
        gradients = self._context.gradients_of(Score(scalar, None))
        keys = self._replica.parameter_index.keys
        return {keys[index]: Sketch.of(x.asnumpy()).along[0] for index, x in gradients.items()}

    def trace(self) -> Trace:
        index, habits = self._replica.parameter_index, self._replica.habits
        changes = self._state.changes()
        counted = [at for at, _, new in changes if any(isinstance(x, ATOMS) for x in new.values())]
        if counted and habits.attributes is None:
            self._ending.callback(lambda: setattr(habits, "attributes", Watch(counted)))
        moved = self._state.moved_weights()
        # set_data writes every context's copy, so each replica would write on top of the last.
        everywhere = any(len(p._data) > 1 and not differs(*p._data[:2]) for p in moved)
        return Trace(
            {p.name: Written(p._data[0].asnumpy(), "same") for p in moved},
            left_in(changes, is_tensor, _read),
            self._state.python.changed_outside(),
            everywhere or self._state.wrote_shared(),
            bool(changes or moved or index.statistics()),
            largest=self._context.tape.largest,
        )

    def restore(self) -> None:
        self._state.restore()
        self._replica.parameter_index.written |= self._state.written

    def _set_aside(self, settings: dict[str, Any], others: dict[str, Any]) -> None:
        before = {name: settings[name] for name in others.keys() & settings.keys()}
        settings.update({name: others[name] for name in before})
        self._ending.callback(settings.update, before)


def _read(x: Any) -> Any:
    array = x.asnumpy() if is_tensor(x) else x
    return Sketch.of(array) if isinstance(array, np.ndarray) and array.dtype.kind in "biuf" else x
