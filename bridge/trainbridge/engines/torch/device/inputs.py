"""Bringing a pass's inputs to a device, in the types that the model can take."""

import copy
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainbridge.engines.contract.program import Pass
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.device.streams import DeviceStreams
from trainbridge.engines.torch.ops.functional import FunctionalModel
from trainbridge.engines.torch.ops.operations import as_tensor, is_tensor
from trainbridge.values.batch import Batch, arrays_of, unpacked
from trainbridge.values.outputs import map_tensors
from trainbridge.values.trees import Array, Tree

# How to make one of a pass's inputs on the host, and its type on the device.
Input = tuple[Callable[[Batch, Pass], Any], torch.dtype | None]
_NEED_REALS = (nn.Linear, compat.Convolution, compat.NormBase, nn.LayerNorm)
_NEED_INDICES = (nn.Embedding, nn.EmbeddingBag)


class InputTypes:
    """An input keeps its type, unless the model cannot take that.

    Double is what NumPy gives unasked, so those arrays count as floats beside narrower weights.
    """

    def __init__(self, model: nn.Module, tried: dict[Hashable, torch.dtype] | None = None) -> None:
        """``tried`` has the types that runs have settled, by an input's name and its own type."""
        real = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
        first = _first_layer(model)
        self.real = None if isinstance(model, FunctionalModel) else real
        self._tried = {} if tried is None else tried
        self._whole = real if isinstance(first, _NEED_REALS) else None
        if isinstance(first, _NEED_INDICES):
            self._whole = torch.int64

    def untried(self, inputs: Tree) -> dict[Hashable, torch.dtype]:
        """Return the reals that are unlike the weights and have not been tried, with their type."""
        if self.real is None:
            return {}
        named = ((name, x) for name, entry in _entries(inputs) for x in arrays_of(entry))
        given = {(name, self._given(x)): self._given(x) for name, x in named if _is_real(x)}
        unlike = {key: own for key, own in given.items() if own != self.real}
        return {key: own for key, own in unlike.items() if key not in self._tried}

    def map(
        self,
        place: Callable[[Any, torch.dtype | None], Any],
        inputs: Tree,
        place_object: Callable[[Any], Any] = lambda x: x,
    ) -> Tree:
        """Return the inputs as the model takes them, with each array as ``place`` makes it."""

        def entry(name: Hashable, value: Tree) -> Tree:
            return unpacked(lambda x: place(x, self.of(name, x)), value, place_object)

        if isinstance(inputs, dict):
            return {name: entry(name, value) for name, value in inputs.items()}
        if isinstance(inputs, tuple):
            return tuple(entry(*each) for each in enumerate(inputs))
        only = entry(0, inputs)
        return (only,) if isinstance(only, (tuple, dict)) else only  # An object is one argument.

    def of(self, name: Hashable, x: Array | Tensor) -> torch.dtype | None:
        if not _is_real(x):
            return self._whole
        return self._tried.get((name, self._given(x)), self.real) if self._tried else self.real

    def on(self, device: torch.device, inputs: Tree) -> Tree:
        return self.map(
            lambda x, dtype: as_tensor(x).to(device, dtype), inputs, partial(object_on, device)
        )

    def _given(self, x: Array | Tensor) -> torch.dtype:
        if isinstance(x, Tensor):
            return x.dtype
        if x.itemsize > 4:
            return torch.promote_types(self.real or torch.float64, torch.float32)
        return torch.float32 if x.itemsize == 4 else torch.float16


def upload(array: Array | Tensor, dtype: torch.dtype | None, streams: DeviceStreams) -> Tensor:
    x = as_tensor(array)
    return streams.upload(x.detach() if x.requires_grad else x, dtype)


def own_copy(array: Array | Tensor, dtype: torch.dtype | None, streams: DeviceStreams) -> Tensor:
    """The user's code may edit it in place, which must not reach the data set or another shard."""
    x = as_tensor(array)
    placed = upload(x, dtype, streams)
    is_a_view = placed.device == x.device and placed.dtype == x.dtype
    return placed.clone() if is_a_view else placed


def object_on(device: torch.device, value: Any) -> Any:
    """Bring a batch of the user's own class, such as a graph, to a device."""
    if device.type == "cpu":
        return value
    if callable(getattr(value, "to", None)):
        return copy.copy(value).to(device)  # Some move in place.
    return map_tensors(lambda x: x.to(device), value, is_tensor)


def make_input(source: Input, shard: Batch, plan: Pass, streams: DeviceStreams) -> Tensor:
    make, dtype = source
    return upload(make(shard, plan), dtype, streams)


def _entries(inputs: Tree) -> Any:
    if isinstance(inputs, dict):
        return inputs.items()
    return enumerate(inputs if isinstance(inputs, tuple) else (inputs,))


def _is_real(x: Array | Tensor) -> bool:
    return x.is_floating_point() if isinstance(x, Tensor) else x.dtype.kind == "f"


def _first_layer(module: nn.Module) -> nn.Module | None:
    """Return the stock layer that gets the input, if there is one."""
    if type(module) is not nn.Sequential:
        return module if compat.source_of_forward(module).startswith("torch.nn.") else None
    return _first_layer(next((m for m in module if not isinstance(m, nn.Flatten)), nn.Identity()))
