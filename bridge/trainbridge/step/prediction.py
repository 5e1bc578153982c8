"""Predicting for a data set, or for more rows than the devices could take at once."""

import math
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from trainbridge.audit.joins import along_rows, is_same, join_for
from trainbridge.engines.contract.audit import Findings, Interleaved
from trainbridge.errors import DataError, UnsplittableError
from trainbridge.scoring.forecast import has_scalars, joined_outputs
from trainbridge.step.inference import InferencePasses
from trainbridge.values.batch import Batch, arrays_of
from trainbridge.values.data import ArrayDataset, batches_in
from trainbridge.values.outputs import Path, parts_of, with_parts
from trainbridge.values.reading import is_an_object, read_batch
from trainbridge.values.trees import Tree

# What one device takes at a time. A token id soon becomes hundreds of values.
_MOST_VALUES, _VALUES_AN_ID = 1 << 22, 1 << 8
_LEAST_ROWS, _MOST_ROWS = 8, 1024


def predict(runner: InferencePasses, x: Any) -> Tree:
    x = _in_batches(x)
    if not _is_data_set(x):
        return _in_pieces(runner, read_batch(x))
    outputs, rows, joins = [], [], None
    for batch in _batches_of(x):
        outputs.append(_in_pieces(runner, batch))
        rows.append(batch.rows)
        if joins is None:
            with runner.turn():
                joins = runner.audit_prediction(_first_piece(runner, batch)).joins
    if joins is None:
        raise DataError("The data to predict for gave no batch. Pass data with at least one row.")
    return _end_to_end(outputs, rows, Findings(joins=joins))


def _in_pieces(runner: InferencePasses, batch: Batch) -> Tree:
    """Cut a large batch up only if an audit shows that the result stays the same."""
    with runner.turn():
        if (first := _first_piece(runner, batch)) is not batch:
            findings = runner.audit_prediction(first)
            if findings.is_proven and not has_scalars(findings):
                pieces = batch.split(math.ceil(batch.rows / first.rows), findings.least_rows)
                outputs = [runner.predict(pieces[0])]
                if _has_reals(outputs[0]):  # In whole numbers alone, little mixing shows.
                    outputs += map(runner.predict, pieces[1:])
                    with suppress(UnsplittableError):
                        return joined_outputs(outputs, pieces, findings)
        return runner.predict(batch)


def _first_piece(runner: InferencePasses, batch: Batch) -> Batch:
    rows = _rows_at_a_time(batch) * len(runner.devices)
    return batch.take(slice(rows)) if batch.is_divisible and rows < batch.rows else batch


def _rows_at_a_time(batch: Batch) -> int:
    arrays = arrays_of(batch.inputs)
    are_ids = (str(x.dtype).endswith(("int32", "int64")) for x in arrays)
    sizes = zip((math.prod(x.shape) for x in arrays), are_ids, strict=True)
    values = sum(size * (_VALUES_AN_ID if is_id else 1) for size, is_id in sizes)
    return int(np.clip(_MOST_VALUES * batch.rows // max(values, 1), _LEAST_ROWS, _MOST_ROWS))


def _has_reals(output: Tree) -> bool:
    return any(_is_array(x) and x.dtype.kind == "f" for x in parts_of(output, _is_array).values())


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray)


def _in_batches(x: Any) -> Any:
    """One of PyTorch's data sets gives a row at a time."""
    data = sys.modules.get("torch.utils.data")
    if data and isinstance(x, data.Dataset) and not isinstance(x, data.IterableDataset):
        return data.DataLoader(x, _MOST_ROWS // 8)
    return x


def _is_data_set(x: object) -> bool:
    if not isinstance(x, list):
        is_array = hasattr(x, "shape") or hasattr(x, "__array__")
        is_one = is_array or isinstance(x, (Mapping, Sequence)) or hasattr(type(x), "to")
        return isinstance(x, Iterable) and not is_one
    first = x[0] if x else None
    if not (isinstance(first, (tuple, list)) and len(first) == 2):
        return isinstance(first, Mapping) or is_an_object(first)
    shapes = [getattr(part, "shape", None) for part in first]
    if shapes[0] and shapes[0] == shapes[1]:
        warnings.warn(
            "This list of pairs is read as one array, with a pair for each row. If it holds (x, y) "
            "batches, pass iter() of it.",
            stacklevel=4,
        )
    if isinstance(first[0], (Mapping, tuple)):
        return not isinstance(first[1], tuple)
    return bool(shapes[0]) and shapes[0] != shapes[1]


def _batches_of(dataset: Iterable[Any]) -> Iterator[Batch]:
    """In the order of the rows, with any labels left out."""
    if isinstance(dataset, ArrayDataset):
        yield from filter(None, batches_in(dataset, None, slice))
        return
    for item in dataset:
        if isinstance(item, (tuple, list)) and len(item) not in (1, 2):
            raise DataError(
                f"The data to predict for gave {len(item)} items. Have it give x or (x, y); "
                "several inputs go in x as a tuple."
            )
        yield read_batch(item[0] if isinstance(item, (tuple, list)) else item)


def _end_to_end(outputs: Sequence[Tree], rows: Sequence[int], findings: Findings) -> Tree:
    each = [parts_of(output, _is_array) for output in outputs]
    if any(parts.keys() != each[0].keys() for parts in each):
        raise DataError(
            "The model's outputs for two batches have different parts, so they cannot be joined. "
            "Call predict on each batch."
        )
    joined = {
        path: _joined(path, [parts[path] for parts in each], rows, findings) for path in each[0]
    }
    return with_parts(outputs[0], joined)


def _joined(path: Path, values: Sequence[Any], rows: Sequence[int], findings: Findings) -> Any:
    """A part that has no rows, such as a loss, comes back once for each batch."""
    if not all(map(_is_array, values)):
        return values[0] if all(is_same(value, values[0]) for value in values) else list(values)
    shapes = [value.shape for value in values]
    if isinstance(axis := findings.joins.get(path), int):
        # A bare squeeze() has dropped the axis of a batch of one row.
        ndim = max(map(len, shapes))
        values = [np.expand_dims(x, axis) if x.ndim < ndim else x for x in values]
    join = join_for(findings, path, [value.shape for value in values], rows)
    if isinstance(join, (int, Interleaved)):
        return along_rows(values, join, rows)
    if path not in findings.joins and len({shape[1:] for shape in shapes}) == 1 and shapes[0]:
        return np.concatenate(values)  # The batches had no rows to go by, as graphs have none.
    if len(set(shapes)) == 1:
        return np.stack(values)
    name = "".join(f"[{key!r}]" for key in path)
    raise DataError(
        f"The model's output{name} has the shapes {sorted(set(shapes))[:3]}, which do not join. "
        "Pad all the batches to one length, or call predict on each."
    )
