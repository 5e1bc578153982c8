"""Dividing a graph into a body, which runs on each shard, and a head, which runs once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trainbridge.java_graphs.nodes import LEAVES, RANDOM, Graph, Node
from trainbridge.java_graphs.python_block import Call, PythonBlock
from trainbridge.java_graphs.rules import (
    HEAD,
    LINEAR_LAYERS,
    PARTIAL,
    RECURRENT,
    WHOLE,
    Layout,
    Way,
    ways,
)

_NO_AXIS = "a Python block whose outputs have no axis of rows"


@dataclass(frozen=True)
class Split:
    """``rows`` is 1 for a graph that runs whole, on the first device."""

    rows: int
    layouts: Sequence[Layout]
    # How an operation needs each operand. A whole one is cut, or counted on the first device only.
    needs: Mapping[int, Sequence[Layout]] = field(default_factory=dict)
    obstacle: str | None = None  # What keeps a graph with weights from being split.

    @classmethod
    def whole(cls, graph: Graph, obstacle: str | None = None) -> "Split":
        return cls(1, [WHOLE] * len(graph.nodes), obstacle=obstacle)

    def crossing(self, graph: Graph) -> list[int]:
        """Return the body's nodes that the head reads."""
        heads = (n for n, layout in zip(graph.nodes, self.layouts, strict=True) if layout is HEAD)
        read = {operand for node in heads for operand in node.operands}
        return sorted(operand for operand in read if self.layouts[operand] is not HEAD)


def rows_of(graph: Graph) -> int:
    return max((graph.nodes[position].shape[0] for position in graph.rows), default=1)


def split(graph: Graph, blocks: Mapping[int, PythonBlock]) -> Split:
    rows, nodes = rows_of(graph), graph.nodes
    if rows < 2:
        return Split.whole(graph)
    layouts: list[Layout] = []
    needs: dict[int, Sequence[Layout]] = {}
    mixer = None
    for position, node in enumerate(nodes):
        had = [layouts[operand] for operand in node.operands]
        operands = [nodes[operand] for operand in node.operands]
        is_marked = position in graph.rows and node.shape[0] == rows
        way: Way | None
        if node.operation == "output" and had == [WHOLE]:
            way = Way(had, WHOLE)
        elif node.operation == "output":
            axis = _axis_of_rows(node, operands[0], rows, blocks)
            if axis is None:
                return Split.whole(graph, _NO_AXIS)
            way = Way(had, axis)
        elif node.operation in LEAVES:
            way = Way([], 0 if is_marked and node.operation == "input" else WHOLE)
        elif all(layout is WHOLE for layout in had) and node.operation in RANDOM:
            # Noise is alike everywhere, so any axis of the right size can be its rows.
            axis = node.shape.index(rows) if rows in node.shape else None
            way = None if axis is None else Way([axis] * len(had), axis)
        elif node.operation == "call":
            if (way := _into_block(node, operands, had, rows)) is None:
                return Split.whole(graph, _NO_AXIS)
        elif all(layout is WHOLE for layout in had) and not is_marked:
            way = Way(had, WHOLE)
        else:
            way = _first_fitting(node, operands, had, rows)
        if way is None or way.result is HEAD:
            mixer = mixer or f"{node.operation}, with a result of shape {tuple(node.shape)}"
            if _has_weights(graph, node):
                return Split.whole(graph, mixer)
        elif list(way.operands) != had:
            needs[position] = way.operands
        layouts.append(HEAD if way is None else way.result)
    spread = any(isinstance(layout, int) for layout in layouts)
    learns_whole = graph.target is not None and layouts[graph.target] is WHOLE
    return Split(rows, layouts, needs) if spread and not learns_whole else Split.whole(graph)


def _first_fitting(
    node: Node, operands: Sequence[Node], had: Sequence[Layout], rows: int
) -> Way | None:
    candidates = list(ways(node, operands, rows))
    if all(layout is WHOLE for layout in had):  # It is a batch that was computed from no other.
        return next(
            (way for way in candidates if way.result == 0 and _cuts(way, operands, rows)),
            Way(had, WHOLE),
        )
    for way in candidates:
        pairs = zip(had, way.operands, strict=True)
        if all(layout in (needed, WHOLE) for layout, needed in pairs) and (
            PARTIAL in way.operands or _cuts(way, operands, rows)
        ):
            return way
    return None


def _cuts(way: Way, operands: Sequence[Node], rows: int) -> bool:
    """Tell whether a way cuts some operand, and each that it cuts into whole rows."""
    pairs = zip(operands, way.operands, strict=True)
    sizes = [operand.shape[axis] for operand, axis in pairs if isinstance(axis, int)]
    return bool(sizes) and all(size % rows == 0 for size in sizes)


def _has_weights(graph: Graph, node: Node) -> bool:
    """Layers belong on the shards. One in the head would have to wait for them all."""
    layers = *LINEAR_LAYERS, "convolution", "deconvolution", "batch_norm", *RECURRENT
    return node.operation in layers and any(
        graph.nodes[operand].operation == "parameter" or node.operation == "batch_norm"
        for operand in node.operands
    )


def _into_block(
    node: Node, operands: Sequence[Node], had: Sequence[Layout], rows: int
) -> Way | None:
    inputs = len(node.attributes["names"])
    needed: list[Layout] = [
        0 if index < inputs and (had[index] == 0 or operand.shape[:1] == [rows]) else WHOLE
        for index, operand in enumerate(operands)
    ]
    fits = all(x in (need, WHOLE) for x, need in zip(had, needed, strict=True))
    return Way(needed, 0) if fits and 0 in needed else None


def _axis_of_rows(
    output: Node, call: Node, rows: int, blocks: Mapping[int, PythonBlock]
) -> int | None:
    """Take the axis that an audit has found, or else the first that fits. An audit checks it."""
    kind = Call.of(call.attributes).kind(output.attributes["outputs"])
    known = blocks[call.attributes["block"]].row_axes.get((kind, output.attributes["index"]))
    fitting = [axis for axis, size in enumerate(output.shape) if size and size % rows == 0]
    return known if known in fitting else next(iter(fitting), None)


def resized(shape: Sequence[int], layout: Layout, count: int, rows: int) -> list[int]:
    """Return the shape that so many of the rows have."""
    return [size // rows * count if axis == layout else size for axis, size in enumerate(shape)]
