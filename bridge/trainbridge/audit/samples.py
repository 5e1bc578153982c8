"""The rows of a batch that an audit runs, and how it cuts them."""

import math
from collections.abc import Container, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from trainbridge.values.batch import Batch, RowList, is_array, on_host, shard_sizes
from trainbridge.values.trees import Array, leaves, map_leaves

_FEW, _LEAST = 5, 3  # Two rows cannot be cut unequally.
_MOST_LOOKED_AT = 512  # Reals in a row. More are hardly a mask.


class Sample(NamedTuple):
    batch: Batch
    sizes: list[int]


def few_rows(batch: Batch, least_rows: int, others: bool = False) -> Sample:
    """On a few rows, what one row does to another is large. The last shard is the smallest."""
    count = _FEW if least_rows > 1 else max(_LEAST, min(_FEW, batch.rows))
    sample = spread_rows(batch, count, spare=least_rows - 1 + others)
    if batch.rows == 1:  # Equal rows would hide their mixing.
        for x in leaves((sample.inputs, sample.labels)):
            for row in range(1, count) if is_array(x) and x.ndim > 1 else ():
                x[row] = x[row][np.roll(np.arange(x.shape[1]), row)]
    return Sample(sample, [count - least_rows, least_rows])


def spread_rows(batch: Batch, count: int, spare: int = 0) -> Batch:
    """From the emptiest row to the fullest, and in the batch's order, since that may matter."""
    fill = sum(_fills(batch).values(), np.zeros(batch.rows))
    places = np.linspace(0, batch.rows - 1, count + spare).round().astype(int)
    return batch.take(np.sort(np.argsort(fill, kind="stable")[places[:count]]))


def as_cut(batch: Batch, devices: int, least_rows: int) -> Sample:
    """Some models mix rows only when there are many."""
    return Sample(batch, shard_sizes(batch.rows, max(devices, 2), least_rows))


def whole(batch: Batch) -> Sample:
    return Sample(batch, [batch.rows])


def twice(batch: Batch) -> Sample:
    """A count of one item looks like a constant, until another shard has that item too."""
    return Sample(repeated(batch, 2), [batch.rows] * 2)


def repeated(batch: Batch, times: int) -> Batch:
    return batch.take(np.tile(np.arange(batch.rows), times))


def crowded(batch: Batch, rows: int) -> Sample:
    """As many items as so many rows can have, from copies of each input's fullest row."""
    # Odd, since loops over 64 items and over 128 leave terms that look alike.
    every_row, half = np.arange(batch.rows), rows // 2 | 1
    fullest = fullest_rows(batch)
    # The items may be in other rows, so with room to spare all get a share.
    others = np.resize(every_row, half // 2 if half >= 2 * batch.rows else 0)
    return twice(batch.take(np.r_[np.resize(fullest or every_row, half - len(others)), others]))


def fullest_rows(batch: Batch) -> list[int]:
    """Of each input whose rows differ."""
    return sorted({int(fill.argmax()) for fill in _fills(batch).values() if np.ptp(fill)})


def has_listed_rows(batch: Batch) -> bool:
    return any(isinstance(leaf, RowList) for leaf in leaves((batch.inputs, batch.labels)))


def fullness(batch: Batch) -> set[Hashable]:
    """Each power of two that an input's fullest row reaches."""
    powers = {name: math.frexp(max(fill.max(), 0))[1] for name, fill in _fills(batch).items()}
    return {(name, power) for name, most in powers.items() for power in range(most)}


def uneven_parts(batch: Batch, known: Container[Hashable]) -> set[Hashable]:
    """Name the other inputs of which some rows may have more padding than others."""
    return {name for name, counts in _fills(batch, known).items() if counts.min() != counts.max()}


def kinds_of_rows(batch: Batch) -> set[Hashable]:
    """Say of each input, and each field of listed rows, whether rows have something or nothing."""
    found: set[Hashable] = set()
    for name, fill in _fills(batch).items():
        found |= {(name, bool(fill.min() > 0)), (name, bool(fill.max() > 0))}
    for index, leaf in enumerate(leaves((batch.inputs, batch.labels))):
        for row in leaf.items if isinstance(leaf, RowList) else ():
            fields = row.items() if isinstance(row, Mapping) else ()
            found |= {(index, key, _size_of(field) > 0) for key, field in fields}
    return found


def kind_of(batch: Batch) -> Hashable:
    """A batch with other inputs may take another path through the model."""

    def kind(leaf: Any) -> Any:
        value = getattr(leaf, "value", leaf)
        return value if isinstance(value, bool) else getattr(value, "ndim", type(value))

    if type(batch.inputs) is np.ndarray and type(batch.labels) is np.ndarray:
        return batch.inputs.ndim, batch.labels.ndim
    return repr(map_leaves(kind, (batch.inputs, batch.labels)))


def _fills(batch: Batch, known: Container[Hashable] = ()) -> dict[Hashable, Array]:
    """Return each row's size, length or count of values other than 0, for each of the inputs."""
    found: dict[Hashable, Array] = {}
    for index, leaf in enumerate(leaves((batch.inputs, batch.labels))):
        if index in known:
            continue
        if isinstance(leaf, RowList):
            found[index] = np.fromiter(map(_size_of, leaf.items), float)
        elif is_array(leaf) and _may_tell_of_padding(leaf):
            x = on_host(leaf)
            found[index] = x * 1.0 if x.ndim == 1 else (x.reshape(len(x), -1) > 0).sum(1)
    return found


def _size_of(row: Any) -> int:
    return sum(math.prod(x.shape) if is_array(x) else x not in (0, "") for x in leaves(row))


def _may_tell_of_padding(x: Any) -> bool:
    size = math.prod(x.shape[1:])
    if isinstance(x, np.ndarray):
        is_real, is_complex = x.dtype.kind == "f", x.dtype.kind == "c"
    elif x.is_cpu and str(x.layout) == "torch.strided":
        is_real, is_complex = x.is_floating_point(), x.is_complex()
    else:
        return False
    return size > 0 and not is_complex and (not is_real or (x.ndim > 1 and size <= _MOST_LOOKED_AT))
