"""Replacing the usual patterns of a graph by single operations.

A graph is fused before its first run, so no result depends on how often it has recurred. A node
whose value Java may ask for is never fused away. Every node keeps its position.
"""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from trainbridge.engines.contract.operations import Operations
from trainbridge.java_graphs.nodes import FUSED_AWAY, Graph, Node


class _Fusion(NamedTuple):
    node: Node  # In place of the pattern's last.
    absorbed: list[int]


def fused(graph: Graph, ops: Operations) -> Graph:
    patterns = _Patterns(graph)
    finders = {
        "attention": patterns.attention,
        "cross_entropy": patterns.cross_entropy,
        "linear_relu": patterns.linear_relu,
    }
    usable = [find for operation, find in finders.items() if operation in ops.fused]
    nodes = patterns.nodes
    for position in reversed(range(len(nodes))):  # So a pattern takes in its last reshapes.
        if fusion := next(filter(None, (find(nodes[position]) for find in usable)), None):
            nodes[position] = fusion.node
            for absorbed in fusion.absorbed:
                nodes[absorbed] = Node(FUSED_AWAY, [], {}, [], nodes[absorbed].dtype)
    return replace(graph, nodes=nodes)


def used_once(graph: Graph) -> set[int]:
    """Return the nodes that serve one operation, and nothing else."""
    uses = Counter(operand for node in graph.nodes for operand in node.operands)
    return {i for i, count in uses.items() if count == 1} - graph.results() - set(graph.rows)


class _Patterns:
    """Each is matched from its last node backwards."""

    def __init__(self, graph: Graph) -> None:
        self.nodes, self._used_once = list(graph.nodes), used_once(graph)

    def linear_relu(self, last: Node) -> _Fusion | None:
        if last.operation != "relu" or not self._is(last.operands[0], "linear"):
            return None
        linear = self.nodes[last.operands[0]]
        return _Fusion(replace(linear, operation="linear_relu"), last.operands)

    def cross_entropy(self, last: Node) -> _Fusion | None:
        """``-log_softmax(x).pick(classes).sum()``"""
        if last.operation != "sum" or last.shape:
            return None
        absorbed: list[int] = []
        negation = self._past_reshapes(last.operands[0], absorbed)
        if not self._is(negation, "neg"):
            return None
        pick = self._past_reshapes(self.nodes[negation].operands[0], absorbed)
        if not self._is(pick, "pick"):
            return None
        logarithms, classes = self.nodes[pick].operands
        if not self._is_along_last_axis(logarithms, "log_softmax"):
            return None
        attributes, (logits,) = self.nodes[logarithms].attributes, self.nodes[logarithms].operands
        if self.nodes[pick].attributes != attributes or not attributes["axis"]:
            return None
        node = Node("cross_entropy", [logits, classes], attributes, [], last.dtype)
        return _Fusion(node, [*absorbed, negation, pick, logarithms])

    def attention(self, last: Node) -> _Fusion | None:
        """``softmax(queries @ keys * scale) @ values``, over rows and heads."""
        if last.operation != "reshape" or len(last.shape) != 4:
            return None
        absorbed: list[int] = []
        mixing = self._past_reshapes(last.operands[0], absorbed)
        if not self._is(mixing, "matmul"):
            return None
        softmax = self._past_reshapes(self.nodes[mixing].operands[0], absorbed)
        if not self._is_along_last_axis(softmax, "softmax"):
            return None
        scaling = self.nodes[softmax].operands[0]
        if not (self._is(scaling, "mul") or self._is(scaling, "div")):
            return None
        unscaled, scale = self.nodes[scaling].operands
        scores = self._past_reshapes(unscaled, absorbed)
        if self.nodes[scale].shape or not self._is(scores, "matmul"):
            return None
        stacked = *self.nodes[scores].operands, self.nodes[mixing].operands[1]
        operands = [self._past_reshapes(each, absorbed) for each in stacked]
        heads, weights = last.shape[:2], self.nodes[mixing].operands[0]
        by_head = [*zip(operands, stacked, strict=True), (softmax, scores), (softmax, weights)]
        shapes = [(self.nodes[whole].shape, self.nodes[stack].shape) for whole, stack in by_head]
        shapes.append((last.shape, self.nodes[mixing].shape))
        if any(x[:2] != heads or stack != [math.prod(heads), *x[2:]] for x, stack in shapes):
            return None
        attributes = {"divides": self.nodes[scaling].operation == "div"}
        node = Node("attention", [*operands, scale], attributes, last.shape, last.dtype)
        return _Fusion(node, [*absorbed, mixing, softmax, scaling, scores])

    def _is(self, position: int, operation: str) -> bool:
        return position in self._used_once and self.nodes[position].operation == operation

    def _is_along_last_axis(self, position: int, operation: str) -> bool:
        node = self.nodes[position]
        return self._is(position, operation) and node.attributes["axis"] == len(node.shape) - 1

    def _past_reshapes(self, position: int, absorbed: list[int]) -> int:
        while self._is(position, "reshape"):
            absorbed.append(position)
            position = self.nodes[position].operands[0]
        return position
