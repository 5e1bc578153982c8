"""Java's graphs on ranks that share out the weights of one pretrained block.

All the ranks record the same graphs of the same batches, so none ever lacks a batch.
"""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, cast

from trainbridge.engines.contract.engine import Engine
from trainbridge.engines.contract.native import Forward, ShardedModel
from trainbridge.engines.contract.program import Program
from trainbridge.engines.contract.step import Purpose
from trainbridge.errors import DataError, TrainBridgeError
from trainbridge.java_graphs.nodes import Graph, Node
from trainbridge.java_graphs.pretrained.block import PretrainedBlock
from trainbridge.java_graphs.program import Prepared, Setting
from trainbridge.java_graphs.python_block import Call, PythonBlock
from trainbridge.java_graphs.runs import GraphRunner
from trainbridge.ranks.world import World, known_to_all
from trainbridge.step.core import Core
from trainbridge.step.lockstep import LockstepCore
from trainbridge.step.options import Options
from trainbridge.values.batch import Batch
from trainbridge.values.totals import Totals
from trainbridge.values.trees import Array

_ALL_EVALUATE = (
    "With sharded weights, every rank must call Trainer.evaluate. One rank alone can use a "
    "Predictor on the CPU."
)


class Sharding:
    """Makes the parts of such a trainer, in this order."""

    def __init__(self, blocks: Mapping[int, PythonBlock], block: int, places: list[int]) -> None:
        """``places`` has the block's index for each of Java's weights."""
        self._blocks, self._handle, self._places = blocks, block, places
        self._block = cast(PretrainedBlock, blocks[block])

    def model(
        self, engine: Engine, forward: Forward, weights: Sequence[Array], statistics: Sequence[bool]
    ) -> ShardedModel:
        function = self._block.function
        return engine.sharded_model(forward, weights, statistics, function, self._places)

    def core(self, engine: Engine, options: Options, world: World) -> Core:
        """Java's weights become rank 0's. Each rank cuts the frozen ones from its own copy."""
        marks = self._block.marks()
        frozen = [marks[index] for index in sorted({*range(len(marks))} - {*self._places})]
        if any(other != frozen for other in world.exchange("the frozen weights", frozen)):
            raise known_to_all(
                TrainBridgeError(
                    f"The ranks have different frozen weights of {self._block.source}. Load the "
                    "same model and revision on all, and freeze the same parameters."
                )
            )
        return _ShardedCore(engine, replace(options, shard_weights=True), world)

    def runner(self, core: Core, setting: Setting) -> GraphRunner:
        own = {self._handle: self._block.on_shards(core.setup.model.function)}
        setting = replace(setting, blocks=ChainMap[int, Any](own, cast(Any, self._blocks)))
        return _ShardedRunner(core, setting, self._handle, self._places)


class _ShardedCore(LockstepCore):
    def compute(self, batch: Batch, program: Program, training: bool) -> None:
        with self.world.announcing(), self.using(batch, training):
            self._meet(batch, program, "a forward pass", training)
            self._pass(batch, program, self._cut(batch, program, training), training, self._infer)

    def look(self, batch: Batch, program: Program, training: bool) -> None:
        self.compute(batch, program, training)

    def take_gradients(self, names: Sequence[str]) -> NoReturn:
        raise TrainBridgeError(
            "Sharded gradients stay on the ranks, so Java cannot read them. Clip them with "
            "optClipGradNorm, and freeze or thaw parameters only after a step."
        )

    def _meet(
        self, batch: Batch | None, program: Program, topic: str, training: bool
    ) -> Batch | None:
        """Only the rows of a block in training are shared out, so nothing else needs an audit."""
        if training and program.audit_key is not None:
            return super()._meet(batch, program, topic, training)
        self.group.sync(None, Purpose.INFERENCE)
        return batch


class _ShardedRunner(GraphRunner):
    def __init__(self, core: Core, setting: Setting, block: int, places: Sequence[int]) -> None:
        super().__init__(core, setting, ranks_share_batches=True)
        self._block, self._places = block, places

    def define(self, slot: int, text: str) -> None:
        super().define(slot, text)
        graph = self._slots[slot].graph
        if not all(self._leaves_weights_in_place(graph, node) for node in graph.nodes):
            raise TrainBridgeError(
                "A sharded weight is used outside its block, where a rank has only a part of it, "
                "or the block is given other weights than its own. For a penalty, use the "
                "optimizer's weight decay. Read weights outside a GradientCollector."
            )

    def _run(
        self,
        number: int,
        prepared: Prepared,
        goal: str | None,
        scalars: list[float],
        arrays: list[Array],
    ) -> tuple[Totals, list[Array]]:
        if calls := list(filter(self._is_collective, prepared.graph.nodes)):
            self._require_all_ranks(prepared, calls, goal)
        return super()._run(number, prepared, goal, scalars, arrays)

    def _require_all_ranks(self, prepared: Prepared, calls: list[Node], goal: str | None) -> None:
        """In the collectives of a pass, nobody can say that it is doing something else."""
        nodes, world = prepared.graph.nodes, self._core.world
        shapes = [nodes[i].shape for x in calls for i in x.operands[: len(x.attributes["names"])]]
        topic = "training" if prepared.is_training else "inference"
        try:
            ranks = world.exchange(topic, [goal, bool(prepared.graph.looked), shapes])
        except TrainBridgeError as error:
            if prepared.is_training:
                raise
            raise known_to_all(type(error)(f"{error} {_ALL_EVALUATE}")) from error
        if any(other != ranks[0] for other in ranks):
            raise known_to_all(
                DataError(
                    "The ranks have different batches, or make different passes. With sharded "
                    "weights, run the same program on the same data on every rank."
                )
            )

    def _is_collective(self, node: Node) -> bool:
        return node.operation == "call" and node.attributes["block"] == self._block

    def _leaves_weights_in_place(self, graph: Graph, node: Node) -> bool:
        operands, wanted = [graph.nodes[i] for i in node.operands], {}
        if self._is_collective(node):
            call = Call.of(node.attributes)
            given = range(len(self._places)) if call.given is None else call.given
            wanted = dict(enumerate(given, len(call.names)))
        found = {
            position: None if x.attributes["fixed"] else self._places[x.attributes["index"]]
            for position, x in enumerate(operands)
            if x.operation == "parameter"
        }
        return found == wanted
