"""What a Python block returns, and how Java is told of it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import NamedTuple

import numpy as np

from trainbridge.engines.contract.native import SHARED
from trainbridge.engines.contract.operations import Operations, Tensor
from trainbridge.errors import DataError
from trainbridge.values.trees import Array, Tree

_JAVAS_TYPES = ("float32", "float64", "int8", "uint8", "int32", "int64", "bool")
_WIDER = {"float16": "float32", "bfloat16": "float32", "int16": "int32", "uint16": "int32"}
_WIDER |= {"uint32": "int64", "bool_": "bool"}


class Output(NamedTuple):
    name: str | None
    dtype: str
    shape: list[int]


class Returned(NamedTuple):
    names: list[str | None]
    tensors: list[Tensor]
    repeats: bool = False  # A look has shown that these shapes follow from the inputs' shapes.

    @classmethod
    def of(cls, ops: Operations, outputs: Tree, repeats: bool = False) -> "Returned":
        found = list(_tensors_in(ops, outputs, None))
        return cls([name for name, _ in found], [x for _, x in found], repeats)

    def outputs(self) -> list[Output]:
        pairs = zip(self.names, self.tensors, strict=True)
        return [Output(name, javas_type(x), list(x.shape)) for name, x in pairs]


def javas_type(x: Tensor | Array) -> str:
    """Return the narrowest of Java's types that holds its elements."""
    name: str = re.findall(r"\w+", str(x.dtype))[-1]
    if name not in (*_JAVAS_TYPES, *_WIDER):
        raise DataError(f"Java has no arrays of {name}. Have the model give reals or integers.")
    return _WIDER.get(name, name)


def for_java(outputs: Sequence[Output], repeats: bool) -> Array:
    """The description goes back as one more of a run's arrays."""
    return np.frombuffer(bytearray(json.dumps([outputs, repeats]).encode()), np.uint8)


def joined(
    shards: Sequence[tuple[int, Sequence[Output]]], axes: Sequence[int | None], rows: int
) -> list[Output] | None:
    """From some shards' rows and outputs, return those of a batch, or None if they do not agree."""
    found = []
    for count, outputs in shards:
        if len(outputs) != len(axes):
            return None
        whole = []
        for (name, dtype, shape), axis in zip(outputs, axes, strict=True):
            if axis is None or axis >= len(shape) or shape[axis] % count:
                return None
            sizes = [size // count * rows if a == axis else size for a, size in enumerate(shape)]
            whole.append(Output(name, dtype, sizes))
        found.append(whole)
    return found[0] if all(other == found[0] for other in found) else None


def _tensors_in(
    ops: Operations, value: Tree, name: str | None
) -> Iterator[tuple[str | None, Tensor]]:
    """Numbers, text and objects such as a cache of keys are left out."""
    if ops.is_tensor(value):
        yield name, value
    elif isinstance(value, Mapping):
        for key, part in value.items():
            is_mark = str(key).startswith(SHARED)
            yield from _tensors_in(ops, part, key + (name or "") if is_mark else name or str(key))
    elif isinstance(value, (tuple, list)):
        for part in value:
            yield from _tensors_in(ops, part, name)
    elif is_dataclass(value):
        yield from _tensors_in(ops, {f.name: getattr(value, f.name) for f in fields(value)}, name)
