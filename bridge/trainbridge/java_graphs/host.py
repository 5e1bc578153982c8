"""Between the host's arrays and a graph's values."""

from collections.abc import Container, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack

import numpy as np

from trainbridge.engines.contract.operations import Operations, Tensor
from trainbridge.java_graphs.nodes import VIEWS, Graph, Node
from trainbridge.java_graphs.python_block import PythonBlock
from trainbridge.values.scopes import NOTHING
from trainbridge.values.trees import Array


def leaf_values(
    graph: Graph, parameters: Sequence[Tensor], inputs: Sequence[Tensor], scalars: Sequence[Tensor]
) -> list[Tensor]:
    """Return a slot for each node, with the leaves filled in, and then a tensor of the device."""
    sources = {"parameter": parameters, "input": inputs, "scalar": scalars}
    values = [sources[kind][index] for kind, index in graph.sources]
    return [*values, *[None] * (len(graph.nodes) - len(values)), inputs[-1] if inputs else None]


def as_declared(array: Array, node: Node) -> Array:
    """Engines lack some types and ranks, and may compute in fewer bits."""
    return np.asarray(array, node.dtype).reshape(node.shape)


def undrawn(
    graph: Graph, blocks: Mapping[int, PythonBlock], like: Tensor
) -> AbstractContextManager[object]:
    """The run that follows a look draws the same numbers, so it gives the same shapes."""
    if not graph.looked:
        return NOTHING
    stack = ExitStack()
    stack.callback(blocks[graph.block_of(graph.looked[0])].engine.draws(like).rewind)
    return stack


def with_copies(ops: Operations, inputs: Sequence[Tensor], edited: Container[int]) -> list[Tensor]:
    """An edit in place must reach neither the caller's arrays nor the batch's next run."""
    return [ops.copy(x) if index in edited else x for index, x in enumerate(inputs)]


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
