"""A graph in the form in which a batch that does not fit can be run piece by piece."""

from collections.abc import Iterable
from dataclasses import replace

from trainbridge.java_graphs.nodes import RANDOM, Graph
from trainbridge.java_graphs.program import Prepared
from trainbridge.java_graphs.rules import PARTIAL


def divisible(given: Prepared) -> Prepared:
    """Return that form, if there is one, and else the graph as it was given."""
    if given.why_no_pieces is None or given.graph.looked:
        return given
    setting = replace(given.setting, is_split=True)
    cut = given if given.setting.is_split else Prepared(given.graph, setting)
    if cut.has_head:
        cut = Prepared(_with_whole_counts(cut), setting)
    return cut if cut.why_no_pieces is None else given


def _with_whole_counts(cut: Prepared) -> Graph:
    """A masked mean divides by a count of the labels. With them all, each piece can take that."""
    graph = cut.graph
    counts = (i for i in cut.crossing if cut.split.layouts[i] is PARTIAL)
    ancestries = [_with_ancestors(graph, [position]) for position in counts]
    counted = set().union(*(each for each in ancestries if _is_only_data(graph, each)))
    return replace(graph, rows=[position for position in graph.rows if position not in counted])


def _with_ancestors(graph: Graph, positions: Iterable[int]) -> set[int]:
    found = set(positions)
    for position in reversed(range(len(graph.nodes))):
        if position in found:
            found.update(graph.nodes[position].operands)
    return found


def _is_only_data(graph: Graph, positions: set[int]) -> bool:
    operations = {graph.nodes[position].operation for position in positions}
    return operations.isdisjoint(("parameter", "call", *RANDOM))
