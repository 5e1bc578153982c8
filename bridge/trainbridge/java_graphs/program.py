"""One of Java's graphs as the core runs it: the body on each shard, and the head on the first."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from trainbridge.engines.contract.audit import Findings
from trainbridge.engines.contract.operations import Operations, Tensor
from trainbridge.engines.contract.program import PassContext, ProgramTraits
from trainbridge.engines.contract.scores import Score
from trainbridge.errors import UnsplittableError
from trainbridge.java_graphs.audited_blocks import AuditedBlocks, Body
from trainbridge.java_graphs.block_states import BlockStates
from trainbridge.java_graphs.host import inputs_of_blocks, leaf_values, undrawn, with_copies
from trainbridge.java_graphs.nodes import RANDOM, VIEWS, Graph
from trainbridge.java_graphs.python_block import PythonBlock
from trainbridge.java_graphs.replay import Replay, index_ranges
from trainbridge.java_graphs.results import Results
from trainbridge.java_graphs.rules import HEAD, PARTIAL, WHOLE
from trainbridge.java_graphs.split import Split, split
from trainbridge.java_graphs.stretches import run
from trainbridge.values.batch import Batch, Shared
from trainbridge.values.trees import Array

_serials = itertools.count()
_this_thread = threading.local()


def forward(parameters: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The function of a Java trainer's model: whatever body its thread is running."""
    _this_thread.body(parameters, inputs)
    return ()


def run_body(context: PassContext, body: Body) -> None:
    _this_thread.body, _this_thread.peers = body, context.peers
    try:
        context.forward()
    finally:
        _this_thread.body = _this_thread.peers = None


@dataclass(frozen=True)
class Setting:
    """What all of one trainer's graphs share."""

    ops: Operations
    blocks: Mapping[int, PythonBlock]
    names: Sequence[str]
    is_split: bool
    captures: bool | None  # As ``Setup.graphs``.
    synchronises: bool
    results_are_on_host: bool  # So that any thread can read them, without a kernel.


class Prepared:
    """A graph, with all that can be worked out before its values are known."""

    def __init__(self, graph: Graph, setting: Setting) -> None:
        self.graph = graph
        self.setting = setting
        self.serial = next(_serials)
        self.split = split(graph, setting.blocks) if setting.is_split else Split.whole(graph)
        self.ranges = index_ranges(graph)
        self.has_head = HEAD in self.split.layouts
        self.crossing = self.split.crossing(graph)
        self.lasting = sorted(
            {*graph.outputs, *graph.watched, *graph.moved, *graph.kept, *graph.looked}
        )
        if graph.watched and graph.goal[1] is not None:
            self.lasting.append(graph.goal[1])
        # A Python block may return a view of its input, whose memory is Java's.
        self.of_blocks = [i for i in graph.kept if _views_a_block(graph, i)]
        self.is_cut = [self.split.layouts[position] == 0 for position in graph.leaves("input")]
        self.fixed = [i for i in graph.leaves("parameter") if graph.nodes[i].attributes["fixed"]]
        self.is_training = any(
            node.operation in ("batch_norm", "call") and node.attributes["training"]
            for node in graph.nodes
        )
        self.may_draw = any(node.operation in (*RANDOM, "call") for node in graph.nodes)
        # Another trainer's BatchNorm says for itself.
        asks = any(node.attributes.get("synchronised") for node in graph.nodes)
        self.synchronises = (setting.synchronises or asks) and _normalises(graph, setting.blocks)
        calls = (node.attributes["block"] for node in graph.nodes if node.operation == "call")
        blocks = tuple(calls) if self.split.rows > 1 else ()
        pairs = zip(graph.nodes, self.split.layouts, strict=True)
        axes = tuple(layout for node, layout in pairs if node.operation == "output")
        self.audit_key = (blocks, axes, len(graph.nodes), self.is_training) if blocks else None
        self.called = graph.called_blocks()
        self.edited = inputs_of_blocks(graph)
        self.runs_again = any(node.attributes.get("run") == "again" for node in graph.nodes)
        self._replays: dict[range, Replay] = {}
        # By a shard's first row. A captured graph writes its results here on every replay.
        self.buffers: dict[int, dict[int, Tensor]] = {}

    @property
    def why_no_pieces(self) -> str | None:
        """Shards may meet inside a pass. Pieces, which run one after another, cannot."""
        nodes = self.graph.nodes
        if any(node.operation == "batch_norm" and node.attributes["training"] for node in nodes):
            return "BatchNorm takes statistics of the whole batch"
        if self.has_head:
            return f"{nodes[self.split.layouts.index(HEAD)].operation} needs all the rows at once"
        if self.split.rows == 1:
            return f"{self.split.obstacle or 'the pass'} needs all the rows at once"
        return "the program has read a Python block's outputs already" if self.runs_again else None

    def replay(self, rows: range) -> Replay:
        if rows not in self._replays:
            ops, blocks = self.setting.ops, self.setting.blocks
            by_default = self.setting.synchronises
            overrides = {"batch_norm": partial(_batch_norm, ops, synchronised=by_default)}
            replay = Replay(ops, self.graph, self.split, rows, blocks, overrides=overrides)
            self._replays[rows] = replay
        return self._replays[rows]

    def batch(self, scalars: Sequence[float], arrays: Sequence[Array]) -> Batch:
        """All that differs between runs is in the batch, which is all that a replay is given."""
        inputs = [x if cut else Shared(x) for x, cut in zip(arrays, self.is_cut, strict=True)]
        labels = np.arange(self.split.rows), Shared(np.array(scalars, np.float64))
        return Batch(tuple(inputs or [Shared(np.zeros(1))]), labels, self.split.rows)


