"""Between the host's arrays and a graph's values."""

from collections.abc import Sequence

import numpy as np

from trainbridge.engines.contract.operations import Tensor
from trainbridge.java_graphs.nodes import VIEWS, Graph, Node
from trainbridge.values.trees import Array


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


def inputs_of_blocks(graph: Graph) -> set[int]:
    """Return the inputs that a Python block is given, and may edit in place."""
    found = set()
    for call in (node for node in graph.nodes if node.operation == "call"):
        for position in call.operands[: len(call.attributes["names"])]:
            node = graph.nodes[position]
            while node.operation in VIEWS:
                node = graph.nodes[node.operands[0]]
            if node.operation == "input":
                found.add(node.attributes["index"])
    return found
