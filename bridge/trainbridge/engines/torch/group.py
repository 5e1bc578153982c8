"""All the PyTorch replicas of one model. The first is the user's own, and the others follow it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from trainbridge.audit.watch import refill, snapshot
from trainbridge.engines.contract.audit import Manner, Rehearsal
from trainbridge.engines.contract.program import Pass
from trainbridge.engines.contract.step import Purpose, Reduction, Setup, Statistics, Traits
from trainbridge.engines.torch.assembly import Assembly, assemble
from trainbridge.engines.torch.copies.deep_copy import home_of
from trainbridge.engines.torch.copies.fingerprints import EditCheck
from trainbridge.engines.torch.copies.model_copies import Change, ModelCopies
from trainbridge.engines.torch.copies.rollback import Rollback
from trainbridge.engines.torch.copies.tensors import copy_all
from trainbridge.engines.torch.device.input_trial import try_input_types
from trainbridge.engines.torch.device.inputs import InputTypes
from trainbridge.engines.torch.device.rng import GroupRng, ReplicaRng
from trainbridge.engines.torch.device.slot import DeviceSlot
from trainbridge.engines.torch.device.streams import after_caller, streams_for, together
from trainbridge.engines.torch.gradients import hooks
from trainbridge.engines.torch.gradients.buckets import laid_out_as
from trainbridge.engines.torch.gradients.links import choose_collectives
from trainbridge.engines.torch.gradients.tripwires import Tripwires
from trainbridge.engines.torch.habits import Habits
from trainbridge.engines.torch.io.store import TorchStore
from trainbridge.engines.torch.modes import backends
from trainbridge.engines.torch.modes import training as modes
from trainbridge.engines.torch.optim.making import make_optimizer
from trainbridge.engines.torch.optim.optimizer import TrainerOptimizer
from trainbridge.engines.torch.rehearsal import rehearsing
from trainbridge.engines.torch.replica import Prepared, TorchReplica
from trainbridge.errors import GRADIENTS_ARE_NOT_THERE, TrainBridgeError, WorkerError
from trainbridge.values.batch import Batch
from trainbridge.values.scopes import all_of
from trainbridge.values.trees import Array


class TorchGroup:
    def __init__(self, setup: Setup) -> None:
        # The caller's thread count must be settled before a worker changes the default.
        torch.get_num_threads()
        self._setup, self._habits = setup, Habits()
        self._model: nn.Module = setup.model
        self._collectives = choose_collectives(setup.devices, setup.reducer, setup.notices)
        self._streams = [streams_for(device, setup.world.size > 1) for device in setup.devices]
        self._devices = [streams.device for streams in self._streams]
        self._kinds = {device.type for device in self._devices}
        self._is_async = any(streams.is_async for streams in self._streams)
        self._rng = GroupRng(setup, self._devices)
        self._slots: list[DeviceSlot] = [
            setup.run_on(index, partial(DeviceSlot, setup, index, self._streams, rng))
            for index, rng in enumerate(self._rng.each)
        ]
        # A stock loss's class weights are fed to each device instead.
        has_weights = isinstance(setup.loss, nn.Module) and list(setup.loss.parameters())
        modules: list[Any] = [self._model, *([setup.loss] if has_weights else ())]
        self._homes = [(module, home_of(module)) for module in modules]
        with self.in_use():
            self._optimizer = TrainerOptimizer(setup, self._on_all(self._move_in))
        self.store = TorchStore(setup, self._optimizer, self._rng)
        self._layers = modes.Layers.of(self._model, setup)
        self._rollback, self._tripwires = Rollback(), Tripwires()
        self._assembly: Assembly | None = None  # Made once the parameters have shapes.
        self._mode: bool | None = None  # Of the last pass.
        self._graphed_version = 0
        self._leaves_gradients = False
        self._accumulation_nodes: list[Any] = []
        self._edit_check = EditCheck(self._streams)
        self._record_update: Callable[[], None] = lambda: None
        self.traits = self._read_traits()

    @property
    def replicas(self) -> Sequence[TorchReplica]:
        return self._assembly.replicas if self._assembly else ()

    def in_use(
        self, batch: Batch | None = None, training: bool | None = None
    ) -> AbstractContextManager[object]:
        scopes = [] if training is None else self._scopes_of_pass(training)
        return all_of([after_caller(self._streams, batch), *scopes] if self._is_async else scopes)

    def sync(self, batch: Batch | None, purpose: Purpose) -> None:
        built = self._assembly
        if purpose is not Purpose.INFERENCE and self._tripwires.remove():
            raise TrainBridgeError(GRADIENTS_ARE_NOT_THERE)
        if purpose is Purpose.STEP and self._optimizer.scheduler:
            self._optimizer.scheduler.require_no_step_by_hand()
        if not (
            built
            and built.copies.is_current(weights_only=purpose is Purpose.STEP)
            and (purpose is Purpose.INFERENCE or built.covers_trained())
        ):
            self._on_all(partial(self._sync, batch, trains=purpose is not Purpose.INFERENCE))
        first = self.replicas[0].context
        if batch and (given := first.types.untried(batch.inputs)):
            self._setup.run_on(0, partial(try_input_types, first, batch, bool(self._mode), given))
            self._on_all(partial(self._sync, None, trains=False, after_audit=True))

    @contextmanager
    def rehearsal(self, manner: Manner) -> Iterator[Rehearsal]:
        try:
            with rehearsing(self.replicas[0].context, manner) as rehearsal:
                yield rehearsal
        finally:
            if not manner.is_inside_a_pass:  # An audit of the next pass follows in any case.
                if self._habits.draws and self._setup.is_split:
                    self._rng.take_turns()
                self._on_all(partial(self._sync, None, trains=False, after_audit=True))

    def snapshot(self, with_statistics: bool) -> Callable[[], None]:
        copies, habits = self._built.copies, self._habits
        held = [(holder, snapshot(holder)) for holder in habits.holders.values()]
        buffers = copies.statistics.tensors() if with_statistics else []
        tensors = [*habits.tensors.values(), *buffers]
        saved = self._setup.run_on(0, lambda: [x.clone() for x in tensors]) if tensors else []

        def restore() -> None:
            for holder, items in held:
                refill(holder, items)
            self._on_all(lambda: copy_all(zip(tensors, saved, strict=True)))
            for accumulator in self._built.reducer.accumulators:
                accumulator.clear_grads()
            copies.is_stale = True

        return restore

    def guard_gradients(self) -> None:
        self._tripwires.set(self._built.copies.index.parameters)

    def prepare_pass(self, shards: Sequence[Batch], plan: Pass) -> Sequence[Prepared]:
        copies, reducer, run_on = self._built.copies, self._built.reducer, self._setup.run_on
        runs_loss = self._habits.loss_has_weights and (
            plan.findings.loss_on_shards or not plan.is_split
        )
        leaves = len(shards) > 1 and (self._habits.leaks or runs_loss)
        copies.statistics.end_pass()
        if len(shards) > 1 and not plan.is_split and copies.statistics.has_any:
            run_on(0, copies.statistics.begin_side_by_side)
        self._leaves_gradients = leaves
        reducer.accumulators[0].clear_grads()  # Left by the user's own work.
        # Reductions must not come between a pass's exchanges with other ranks.
        with_ranks = plan.gathers and self._setup.world.size > 1
        overlaps = reducer.begin_pass(plan.is_last and not (leaves or with_ranks))
        self._rng.begin_pass(self.replicas[0].context.recurrent)
        if leaves and self._is_async:
            run_on(0, self._hold_accumulation_nodes)
        if plan.is_late and plan.is_last:  # So that reading it is no wait for this pass.
            self._edit_check.start_once(copies)
        keys = self._graph_keys(shards, plan)
        for index, key in enumerate(keys):
            if key is not None and self._slots[index].graphs.due(key) is not None:
                capture = self.replicas[index].capture
                run_on(index, partial(capture, shards[index], plan, key))
        return [Prepared(overlaps, leaves and not index, key) for index, key in enumerate(keys)]

    def finish_pass(self, rows: Sequence[int], plan: Pass) -> None:
        if self._is_async and self._setup.graphs is None:
            self._finish_screening()
        if len(self._slots) == 1:
            return
        first = self._built.reducer.accumulators[0]
        has_strays = plan.adds_gradients and (self._leaves_gradients or first.any_left())
        if has_strays or self._habits.writes or self._built.copies.needs_merging(plan.training):
            checks = plan.adds_gradients and not self._setup.always_splits
            self._on_all(partial(self._merge, rows, has_strays, checks))
        self._leaves_gradients, self._accumulation_nodes = False, []

    def reduction(self) -> Reduction:
        reducer, world = self._built.reducer, self._setup.world
        if world.size > 1 and self._built.copies.buffers and not self._rollback.is_saved:
            # We have had no rows, but may take in the other ranks' buffers.
            self._setup.run_on(0, partial(self._rollback.save_once, self._built.copies.buffers))
        if world.has_nccl and world.has_agreed_on(reducer.round) and not world.reductions_begun:
            self._setup.run_on(0, reducer.start_the_rest)
        has_hooks = hooks.any_on(reducer.index.parameters)
        return Reduction(
            reducer.reached_here(), has_hooks, reducer.layout, reducer.round, reducer.is_stale
        )

    def finish_reduction(self, reached: Array) -> None:
        copies, reducer = self._built.copies, self._built.reducer
        self._edit_check.start_once(copies)
        if reducer.has_work:
            self._setup.run_on(0, partial(reducer.finish, reached))
        else:
            reducer.finish(reached)
        if self._is_async and self._setup.world.size > 1:  # While ranks can still hear of it.
            self._setup.run_on(0, self._edit_check.finish)
        self._prepare_update()

    @contextmanager
    def whole_gradients(self, scale: float) -> Iterator[dict[str, Tensor]]:
        reducer = self._built.reducer
        names, parameters = reducer.index.names, reducer.index.parameters

        def lend() -> dict[str, Tensor]:
            reducer.accumulators[0].clear_grads()
            for index, gradient in sorted(reducer.gather_gradients().items()):
                hooks.give(parameters[index], gradient * scale)
            return {n: x.grad for n, x in zip(names, parameters, strict=True) if x.grad is not None}

        def take_back() -> None:
            edited = ((i, x, x.grad) for i, x in enumerate(parameters) if x.grad is not None)
            reducer.replace_gradients({i: laid_out_as(x, g.detach()) for i, x, g in edited})

        try:
            with self.in_use():
                lent = self._setup.run_on(0, lend)
            yield lent
            with self.in_use():
                self._setup.run_on(0, take_back)
        finally:
            reducer.accumulators[0].clear_grads()
        self._prepare_update()

    def learning_rate(self, number: int) -> float:
        return self._optimizer.learning_rate(number)

    def record(self, updated: bool) -> None:
        if updated:
            self._record_update()
            if self._optimizer.scheduler:
                self._optimizer.scheduler.after_update()

    def record_result(self, value: float) -> None:
        if self._optimizer.scheduler:
            self._optimizer.scheduler.after_result(value)

    def statistics(self) -> Statistics:
        merged = self._built.copies.statistics
        return Statistics(self._setup.run_on(0, merged.flat), merged.rules())

    def close(self) -> None:
        def move_out() -> None:
            self._tripwires.remove()
            self._assembly = None
            for slot in self._slots:
                slot.graphs.forget()
                slot.streams.close()
            for module, home in self._homes:
                if home != self._devices[0]:
                    module.to(home)
            with suppress(WorkerError):  # A rank is lost, and reading the state will say so.
                self._optimizer.give_back()

        self._on_all(move_out)

    @property
    def _built(self) -> Assembly:
        assert self._assembly is not None, "sync comes first"
        return self._assembly

    def _on_all(self, task: Callable[[], Any]) -> Any:
        """Run a task that touches every device's tensors, on the first's thread."""

        def run() -> Any:
            with together([streams.computing for streams in self._streams]):
                return task()

        return self._setup.run_on(0, run)

    def _move_in(self) -> Any:
        for module, home in self._homes:
            if home != self._devices[0]:
                module.to(self._devices[0])
        return make_optimizer(self._setup.optimizer, self._model, self._setup.loss)

    def _sync(self, batch: Batch | None, trains: bool, after_audit: bool = False) -> None:
        setup, built = self._setup, self._assembly
        if built is None and batch and modes.has_lazy_layers(self._model):
            with ReplicaRng(self._devices[0], setup.seeds[0] + 1).own_turn():
                inputs = InputTypes(self._model).on(self._devices[0], batch.first_rows(2).inputs)
                modes.settle_lazy_layers(self._model, inputs)
        # Replicas that write their weights in forward cannot share them.
        shares = not (self._is_async or self._habits.writes or setup.reducer != "auto")
        if built and built.copies.shares_weights == shares:
            copies, change = built.copies, built.copies.sync(after_audit)
        else:
            copies = ModelCopies(setup, self._devices, self._optimizer.given, shares)
            change = Change.STRUCTURE
        if not built or change is Change.STRUCTURE or (trains and not built.covers_trained()):
            parts = self._slots, self._habits, self._collectives, self._optimizer, self._rollback
            self._assembly = assemble(
                setup, copies, *parts, self._edit_check, trains=trains, earlier=built
            )
            self._layers = modes.Layers.of(self._model, setup)
            self._forget_graphs()
        self.traits = self._read_traits()

    def _read_traits(self) -> Traits:
        built, scheduler, world = self._assembly, self._optimizer.scheduler, self._setup.world
        all_cards = all(streams.is_async for streams in self._streams)
        has_link = world.size == 1 or world.has_nccl
        return Traits(
            least_training_rows=2 if self._layers.normalise_batches else 1,
            has_statistics=bool(built and built.copies.statistics.has_any),
            synchronises=self._layers.synchronise or self._habits.normalises,
            is_async=self._is_async,
            decides_on_device=bool(built and built.updater.can_be_gated and all_cards and has_link),
            edits=built.copies.edits if built else 0,
            scheduler_maximizes=scheduler.maximizes if scheduler else None,
        )

    def _scopes_of_pass(self, training: bool) -> list[AbstractContextManager[None]]:
        modes.require_no_autocast(self._setup, self._kinds)
        model, index = self._model, self._assembly.copies.index if self._assembly else None
        scopes: list[AbstractContextManager[None]] = []
        if not (training and model.training):
            modules = index.modules if index and index.unchanged() else [*model.modules()]
            scopes.append(modes.in_mode(model, modules, training))
        if self._assembly and self._layers.switch_by_hand and training is not self._mode:
            self._assembly.copies.is_stale = True
        self._mode = training
        if training and (index is None or hooks.any_on(index.parameters)):
            scopes.append(hooks.suspended(index.parameters if index else model.parameters()))
        if self._is_async and (self._setup.deterministic or len(self._slots) > 1):
            scopes.append(backends.keeping_cudnn(self._setup.deterministic))
        return scopes

    def _graph_keys(self, shards: Sequence[Batch], plan: Pass) -> list[Any]:
        if not any(slot.graphs.is_on for slot in self._slots):
            return [None] * len(shards)
        copies, accumulators = self._built.copies, self._built.reducer.accumulators
        if self._graphed_version != copies.version:
            self._forget_graphs()
        flags = tuple(module.training for module in copies.index.modules)
        each = zip(self._slots, shards, accumulators, strict=False)
        return [slot.graphs.key(shard, plan, any(own.written), flags) for slot, shard, own in each]

    def _finish_screening(self) -> None:
        copies, caches = self._built.copies, [slot.graphs for slot in self._slots]
        hides_state = copies.hides_state_from_graphs(any(x.has_screened for x in caches))
        for cache in caches:
            cache.has_screened = False
            if hides_state and cache.is_on:
                cache.give_up("the pass has state in Python")
        if not any(cache.is_on for cache in caches):
            copies.end_captures()

    def _forget_graphs(self) -> None:
        copies = self._built.copies
        self._graphed_version = copies.version
        for slot in self._slots:
            slot.graphs.forget(copies.last_change)

    def _hold_accumulation_nodes(self) -> None:
        """Have all that other threads add to the first's gradients added on its own stream."""
        with torch.enable_grad():
            trained = (x for x in self._built.copies.index.parameters if x.requires_grad)
            self._accumulation_nodes = [get_gradient_edge(x).node for x in trained]

    def _merge(self, rows: Sequence[int], has_strays: bool, checks: bool) -> None:
        copies, reducer = self._built.copies, self._built.reducer
        if has_strays:
            self._habits.leaks |= not self._leaves_gradients  # So the first waits from now on.
            reducer.invalidate()
            reducer.accumulators[0].take_all()
        self._habits.writes |= copies.merge(rows, checks) and copies.shares_weights
        copies.is_stale |= self._habits.writes

    def _prepare_update(self) -> None:
        reducer, updater = self._built.reducer, self._built.updater
        if not updater.is_prepared():
            self._on_all(updater.prepare)
        self.store.ever_trained.update(compress(reducer.index.names, reducer.reached))
        # A late step is recorded after the next pass, which may have built all anew.
        self._record_update = partial(updater.record, reducer.reached)
