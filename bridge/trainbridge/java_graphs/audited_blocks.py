"""The Python blocks in one of Java's graphs, as an audit runs them: on their real inputs."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from trainbridge.audit.comparison import Comparison
from trainbridge.engines.contract.audit import Findings, Join
from trainbridge.engines.contract.operations import Operations, Tensor
from trainbridge.engines.contract.program import PassContext
from trainbridge.errors import UnsplittableError
from trainbridge.java_graphs.block_states import BlockStates
from trainbridge.java_graphs.host import inputs_of_blocks, leaf_values, with_copies
from trainbridge.java_graphs.nodes import Graph
from trainbridge.java_graphs.python_block import Call, PythonBlock
from trainbridge.java_graphs.replay import Replay
from trainbridge.java_graphs.split import Split
from trainbridge.java_graphs.stretches import run
from trainbridge.scoring.audited import MIXES_ROWS
from trainbridge.values.outputs import Path
from trainbridge.values.trees import Tree

Body = Callable[[Sequence[Tensor], Sequence[Tensor]], None]  # It takes the weights and the inputs.


class AuditedBlocks:
    def __init__(
        self,
        graph: Graph,
        split: Split,
        blocks: Mapping[int, PythonBlock],
        scalars: Sequence[float],
        run_body: Callable[[PassContext, Body], None],
    ) -> None:
        self._graph, self._split, self._blocks = graph, split, blocks
        self._scalars, self._run_body = scalars, run_body
        self._calls = [i for i, node in enumerate(graph.nodes) if node.operation == "call"]

    def other_parts(self, context: PassContext) -> list[object]:
        like = context.put(lambda _: np.zeros(1, np.float32))
        called = {self._graph.block_of(position) for position in self._calls}
        BlockStates(self._blocks, called).begin(like)
        return [self._blocks[handle].function.model_beside(like) for handle in called]

    def forward(self, context: PassContext, rows: range) -> Tree:
        """Java's own BatchNorm and dropout are set aside, as the engine's are."""
        ops, outputs = context.ops, {}
        overrides = {"batch_norm": partial(_in_inference, ops), "dropout_mask": partial(_ones, ops)}
        replay = Replay(
            ops, self._graph, self._split, rows, self._blocks, overrides=overrides, audited=True
        )

        def body(parameters: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
            inputs = with_copies(ops, inputs, inputs_of_blocks(self._graph))
            values = leaf_values(self._graph, parameters, inputs, self._scalars)
            for position in self._graph.moved:
                values[position] = ops.copy(values[position])
            for step in (step for step in replay.body if step.position <= self._calls[-1]):
                run([step], values)
                if step.position in self._calls:
                    outputs[step.position] = values[step.position].tensors

        self._run_body(context, body)
        return outputs

    def loss(self, context: PassContext, output: Tree) -> Sequence[Any]:
        return ()

    def describe(self, comparison: Comparison) -> Findings:
        joins = comparison.joins
        counts = Counter(position for position, *_ in joins)
        for (position, *index), join in joins.items():
            if isinstance(join, int) and index:
                kind = Call.of(self._graph.nodes[position].attributes).kind(counts[position])
                self._blocks[self._graph.block_of(position)].row_axes[kind, index[0]] = join
        return Findings(joins=joins)

    def choose(self, comparison: Comparison, findings: Findings, shares_model: bool) -> Findings:
        if comparison.mixed or not all(isinstance(x, int) for x in findings.joins.values()):
            raise UnsplittableError(f"in a Python block, {MIXES_ROWS}")
        for node, layout in zip(self._graph.nodes, self._split.layouts, strict=True):
            path = *node.operands, node.attributes.get("index")
            if node.operation == "output" and findings.joins.get(path) != layout:
                raise UnsplittableError("a Python block's outputs have their rows on other axes")
        comparison.check_gradients(findings.joins)
        trace = comparison.whole.trace
        writes = any(each.join != "pooled" for each in trace.written.values())
        return replace(
            findings,
            is_stateless=comparison.is_stateless(),
            keeps_only_statistics=not (writes or trace.left or trace.wrote_shared or trace.outside),
            has_statistics=comparison.has_statistics(),
        )

    def backward_joins(self, findings: Findings) -> Mapping[Path, Join]:
        return findings.joins


def _in_inference(ops: Operations, *operands: Tensor, **settings: Any) -> Tensor:
    settings.pop("synchronised", None)
    return ops.batch_norm(*operands, **settings | {"training": False})


def _ones(ops: Operations, *operands: Tensor, **settings: Any) -> Tensor:
    return ops.dropout_mask(*operands, **settings) * 0 + 1
