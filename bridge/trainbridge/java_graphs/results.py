"""The values that a run has left on the devices, put together for Java when it asks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from trainbridge.engines.contract.native import BareDevice
from trainbridge.engines.contract.operations import Operations, Tensor
from trainbridge.java_graphs.host import as_declared
from trainbridge.java_graphs.nodes import Graph
from trainbridge.java_graphs.rules import PARTIAL, Layout
from trainbridge.java_graphs.split import Split
from trainbridge.values.trees import Array


class Results:
    def __init__(
        self, ops: Operations, graph: Graph, split: Split, shards: dict[int, dict[int, Tensor]]
    ) -> None:
        self._ops, self._graph, self._split = ops, graph, split
        self.shards = shards  # By each shard's first row, and then by node.

    def value(self, position: int) -> Array:
        return self._joined(position, self._parts(position), self._split.layouts[position])

    def value_on(self, device: BareDevice, position: int) -> Tensor:
        ops, node, layout = self._ops, self._graph.nodes[position], self._split.layouts[position]
        copies = [
            ops.cast(device.copy_of(x), node.dtype)
            for x in _distinct(self._parts(position), layout)
        ]
        if isinstance(layout, int) and len(copies) > 1:
            return ops.concat(*copies, axis=layout)
        return reduce(ops.add, copies)

    def own_part(self, position: int) -> Array:
        """Return what this rank has of a value whose other rows are with other ranks."""
        node, layout = self._graph.nodes[position], self._split.layouts[position]
        shape = [-1 if axis == layout else size for axis, size in enumerate(node.shape)]
        joined = self._together(self._parts(position), layout)
        return as_declared(joined, replace(node, shape=shape))

    def gradient(self, position: int, scale: float) -> Array:
        layout = self._split.layouts[position]
        parts = [self._ops.gradient_of(part) for part in self._parts(position)]
        gradient = self._joined(position, parts, layout if isinstance(layout, int) else PARTIAL)
        return as_declared(gradient * scale, self._graph.nodes[position])

    def statistic(self, position: int) -> Array:
        """Average the shards' copies by their rows, as a trainer does its own."""
        rows = np.diff([*sorted(self.shards), self._split.rows])
        copies = [self._ops.to_numpy(part) for part in self._parts(position)]
        return as_declared(np.average(copies, 0, rows), self._graph.nodes[position])

    def forget_within(self, first: int, stop: int) -> None:
        """A shard has these rows, so any that begins among them is of a cut that was given up."""
        for other in list(self.shards):
            if first < other < stop:
                self.shards.pop(other, None)

    def copy_out(self) -> None:
        """Stop sharing the buffers that the graph's next run will write."""
        self.shards = {
            first: {position: self._ops.copy_into(None, x) for position, x in values.items()}
            for first, values in self.shards.items()
        }

    def _parts(self, position: int) -> list[Tensor]:
        shards = (self.shards[first] for first in sorted(self.shards))
        return [values[position] for values in shards if position in values]

    def _joined(self, position: int, parts: Sequence[Tensor], layout: Layout) -> Array:
        return as_declared(self._together(parts, layout), self._graph.nodes[position])

    def _together(self, parts: Sequence[Tensor], layout: Layout) -> Array:
        arrays = list(map(self._ops.to_numpy, _distinct(parts, layout)))
        if isinstance(layout, int) and len(arrays) > 1:
            return np.concatenate(arrays, layout)
        return reduce(np.add, arrays)


def _distinct(parts: Sequence[Tensor], layout: Layout) -> Sequence[Tensor]:
    return parts if isinstance(layout, int) or layout is PARTIAL else parts[:1]
