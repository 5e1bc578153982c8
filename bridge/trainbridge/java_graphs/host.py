"""Running a graph that needs no trainer: at once, on the host."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import numpy as np

from trainbridge.engines.contract.engine import Engine
from trainbridge.engines.contract.operations import Tensor
from trainbridge.java_graphs.nodes import Graph, Node
from trainbridge.java_graphs.python_block import PythonBlock
from trainbridge.java_graphs.replay import Replay, check_inputs, index_ranges
from trainbridge.java_graphs.split import Split
from trainbridge.java_graphs.stretches import run
from trainbridge.values.trees import Array


class HostGraph:
    def __init__(self, engine: Engine, text: str, blocks: Mapping[int, PythonBlock]) -> None:
        self._engine = engine
        self._graph = graph = Graph.parse(text)
        self._ranges = index_ranges(graph)
        self._steps = Replay(engine.operations, graph, Split.whole(graph), range(1), blocks).body

    def __call__(self, scalars: Sequence[float], arrays: Sequence[Array]) -> list[Array]:
        """Return the outputs, the watched inputs' gradients, and the moved statistics."""
        graph, ops = self._graph, self._engine.operations
        check_inputs(self._ranges, arrays)

        def forward(_parameters: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
            values = leaf_values(graph, (), inputs, scalars)
            for position in graph.moved:
                values[position] = ops.copy(values[position])
            for position in graph.watched:
                values[position] = ops.watch(values[position])
            with nullcontext() if graph.target is None else ops.differentiating():
                run(self._steps, values)
            if graph.target is not None:
                ops.backward(values[graph.target])
            return (
                *(values[position] for position in graph.outputs),
                *(ops.gradient_of(values[position]) for position in graph.watched),
                *(values[position] for position in graph.moved),
            )

        nodes = (graph.nodes[i] for i in (*graph.outputs, *graph.watched, *graph.moved))
        return list(map(as_declared, self._engine.compute(forward, arrays), nodes))


def leaf_values(
    graph: Graph, parameters: Sequence[Tensor], inputs: Sequence[Tensor], scalars: Sequence[Tensor]
) -> list[Tensor]:
    """Return a slot for each node, with the leaves filled in, and then a tensor of the device."""
    sources = {"parameter": parameters, "input": inputs, "scalar": scalars}
    values: list[Tensor] = [None] * len(graph.nodes)
    for position, node in enumerate(graph.nodes):
        if node.operation not in sources:
            break  # Java writes the leaves first.
        values[position] = sources[node.operation][node.attributes["index"]]
    return [*values, inputs[-1] if inputs else None]


def as_declared(array: Array, node: Node) -> Array:
    """Engines lack some types and ranks, and may compute in fewer bits."""
    return np.asarray(array, node.dtype).reshape(node.shape)
