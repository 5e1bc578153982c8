"""Finding how the shards' parts of an output make the whole batch's, and joining them so."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from trainbridge.engines.contract.audit import Findings, Interleaved, Join
from trainbridge.values.outputs import Path
from trainbridge.values.trees import Array

_MASKED = 1e8  # Larger values stand for infinity, and would drown the rest.


class Sketch(NamedTuple):
    """For each axis of an array, its contraction over all the others with fixed weights.

    It is linear in the array, and far smaller than a language model's logits.
    """

    shape: tuple[int, ...]
    along: tuple[Array, ...]
    has_nan: bool

    @classmethod
    def of(cls, array: Array) -> "Sketch":
        x = np.atleast_1d(array.real + array.imag if array.dtype.kind == "c" else array)
        x = x if x.dtype in (np.float32, np.float64) else x.astype(float)
        peak = np.maximum(x.max(initial=0), -x.min(initial=0))
        if array.dtype.kind in "fc" and not peak < _MASKED:
            x = np.where(np.abs(x) < _MASKED, x, 0)
        return cls(array.shape, tuple(_contractions(x)), bool(np.isnan(peak)))


def _contractions(x: Array) -> list[Array]:
    if x.ndim == 1:
        return [x.astype(float)]
    flat = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    before = np.ones(1)
    for axis, size in enumerate(x.shape[:-1]):
        before = np.outer(before, weights(size, axis)).ravel()
    last = weights(x.shape[-1], x.ndim - 1).astype(x.dtype)
    # einsum keeps to this thread. A matrix product would wake a pool that then spins.
    rest = np.einsum("ij,j->i", flat, last).reshape(x.shape[:-1])
    return [*_contractions(rest), np.einsum("i,ij->j", before.astype(x.dtype), flat).astype(float)]


@lru_cache(256)
def weights(size: int, axis: int) -> Array:
    """None is near zero, so every element counts."""
    random = np.random.default_rng(axis)
    drawn = random.uniform(-1, 1, size)
    signed: Array = drawn + np.sign(drawn) / 2
    return signed


def is_close(found: Any, wanted: Any, tolerance: float) -> bool:
    """Compare arrays by their largest value, or sketches, or plain values."""
    if isinstance(found, Sketch) and isinstance(wanted, Sketch):
        pairs = zip(found.along, wanted.along, strict=False)
        return found.shape == wanted.shape and all(is_close(*pair, tolerance) for pair in pairs)
    if not (isinstance(found, np.ndarray) and isinstance(wanted, np.ndarray)):
        return is_same(found, wanted)
    bound = tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return found.shape == wanted.shape and np.allclose(found, wanted, 0, bound, equal_nan=True)


def is_same(value: Any, other: Any) -> bool:
    if type(value) is not type(other):
        return False
    if isinstance(value, np.ndarray):
        return np.array_equal(value, other, equal_nan=value.dtype.kind == "f")
    return value is other or bool(value == other)


def find_join(
    whole: Any, parts: Sequence[Any], rows: Sequence[int], tolerance: float
) -> tuple[Join, bool]:
    """Return the join that fits best, and whether it does give the whole."""
    if not isinstance(whole, Sketch):
        return ("same", True) if all(is_same(x, whole) for x in parts) else ("never", False)
    if not all(isinstance(x, Sketch) and len(x.shape) == len(whole.shape) for x in parts):
        return "never", False
    axes = [a for a, size in enumerate(whole.shape) if any(x.shape[a] != size for x in parts)]
    if not axes:
        return _without_rows(whole, parts, tolerance)
    at, *others = axes
    if others or sum(x.shape[at] for x in parts) != whole.shape[at]:
        return "never", False
    vectors, wanted = [x.along[at] for x in parts], whole.along[at]
    if wanted.size and (peak := np.abs(wanted).max()):  # An offset that all rows have hides much.
        tolerance *= np.clip(np.ptp(wanted) / peak, 0.05, 1)
    if is_close(np.concatenate(vectors), wanted, tolerance):
        return at, True
    if _has_blocks([len(x) for x in vectors], rows):
        laid = along_rows(vectors, Interleaved(0), rows)
        if is_close(laid, wanted, tolerance):
            return Interleaved(at), True
    return at, False


def _without_rows(whole: Sketch, parts: Sequence[Sketch], tolerance: float) -> tuple[Join, bool]:
    wanted, *each = (np.concatenate(x.along) for x in (whole, *parts))
    if wanted.size and not np.any([wanted, *each]):  # Zeros fit every join, and so show none.
        return "mean", False
    if all(is_close(x, wanted, tolerance) for x in each):
        return "same", True
    # What only one shard has adds up whatever it is.
    if sum(map(np.any, each)) > 1 and is_close(np.sum(each, 0), wanted, tolerance):
        return "sum", True
    return "mean", False  # Even if it fits, nothing shows what it is the mean over.


def join_for(
    findings: Findings, path: Path, shapes: Sequence[Sequence[int]], rows: Sequence[int]
) -> Join:
    """Say how tensors of these shapes, from shards of these rows, make the whole batch's."""
    join, first = findings.joins.get(path), tuple(shapes[0])
    if path in findings.mixed or (join is None and findings.is_proven):
        return "never"
    join = _guess(shapes, rows) if join is None else join
    if not isinstance(join, (int, Interleaved)):
        return join if all(tuple(shape) == first for shape in shapes) else "never"
    at = axis_of(join)
    if len(first) <= at or len({(len(s), *s[:at], *s[at + 1 :]) for s in shapes}) > 1:
        return "never"
    return join if isinstance(join, int) or _has_blocks([s[at] for s in shapes], rows) else "never"


def _guess(shapes: Sequence[Sequence[int]], rows: Sequence[int]) -> Join:
    first = shapes[0]
    if not first:
        return "mean"
    # Such as an RNN's state with as many layers as rows.
    if len(first) > 2 and len(set(rows)) == 1 and first[0] == first[1] == rows[0]:
        return "never"
    axes = range(min(map(len, shapes)))
    return next((a for a in axes if _has_blocks([shape[a] for shape in shapes], rows)), "never")


def _has_blocks(sizes: Sequence[int], rows: Sequence[int]) -> bool:
    blocks = sizes[0] // rows[0]
    return all(size == blocks * count for size, count in zip(sizes, rows, strict=True))


def axis_of(join: int | Interleaved) -> int:
    return join if isinstance(join, int) else join.axis


def along_rows(
    parts: Sequence[Any],
    join: int | Interleaved,
    rows: Sequence[int],
    concat: Callable[..., Any] = lambda *parts, axis: np.concatenate(parts, axis),
    reshape: Callable[[Any, Sequence[int]], Any] = np.reshape,
) -> Any:
    """Join the shards' arrays, or with an engine's operations their tensors."""
    if isinstance(join, int):
        return concat(*parts, axis=join)
    at, shape = join.axis, tuple(parts[0].shape)
    blocks, before, after = shape[at] // rows[0], shape[:at], shape[at + 1 :]
    apart = [reshape(x, (*before, blocks, n, *after)) for x, n in zip(parts, rows, strict=True)]
    return reshape(concat(*apart, axis=at + 1), (*before, blocks * sum(rows), *after))
