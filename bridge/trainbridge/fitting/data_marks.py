"""Checksums by which a resumed run notices that it has been given other data."""

import zlib
from collections.abc import Iterable, Sized
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from trainbridge.audit.object_graph import inside
from trainbridge.fitting.passes import Dataset, batches_of
from trainbridge.values.batch import Batch, is_array, on_host, unpacked
from trainbridge.values.data import ArrayDataset, rows_in
from trainbridge.values.trees import Array, leaves

_PLAIN = int, float, str, np.number
_BLOCK, _MOST_UNFOLDED = 1 << 9, 1 << 18  # Bytes.


class DataMark(NamedTuple):
    batches: int | None
    rows: int | None
    checksum: int  # Of what is in memory, or 0.


def length_of(dataset: object) -> int | None:
    with suppress(TypeError):  # A DataLoader over a stream has the method, but no length.
        return len(dataset) if isinstance(dataset, Sized) else None
    return None


def is_read_whole(dataset: object) -> bool:
    """Tell whether its mark covers all that its batches can hold."""
    return type(dataset) in (ArrayDataset, list, tuple)


def mark_of_batch(batch: Batch | None) -> int:
    return checksum(_arrays_in(batch))


def mark_of_contents(batch: Batch | None, *, may_wait: bool) -> tuple[int, bool]:
    """Return a quicker mark, which covers text too, and whether it covers all of the batch.

    Unless it may wait for a device, it leaves out the arrays that are on one.
    """
    arrays, others = _arrays_in(batch), _others_in(batch)
    read = [x for x in arrays if _is_dense(x) and (may_wait or getattr(x, "is_cpu", True))]
    plain = [x for x in others if isinstance(x, _PLAIN)]
    mark = zlib.crc32(b"".join(map(_folded, read)), _checksum_of_plain(plain))
    return mark, 0 < len(read) + len(plain) == len(arrays) + len(others)


def mark_of_data(dataset: Dataset) -> DataMark:
    """Only what is in memory is read. Asking a lazy data set for a row could change the run."""
    if type(dataset) is ArrayDataset:
        rows: int | None = rows_in(dataset).rows
    else:
        rows = length_of(getattr(dataset, "dataset", None))
    mark = DataMark(length_of(dataset), rows, 0)
    return mark._replace(checksum=_checksum_up_to(dataset, mark))


def mark_of_plain_values(dataset: Dataset | None) -> tuple[int, int] | None:
    """Count the rows or batches in memory, and sum up what is no array in them, such as text."""
    if type(dataset) is ArrayDataset:
        return rows_in(dataset).rows, _checksum_of_plain(_others_in(rows_in(dataset)))
    if type(dataset) is list or type(dataset) is tuple:
        batches = batches_of(dataset, "training", slice)
        return len(dataset), _checksum_of_plain(x for each in batches for x in _others_in(each))
    _, rows = _under_subsets(dataset)
    if type(rows) not in (list, tuple):
        return None
    return len(rows), _checksum_of_plain(leaves(tuple(rows)))


def begins_with(dataset: Dataset, earlier: DataMark) -> bool:
    """Tell whether data in memory has the earlier data's rows, and any others only after them."""
    return bool(earlier.checksum) and _checksum_up_to(dataset, earlier) == earlier.checksum


def holds_its_rows(dataset: Dataset) -> bool:
    """Tell whether its mark is of the rows themselves, and not just of a subset's indices."""
    _, rows = _under_subsets(dataset)
    return is_read_whole(dataset) or any(map(is_array, _held_by(rows, 1)))


def checksum(arrays: Iterable[Any]) -> int:
    found = 0
    for array in filter(_is_dense, arrays):
        found = zlib.crc32(_bytes_of(array).data, found)
    return found


def _is_dense(x: Any) -> bool:
    is_strided = is_array(x) and "sparse" not in str(getattr(x, "layout", ""))
    return is_strided and not getattr(x.dtype, "hasobject", False)


def _bytes_of(array: Any) -> Array:
    return np.ravel(on_host(array)).view(np.uint8)


def _folded(array: Any) -> bytes:
    """Adding up blocks first is several times as fast as a checksum, which would hold a card up."""
    data = _bytes_of(array)
    end = len(data) - len(data) % _BLOCK if len(data) > _MOST_UNFOLDED else 0
    sums = data[:end].view(np.uint64).reshape(-1, _BLOCK // 8).sum(1)
    return bytes(sums.data) + bytes(data[end:].data)


def _checksum_of_plain(values: Iterable[Any]) -> int:
    text = " ".join(str(x) for x in values if isinstance(x, _PLAIN))
    return zlib.crc32(text.encode(errors="replace"))


def _checksum_up_to(dataset: Any, end: DataMark) -> int:
    if type(dataset) is ArrayDataset and end.rows is not None:
        return mark_of_batch(rows_in(dataset).take(slice(end.rows)))
    if is_read_whole(dataset):  # A stored mark of an ArrayDataset may have no rows, too.
        part = dataset if type(dataset) is ArrayDataset else dataset[: end.batches]
        return checksum(
            x for batch in batches_of(part, "training", slice) for x in _arrays_in(batch)
        )
    chosen, rows = _under_subsets(dataset)
    if not chosen:
        return checksum(_held_by(rows, end.rows))
    return checksum([*map(np.asarray, [chosen[0][: end.rows], *chosen[1:]]), *_held_by(rows, None)])


def _under_subsets(loader: Dataset | None) -> tuple[list[Any], Any]:
    """Return the indices of each Subset, the outermost first, and the data set under them all."""
    chosen: list[Any] = []
    rows: Any = getattr(loader, "dataset", None)
    while type(rows).__name__ == "Subset":
        chosen, rows = [*chosen, rows.indices], rows.dataset
    return chosen, rows


def _held_by(rows: Any, count: int | None) -> Iterable[Any]:
    if type(rows) in (list, tuple):
        return leaves(tuple(rows[:count]))
    if isinstance(tensors := getattr(rows, "tensors", None), tuple):  # A TensorDataset's.
        return [x[:count] if is_array(x) else x for x in tensors]
    return ()


def _arrays_in(batch: Batch | None) -> list[Any]:
    found: list[Any] = []

    def look_into(value: object) -> None:
        held = inside(value)
        found.extend((*held.tensors, *held.arrays))

    if batch:
        unpacked(found.append, (batch.inputs, batch.labels), look_into)
    return found


def _others_in(batch: Batch | None) -> list[Any]:
    parts = (batch.inputs, batch.labels) if batch else ()
    return leaves(unpacked(lambda _: None, parts, lambda _: None))
