"""A trainer's devices: their threads, their replicas, and one batch's pass through them."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np

from trainbridge.devices.cores import has_own_cores
from trainbridge.engines.contract.audit import Findings
from trainbridge.engines.contract.engine import Engine
from trainbridge.engines.contract.program import Pass, Peers, Program
from trainbridge.engines.contract.step import Purpose, Replica
from trainbridge.errors import DeviceError, TrainBridgeError, UnsplittableError
from trainbridge.ranks.world import World
from trainbridge.scoring.steady_weights import for_shards
from trainbridge.step.collectives import LocalCollective
from trainbridge.step.counters import Counters
from trainbridge.step.first_weights import FirstWeights
from trainbridge.step.missed_passes import MissedPasses
from trainbridge.step.options import Options
from trainbridge.step.rank_sync import RankSync
from trainbridge.step.splitter import Cut, Splitter
from trainbridge.step.weight_audits import WeightAudits
from trainbridge.step.workers import Workers, never_free
from trainbridge.values.batch import Batch
from trainbridge.values.trees import Array

Result = TypeVar("Result")


class PassRunner:
    """Callers hold ``turn`` around each call, or around several that belong together."""

    def __init__(self, engine: Engine, options: Options, world: World) -> None:
        self.world, self.devices, self.operations = world, options.devices, engine.operations
        self._turn = threading.RLock()
        self._workers = Workers(self.devices, engine.keeps_threads)
        self._stop_workers = weakref.finalize(self, self._workers.close)
        try:
            with world.announcing():
                self._start(engine, options)
        except BaseException:
            self._stop_workers()
            raise

    @property
    def is_open(self) -> bool:
        return self._stop_workers.alive

    @contextmanager
    def turn(self, *, if_closed: bool = False) -> Iterator[None]:
        if self._workers.includes_this_thread():
            raise TrainBridgeError(
                "The trainer was called from inside its own model, loss or metric, and would "
                "wait for itself. Make the call between batches."
            )
        with self._turn:
            if not (if_closed or self.is_open):
                raise TrainBridgeError(
                    "This trainer is closed. Its model holds the weights; make a new trainer "
                    "from it."
                )
            yield

    def using(
        self, batch: Batch | None = None, training: bool | None = None
    ) -> AbstractContextManager[object]:
        """Have the devices follow what the caller has launched, and the caller follow them."""
        self._workers.require_usable()
        if self.group.traits.is_async:
            return self._using_cards(batch, training)
        return self.group.in_use(batch, training)

    def on_model(self, task: Callable[[], Result]) -> Result:
        """Read or write the model, after all that the caller and the devices have done to it."""
        with self.using():
            return self._workers.run_on(0, task)

    def host_weights(self) -> dict[str, Array]:
        """Return copies of the weights and the statistics."""
        return self.on_model(lambda: {n: x.whole() for n, x in self.group.store.weights().items()})

    def upload(self, batch: Batch) -> None:
        """Start to bring the next training batch to the devices, while they are still busy."""
        self._splitter.upload(batch)

    def own_rows(self, rows: int) -> slice:
        """Return this rank's part of a training batch that all have."""
        return self.world.own_rows(rows, self.group.traits.least_training_rows)

    def close(self) -> None:
        """Wait for a call in progress, drop any pending step, and stop the threads."""
        with self.turn(if_closed=True):
            if not self.is_open:
                return
            try:
                self._end_work()
                with self.using():
                    self.group.close()
            except DeviceError as error:
                never_free(self.group)
                warnings.warn(f"The model was left on its card. {error}", RuntimeWarning, 3)
            finally:
                self._stop_workers()
                del self.group, self.ranks, self._splitter, self._first_weights, self._weight_audits
                del self._missed

    @contextmanager
    def _using_cards(self, batch: Batch | None, training: bool | None) -> Iterator[None]:
        with self._workers.watching_cards(), self.group.in_use(batch, training):
            yield

    def _end_work(self) -> None:
        """Called before the replicas close."""

    def _start(self, engine: Engine, options: Options) -> None:
        # All the ranks shuffle alike, and each replica of each has a random stream of its own.
        seed = engine.entropy() if options.seed is None else options.seed
        common = self.world.from_first("the seed", lambda: np.random.SeedSequence(seed).entropy)
        self.shuffling = np.random.default_rng(np.random.SeedSequence(common, spawn_key=[0]))
        self.setup = setup = options.setup(self.world, self._workers, common)
        self.notices, self.counters = setup.notices, Counters(setup)
        self._has_own_cores = has_own_cores(len(self.devices), setup.threads)
        self.group = engine.group(setup)
        self.ranks = RankSync(setup, self.group)
        self._splitter = Splitter(setup, self.group, self._workers)
        self._first_weights = FirstWeights(setup, self.group)
        self._weight_audits = WeightAudits(setup, self.group)
        self._missed = {training: MissedPasses(setup, self.group) for training in (False, True)}
        self.notices.give()

    def _cut(self, batch: Batch, program: Program, training: bool) -> Cut:
        with_ranks = self.world.size > 1
        return self._splitter.cut(batch, program, training, with_ranks, self.counters.steps)

    def _pass(
        self,
        batch: Batch,
        program: Program,
        cut: Cut,
        training: bool,
        run: Callable[[Sequence[Batch], Pass], Result],
        *,
        with_ranks: bool = True,
        follows_others: bool = False,
        **hints: Any,
    ) -> Result:
        """Run a batch as it was cut. If that turns out to be wrong, take it back and run it whole.

        A pass that ``follows_others`` in its step cannot be taken back once backward has begun.
        """
        with_ranks &= self.world.size > 1
        if cut.is_split:
            waits = follows_others and program.audit_key is not None and not self.setup.graphs
            hints["waits_for_all"] = waits and not with_ranks
            plan = self._plan(batch, program, cut, training, with_ranks, hints)
            is_rolled_back = plan.adds_gradients and not follows_others
            undo = None if with_ranks else self.group.snapshot(training and not is_rolled_back)
            try:
                return self._run_as_cut(run, cut, plan)
            except UnsplittableError as surprise:
                cut = self._splitter.whole_after(surprise, batch, cut, with_ranks)
                self._take_back(plan, follows_others, str(surprise))
            assert undo is not None
            undo()
            self.group.sync(batch, Purpose.INFERENCE)
            hints["waits_for_all"] = False
        plan = self._plan(batch, program, cut, training, with_ranks, hints)
        return self._run_as_cut(run, cut, plan)

    def _run_as_cut(
        self, run: Callable[[Sequence[Batch], Pass], Result], cut: Cut, plan: Pass
    ) -> Result:
        result = run(cut.shards, plan)
        self._splitter.warn_of(cut, plan.training)  # Only now, since bad data fails an audit too.
        if plan.has_new_terms and cut.schedule.is_divisible:
            cut.schedule.audit_soon()
        return result

    def _take_back(self, plan: Pass, follows_others: bool, cause: str) -> None:
        if follows_others and plan.has_begun_backward:
            raise TrainBridgeError(
                f"This step was dropped, because {cause}, which showed only in the middle of "
                'backward. Use one device, or pass split="always".'
            )
        if plan.adds_gradients and not follows_others:
            self._on_each(lambda replica: replica.discard())

    def _plan(
        self,
        batch: Batch,
        program: Program,
        cut: Cut,
        training: bool,
        with_ranks: bool,
        hints: dict[str, Any],
    ) -> Pass:
        weighing, findings = hints.get("weighing"), cut.findings
        findings = for_shards(weighing, findings) if weighing and cut.is_split else findings
        traits = program.traits(findings)
        if weighing and weighing.is_mixed:  # A graph has the weights of its capture.
            traits = traits._replace(graph_key=None)
        normalises = training and self.group.traits.synchronises
        needs_it = traits.needs_peers or normalises or hints.get("waits_for_all", False)
        gathers = needs_it if cut.is_split else with_ranks and normalises
        first_shard = None if with_ranks and self.world.rank else cut.shards[0]
        where = findings, self.notices, cut.is_split, first_shard, gathers, cut.cause
        hints = {**hints, "loss_history": cut.schedule.loss_history}
        hints["can_be_repeated"] = cut.is_split and not with_ranks
        # No other device may be at work meanwhile. They all wait for a gathered loss.
        is_alone = findings.is_proven if cut.is_split else len(cut.shards) == 1
        if findings.loss and is_alone and self.world.size == 1 and not self.setup.shards_weights:
            what = batch, program, cut.schedule, training
            hints["survey"] = partial(self._weight_audits.survey, *what)
        return Pass(program, traits, batch, training, *where, **hints)

    def _run_pass(
        self,
        tasks: Sequence[Callable[[Peers], Result]],
        shards: Sequence[Batch],
        plan: Pass,
        world: World | None = None,
    ) -> list[Result]:
        def describe(index: int) -> str:
            cause = plan.why_whole and plan.why_whole.partition(" (")[0]
            return shards[index].describe() + (f"; run whole, as {cause}" if cause else "")

        world = World() if plan.traits.is_replicated else world
        results = self._run_together(tasks, describe, world)
        self.group.finish_pass([shard.rows for shard in shards], plan)
        if self.world.size > 1 and plan.is_split and not plan.can_be_repeated:
            self._missed[plan.training].note(plan)
        if plan.gathers and world is None and self._averages_statistics(plan.findings):
            self.ranks.share_statistics(plan.batch.rows)
        self._confirm_counts(plan)
        return results

    def _averages_statistics(self, findings: Findings) -> bool:
        return self.world.size > 1 and self.setup.sync_batch_norm and findings.averages_statistics

    def _confirm_counts(self, plan: Pass) -> None:
        if plan.doubts:
            run = partial(self._weight_audits.run_live, plan.program, plan.training)
            self._weight_audits.confirm_counts(plan, run)

    def _run_together(
        self,
        tasks: Sequence[Callable[[Peers], Result]],
        context: Callable[[int], str] | None = None,
        world: World | None = None,
    ) -> list[Result]:
        """Run each task on its own device's thread, and join them all."""
        collective = LocalCollective(len(tasks), world or self.world, self._has_own_cores)
        runs = [partial(collective.run, index, task) for index, task in enumerate(tasks)]
        results = self._workers.run(runs, context)
        self.counters.batch_norm.seconds += collective.seconds_in_batch_norm
        return results

    def _on_each(self, action: Callable[[Replica], Result]) -> list[Result]:
        return self._workers.run([partial(action, replica) for replica in self.group.replicas])
