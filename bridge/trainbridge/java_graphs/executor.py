"""Running graphs that need no trainer, whole, on one device: predictions and loose arrays."""

import math
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from trainbridge.devices.names import Device
from trainbridge.engines.contract.engine import Engine
from trainbridge.engines.contract.operations import Operations, Tensor
from trainbridge.errors import DeviceError, is_out_of_memory
from trainbridge.java_graphs.block_outputs import Returned, for_java, javas_type
from trainbridge.java_graphs.block_states import BlockStates
from trainbridge.java_graphs.fusion import fused
from trainbridge.java_graphs.host import as_declared, inputs_of_blocks, leaf_values, undrawn
from trainbridge.java_graphs.nodes import LEAVES, VIEWS, Graph, Node
from trainbridge.java_graphs.python_block import PythonBlock
from trainbridge.java_graphs.replay import Replay, check_inputs, index_ranges
from trainbridge.java_graphs.residents import Residents
from trainbridge.java_graphs.rules import LINEAR_LAYERS, RECURRENT
from trainbridge.java_graphs.split import Split
from trainbridge.values.trees import Array

_MOST_GRAPHS = 512
# Up to these, to wake a second core takes as long as the operation.
_FEW_ELEMENTS, _FEW_PRODUCTS = 1 << 17, 1 << 22
_SMALL_BYTES = 16 << 10  # As Java has it.


class WholeGraph:
    """Its results are its outputs, the watched inputs' gradients, and the moved statistics."""

    def __init__(self, ops: Operations, text: str, blocks: Mapping[int, PythonBlock]) -> None:
        self._ops, self._blocks = ops, blocks
        self._graph = graph = fused(Graph.parse(text), ops)
        self._run = Replay(ops, graph, Split.whole(graph), range(1), blocks).run_body
        self.results = [graph.nodes[i] for i in (*graph.outputs, *graph.watched, *graph.moved)]
        # An engine may widen whole numbers, and a Python block may give fewer bits.
        self.maybe_mistyped = [
            index
            for index, node in enumerate(self.results)
            if node.operation == "output" or not node.dtype.startswith("float")
        ]
        self.is_a_look = bool(graph.looked)
        self.ranges = index_ranges(graph)
        self.blocks = graph.called_blocks()
        self.is_small = not self.blocks and all(_is_small(graph, node) for node in graph.nodes)
        moved = (graph.nodes[position].attributes["index"] for position in graph.moved)
        self._edited = inputs_of_blocks(graph).union(moved)

    def __call__(
        self, scalars: Sequence[float], inputs: list[Tensor]
    ) -> tuple[list[Tensor], Returned | None]:
        """Return the results, and the outputs of any call that Java has yet to hear of."""
        graph, ops = self._graph, self._ops
        for index in self._edited:
            inputs[index] = ops.copy(inputs[index])
        values = leaf_values(graph, (), inputs, scalars)
        states = BlockStates(self._blocks, self.blocks, self.is_a_look) if self.blocks else None
        if states:
            states.begin(values[-1])
        if graph.target is None:
            with undrawn(graph, self._blocks, values[-1]):
                self._run(values)
        else:
            for position in graph.watched:
                values[position] = ops.watch(ops.detach(values[position]))
            with ops.differentiating():
                self._run(values)
            ops.backward(values[graph.target])
            for position in graph.outputs:
                values[position] = ops.detach(values[position])
        if states:
            states.end(values[-1])
            states.keep(gives_way=True)
        results = [
            *(values[position] for position in graph.outputs),
            *(ops.gradient_of(values[position]) for position in graph.watched),
            *(values[position] for position in graph.moved),
        ]
        return results, next((values[i] for i in (*graph.called, *graph.looked)), None)


