"""Running a graph's operations, for one shard, on an engine's table."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from trainbridge.engines.contract.operations import Operations, Tensor
from trainbridge.errors import DataError, UnsplittableError
from trainbridge.java_graphs.block_outputs import Returned
from trainbridge.java_graphs.fusion import used_once
from trainbridge.java_graphs.nodes import LEAVES, RANDOM, Graph, Node
from trainbridge.java_graphs.python_block import Call, PythonBlock
from trainbridge.java_graphs.rules import HEAD, PARTIAL, RECURRENT, Layout
from trainbridge.java_graphs.split import Split, resized
from trainbridge.java_graphs.stretches import Function, Step, in_stretches
from trainbridge.scoring.labels import check_classes
from trainbridge.values.trees import Array

# These index their first operand by their second. Engines clip a bad index, or crash.
_INDEXING = ("pick", "take", "gather", "cross_entropy")
_KEEPING_VALUES = ("reshape", "transpose", "broadcast", "flip", "detach", "copy")
# They draw, keep a state, run users' code, look at values, or go round the engine's kernels.
_IMPURE = (*RANDOM, *RECURRENT, "call", "output", "inverse", "mod", "detach", "attention")
# Their results are new memory, which their own gradients do not read.
_OVERWRITABLE = ("add", "batch_norm", "convolution", "linear", "matmul")


def index_ranges(graph: Graph) -> list[tuple[int, int]]:
    """List the inputs that are labels or ids, each with its number of classes."""
    found = ((_index_source(graph, n), n) for n in graph.nodes if n.operation in _INDEXING)
    return [
        (source.attributes["index"], _classes(graph, node))
        for source, node in found
        if source.operation == "input"
    ]


def check_inputs(ranges: Iterable[tuple[int, int]], arrays: Sequence[Array]) -> None:
    """Check them on the host, before any device has spent work on them."""
    for index, classes in ranges:
        check_classes(arrays[index], classes)


class Replay:
    """The steps of the shard that has these of the rows.

    ``overrides`` replace entries of the table. An ``exported`` graph's values cannot be looked at.
    An ``audited`` one's runs are none that Java has asked for.
    """

    def __init__(
        self,
        ops: Operations,
        graph: Graph,
        split: Split,
        rows: range,
        blocks: Mapping[int, PythonBlock],
        *,
        overrides: Mapping[str, Function] | None = None,
        exported: bool = False,
        audited: bool = False,
    ) -> None:
        self._ops, self._graph, self._split, self._rows = ops, graph, split, rows
        self._blocks, self._overrides, self._exported = blocks, overrides or {}, exported
        self._calls_run_as = "audit" if audited else "look" if graph.looked else None
        self._used_once = set() if exported else used_once(graph)
        operations = [i for i, node in enumerate(graph.nodes) if node.operation not in LEAVES]
        lasting = graph.results() | set(split.crossing(graph))
        self.body = self._steps([i for i in operations if split.layouts[i] is not HEAD], lasting)
        self.head = self._steps([i for i in operations if split.layouts[i] is HEAD], lasting)
        self.run_body = in_stretches(ops, self.body)

    def _steps(self, positions: Sequence[int], lasting: set[int]) -> list[Step]:
        steps, needed = [], set(lasting)
        idle = set() if self._exported else self._idle_reshapes(lasting)
        for position in reversed(positions):
            operands = self._graph.nodes[position].operands
            spent = sorted(set(operands) - needed)
            needed.update(operands)
            function = _as_it_is if position in idle else self._function(position)
            # An operation without operands draws random numbers, and needs to know the device.
            is_pure = self._is_pure(self._graph.nodes[position])
            is_in_place = self._in_place(position) is not None
            steps.append(Step(position, function, operands or [-1], spent, is_pure, is_in_place))
        return steps[::-1]

    def _is_pure(self, node: Node) -> bool:
        is_checked = node.operation in _INDEXING and self._needs_checking(node)
        is_training = node.operation == "batch_norm" and node.attributes["training"]
        return not (is_checked or is_training or node.operation in _IMPURE)

    def _idle_reshapes(self, lasting: set[int]) -> set[int]:
        """Find those that change nothing, or whose result is only reshaped again."""
        nodes, layouts, needs = self._graph.nodes, self._split.layouts, self._split.needs
        # A Python block may count on the copy that a reshape makes.
        needed_as_made = lasting.union(*(n.operands for n in nodes if n.operation == "call"))
        plain = {
            position
            for position, node in enumerate(nodes)
            if node.operation == "reshape"
            and position not in needed_as_made
            and (layouts[position] is HEAD) == (layouts[node.operands[0]] is HEAD)
            and all(needed == layouts[node.operands[0]] for needed in needs.get(position, ()))
        }
        read = lasting.union(*(n.operands for i, n in enumerate(nodes) if i not in plain))
        idle: set[int] = set()
        for position in sorted(plain):
            source = nodes[position].operands[0]
            while source in idle:
                source = nodes[source].operands[0]
            is_same = nodes[position].shape == nodes[source].shape
            if position not in read or (is_same and layouts[position] == layouts[source]):
                idle.add(position)
        return idle

    def _function(self, position: int) -> Function:
        node, layout = self._graph.nodes[position], self._split.layouts[position]
        attributes = dict(node.attributes)
        fitters: dict[int, list[Function]] = {
            i: [self._ops.copy] for i in attributes.pop("spares", ())
        }
        if isinstance(layout, int) and "shape" in attributes:
            attributes["shape"] = resized(node.shape, layout, len(self._rows), self._split.rows)
        for i, needed in enumerate(self._split.needs.get(position, ())):
            if needed != self._split.layouts[node.operands[i]]:
                fitters[i] = [self._share_of(self._graph.nodes[node.operands[i]], needed)]
        if node.operation in _INDEXING:
            fitters.setdefault(1, []).extend(self._index_fitters(node))
        if node.operation == "output":
            return self._output(node, layout)
        function = self._in_place(position) or self._bound(node.operation, attributes)
        fitting = [(i, fit) for i, chain in fitters.items() for fit in chain]
        return partial(_fitted, function, fitting) if fitting else function

    def _in_place(self, position: int) -> Function | None:
        """Return what writes a result over its first operand, if nothing else needs that."""
        node, layouts = self._graph.nodes[position], self._split.layouts
        if (function := self._ops.fused.get(f"{node.operation}_in_place")) is None:
            return None
        source = node.operands[0]
        made = self._graph.nodes[source]
        is_spare = source in self._used_once and made.operation in _OVERWRITABLE
        is_alike = made.shape == node.shape and layouts[source] == layouts[position]
        return function if is_spare and is_alike else None

    def _bound(self, operation: str, attributes: dict[str, Any]) -> Function:
        if operation == "call":
            call = Call.of(attributes)
            call = call._replace(run=self._calls_run_as or call.run)
            return partial(self._blocks[attributes["block"]], call, self._shard())
        special = self._overrides.get(operation) or self._ops.fused.get(operation)
        function = special or getattr(self._ops, operation)
        return partial(function, **attributes) if attributes else function

    def _shard(self) -> range | None:
        return None if len(self._rows) == self._split.rows else self._rows

    def _output(self, node: Node, layout: Layout) -> Function:
        """Return what picks one of a call's outputs, which must be as Java has recorded it."""
        index, count = node.attributes["index"], node.attributes["outputs"]
        shape = resized(node.shape, layout, len(self._rows), self._split.rows)
        source = self._blocks[self._graph.block_of(node.operands[0])].source
        is_shard, is_checked = self._shard() is not None, not self._exported

        def pick(returned: Returned) -> Tensor:
            found = returned.tensors
            if not is_checked or (len(found) == count and list(found[index].shape) == shape):
                return found[index]
            if is_shard:
                raise UnsplittableError("a Python block's outputs do not grow evenly with the rows")
            raise DataError(
                f"The model of {source} gave {[tuple(x.shape) for x in found]}, where an earlier "
                f"call on such inputs had {count} outputs, with {tuple(shape)} at {index}. Have "
                "their shapes follow from its inputs and weights, and not from a state of its own."
            )

        return pick

    def _share_of(self, whole: Node, needed: Layout) -> Function:
        if needed is PARTIAL:
            return (lambda x: x * 0) if self._rows.start else (lambda x: x)
        assert isinstance(needed, int)
        each = whole.shape[needed] // self._split.rows
        start, stop = self._rows.start * each, self._rows.stop * each
        return partial(self._ops.narrow, axis=needed, start=start, stop=stop)

    def _index_fitters(self, node: Node) -> Iterable[Function]:
        if self._needs_checking(node):
            yield partial(self._checked, _classes(self._graph, node))
        if self._graph.nodes[node.operands[1]].dtype != "int64":
            yield partial(self._ops.cast, dtype="int64")

    def _needs_checking(self, node: Node) -> bool:
        source, classes = _index_source(self._graph, node), _classes(self._graph, node)
        is_safe = source.operation == "input" or self._is_within(source, classes)
        return not (self._exported or is_safe)

    def _is_within(self, index: Node, classes: int) -> bool:
        while index.operation == "narrow":
            index = self._graph.nodes[index.operands[0]]
        return index.operation in ("argmax", "argsort") and _classes(self._graph, index) <= classes

    def _checked(self, classes: int, index: Tensor) -> Tensor:
        check_classes(self._ops.to_numpy(index), classes)
        return index


def _as_it_is(x: Tensor) -> Tensor:
    return x


def _fitted(function: Function, fitting: Sequence[tuple[int, Function]], *given: Tensor) -> Tensor:
    operands = list(given)
    for index, fit in fitting:
        operands[index] = fit(operands[index])
    return function(*operands)


def _index_source(graph: Graph, node: Node) -> Node:
    source = graph.nodes[node.operands[1]]
    while source.operation in _KEEPING_VALUES:
        source = graph.nodes[source.operands[0]]
    return source


def _classes(graph: Graph, node: Node) -> int:
    size: int = graph.nodes[node.operands[0]].shape[node.attributes["axis"]]
    return size
