"""One replica's part of the update. It holds that part's state, and passes its result on."""

from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx

from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.contract.step import Update
from trainbridge.engines.mxnet.interfaces import for_us
from trainbridge.engines.mxnet.operations import on_context
from trainbridge.engines.mxnet.runtime import enqueueing
from trainbridge.engines.mxnet.update import apply_update, new_state
from trainbridge.values.trees import Array, leaves


class OptimizerShard:
    def __init__(self, parameters: Mapping[int, Any], context: mx.Context, optimizer: Any) -> None:
        self.parameters = parameters
        self.gradients: dict[int, Tensor] = {}  # From the sum until the update.
        self.has_gradients = False
        self.updates: dict[int, int] = {}
        self._context = context
        self._optimizer = optimizer
        self._states: dict[int, Any] = {}

    def receive(self, gradients: dict[int, Tensor]) -> None:
        self.gradients, self.has_gradients = gradients, True
        with enqueueing:
            for index in gradients.keys() - self._states.keys():
                self._open_state(index)

    def release(self) -> None:
        self.gradients, self.has_gradients = {}, False

    def update(self, update: Update, scale: float, sparse_rows: Mapping[int, Array]) -> None:
        # Not awaited: MXNet runs it before any later read, and meanwhile the next batch is set up.
        with enqueueing:
            # In Gluon's order, since Nadam's schedule moves with each parameter.
            order = getattr(self._optimizer, "param_dict", self.gradients)
            for index in filter(self.gradients.__contains__, order):
                parameter, state = self.parameters[index], self._states[index]
                weight, gradient = parameter.data(self._context), self.gradients[index]
                count = self.updates[index] = self.updates.get(index, 0) + 1
                which, rows = (index, parameter, count), sparse_rows.get(index)
                apply_update(self._optimizer, update, scale, which, weight, gradient, state, rows)
                for array in parameter._data:
                    if array is not weight:
                        weight.copyto(array)

    def states(self) -> dict[int, Any]:
        return {index: self._states[index] for index in self.updates}

    def load_states(self, stored: Mapping[int, tuple[Sequence[Array], int]]) -> None:
        self._states, self.updates = {}, {}
        with enqueueing:
            for index in stored.keys() & self.parameters.keys():
                arrays, self.updates[index] = stored[index]
                for ours, array in zip(leaves(self._open_state(index)), arrays, strict=True):
                    on_context(array, self._context, ours.dtype).copyto(for_us(ours))

    def _open_state(self, index: int) -> Any:
        weight = self.parameters[index].data(self._context)
        self._states[index] = new_state(self._optimizer, index, weight)
        return self._states[index]
