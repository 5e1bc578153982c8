"""All the MXNet replicas of one block."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import mxnet as mx

from trainbridge.engines.common.sharding import plan_shards
from trainbridge.engines.contract.audit import Manner, Rehearsal
from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.contract.program import Pass
from trainbridge.engines.contract.step import Purpose, Reduction, Setup, Statistics, Traits
from trainbridge.engines.mxnet import staged_graphs
from trainbridge.engines.mxnet.dry_runs import dry_run
from trainbridge.engines.mxnet.habits import Habits
from trainbridge.engines.mxnet.inputs import InputTypes
from trainbridge.engines.mxnet.interfaces import blocks_of, for_us, for_user, uses_numpy
from trainbridge.engines.mxnet.optimizer_shard import OptimizerShard
from trainbridge.engines.mxnet.parameter_index import ParameterIndex, is_statistic
from trainbridge.engines.mxnet.pass_context import ReplicaContext
from trainbridge.engines.mxnet.reducer import InPlaceReducer, KvStoreReducer, RankReducer, Reducer
from trainbridge.engines.mxnet.rehearsal import rehearsing
from trainbridge.engines.mxnet.replica import MxnetReplica
from trainbridge.engines.mxnet.runtime import enqueueing, wait_for
from trainbridge.engines.mxnet.scheduler import MxnetScheduler
from trainbridge.engines.mxnet.statistics import MergedStatistics
from trainbridge.engines.mxnet.store import MxnetStore
from trainbridge.engines.mxnet.sync_layers import SyncLayers
from trainbridge.engines.mxnet.threads import ThreadState
from trainbridge.engines.mxnet.update import make_optimizer
from trainbridge.errors import GRADIENTS_ARE_NOT_THERE, DeviceError, TrainBridgeError, unless_fatal
from trainbridge.optimizers import Optimizer, rate_of, require_engines_own
from trainbridge.values.batch import Batch, Shared
from trainbridge.values.trees import Array, leaves


class MxnetGroup:
    """The replicas share one block, so there are no copies to fall behind it."""

    def __init__(self, setup: Setup) -> None:
        _refuse_what_it_lacks(setup)
        staged_graphs.install()
        self._setup, self._habits, self._run_on = setup, Habits(), setup.run_on
        self._contexts = contexts_for(setup)
        self.parameter_index = ParameterIndex(setup.model, setup.loss, self._contexts)
        numpy = uses_numpy(setup.model)
        self._input_types = InputTypes(self.parameter_index.real, numpy)
        self._threads: list[ThreadState] = [
            setup.run_on(index, partial(ThreadState, setup, index, context, numpy))
            for index, context in enumerate(self._contexts)
        ]
        self._sync_layers = SyncLayers(setup.model, setup.sync_batch_norm and setup.is_split)
        agreed = {p for layer in self._sync_layers.layers for p in layer.params.values()}
        self._statistics = MergedStatistics(self.parameter_index, agreed)
        normalises = any(map(is_statistic, self.parameter_index.parameters))
        self.traits = Traits(
            least_training_rows=2 if normalises else 1,
            synchronises=bool(self._sync_layers.layers) or (normalises and setup.sync_batch_norm),
        )
        self._run_on(0, self.parameter_index.take_over)
        try:
            make = partial(make_optimizer, setup.optimizer, setup.model, self.parameter_index)
            (self._optimizer, self._borrowed), scheduler = self._run_on(0, make), None
            if setup.scheduler is not None:
                require_engines_own(self._optimizer)
                scheduler = MxnetScheduler(setup.scheduler, self._optimizer)
        except BaseException:
            self._run_on(0, self.parameter_index.give_back)
            raise
        streams = [thread.stream for thread in self._threads]
        states = self._run_on(0, self._borrowed.take_over) if self._borrowed else {}
        self.store = MxnetStore(
            self.parameter_index, self._optimizer, scheduler, streams, self._statistics, states
        )
        self.replicas: Sequence[MxnetReplica] = ()  # Made once the parameters have shapes.

    def in_use(
        self, batch: Batch | None = None, training: bool | None = None
    ) -> AbstractContextManager[None]:
        if training is not None:
            self._sync_layers.take_over()
        return nullcontext()

    def sync(self, batch: Batch | None, purpose: Purpose) -> None:
        trains = purpose is not Purpose.INFERENCE
        if trains and self.parameter_index.end_guard():
            raise TrainBridgeError(GRADIENTS_ARE_NOT_THERE)
        is_built = (
            self.replicas
            and not self.parameter_index.unsettled
            and self.parameter_index.is_spread()
        )
        is_built = is_built and not (batch and self._input_types.untried(batch.inputs))
        if not is_built or (trains and not self._reducer.covers(self.parameter_index.trained())):
            self._run_on(0, partial(self._sync, batch, trains))
        if purpose is not Purpose.STEP:
            self._habits.begin_pass()
            self.traits = self.traits._replace(edits=self._habits.edits)

    @contextmanager
    def rehearsal(self, manner: Manner) -> Iterator[Rehearsal]:
        try:
            with rehearsing(
                self.replicas[0].context, manner, self._reducer.gradients[0]
            ) as rehearsal:
                yield rehearsal
        finally:
            self._sync(None, trains=False)

    def snapshot(self, with_statistics: bool) -> Callable[[], None]:
        parameters = self.parameter_index.statistics() if with_statistics else []

        def save() -> list[Tensor]:
            with enqueueing:
                return [parameter._data[0].copy() for parameter in parameters]

        def restore() -> None:
            self._habits.begin_forward()
            with enqueueing:
                for parameter, old in zip(parameters, saved, strict=True):
                    for array in parameter._data:
                        old.copyto(array)

        saved = self._run_on(0, save) if parameters else []
        return partial(self._run_on, 0, restore)

    def guard_gradients(self) -> None:
        self.parameter_index.guard_gradients()

    def prepare_pass(self, shards: Sequence[Batch], plan: Pass) -> Sequence[bool]:
        if _is_one_row(plan.batch) and not (plan.gathers and self.traits.synchronises):
            self._warn_of_one_row()
        if self.parameter_index.constants():
            self._run_on(0, self._save_statistics)
        # Reductions must not come between a pass's exchanges.
        return [self._reducer.begin_pass(plan.is_last and not plan.gathers)] * len(shards)

    def finish_pass(self, rows: Sequence[int], plan: Pass) -> None:
        if plan.training and self._setup.world.size == 1:
            trained = self.parameter_index.trained()  # The pass may have given some their shapes.
            if not self._reducer.covers(trained):
                self._run_on(0, partial(self._reducer.cover, trained))
        if plan.training and len(self.replicas) > 1 and self.traits.has_statistics:
            self._run_on(0, partial(self._merge, rows, plan))

    def reduction(self) -> Reduction:
        reducer, world = self._reducer, self._setup.world
        if world.size > 1 and self.traits.has_statistics:
            self._run_on(0, self.replicas[0].save_constants_once)  # If we have had no rows.
        if world.has_nccl and world.has_agreed_on(reducer.round) and not world.reductions_begun:
            self._run_on(0, reducer.start_the_rest)
        reached = reducer.reached_here()
        return Reduction(reached, False, reducer.layout, reducer.round, reducer.is_stale)

    def finish_reduction(self, reached: Array) -> None:
        finish = partial(self._reducer.finish, reached)
        self._run_on(0, finish) if self._reducer.has_work else finish()

    @contextmanager
    def whole_gradients(self, scale: float) -> Iterator[dict[str, Tensor]]:
        first, whole = self._contexts[0], {}

        def lend() -> dict[str, Tensor]:
            with enqueueing:
                for replica in self.replicas:
                    for index, gradient in replica.take_sums().items():
                        own = whole[index] = for_us(
                            self.parameter_index.parameters[index].grad(first)
                        )
                        (gradient * scale).as_in_context(first).tostype(own.stype).copyto(own)
            return {
                self.parameter_index.keys[index]: for_user(whole[index]) for index in sorted(whole)
            }

        def take_back() -> None:
            with enqueueing:
                for replica, context in zip(self.replicas, self._contexts, strict=True):
                    owned = replica.shard.gradients
                    replica.shard.receive(
                        {i: whole[i].tostype("default").copyto(context) for i in owned}
                    )

        yield self._run_on(0, lend)
        self._run_on(0, take_back)

    def learning_rate(self, number: int) -> float:
        optimizer = self._optimizer
        if isinstance(optimizer, Optimizer):
            return rate_of(optimizer, number)
        if optimizer.lr_scheduler is None:
            return float(optimizer.lr)
        # The optimizer counts an update before it asks for that update's rate.
        return float(optimizer.lr_scheduler(optimizer.num_update + 1))

    def record(self, updated: bool) -> None:
        """The shards have counted, and MXNet's schedulers follow the optimizer's own count."""

    def record_result(self, value: float) -> None:
        """None of MXNet's schedulers watches a result."""

    def statistics(self) -> Statistics:
        return Statistics(self._run_on(0, self._statistics.flat), self._statistics.rules())

    def close(self) -> None:
        def give_back() -> None:
            self._sync_layers.give_back()
            if self._borrowed:  # The first replica has all of a user's optimizer.
                with enqueueing:
                    self._borrowed.give_back(
                        self.replicas[0].shard.states() if self.replicas else {}
                    )
            self.parameter_index.give_back()
            wait_for(array for p in self.parameter_index.parameters for array in p._data or ())

        self._run_on(0, give_back)

    def _sync(self, batch: Batch | None, trains: bool) -> None:
        self.parameter_index.spread()
        self.parameter_index.copy_from_first(self.parameter_index.unsettled)
        if batch:
            self._try_out(batch)
        if not self.replicas:
            self._build()
        if trains and not self._reducer.covers(trained := self.parameter_index.trained()):
            self._reducer.cover(trained)
        self.traits = self.traits._replace(has_statistics=bool(self.parameter_index.statistics()))

    def _merge(self, rows: Sequence[int], plan: Pass) -> None:
        index, first, findings = self.parameter_index, self._contexts[0], plan.findings
        # The first device has the whole batch's, also of the layers that a gathered loss has run.
        are_whole = index.of_the_loss if not findings.loss_on_shards else set()
        if self._setup.sync_batch_norm and findings.is_proven:
            are_whole = set(index.parameters)
        copies = [
            [
                p.data(first) if p in are_whole else own.own_statistics.get(p, p.data(own.context))
                for p in index.statistics()
            ]
            for own in (replica.context for replica in self.replicas[: len(rows)])
        ]
        self._statistics.merge(copies, rows)
        for replica in self.replicas:
            replica.context.own_statistics.clear()

    def _warn_of_one_row(self) -> None:
        fixed = {
            parameter
            for block in blocks_of(self._setup.model)
            if getattr(block, "_kwargs", {}).get("use_global_stats")
            for parameter in block.params.values()
        }
        if set(self.parameter_index.statistics()) - fixed:
            message = (
                "A batch of one row went through BatchNorm. Where a layer gets one value for "
                "each channel, its variance is 0, which spoils the running variance. Drop the last "
                "batch, or choose a batch size that leaves at least two rows."
            )
            self._setup.notices.note("one row", RuntimeWarning(message))

    def _save_statistics(self) -> None:
        self.replicas[0].save_constants_once()
        with enqueueing:
            for index, replica in enumerate(self.replicas):
                if (context := replica.context.context) in self._contexts[:index]:
                    own = {p: p.data(context).copy() for p in self.parameter_index.statistics()}
                    replica.context.own_statistics = own

    def _try_out(self, batch: Batch) -> None:
        index, types = self.parameter_index, self._input_types
        is_deferred = not self.replicas and any(p._deferred_init for p in index.parameters)
        if is_deferred or types.untried(batch.inputs):
            # The pass will raise the error or do without. But ranks must share their weights first.
            with nullcontext() if is_deferred and self._setup.world.size > 1 else unless_fatal():
                dry_run(self._setup.model, batch, index, types)

    def _build(self) -> None:
        setup, contexts, parameters = self._setup, self._contexts, self.parameter_index.parameters
        # A parameter that no run has reached has no shape yet, but still needs an owner.
        sizes = [p._data[0].size if p._data else 1 for p in parameters]
        # A user's optimizer keeps counts of its own, so the first replica takes it whole.
        is_users = not isinstance(self._optimizer, Optimizer)
        planned = plan_shards(sizes, 1 if is_users else len(contexts), may_cut=False)
        owned = [[piece.parameter for piece in pieces] for pieces in planned]
        owned += [[] for _ in contexts[len(owned) :]]
        lazy = [i for i, p in enumerate(parameters) if is_users and p._grad_stype == "row_sparse"]
        reducer = self._reducer = _reducer_for(setup)(
            self.parameter_index, contexts, owned, setup.world, lazy
        )
        shards = [
            OptimizerShard({index: parameters[index] for index in own}, context, self._optimizer)
            for own, context in zip(owned, contexts, strict=True)
        ]
        self.store.use_shards(shards)
        shared = self.parameter_index, self._habits, self._sync_layers, self._input_types
        self.replicas = [
            MxnetReplica(
                ReplicaContext(
                    setup, thread, *shared, reducer.sparse, contexts.count(thread.context) > 1
                ),
                reducer,
                shard,
            )
            for thread, shard in zip(self._threads, shards, strict=True)
        ]


