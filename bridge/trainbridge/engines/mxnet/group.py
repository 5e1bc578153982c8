"""All the MXNet replicas of one block."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import mxnet as mx

from trainbridge.engines.contract import Pass, Setup
from trainbridge.engines.mxnet.inputs import run_block
from trainbridge.engines.mxnet.interfaces import blocks_of, for_us, for_user, uses_numpy
from trainbridge.engines.mxnet.operations import is_tensor
from trainbridge.engines.mxnet.reducer import Reducer
from trainbridge.engines.mxnet.replica import MxnetReplica
from trainbridge.engines.mxnet.roster import Roster, is_statistic
from trainbridge.engines.mxnet.runtime import enqueueing, wait_for
from trainbridge.engines.mxnet.share import Share
from trainbridge.engines.mxnet.statistics import Statistics
from trainbridge.engines.mxnet.store import MxnetStore
from trainbridge.engines.mxnet.sync_norm import SyncLayers
from trainbridge.engines.mxnet.trial import Habits, try_model
from trainbridge.engines.mxnet.update import make_optimizer
from trainbridge.engines.mxnet.work import Bench
from trainbridge.engines.operations import Tensor
from trainbridge.engines.planning import plan_shares
from trainbridge.engines.splitting import Findings
from trainbridge.errors import DeviceError, TrainBridgeError
from trainbridge.optimizers import Optimizer
from trainbridge.values.batch import Batch, Shared
from trainbridge.values.trees import leaves


class MxnetGroup:
    reducer: Reducer
    runs_behind = has_gradient_hooks = False
    edition = 0  # The replicas share one block, so there are no copies to fall behind it.

    def __init__(self, setup: Setup) -> None:
        _refuse_what_it_lacks(setup)
        self._setup, self._habits = setup, Habits()
        self._contexts = contexts_for(setup)
        self.roster = Roster(setup.model, setup.loss, self._contexts)
        numpy = uses_numpy(setup.model)
        self.replicas = [
            MxnetReplica(
                Bench(setup, at, self.roster, self._habits, self._contexts.count(at) > 1),
                index,
                numpy,
            )
            for index, at in enumerate(self._contexts)
        ]
        normalises = any(map(is_statistic, self.roster.parameters))
        self.least_training_rows = 2 if normalises else 1
        self._sync_layers = SyncLayers(setup.model, setup.sync_batch_norm)
        self.synchronises = bool(self._sync_layers.layers) or (normalises and setup.sync_batch_norm)
        agreed = {p for layer in self._sync_layers.layers for p in layer.params.values()}
        self._statistics = Statistics(self.roster, agreed)
        self._is_built = False

    def open(self) -> None:
        self.roster.take_over()
        try:
            self.optimizer = make_optimizer(self._setup.optimizer, self._setup.model, self.roster)
        except BaseException:
            self.roster.give_back()
            raise
        self.store = MxnetStore(self.roster, self.optimizer, self.replicas)

    @property
    def statistics(self) -> Statistics | None:
        return self._statistics if self.roster.statistics() else None

    def native_rate(self) -> float:
        optimizer = self.optimizer
        if optimizer.lr_scheduler is None:
            return float(optimizer.lr)
        # The optimizer counts an update before it asks for that update's rate.
        return float(optimizer.lr_scheduler(optimizer.num_update + 1))

    def in_use(self, training: bool | None = None) -> AbstractContextManager[None]:
        if training is not None:
            self._sync_layers.take_over()
        return nullcontext()

    def is_ready(self, for_step: bool = False) -> bool:
        if not self._is_built or self.roster.exposed or not self.roster.is_spread():
            return False
        if not for_step and self._habits.attributes is not None:
            self._habits.attributes.accept()
        return self.reducer.covers(self.roster.trained())

    def prepare(self, batch: Batch | None) -> None:
        self.roster.spread()
        self.roster.copy_from_first(self.roster.exposed)
        if not self._is_built:
            self._build(batch)
        if not self.reducer.covers(trained := self.roster.trained()):
            self.reducer.lay_out(trained)
        if self._habits.attributes is not None:
            self._habits.attributes.accept()

    def examine(self, batch: Batch, training: bool) -> Findings | None:
        real = self.replicas[0].bench.real
        return try_model(self._setup.model, batch, training, self.roster, real, self._habits)

    def begin_pass(self, shards: Sequence[Batch], plan: Pass) -> Mapping[int, Callable[[], None]]:
        if _is_one_row(plan.batch) and not (plan.meets and self.synchronises):
            self._warn_of_one_row()
        # Sums must not come between a pass's meetings.
        self.reducer.begin_pass(plan.last and not plan.meets)
        return {0: self._save_statistics} if self.roster.constants() else {}

    def needs_merging(self, training: bool) -> bool:
        return training and len(self.replicas) > 1 and bool(self.roster.statistics())

    def merge(self, rows: Sequence[int]) -> None:
        copies = [
            [bench.own_statistics.get(p, p.data(bench.context)) for p in self.roster.statistics()]
            for bench in (replica.bench for replica in self.replicas[: len(rows)])
        ]
        self._statistics.merge(copies, rows)
        for replica in self.replicas:
            replica.bench.own_statistics.clear()

    def show_gradients(self, scale: float) -> dict[str, Tensor]:
        first, self._shown = self._contexts[0], {}
        with enqueueing:
            for replica in self.replicas:
                for index, gradient in replica.share.gradients.items():
                    whole = for_us(self.roster.parameters[index].grad(first))
                    (gradient * scale).as_in_context(first).tostype(whole.stype).copyto(whole)
                    self._shown[index] = whole
        return {self.roster.keys[i]: for_user(self._shown[i]) for i in sorted(self._shown)}

    def take_gradients(self) -> None:
        with enqueueing:
            for replica in self.replicas:
                share, context = replica.share, replica.bench.context
                share.receive(
                    {i: self._shown[i].tostype("default").copyto(context) for i in share.gradients}
                )
                share.is_edited = True
        self._shown = {}

    def follow_unseen_edit(self) -> None:
        self.roster.copy_from_first(self.roster.parameters)

    def close(self) -> None:
        self._sync_layers.give_back()
        self.roster.give_back()
        wait_for(array for parameter in self.roster.parameters for array in parameter._data or ())

    def _warn_of_one_row(self) -> None:
        fixed = {
            parameter
            for block in blocks_of(self._setup.model)
            if getattr(block, "_kwargs", {}).get("use_global_stats")
            for parameter in block.params.values()
        }
        if set(self.roster.statistics()) - fixed:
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
                if (context := replica.bench.context) in self._contexts[:index]:
                    own = {p: p.data(context).copy() for p in self.roster.statistics()}
                    replica.bench.own_statistics = own

    def _build(self, batch: Batch | None) -> None:
        parameters, bench = self.roster.parameters, self.replicas[0].bench
        if batch and any(parameter._deferred_init for parameter in parameters):
            # One pass on one thread, so that the weights come from that thread's seed.
            with enqueueing:
                output = run_block(
                    self._setup.model, batch.take(slice(2)).inputs, bench.context, bench.real
                )
            wait_for(filter(is_tensor, leaves(output)))
        # A parameter that this pass did not reach has no shape yet, but still needs an owner.
        shapes = [p.shape if p._data else (1,) for p in parameters]
        # A user's optimizer keeps counts of its own, so the first worker takes it whole.
        is_users = not isinstance(self.optimizer, Optimizer)
        owners = 1 if is_users else len(self.replicas)
        # MXNet orders all writes to one array, so cutting an array up would gain nothing.
        plan = plan_shares(shapes, owners, can_cut=lambda _: False)
        shares = [[piece.parameter for piece in share] for share in plan]
        shares += [[] for _ in self.replicas[owners:]]
        copying = self._setup.reducer == "copy" or any(d.is_gpu for d in self._setup.devices)
        lazy = [i for i, p in enumerate(parameters) if is_users and p._grad_stype == "row_sparse"]
        self.reducer = Reducer(
            self.roster, self._contexts, shares, self._setup.world, copying, lazy
        )
        for replica, share in zip(self.replicas, shares, strict=True):
            owned = {index: parameters[index] for index in share}
            replica.share = Share(owned, replica.bench.context, self.optimizer)
            replica.reducer, replica.bench.sparse = self.reducer, self.reducer.sparse
        self.store.use_shares([replica.share for replica in self.replicas])
        self._is_built = True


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
