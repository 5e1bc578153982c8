"""A batch, and cutting it into one shard per device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from trainbridge.values.trees import Array, Tree, map_leaves


@dataclass(frozen=True)
class Shared:
    """Marks an array in a batch, such as an attention mask, that has no axis of rows.

    Every device gets all of it. Numbers, flags and strings need no mark.
    """

    value: Any

    def __getitem__(self, _rows: slice | Array) -> "Shared":
        return self


@dataclass(frozen=True)
class RowList:
    """Rows that no array can hold, such as images of several sizes. The model gets a list."""

    items: list[Any]

    def __getitem__(self, rows: slice | Array) -> "RowList":
        return RowList(
            self.items[rows] if isinstance(rows, slice) else [self.items[i] for i in rows]
        )


@dataclass(frozen=True)
class Opaque:
    """An object of the user's own class, such as a graph. A batch that has one is never cut."""

    value: Any


@dataclass(frozen=True)
class Batch:
    """Inputs and labels, whose leaves are arrays of ``rows`` rows, ``RowList`` or ``Shared``.

    Inputs' arrays are NumPy's or PyTorch's. Labels' are always NumPy's, so that they can be checked
    and weighed without waiting for a device.
    """

    inputs: Tree
    labels: Tree
    rows: int
    carried_a_graph: bool = False
    is_divisible: bool = True
    has_rows: bool = True  # If not, ``rows`` is that of the labels, or 1.
    why_whole: str | None = None  # If it has rows, and is to be treated as though it had none.

    @property
    def is_rowless(self) -> bool:
        return not (self.has_rows or self.why_whole)

    def take(self, rows: slice | Array) -> "Batch":
        count = len(range(self.rows)[rows]) if isinstance(rows, slice) else len(rows)
        cut = itemgetter(rows)
        return Batch(map_leaves(cut, self.inputs), map_leaves(cut, self.labels), count)

    def first_rows(self, count: int) -> "Batch":
        return self.take(slice(count)) if self.is_divisible else self

    def split(self, devices: int, least_rows: int) -> list["Batch"]:
        """Return views in row order. With few rows, there are fewer shards than devices."""
        sizes = shard_sizes(self.rows, devices, least_rows)
        if len(sizes) == 1 or not self.is_divisible:
            return [self]
        shards, start = [], 0
        for size in sizes:
            shards.append(self.take(slice(start, start + size)))
            start += size
        return shards

    def describe(self) -> str:
        def shapes(tree: Tree) -> str:
            return ", ".join(f"{array.dtype} {tuple(array.shape)}" for array in arrays_of(tree))

        return f"x: {shapes(self.inputs)}; y: {shapes(self.labels) or 'none'}"


def shard_sizes(rows: int, devices: int, least_rows: int = 1) -> list[int]:
    shards = max(1, min(devices, rows // least_rows))
    size, extra = divmod(rows, shards)
    return [size + (index < extra) for index in range(shards)]


def unpacked(
    place: Callable[[Any], Any], tree: Tree, place_object: Callable[[Any], Any] = lambda x: x
) -> Tree:
    """Return inputs or labels as the user's code takes them, with ``place`` applied to arrays."""
    return map_leaves(partial(_unpack, place, place_object), tree)


# Not nested: a closure that calls itself is a cycle, which would keep the whole pass alive.
def _unpack(place: Callable[[Any], Any], place_object: Callable[[Any], Any], leaf: Any) -> Any:
    if isinstance(leaf, RowList):
        return [unpacked(place, item) for item in leaf.items]
    if isinstance(leaf, Shared):
        return _unpack(place, place_object, leaf.value)
    if isinstance(leaf, Opaque):
        return place_object(leaf.value)
    return place(leaf) if is_array(leaf) else leaf


def arrays_of(tree: Tree) -> list[Any]:
    found: list[Any] = []
    unpacked(found.append, tree)
    return found


def outline(tree: Tree) -> str:
    """Describe all of a tree but the values in its arrays."""
    return repr(unpacked(lambda x: (tuple(x.shape), x.dtype, getattr(x, "requires_grad", 0)), tree))


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "requires_grad")


def on_host(array: Any) -> Array:
    if isinstance(array, np.ndarray):
        return array
    # NumPy has no bfloat16.
    host: Array = (array.float() if "bfloat" in str(array.dtype) else array).numpy(force=True)
    return host


def for_sending(batch: Batch) -> Batch:
    """Copy its tensors to the host. A pickled view would take all of its data set along."""

    def own(x: Tree) -> Tree:
        return x.to("cpu", copy=True) if is_array(x) and not isinstance(x, np.ndarray) else x

    return replace(batch, inputs=map_leaves(own, batch.inputs))