def _reducer_for(setup: Setup) -> type[Reducer]:
    if setup.world.size > 1:
        return RankReducer
    copies = setup.reducer == "copy" or any(device.is_gpu for device in setup.devices)
    return KvStoreReducer if copies and len(setup.devices) > 1 else InPlaceReducer


def contexts_for(setup: Setup) -> list[mx.Context]:
    return [mx.Context(device.kind, device.index) for device in setup.devices]


def _refuse_what_it_lacks(setup: Setup) -> None:
    if setup.precision != "fp32":
        raise TrainBridgeError(f"MXNet has no {setup.precision}. Use fp32, or the PyTorch engine.")
    if setup.compile:
        raise TrainBridgeError("compile=True is for PyTorch. Hybridize the block instead.")
    if setup.reducer == "nccl":
        raise DeviceError('MXNet reduces through its device kvstore. Pass reducer="copy".')
    if setup.graphs and any(device.is_gpu for device in setup.devices):
        message = "The passes run eagerly, because MXNet cannot capture them. Hybridize the block."
        setup.notices.note("graphs", RuntimeWarning(message))


def _is_one_row(batch: Batch) -> bool:
    """A graph of Java's that is not split counts as one row, however many its arrays have."""
    return batch.rows == 1 and not all(isinstance(x, Shared) for x in leaves(batch.inputs))
