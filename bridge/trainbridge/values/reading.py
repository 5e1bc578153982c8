"""Reading what users pass as a batch: which values are per row, and how many rows there are."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np

from trainbridge.errors import DataError
from trainbridge.values.batch import Batch, Opaque, RowList, Shared, on_host
from trainbridge.values.tables import is_table, table_as_array
from trainbridge.values.trees import Array, Tree, map_leaves

OF_MXNET = {"of": "MXNet"}  # On the type of an input that was its array, and so was chosen.


def read_batch(inputs: object, labels: object = None) -> Batch:
    """A batch whose arrays share no axis of rows, such as a graph with its edges, stays whole."""
    reader = _Reader()
    x = reader.read(inputs, "x", nested=False)
    if not (reader.rows or reader.lists or reader.has_object):
        raise DataError("x holds no array. Pass an array, or a tuple or dict of arrays.")
    y = reader.read(labels, "y", nested=False)
    if reader.lists or reader.single_rows:
        x, y = reader.settled(x), reader.settled(y)
    counts = set(reader.rows.values())
    if counts == {0}:
        raise DataError("The batch is empty: it has 0 rows. Pass at least one row.")
    if len(counts) == 1 and not reader.has_object:
        return Batch(x, y, counts.pop(), reader.carried_a_graph, not reader.is_ambiguous)
    if len(reader.rows) == 2 and not reader.has_object and {n[0] for n in reader.rows} == {*"xy"}:
        raise disagreement(reader.rows)
    of_labels = {count for name, count in reader.rows.items() if name[0] == "y"}
    rows = of_labels.pop() if len(of_labels) == 1 else 1
    return Batch(x, y, rows or 1, reader.carried_a_graph, is_divisible=False, has_rows=False)


def read_rows(inputs: object, labels: object) -> Batch:
    """Read arrays that are to be cut into batches."""
    batch = read_batch(inputs, labels)
    if not batch.has_rows:
        reader = _Reader()
        reader.settled((reader.read(inputs, "x", False), reader.read(labels, "y", False)))
        raise disagreement(reader.rows)
    return batch


def disagreement(rows: Mapping[str, int]) -> DataError:
    found = ", ".join(f"{name} has {count}" for name, count in rows.items())
    return DataError(
        f"The arrays disagree on the number of rows: {found or 'an object has none'}. Give each "
        "one row per example along its first axis, or wrap one that has no rows in Shared. A "
        "tuple, or a list of tensors, is several arrays; give rows of unequal sizes as a list "
        "inside a dict."
    )


def is_an_object(value: object) -> bool:
    """Tell one of the user's own class, such as a graph, from an array and from a mistake."""
    if isinstance(value, tuple):
        return callable(getattr(value, "to", None))  # Such as a PackedSequence.
    is_plain = isinstance(value, (Mapping, Shared, Number)) or type(value).__module__ == "builtins"
    is_data = _is_tensor(value) or hasattr(type(value), "__array__") or is_table(value)
    return not (is_plain or is_data or isinstance(value, (Sequence, Iterator)))


@dataclass(frozen=True)
class _Tensors:
    """A list of tensors. A DataLoader collates a tuple into one, but it may also hold rows."""

    items: list[Any]
    name: str
    nested: bool