class GraphProgram:
    """One run. Its target is multiplied by ``factor``, and ``weight`` stands in for the graph's."""

    def __init__(
        self,
        prepared: Prepared,
        scalars: Sequence[float],
        factor: float = 1.0,
        weight: float | None = None,
        is_replicated: bool = False,
    ) -> None:
        self._prepared, self._graph, self._split = prepared, prepared.graph, prepared.split
        self._scalars, self._factor, self._weight = scalars, factor, weight
        self._ops = prepared.setting.ops
        self._names = prepared.setting.names
        self.states = BlockStates(
            prepared.setting.blocks, prepared.called, bool(self._graph.looked)
        )
        # Other models' gradients and statistics lie in tensors that each run makes anew.
        captures = prepared.setting.captures
        if captures is None:  # Nobody watches what a Python block reads and keeps.
            captures = not prepared.called
        captured = captures and not (self._graph.watched or self._graph.moved)
        captured = captured and not prepared.runs_again  # It sets the generator.
        self._traits = ProgramTraits(
            graph_key=(prepared.serial, factor, weight, self.states.versions) if captured else None,
            needs_peers=prepared.has_head or prepared.synchronises,
            is_replicated=is_replicated,
        )
        # Java's own operations have rules for rows. Only a Python block has to be audited.
        self.audit_key, self.has_own_loss = prepared.audit_key, False
        self._writes_buffers = captured and self._graph.target is not None
        shards = prepared.buffers if self._writes_buffers else {}
        self.results = Results(self._ops, self._graph, self._split, shards)

    @property
    def audited(self) -> AuditedBlocks:
        prepared = self._prepared
        parts = prepared.graph, prepared.split, prepared.setting.blocks
        return AuditedBlocks(*parts, self._scalars, run_body)

    @property
    def has_left_state(self) -> bool:
        return self.states.have_changed(self._prepared.is_training)

    def traits(self, findings: Findings) -> ProgramTraits:
        return self._traits

    def in_pieces(self, with_ranks: bool) -> "GraphProgram":
        if cause := self._prepared.why_no_pieces:
            raise UnsplittableError(cause)
        self._traits, self._writes_buffers = ProgramTraits(None, needs_peers=False), False
        self.results.shards = dict(self.results.shards)
        return self

    def run(self, context: PassContext) -> dict[str, Score]:
        prepared, target = self._prepared, self._graph.target
        first = int(context.shard.labels[0][0])
        replay = prepared.replay(range(first, first + context.shard.rows))
        values: list[Tensor] = []
        run_body(context, partial(self._body, context, replay, values))
        gradients: dict[int, Tensor] = {}
        if prepared.has_head and context.peers:
            gradients = context.peers.gather(
                "the head", values, partial(self._head, context, replay)
            )
        elif prepared.has_head:  # Too few rows for a second shard.
            run(replay.head, values)
        scores = self._scores(values, is_first=not first)
        if target is not None and self._split.layouts[target] is HEAD and context.peers:
            context.backward_from([values[i] for i in gradients], list(gradients.values()))
        elif target is not None:
            context.backward(scores["loss"])

        if first == context.plan.batch.labels[0][0]:
            self.states.end(values[-1])
        self._keep(first, values)
        self.results.forget_within(first, first + context.shard.rows)
        return scores

    def _body(
        self,
        context: PassContext,
        replay: Replay,
        values: list[Tensor],
        parameters: Sequence[Tensor],
        inputs: Sequence[Tensor],
    ) -> None:
        graph, ops = self._graph, self._ops
        scalars = self._fed_scalars(context) if self._writes_buffers else self._scalars
        inputs = with_copies(ops, inputs, self._prepared.edited)
        values += leaf_values(graph, parameters, inputs, scalars)
        for position in self._prepared.fixed:
            values[position] = ops.detach(values[position])
        for position in graph.moved:
            values[position] = ops.copy(values[position])
        for position in graph.watched:
            values[position] = ops.watch(values[position])
        self.states.begin(values[-1])
        with undrawn(graph, self._prepared.setting.blocks, values[-1]):
            replay.run_body(values)

    def _fed_scalars(self, context: PassContext) -> list[Tensor]:
        """A number that a kernel was given would be frozen into a captured graph."""
        dtypes = [self._graph.nodes[position].dtype for position in self._graph.leaves("scalar")]
        fed = {dtype: context.put(partial(_scalars_as, dtype)) for dtype in sorted(set(dtypes))}
        return [fed[dtype][index] for index, dtype in enumerate(dtypes)]

    def _head(
        self, context: PassContext, replay: Replay, shards: list[list[Tensor]]
    ) -> list[dict[int, Tensor]]:
        """Run on the first shard's thread, add to its values, and give each shard its gradients."""
        ops, own, target = self._ops, shards[0], self._graph.target
        values, taken = list(own), {}
        with context.head() as head:
            for position in self._prepared.crossing:
                if not ops.is_tensor(own[position]):
                    continue
                layout = self._split.layouts[position]
                for index, shard in enumerate(shards[:1] if layout is WHOLE else shards):
                    taken[index, position] = head.take(shard[position], own[position])
                parts = [ops.widened(x) for (_, source), x in taken.items() if source == position]
                if isinstance(layout, int):
                    values[position] = ops.concat(*parts, axis=layout)
                else:
                    values[position] = reduce(ops.add, parts)
            run(replay.head, values)
            for step in replay.head:
                own[step.position] = values[step.position]
            gradients: list[dict[int, Tensor]] = [{} for _ in shards]
            if target is not None and self._split.layouts[target] is HEAD:
                loss = self._scores(own, is_first=True)["loss"]
                found = head.backward(loss, list(taken.values()), trains=True)
                for (index, position), gradient in zip(taken, found, strict=True):
                    if gradient is not None:
                        gradients[index][position] = gradient
        return gradients

    def _scores(self, values: Sequence[Tensor], is_first: bool) -> dict[str, Score]:
        graph, rows = self._graph, self._split.rows

        def part(position: int | None) -> Tensor:
            if position is None:
                return None
            if (node := graph.nodes[position]).operation == "scalar":
                return partial(_share_of_scalar, node.attributes["index"], rows)
            return values[position] if is_first or self._split.layouts[position] is PARTIAL else 0.0

        parts = [part(position) for position in graph.scores]
        scores = dict(zip(self._names[1:], map(Score, parts[::2], parts[1::2]), strict=False))
        if graph.target is None:
            return scores
        summed, weight = map(part, graph.goal)
        if self._factor != 1:
            summed = summed * self._factor
        if self._weight is not None:
            weight = partial(_share_of, self._weight, rows)
        return {"loss": Score(summed, weight), **scores}

    def _keep(self, first: int, values: Sequence[Tensor]) -> None:
        lasting = {i: values[i] for i in self._prepared.lasting if values[i] is not None}
        for position in self._prepared.of_blocks:
            lasting[position] = self._ops.copy_into(None, lasting[position])
        if not self._writes_buffers:
            self.results.shards[first] = lasting
            return
        # A replay runs none of this code, so the results must always lie in the same place.
        buffers = self._prepared.buffers.setdefault(first, {})
        for position, value in lasting.items():
            buffers[position] = self._ops.copy_into(buffers.get(position), value)


