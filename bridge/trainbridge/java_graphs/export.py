"""Exporting a block that Java has recorded. A recording has fixed sizes, and an export free ones.

So Java records it at three numbers of rows, and at three lengths of a sequence. Whatever differs
between the samples must be linear in each of the two.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainbridge import engines
from trainbridge.devices.names import Device
from trainbridge.engines.contract.operations import Operations, Tensor
from trainbridge.errors import TrainBridgeError
from trainbridge.java_graphs.block_states import BlockStates
from trainbridge.java_graphs.host import leaf_values
from trainbridge.java_graphs.nodes import Graph
from trainbridge.java_graphs.python_block import PythonBlock
from trainbridge.java_graphs.replay import Replay
from trainbridge.java_graphs.split import Split
from trainbridge.java_graphs.stretches import run
from trainbridge.values.trees import Array


class Sample(NamedTuple):
    graph: Graph
    scalars: list[float]
    arrays: Sequence[Array]  # The block's inputs, and then its constants.
    sizes: list[int]  # The rows, and the length.


class _Growing(NamedTuple):
    """``fixed + per_row * rows + per_step * length + per_both * rows * length``."""

    fixed: float
    per_row: float
    per_step: float
    per_both: float


class _Constant(NamedTuple):
    """Such as a first state of zeros for every row, or each step's position."""

    seed: Array  # With a size of 1 on each axis that grows.
    shape: list[Any]
    counts_along: int | None


def export(
    samples: Sequence[Sample],
    weights: Sequence[Array],
    blocks: Mapping[int, PythonBlock],
    names: Sequence[str],
    free: Sequence[int],
    file: Path,
) -> None:
    """``free`` names for each input the axis that has the length, or is 0."""
    engine = engines.by_name("PyTorch")  # A graph runs on either engine, and only this one exports.
    ops, first, count = engine.operations, samples[0], len(names)
    called = first.graph.called_blocks()
    if any(blocks[handle].engine is not engine for handle in called):
        raise TrainBridgeError("A Gluon block cannot be exported. Build it in Java, or in PyTorch.")
    wirings = {str([(n.operation, n.operands) for n in sample.graph.nodes]) for sample in samples}
    _require(len(wirings) == 1)
    sizes = [sample.sizes for sample in samples]
    attributes = _fitted([[n.attributes for n in sample.graph.nodes] for sample in samples], sizes)
    scalars = _fitted([sample.scalars for sample in samples], sizes)
    versions = zip(*(sample.arrays[count:] for sample in samples), strict=True)
    constants = [_constant(arrays, sizes) for arrays in versions]

    def forward(parameters: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        at = inputs[0].shape[0], inputs[0].shape[free[0]] if free[0] else 0
        pairs = zip(first.graph.nodes, _at(attributes, *at), strict=True)
        graph = replace(first.graph, nodes=[replace(n, attributes=fitted) for n, fitted in pairs])
        arrays = [*inputs, *(_placed(ops, constant, inputs[0], at) for constant in constants)]
        values = leaf_values(graph, parameters, arrays, _at(scalars, *at))
        run(Replay(ops, graph, Split.whole(graph), range(1), blocks, exported=True).body, values)
        return tuple(values[position] for position in graph.outputs)

    BlockStates(blocks, called).begin(engine.bare_device(Device("cpu", 0)).put(np.zeros(1), False))
    model = engine.functional_model(forward, weights, [False] * len(weights))
    named = len(set(names) - {""}) == len(names)
    engine.export(model, tuple(first.arrays[:count]), file, names if named else (), free)


def _constant(arrays: Sequence[Array], sizes: Sequence[list[int]]) -> _Constant:
    shape = _fitted([list(array.shape) for array in arrays], sizes)
    growing = [axis for axis, size in enumerate(shape) if isinstance(size, _Growing)]
    seed = arrays[0][(*(slice(1 if a in growing else None) for a in range(len(shape))), ...)].copy()
    for axis in (None, *growing):
        if all(
            np.all(x == seed + (0 if axis is None else np.indices(x.shape)[axis])) for x in arrays
        ):
            return _Constant(seed, shape, axis)
    raise _irregular()


def _placed(ops: Operations, constant: _Constant, like: Tensor, at: tuple[Any, Any]) -> Tensor:
    seed, shape, axis = constant
    values = ops.from_numpy(seed, like)
    if not any(isinstance(size, _Growing) for size in shape):
        return values
    values = ops.broadcast(values, _at(shape, *at))
    if axis is None:
        return values
    ones = ops.broadcast(ops.from_numpy(np.ones_like(seed), like), _at(shape, *at))
    return ops.cast(values + ops.cumsum(ones, axis) - 1, seed.dtype.name)


def _fitted(versions: Sequence[Any], sizes: Sequence[list[int]]) -> Any:
    first = versions[0]
    if all(version == first for version in versions):
        return first
    if isinstance(first, dict):
        return {key: _fitted([version[key] for version in versions], sizes) for key in first}
    if isinstance(first, list):
        _require(len(set(map(len, versions))) == 1)
        return [_fitted(items, sizes) for items in zip(*versions, strict=True)]
    terms = np.array([[1, rows, length, rows * length] for rows, length in sizes], float)
    found = np.linalg.lstsq(terms, np.array(versions, float), rcond=None)[0]
    # Sizes must stay whole numbers.
    growing = _Growing(*(round(x) if abs(x - round(x)) < 1e-7 else float(x) for x in found))
    _require(np.allclose(terms @ np.array(growing, float), versions, rtol=1e-9, atol=0))
    return growing


def _at(value: Any, rows: Any, length: Any) -> Any:
    if isinstance(value, _Growing):
        terms = zip(value, (1, rows, length, rows * length), strict=True)
        return sum(factor * size for factor, size in terms if factor)
    if isinstance(value, dict):
        return {key: _at(item, rows, length) for key, item in value.items()}
    return [_at(item, rows, length) for item in value] if isinstance(value, list) else value


def _require(regular: bool) -> None:
    if not regular:
        raise _irregular()


def _irregular() -> TrainBridgeError:
    return TrainBridgeError(
        "The block cannot be exported for any number of rows, since what it does depends on "
        "that number. Treat all the rows alike."
    )
