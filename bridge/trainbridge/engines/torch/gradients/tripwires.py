"""Between a pass and its step the gradients are spread over the devices, and not on the weights.

Code that works on ``weight.grad`` then, such as ``clip_grad_norm_``, would do nothing in silence.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from trainbridge.engines.torch import compat
from trainbridge.errors import GRADIENTS_ARE_NOT_THERE, TrainBridgeError


class _Tripwire(Tensor):
    """It has no memory, and any use of it raises."""

    is_set = False

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise TrainBridgeError(GRADIENTS_ARE_NOT_THERE)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return "<a gradient that the trainer holds until its step>"


class Tripwires:
    def __init__(self) -> None:
        self._parameters: Sequence[Tensor] = ()
        self._wires: list[Any] = []
        self._are_set = False

    def set(self, parameters: Sequence[Tensor]) -> None:
        if parameters is not self._parameters:
            self._parameters = parameters
            self._wires = [compat.without_memory(_Tripwire, x) for x in parameters]
        for parameter, wire in zip(parameters, self._wires, strict=True):
            if parameter.requires_grad:
                parameter.grad, wire.is_set = wire, True
        self._are_set = True

    def remove(self) -> bool:
        """Tell whether the user has dropped one, or put a gradient of their own in its place."""
        are_set, self._are_set, is_replaced = self._are_set, False, False
        for parameter, wire in zip(self._parameters, self._wires, strict=True) if are_set else ():
            is_replaced |= parameter.grad is not (wire if wire.is_set else None)
            parameter.grad, wire.is_set = None, False
        return is_replaced


def clear_grad(parameter: Tensor) -> None:
    """When we drop a gradient, it is not the user's doing."""
    if isinstance(parameter.grad, _Tripwire):
        parameter.grad.is_set = False
    parameter.grad = None