class _Reader:
    def __init__(self) -> None:
        self.rows: dict[str, int] = {}
        self.lists = False
        self.single_rows: dict[int, str] = {}
        self.carried_a_graph = False
        self.is_ambiguous = self.has_object = False
        self._has_matrix = False  # An array of several rows and several axes, or labels.
        self._has_row_list = False

    def read(self, value: Any, name: str, nested: bool) -> Tree:
        if type(value) is not np.ndarray:
            if value is None:
                return None
            if isinstance(value, RowList):
                return self._row_list(value.items, name)
            if is_an_object(value):
                self.has_object = True
                return Opaque(value)
            if isinstance(value, Mapping):
                return {k: self.read(item, f"{name}[{k!r}]", True) for k, item in value.items()}
            if isinstance(value, tuple):
                return tuple(self.read(item, f"{name}[{i}]", True) for i, item in enumerate(value))
            if isinstance(value, Shared):
                return Shared(self._whole(value.value, name))
            if nested and isinstance(value, (Number, str)):
                return Shared(value)
            if isinstance(value, list) and value:
                if all(_is_tensor(item) and item.ndim for item in value):
                    self.lists = True
                    return _Tensors(value, name, nested)
                if _holds_unequal_rows(value, nested):
                    return self._row_list(value, name)
        array = self._array(value, name)
        if array.ndim == 0:
            if nested:
                return Shared(array)
            raise DataError(f"{name} is a single value, {value!r}. Give it a first axis of rows.")
        if nested and name[0] == "x" and array.ndim > 1 and array.shape[0] == 1:
            self.single_rows[id(array)] = name
        self._has_matrix |= array.shape[0] > 1 and (array.ndim > 1 or name[0] == "y")
        self.rows[name] = array.shape[0]
        return array

    def settled(self, tree: Tree) -> Tree:
        """Decide what only the other arrays' rows can tell."""

        def settle(leaf: Any) -> Tree:
            counts = {count for count in self.rows.values() if count != 1}
            if isinstance(leaf, _Tensors):
                if self._are_rows(leaf, counts or set(self.rows.values())):
                    return self._row_list(leaf.items, leaf.name)
                # N tensors of N rows may be a row each. On one device that comes to the same.
                self.is_ambiguous |= {len(leaf.items)} == {x.shape[0] for x in leaf.items}
                return self.read(tuple(leaf.items), leaf.name, leaf.nested)
            # It broadcasts, as position ids do. Beside a mere vector, it is a packed row.
            if self._has_matrix and counts and id(leaf) in self.single_rows:
                self.rows.pop(self.single_rows[id(leaf)], None)
                return Shared(leaf)
            return leaf

        return map_leaves(settle, tree)

    def _are_rows(self, tensors: _Tensors, counts: set[int]) -> bool:
        items = tensors.items
        lengths = {item.shape[0] for item in items}
        if len({(item.ndim, item.dtype) for item in items}) > 1 or counts - {len(items)}:
            return False
        if len(lengths) > 1 or (counts and lengths != counts):
            return bool(counts) or tensors.nested
        images = items[0].ndim > 2 and len({item.shape for item in items}) > 1
        return self._has_row_list or (tensors.nested and images)

    def _row_list(self, items: list[Any], name: str) -> RowList:
        self.rows[name], self._has_row_list = len(items), True
        return RowList([self._whole(item, name) for item in items])

    def _whole(self, value: Any, name: str) -> Tree:
        def convert(leaf: Any) -> Any:
            return self._array(leaf, name) if hasattr(leaf, "shape") else leaf

        return map_leaves(convert, value)

    def _array(self, value: Any, name: str) -> Any:
        if not hasattr(value, "requires_grad"):
            return _as_numpy(value, name)
        if value.requires_grad:
            # A plain leaf is an input to differentiate by. Anything else expects to be trained.
            self.carried_a_graph |= not value.is_leaf or type(value).__name__ == "Parameter"
            value = value.detach().requires_grad_(value.is_leaf)
        return on_host(value) if name[0] == "y" else value


def _is_tensor(value: object) -> bool:
    return hasattr(value, "requires_grad") or hasattr(value, "asnumpy")


def _holds_unequal_rows(items: list[Any], nested: bool) -> bool:
    if isinstance(items[0], np.ndarray):
        return len({np.shape(item) for item in items}) > 1
    return isinstance(items[0], Mapping) or (nested and isinstance(items[0], str))


def _as_numpy(value: Any, name: str) -> Array:
    value = table_as_array(value, name) if is_table(value) else value
    try:
        array = np.asarray(value.asnumpy() if hasattr(value, "asnumpy") else value)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} is not an array: {error} Give every row one shape.") from error
    if array.dtype.kind not in "biuf":
        raise DataError(f"{name} holds {array.dtype} values. Encode them as real numbers first.")
    if hasattr(value, "asnumpy") and name[0] == "x":
        return array.view(np.dtype(array.dtype, metadata=OF_MXNET))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