def _views_a_block(graph: Graph, position: int) -> bool:
    node = graph.nodes[position]
    return (
        _views_a_block(graph, node.operands[0])
        if node.operation in VIEWS
        else node.operation == "output"
    )


def _normalises(graph: Graph, blocks: Mapping[int, PythonBlock]) -> bool:
    """A Python block that does so with no layer or statistic is found by its audit."""
    return any(
        node.operation == "batch_norm" or blocks[node.attributes["block"]].may_normalise
        for node in graph.nodes
        if node.operation in ("batch_norm", "call") and node.attributes["training"]
    )


def _batch_norm(ops: Operations, *operands: Tensor, synchronised: bool, **settings: Any) -> Tensor:
    peers = _this_thread.peers if synchronised and settings["training"] else None
    return ops.batch_norm(*operands, peers=peers, **settings)


def _scalars_as(dtype: str, batch: Batch) -> Array:
    scalars: Array = batch.labels[1].value
    with np.errstate(all="ignore"):  # Those of other types may not fit, and are not read.
        return scalars.astype(dtype)


def _share_of_scalar(index: int, rows: int, batch: Batch) -> float:
    return _share_of(float(batch.labels[1].value[index]), rows, batch)


def _share_of(number: float, rows: int, batch: Batch) -> float:
    return number * batch.rows / rows
