"""Changing how a few of PyTorch's functions run, on one thread, without touching the model.

Each function below returns the handlers for one purpose. A pass with none pays nothing.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainbridge.engines.torch.compat import (
    FunctionMode,
    is_in_backward,
    tree_leaves,
    tree_map_only,
    without_function_modes,
)
from trainbridge.engines.torch.modes.forwards import with_forward
from trainbridge.engines.torch.modes.randomness import drop
from trainbridge.engines.torch.ops import onednn
from trainbridge.errors import TrainBridgeError

# A handler takes the function that it stands in for, and then its arguments.
Handlers = Mapping[Any, Callable[..., Any]]
# How many trailing axes share one draw.
DROPOUTS = {
    functional.dropout: 0,
    functional.dropout1d: 1,
    functional.dropout2d: 2,
    functional.dropout3d: 3,
}
RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_READING = "item tolist numpy cpu __bool__ __int__ __float__ __index__ nonzero masked_select unique"
_READ_BACKS = (*(getattr(Tensor, name) for name in _READING.split()), torch.nonzero, torch.equal)
_MSE_MIXES_TYPES = torch.__version__ >= "2.13"  # PyTorch compares its version as one.


class Intercept(FunctionMode):
    def __init__(self, handlers: Handlers) -> None:
        super().__init__()
        self._handlers = handlers

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if (handler := self._handlers.get(func)) is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        return handler(func, *args, **(kwargs or {}))


def sparing(encoders: Sequence[nn.TransformerEncoder]) -> AbstractContextManager[None]:
    """In evaluation these give zeros for padding, but under any function mode other values."""

    def forward(encoder: Any, *arguments: Any, **named: Any) -> Any:
        with without_function_modes():
            return nn.TransformerEncoder.forward(encoder, *arguments, **named)

    stock = (e for e in encoders if e.forward == MethodType(nn.TransformerEncoder.forward, e))
    spared = [e for e in stock if e.use_nested_tensor and not e.layers[0].training]
    return with_forward(spared, forward)


def mixing_types() -> AbstractContextManager[Any]:
    """An old PyTorch's mse_loss takes float64 labels, and fails only in the backward pass."""

    def promote(function: Any, x: Tensor, y: Tensor, *rest: Any, **named: Any) -> Any:
        common = torch.result_type(x, y)
        return function(x.to(common), y.to(common), *rest, **named)

    return nullcontext() if _MSE_MIXES_TYPES else Intercept({functional.mse_loss: promote})


class OnDevice(FunctionMode):
    """Brings the tensors that a user's function holds, class weights say, to where it runs."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        arguments = args, kwargs or {}
        devices = {x.device for x in tree_leaves(arguments) if isinstance(x, Tensor)}
        name = getattr(func, "__name__", "")
        writes = name in ("to", "__setitem__") or (name.endswith("_") and not name.endswith("__"))
        if len(devices) > 1 and self._device in devices and not writes:
            arguments = tree_map_only(Tensor, self._moved, arguments)
        return func(*arguments[0], **arguments[1])

    def _moved(self, x: Tensor) -> Tensor:
        return x if x.is_cpu and x.ndim == 0 else x.to(self._device)


def own_dropout() -> Handlers:
    """Draw masks from this thread's generator, so that CPU replicas can run side by side."""

    def dropout(
        function: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if not training or p == 0:
            return input
        if is_in_backward():
            raise TrainBridgeError(
                "Activation checkpointing ran a dropout layer again, and CPU devices side by side "
                "cannot repeat its mask. Pass deterministic=True."
            )
        shared = min(DROPOUTS[function], max(input.ndim - 2, 0))
        dropped = drop(input, p, input.shape[: input.ndim - shared] + (1,) * shared)
        return input.copy_(dropped) if inplace else dropped

    return dict.fromkeys(DROPOUTS, dropout)


def onednn_linear() -> Handlers:
    def attend(function: Any, *arguments: Any, **named: Any) -> Any:
        """A mode is suspended inside a function, and this one has the projections."""
        with Intercept(linear):
            return torch.overrides.redispatch_function(function, (), arguments, named)

    linear = {functional.linear: lambda _, *arguments, **named: onednn.linear(*arguments, **named)}
    can_look_inside = hasattr(torch.overrides, "redispatch_function")
    return linear | {functional.multi_head_attention_forward: attend} if can_look_inside else linear


def on_read_backs(tell: Callable[[str], None]) -> Handlers:
    """``tell`` gets the name of each function that is about to wait for a card."""

    def read(function: Any, x: Any, *rest: Any, **named: Any) -> Any:
        if isinstance(x, Tensor) and x.is_cuda:
            tell(function.__name__)
        return function(x, *rest, **named)

    def select(function: Any, x: Tensor, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(i, Tensor) and i.is_cuda and i.dtype == torch.bool for i in parts):
            tell("a mask as an index")
        return function(x, index)

    return dict.fromkeys(_READ_BACKS, read) | {Tensor.__getitem__: select}


def recurrence_in_float32() -> Handlers:
    """Autocast gives cuDNN's RNNs float16 whatever it was asked for, and oneDNN's may fail."""

    def recur(function: Any, *arguments: Any) -> Any:
        def widened(x: Tensor) -> Tensor:
            return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x

        with torch.autocast(arguments[0].device.type, enabled=False):
            return function(*tree_map_only(Tensor, widened, arguments))

    return dict.fromkeys(RECURRENT, recur)


def combined(tables: Iterable[Handlers]) -> Handlers:
    return {function: handler for table in tables for function, handler in table.items()}
