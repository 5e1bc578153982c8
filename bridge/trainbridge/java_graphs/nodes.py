"""A graph as Java has recorded it: the whole batch, on one device."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any

FUSED_AWAY = "fused_away"  # It has no value, and only keeps its position.
_FED = ("input", "parameter", "scalar")
LEAVES = (*_FED, FUSED_AWAY)
VIEWS = ("reshape", "transpose", "broadcast", "narrow", "detach")
RANDOM = ("normal", "uniform", "dropout_mask")


@dataclass(frozen=True)
class Node:
    operation: str
    operands: list[int]
    attributes: dict[str, Any]
    shape: list[int]
    dtype: str


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes are named by position. The leaves' values come with each run."""

    nodes: list[Node]
    outputs: list[int] = field(default_factory=list)
    watched: list[int] = field(default_factory=list)  # Inputs whose gradients go back to Java.
    moved: list[int] = field(default_factory=list)  # Inputs that are batch statistics.
    kept: list[int] = field(default_factory=list)  # Java may ask for these later.
    scores: list[int | None] = field(default_factory=list)  # Sums and weights in turn.
    goal: list[int | None] = field(default_factory=lambda: [None, None])  # A target, its weight.
    rows: list[int] = field(default_factory=list)  # Their first axes are a batch's rows.
    # The call of a Python block whose outputs Java has yet to hear of. One that is only looked at
    # leaves no value, and no trace in the random streams.
    called: list[int] = field(default_factory=list)
    looked: list[int] = field(default_factory=list)

    @classmethod
    def parse(cls, text: str) -> "Graph":
        described = json.loads(text)
        return cls(**described | {"nodes": [Node(*node) for node in described["nodes"]]})

    @property
    def target(self) -> int | None:
        return self.goal[0]

    @cached_property
    def sources(self) -> list[tuple[str, int]]:
        """The kind and the index of each leaf. Java writes them first."""
        leaves = takewhile(lambda node: node.operation in _FED, self.nodes)
        return [(node.operation, node.attributes["index"]) for node in leaves]

    def leaves(self, kind: str) -> list[int]:
        return [position for position, node in enumerate(self.nodes) if node.operation == kind]

    def block_of(self, position: int) -> int:
        handle: int = self.nodes[position].attributes["block"]
        return handle

    def called_blocks(self) -> set[int]:
        return set(map(self.block_of, self.leaves("call")))

    def results(self) -> set[int]:
        """Return the nodes whose values must outlive the run."""
        named = *self.outputs, *self.watched, *self.moved, *self.kept, *self.scores, *self.goal
        return {position for position in named if position is not None}.union(
            self.called, self.looked
        )