class DeviceExecutor:
    """Any number of threads may run graphs at once."""

    def __init__(
        self,
        engine: Engine,
        device: Device,
        blocks: Mapping[int, PythonBlock],
        residents: Residents,
    ) -> None:
        self.engine, self.device = engine, engine.bare_device(device)
        self._name, self._blocks, self._residents = device, blocks, residents
        self._graphs: OrderedDict[int, WholeGraph] = OrderedDict()
        self._lock = threading.Lock()

    def graph(self, number: int, text: str | None) -> WholeGraph | None:
        """Return None if its text is needed."""
        new = None if text is None else WholeGraph(self.engine.operations, text, self._blocks)
        with self._lock:
            graph = self._graphs.pop(number, new)
            if graph is not None:
                self._graphs[number] = graph
            if len(self._graphs) > _MOST_GRAPHS:
                self._graphs.popitem(last=False)
        return graph

    def forget_block(self, handle: int) -> None:
        with self._lock:
            for number in [n for n, graph in self._graphs.items() if handle in graph.blocks]:
                del self._graphs[number]

    def run(
        self,
        graph: WholeGraph,
        scalars: Sequence[float],
        sources: Sequence[int],
        arrays: Sequence[Array],
        staying: Sequence[int],
        wanted: Sequence[int],
    ) -> list[Array]:
        """Return the ``wanted`` results. ``staying`` has a handle for each result, or 0.

        A call's outputs come after them: their description, and then the small ones. The others
        stay under handles that count up from a last one in ``staying``.
        """
        ops, device = self.engine.operations, self.device
        try:
            given, new = self._residents.gather(device, sources, arrays)
            if graph.ranges:
                check_inputs(graph.ranges, on_host(ops, given, {i for i, _ in graph.ranges}))
            lasts = any(staying)  # A result may be a view of an input, whose memory is Java's.
            inputs = [device.put(x, lasts) if type(x) is np.ndarray else x for x in given]
            calls: list[Returned] = []
            compute = partial(self._results, graph, scalars, inputs, staying, calls)
            results = device.compute(compute, graph.is_small)
            read = [as_declared(ops.to_numpy(results[i]), graph.results[i]) for i in wanted]
            for returned in calls:
                read.append(for_java(returned.outputs(), returned.repeats))
                read += () if graph.is_a_look else self._deliver(returned, staying[-1], new)
        except Exception as error:
            if is_out_of_memory(error):
                raise DeviceError(
                    f"{self._name} is out of memory. Close the arrays that you no longer need, "
                    "or compute on fewer rows at a time."
                ) from error
            raise
        if lasts:
            new.update(
                pair
                for pair in zip(staying, results[: len(graph.results)], strict=False)
                if pair[0]
            )
        if new:
            self._residents.add(new)
        return read

    def _results(
        self,
        graph: WholeGraph,
        scalars: Sequence[float],
        inputs: list[Tensor],
        staying: Sequence[int],
        calls: list[Returned],
    ) -> list[Tensor]:
        ops = self.engine.operations
        results, returned = graph(scalars, inputs)
        for index in graph.maybe_mistyped:
            if staying[index]:
                dtype = graph.results[index].dtype
                results[index] = ops.cast(results[index], dtype)
        if returned is None:
            return results
        typed = [ops.cast(x, javas_type(x)) for x in returned.tensors]
        calls.append(returned._replace(tensors=typed))
        return results + typed

    def _deliver(self, returned: Returned, first: int, staying: dict[int, Tensor]) -> list[Array]:
        small = []
        for index, x in enumerate(returned.tensors):
            if math.prod(x.shape) * np.dtype(javas_type(x)).itemsize <= _SMALL_BYTES:
                small.append(self.engine.operations.to_numpy(x))
            else:
                staying[first + index] = x
        return small


def _is_small(graph: Graph, node: Node) -> bool:
    elements = math.prod(node.shape)
    if node.operation in (*LINEAR_LAYERS, "matmul", "convolution", "deconvolution"):
        weight = graph.nodes[node.operands[1]].shape
        each = weight[-2] if node.operation == "matmul" else math.prod(weight[1:])
        return elements * each <= _FEW_PRODUCTS
    if node.operation == "attention":
        return elements * graph.nodes[node.operands[2]].shape[2] <= _FEW_PRODUCTS
    if node.operation in RECURRENT:
        return elements * node.shape[-1] <= _FEW_PRODUCTS
    if node.operation in (*LEAVES, *VIEWS):
        return True
    sizes = (math.prod(graph.nodes[operand].shape) for operand in node.operands[:1])
    return max(elements, *sizes, 0) <= _FEW_ELEMENTS


def on_host(ops: Operations, inputs: Sequence[Tensor | Array], which: set[int]) -> list[Array]:
    """Return the inputs, with those at these indices as arrays."""
    return [ops.to_numpy(x) if i in which and ops.is_tensor(x) else x for i, x in enumerate(inputs)]
