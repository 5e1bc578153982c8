"""One worker's part of the reduction and of the update."""

from collections.abc import Sequence
from typing import Any

from mxnet import nd

from trainbridge.engines.contract import Update
from trainbridge.engines.mxnet.replica import MxnetReplica
from trainbridge.engines.mxnet.runtime import enqueueing
from trainbridge.engines.mxnet.update import apply_update, new_state
from trainbridge.engines.operations import Tensor


class MxnetShare:
    def __init__(
        self,
        parameters: dict[int, Any],
        owner: MxnetReplica,
        replicas: Sequence[MxnetReplica],
        optimizer: Any,
    ) -> None:
        self._parameters = parameters
        self._context = owner.context
        # An operation runs on its first input's context, so the owner goes first.
        self._replicas = sorted(replicas, key=lambda replica: replica is not owner)
        self._optimizer = optimizer
        self._states: dict[int, Any] = {}
        self._reached: dict[int, Tensor] = {}

    def reduce(self) -> list[Tensor]:
        self._reached = {}
        with enqueueing:
            for index, parameter in self._parameters.items():
                parts = [r.gradients[index] for r in self._replicas if index in r.gradients]
                if not parts:
                    continue  # Frozen or unused, so it gets no decay and no momentum either.
                total = parts[0].as_in_context(self._context)
                for part in parts[1:]:
                    nd.elemwise_add(total, self._within_reach(part), out=total)
                self._reached[index] = total
                if index not in self._states:
                    weight = parameter.data(self._context)
                    self._states[index] = new_state(self._optimizer, index, weight)
        return list(self._reached.values())

    def update(self, update: Update) -> None:
        # Not awaited: MXNet runs it before any later read, and meanwhile the next batch is set up.
        with enqueueing:
            for index, gradient in self._reached.items():
                parameter = self._parameters[index]
                weight = parameter.data(self._context)
                apply_update(self._optimizer, update, index, weight, gradient, self._states[index])
                for array in parameter.list_data():
                    if array is not weight:
                        weight.copyto(array)

    def release(self) -> None:
        self._reached = {}

    def _within_reach(self, part: Tensor) -> Tensor:
        """CPU contexts can read each other's memory. GPUs need a copy."""
        on_host = part.context.device_type == self._context.device_type == "cpu"
        return part if on_host else part.as_in_context(self._context)
