"""A Java trainer's graphs, and the results of their runs that Java may still ask for."""

from collections.abc import Iterable, Sequence
from functools import partial

from trainbridge.engines.common.numerics import mixed_seed
from trainbridge.engines.contract.checkpoint import Restore
from trainbridge.engines.contract.native import BareDevice
from trainbridge.engines.contract.operations import Tensor
from trainbridge.errors import DeviceError, is_out_of_memory
from trainbridge.java_graphs import replicated_batch
from trainbridge.java_graphs.divisible import divisible
from trainbridge.java_graphs.executor import on_host
from trainbridge.java_graphs.fusion import fused
from trainbridge.java_graphs.looks import look
from trainbridge.java_graphs.nodes import Graph
from trainbridge.java_graphs.program import GraphProgram, Prepared, Setting
from trainbridge.java_graphs.replay import check_inputs
from trainbridge.java_graphs.results import Results
from trainbridge.java_graphs.rules import HEAD
from trainbridge.java_graphs.split import rows_of
from trainbridge.step.core import Core
from trainbridge.step.splitter import refusal_between_ranks
from trainbridge.values.totals import Totals
from trainbridge.values.trees import Array


class GraphRunner:
    def __init__(self, core: Core, setting: Setting, ranks_share_batches: bool) -> None:
        self._core, self._setting = core, setting
        self._shares_batches = ranks_share_batches and core.world.size > 1
        self._slots: dict[int, Prepared] = {}  # Java bounds their number.
        self._results: dict[int, Results] = {}
        self._shared: dict[int, Prepared] = {}  # The runs of which other ranks have rows.
        self._moment: tuple[int, bool] | None = None
        self._is_seeded = False
        self._divisible: dict[int, Prepared] = {}  # By slot.
        self._wants_pieces = False

    def define(self, slot: int, text: str) -> None:
        graph = fused(Graph.parse(text), self._setting.ops)
        prepared = self._slots[slot] = Prepared(graph, self._setting)
        self._divisible.pop(slot, None)
        notices = self._core.notices
        if (obstacle := prepared.split.obstacle) and not prepared.graph.looked:
            notices.whole(
                f"their layers follow {obstacle}, which needs all the rows at once",
                "To use every device, keep the rows on an axis of their own until the last layer.",
            )
        is_trained = prepared.graph.target is not None
        if self._shares_batches and is_trained and not replicated_batch.can_share(prepared):
            notices.whole(
                "they mix rows or train arrays that are not this trainer's",
                "Every rank computes all of them, so one rank is as fast.",
            )

    def readable(self, slot: int, inputs: Sequence[Tensor | Array]) -> list[Array]:
        """Return a graph's inputs as a batch can hold them. Only cards read tensors in place."""
        prepared, ops = self._slots[slot], self._setting.ops
        on_cards = self._core.group.traits.is_async
        which = {i for i, _ in prepared.ranges} if on_cards else set(range(len(inputs)))
        return on_host(ops, inputs, which)

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._results.pop(number, None)
            self._shared.pop(number, None)

    def run(
        self, number: int, slot: int, goal: str | None, scalars: list[float], arrays: list[Array]
    ) -> tuple[Totals, list[Array]]:
        """Return a validation's totals, and the outputs, gradients and statistics for Java."""
        core, given = self._core, self._slots[slot]
        # A step's later batches get no second try, since a failure drops the earlier ones.
        self._wants_pieces |= given.graph.target is not None and core.pending.rows > 0
        if not self._wants_pieces:
            try:
                return self._run(number, given, goal, scalars, arrays)
            except DeviceError as error:
                if not is_out_of_memory(error) or self._for_pieces(slot) is given:
                    raise
            self._wants_pieces = True
        return self._run(number, self._for_pieces(slot), goal, scalars, arrays)

    def _for_pieces(self, slot: int) -> Prepared:
        if slot not in self._divisible:
            given = self._slots[slot]  # In a job, all the ranks must cut it alike.
            self._divisible[slot] = divisible(given) if self._core.world.size == 1 else given
        return self._divisible[slot]

    def _run(
        self,
        number: int,
        prepared: Prepared,
        goal: str | None,
        scalars: list[float],
        arrays: list[Array],
    ) -> tuple[Totals, list[Array]]:
        core, totals = self._core, Totals()
        check_inputs(prepared.ranges, arrays)
        if core.world.size > 1:
            self._seed_for_this_step(prepared, is_validation=goal == "VALIDATE")
        if prepared.graph.looked:
            shares = self._shares_batches and replicated_batch.is_training(prepared)
            return totals, [look(core, prepared, scalars, arrays, shares)]
        if prepared.buffers:
            for earlier in self._results.values():
                if earlier.shards is prepared.buffers:
                    core.on_model(earlier.copy_out)
        own, given = None, _given_weight(prepared.graph, scalars) if goal == "ADD" else None
        if self._shares_batches and (goal is not None or replicated_batch.is_training(prepared)):
            own = replicated_batch.own_rows(core.world, prepared)
        elif core.world.size > 1 and goal is not None:
            with core.failing_together():
                self._require_exact_on_ranks(prepared, goal == "ADD", given == 0)
        factor, weight = self._terms(prepared, own, given) if goal == "ADD" else (1.0, None)
        if given == 0:
            scalars = _with_finite_factors(prepared.graph, scalars)
        is_replicated = self._shares_batches and own is None
        program = GraphProgram(prepared, scalars, factor, weight, is_replicated)
        batch = prepared.batch(scalars, arrays)
        batch = batch if own is None else batch.take(own)
        if goal is None:
            core.compute(batch, program, prepared.is_training)
        elif goal == "VALIDATE":
            totals = core.evaluate(batch, program)
        else:
            # An exchange comes before the step, and would waste reductions that had begun.
            core.train(batch, program, is_last=None if own is None else False)
            # Ranks need not agree on it: their last passes may be of unlike batches, all exact.
            core.pending.way = ()
        program.states.keep()
        graph, results = prepared.graph, program.results
        if graph.kept:
            self._results[number] = results
        if own is not None:
            self._shared[number] = prepared
            parts = core.on_model(lambda: [results.own_part(i) for i in graph.outputs])
            mark = replicated_batch.fingerprint(prepared, arrays)
            return totals, replicated_batch.joined(core.world, prepared, graph.outputs, parts, mark)
        reads_here = self._setting.results_are_on_host or not graph.outputs
        if reads_here and not (graph.watched or graph.moved):
            return totals, list(map(results.value, graph.outputs))

        def collect() -> list[Array]:
            divisor = core.backward_scale * factor
            if graph.watched and graph.goal[1] is not None and given is None:
                node = graph.nodes[graph.goal[1]]
                is_number = node.operation == "scalar"
                divisor *= (
                    scalars[node.attributes["index"]]
                    if is_number
                    else float(results.value(graph.goal[1]))
                )
            return [
                *map(results.value, graph.outputs),
                *(results.gradient(i, 1 / divisor if divisor else 0) for i in graph.watched),
                *map(results.statistic, graph.moved),
            ]

        return totals, core.on_model(collect)

    def fetch(self, number: int, positions: Sequence[int]) -> list[Array]:
        core, results = self._core, self._results[number]
        if number not in self._shared:
            return core.on_model(partial(list, map(results.value, positions)))
        parts = core.on_model(lambda: [results.own_part(i) for i in positions])
        return replicated_batch.joined(core.world, self._shared[number], positions, parts)

    def put_together(
        self, number: int, positions: Sequence[int], device: BareDevice
    ) -> list[Tensor]:
        """Return copies of results on one card, which have not been through the host."""
        with self._core.using():
            return [self._results[number].value_on(device, position) for position in positions]

    def _seed_for_this_step(self, prepared: Prepared, is_validation: bool) -> None:
        """A JVM that is ending saves alone, perhaps after a step that its peers left unfinished."""
        core = self._core
        moment = core.counters.steps + core.counters.skipped_steps, is_validation
        self._moment, self._is_seeded = moment, self._is_seeded and moment == self._moment
        if prepared.may_draw and not self._is_seeded:
            of_the_run = core.shuffling.bit_generator.state["state"]["state"]
            seed = mixed_seed(of_the_run, core.world.rank, *moment)
            core.on_model(partial(core.group.store.load, Restore(seed=seed)))
            self._is_seeded = True

    def _terms(
        self, prepared: Prepared, own: slice | None, given: float | None
    ) -> tuple[float, float | None]:
        """Return the factor and the weight that add a target's gradients, unscaled, to the step."""
        core = self._core
        if self._shares_batches:  # Each rank weighs 1, so the step takes their mean.
            weight = 0.0 if core.pending.rows else 1.0
            if own is None:
                return 1.0, weight
            return float(core.world.size), weight * prepared.split.rows / (own.stop - own.start)
        if given is not None:
            return given, 0.0 if core.pending.rows else given
        if core.pending.rows and (so_far := core.pending_totals()["loss"].weight) != 0:
            return (1.0, None) if so_far is None else (so_far, 0.0)
        rows = float(rows_of(prepared.graph)) if core.world.size > 1 else 1.0
        return rows, rows

    def _require_exact_on_ranks(self, prepared: Prepared, is_by_hand: bool, is_spare: bool) -> None:
        split = prepared.split
        if self._core.setup.always_splits:
            return
        if is_by_hand and (HEAD in split.layouts or split.obstacle):
            raise refusal_between_ranks(
                "a loop that is written by hand sees only its own rank's rows, and its loss is "
                "not a mean over rows (EasyTrain's sees those of all the ranks)"
            )
        if split.obstacle:
            raise refusal_between_ranks(f"layers follow {split.obstacle}, which mixes rows")
        if is_spare and prepared.synchronises:
            raise refusal_between_ranks(
                "a rank has no rows of this batch, and BatchNorm would count the one that its loop "
                "was given (drop the last batch, or use EasyTrain)"
            )


def _given_weight(graph: Graph, scalars: Sequence[float]) -> float | None:
    """Return what a rank's pass counts by, if Java knows its part of the batch."""
    position = graph.goal[1]
    return None if position is None else scalars[graph.nodes[position].attributes["index"]]


def _with_finite_factors(graph: Graph, scalars: list[float]) -> list[float]:
    """A rank with no rows may divide by their number, and a weight of 0 does not cancel that."""
    finite = list(scalars)
    for node in graph.nodes:
        by = graph.nodes[node.operands[1]] if node.operation in ("div", "mul") else None
        if by is not None and by.operation == "scalar":
            index = by.attributes["index"]
            if scalars[index] == (0 if node.operation == "div" else float("inf")):
                finite[index] = 1.0
    return finite
