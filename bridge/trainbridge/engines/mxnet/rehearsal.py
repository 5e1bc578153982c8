"""Runs of the user's own block that can be taken back.

Dropout is turned off. Other draws repeat, which tells a sum from a mean. But they need not take
every branch, so they keep a pass whole.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
from mxnet import autograd

from trainbridge.audit.host_draws import still_host_draws
from trainbridge.audit.joins import Sketch
from trainbridge.audit.watch import left_in
from trainbridge.engines.contract.audit import Findings, Manner, Trace, Written
from trainbridge.engines.contract.program import Pass
from trainbridge.engines.contract.scores import Score
from trainbridge.engines.mxnet import stillness
from trainbridge.engines.mxnet.interfaces import CACHES, blocks_of
from trainbridge.engines.mxnet.operations import is_tensor
from trainbridge.engines.mxnet.pass_context import MxnetPassContext, ReplicaContext
from trainbridge.engines.mxnet.saved_state import SavedState, differs, on_initialising
from trainbridge.engines.mxnet.sync_layers import meetings_set_aside
from trainbridge.values.batch import Batch
from trainbridge.values.scopes import NOTHING
from trainbridge.values.trees import Array


@contextmanager
def rehearsing(
    replica: ReplicaContext, manner: Manner, pending: dict[int, Any]
) -> Iterator["MxnetRehearsal"]:
    with replica.turn(), ExitStack() as stack:
        rehearsal = MxnetRehearsal(replica, manner, pending, stack)
        stack.enter_context(still_host_draws(rehearsal.draw_on_host))
        try:
            yield rehearsal
        finally:
            rehearsal.end()


class MxnetRehearsal:
    collectives: Sequence[str] = ()

    def __init__(
        self, replica: ReplicaContext, manner: Manner, pending: dict[int, Any], ending: ExitStack
    ) -> None:
        """``pending`` has the step's gradients so far, which make way for a backward pass."""
        self._records, self._pending = manner.with_gradients, pending
        self._replica, index = replica, replica.parameter_index
        self.is_rough, self._drew_on_host, self._coin = index.real == np.float16, False, 0.5
        # A BatchNorm that is no layer cannot be set aside, but may be meant for each device.
        self._trains = manner.training and (replica.setup.sync_batch_norm or not index.statistics())
        self._must_meet = replica.setup.is_split and replica.setup.sync_batch_norm
        self._meets = manner.training
        self._stillness = stillness.Stillness(not self._must_meet, not manner.is_live)
        self._parts: list[Any] = []
        self._written: dict[int, Any] = {}
        self.include(replica.setup.model)
        ending.enter_context(stillness.held(self._stillness))
        ending.enter_context(on_initialising(lambda p: self._state.keep_initialised(p)))

    @property
    def drew(self) -> bool:
        return self._drew_on_host or self._stillness.has_drawn

    def draw_on_host(self) -> float:
        self._drew_on_host = True
        return self._coin

    def include(self, part: Any) -> None:
        if any(part is known for known in self._parts):
            return
        self._parts.append(part)
        replica, setup = self._replica, self._replica.setup
        if self._must_meet and part is not setup.model:  # A block in a graph from Java.
            replica.sync_layers.add(part)
            replica.sync_layers.take_over()
        self._state = SavedState(self._parts, setup.callables, replica.parameter_index.parameters)
        self._state.keep(replica.parameter_index.parameters)

    @contextmanager
    def running(
        self, sample: Batch, rows: range, coin: float, meddle: Callable[[], None] | None = None
    ) -> Iterator[MxnetPassContext]:
        """Another replica can meddle only before forward and at a BatchNorm: they take turns."""

        def meet(layer: str) -> None:
            met.append(layer)
            if meddle:
                meddle()

        if meddle:
            meddle()
        met: list[str] = []
        self.collectives = met
        self._stillness.begin(sample, rows)
        shard = sample if len(rows) == sample.rows else sample.take(slice(rows.start, rows.stop))
        shard, self._coin = shard if shard.is_divisible else deepcopy(shard), coin
        none: Any = None
        plan = Pass(none, none, sample, False, Findings(), self._replica.setup.notices)
        self._context = _RehearsedPass(self._replica, shard, plan, none, self._pending)
        self._context.meet = meet if self._meets else None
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
        index, changes = self._replica.parameter_index, self._state.changes()
        self._written |= {id(holder): holder for holder, _, _ in changes}
        moved = self._state.moved_weights()
        # set_data writes every context's copy, so each replica would write on top of the last.
        everywhere = any(len(p._data) > 1 and not differs(*p._data[:2]) for p in moved)
        return Trace(
            {p.name: Written(p._data[0].asnumpy(), "same") for p in moved},
            left_in(changes, is_tensor, _read),
            self._state.python.changed_outside(),
            left_in(self._state.python.reports(), is_tensor, _read),
            everywhere or self._state.wrote_shared(),
            bool(changes or moved or index.statistics()),
            largest=self._context.tape.largest,
            draws_freely=self._stillness.has_drawn,
        )

    def restore(self) -> None:
        """A graph that it has traced lasts until its end, since tracing takes long."""
        blocks = (vars(block) for part in self._parts for block in blocks_of(part))
        graphs = [(x, {name: x[name] for name in CACHES}) for x in blocks if x.get("_cached_op")]
        self._state.restore()
        for attributes, graph in graphs:
            attributes.update(graph)

    def end(self) -> None:
        python = self._state.python
        self._state.restore()
        self._replica.parameter_index.written |= self._state.written
        if self._replica.setup.is_split:
            self._replica.habits.learn(python.own.holders + python.around.holders, self._written)


class _RehearsedPass(MxnetPassContext):
    meet: Callable[[str], None] | None = None

    def _beside_others(self) -> AbstractContextManager[None]:
        return meetings_set_aside(self.meet)


def _read(x: Any) -> Any:
    array = x.asnumpy() if is_tensor(x) else x
    return Sketch.of(array) if isinstance(array, np.ndarray) and array.dtype.kind in "biuf" else x
