"""A trainer's parameters: where they live, which it trains, and which the user holds."""

import threading
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np

from trainbridge.engines.contract.checkpoint import BESIDE_THE_MODEL
from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.mxnet.interfaces import for_us
from trainbridge.engines.mxnet.native import named_parameters
from trainbridge.engines.mxnet.runtime import enqueueing
from trainbridge.errors import GRADIENTS_ARE_NOT_THERE, TrainBridgeError

_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_var")
ours = threading.local()  # Has ``thread`` set on the threads of trainers.


class ParameterIndex:
    def __init__(self, model: Any, loss: object, contexts: Sequence[mx.Context]) -> None:
        self.contexts = list(dict.fromkeys(contexts))
        self.named = named_parameters(model)
        self.parameters = list(model.collect_params().values())
        own = set(self.parameters)
        if isinstance(loss, mx.gluon.Block):
            beside = named_parameters(loss).items()
            self.named |= {BESIDE_THE_MODEL + name: p for name, p in beside if p not in own}
            self.parameters += [p for p in loss.collect_params().values() if p not in own]
        self.of_the_loss = set(self.parameters) - own
        first_names = {parameter: name for name, parameter in reversed(self.named.items())}
        self.keys = [first_names[parameter] for parameter in self.parameters]
        self.optimized = set(self.parameters)
        # The user has been handed these, and may write to their first copy at any time.
        self.exposed: set[Any] = set()
        # Forward writes these, and so leaves behind the copies of a device that has no rows.
        self.written: set[Any] = set()
        self._guarded: list[Any] = []

    @property
    def unsettled(self) -> set[Any]:
        """Those whose copies may differ from the first."""
        return self.exposed | self.written

    @property
    def real(self) -> Any:
        """The type of the model's reals."""
        return next((p.dtype for p in self.parameters if np.dtype(p.dtype).kind == "f"), np.float32)

    def take_over(self) -> None:
        self._homes = [(contexts_of(p) or [mx.cpu()], p.grad_req) for p in self.parameters]
        self.spread()
        for parameter in self.parameters if len(self.contexts) > 1 else ():
            parameter._check_and_get = partial(_noting_access, parameter, self.exposed)

    def guard_gradients(self) -> None:
        self._guarded = [p for p in self.parameters if p._grad]
        for parameter in self._guarded:
            parameter.grad = parameter.list_grad = parameter.zero_grad = _refuse
            for weight in parameter._data:
                weight._fresh_grad = False

    def end_guard(self) -> bool:
        """Tell whether the user has run a backward pass, which writes over ours."""
        guarded, self._guarded = self._guarded, []
        for parameter in guarded:
            del parameter.grad, parameter.list_grad, parameter.zero_grad
        return any(weight._fresh_grad for parameter in guarded for weight in parameter._data)

    def give_back(self) -> None:
        self.end_guard()
        self.copy_from_first(self.unsettled)
        with enqueueing:
            for parameter, (contexts, request) in zip(self.parameters, self._homes, strict=True):
                vars(parameter).pop("_check_and_get", None)
                _move(parameter, contexts)
                if request == "add" and parameter.grad_req == "write":
                    parameter.grad_req = request

    def is_spread(self) -> bool:
        return all(p.grad_req != "add" and contexts_of(p) == self.contexts for p in self.parameters)

    def spread(self) -> None:
        with enqueueing:
            for parameter in self.parameters:
                if parameter.grad_req == "add":
                    parameter.grad_req = "write"
                if contexts_of(parameter):
                    _move(parameter, self.contexts)
                else:
                    parameter.initialize(ctx=self.contexts)

    def copy_from_first(self, parameters: Iterable[Any]) -> None:
        with enqueueing:
            for first, *others in (p._data for p in list(parameters) if p._data):
                for other in others:
                    first.copyto(other)

    def trained(self) -> list[int]:
        return [
            index
            for index, parameter in enumerate(self.parameters)
            if parameter._grad is not None and parameter in self.optimized
        ]

    def constants(self) -> list[Any]:
        """Return the parameters that no gradient moves, statistics among them."""
        return [p for p in self.parameters if not p._differentiable and p._data is not None]

    def statistics(self) -> list[Any]:
        return [parameter for parameter in self.constants() if is_statistic(parameter)]


def is_statistic(parameter: Any) -> bool:
    return bool(parameter.name.endswith(_STATISTICS))


def weight_on(parameter: Any, context: mx.Context) -> Tensor:
    return for_us(parameter.data(context))


def contexts_of(parameter: Any) -> list[mx.Context]:
    return list(parameter.list_ctx()) if parameter._data or parameter._deferred_init else []


def _refuse(*_: object, **__: object) -> None:
    raise TrainBridgeError(GRADIENTS_ARE_NOT_THERE)


def _noting_access(parameter: Any, exposed: set[Any], arrays: Any, context: Any) -> Any:
    if not hasattr(ours, "thread"):
        exposed.add(parameter)
    return type(parameter)._check_and_get(parameter, arrays, context)


def _move(parameter: Any, contexts: list[mx.Context]) -> None:
    if contexts_of(parameter) == contexts:
        return
    # reset_ctx averages the copies, and an average of three equal values may round.
    exact = parameter._data[0] if parameter._data else None
    parameter.reset_ctx(contexts)
    if exact is not None:
        parameter.set_data(exact)
