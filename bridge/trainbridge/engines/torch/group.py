"""All the PyTorch replicas of one model. The first is the user's own, and the others follow it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainbridge.engines.contract import Pass, Setup
from trainbridge.engines.splitting import Findings
from trainbridge.engines.torch import hooks, lanes, links
from trainbridge.engines.torch.copies import home_of
from trainbridge.engines.torch.inputs import InputTypes
from trainbridge.engines.torch.modes import (
    has_lazy_layers,
    in_mode,
    settle_lazy_layers,
    switches_by_hand,
)
from trainbridge.engines.torch.optimizer_state import make_optimizer
from trainbridge.engines.torch.reducer import Reducer
from trainbridge.engines.torch.replica import TorchReplica
from trainbridge.engines.torch.rigging import Rigging
from trainbridge.engines.torch.statistics import Statistics, normalises_batches
from trainbridge.engines.torch.store import TorchStore
from trainbridge.engines.torch.streams import Streams
from trainbridge.engines.torch.trial import Habits, try_model
from trainbridge.values.batch import Batch
from trainbridge.values.scopes import all_of


class TorchGroup:
    def __init__(self, setup: Setup) -> None:
        # The caller's thread count must be settled before a worker changes the default.
        torch.get_num_threads()
        self._setup = setup
        self._model: nn.Module = setup.model
        self._lanes = [
            lanes.lane_for(*pair) for pair in zip(setup.devices, setup.seeds, strict=True)
        ]
        self.replicas = [TorchReplica(setup, i, lane) for i, lane in enumerate(self._lanes)]
        self.runs_behind = any(lane.runs_behind for lane in self._lanes)
        self._streams, self._habits = Streams(setup, self._lanes), Habits()
        self._rigging: Rigging | None = None  # Made once the parameters have shapes.
        self._mode: bool | None = None  # Of the last pass.
        self._is_stale = False
        self._read_layers()

    def open(self) -> None:
        setup, devices = self._setup, [lane.device for lane in self._lanes]
        self._nccl = links.chooses_nccl(devices, setup.reducer, setup.notices)
        # A stock loss's class weights are fed to each device instead.
        self._homes = [(self._model, home_of(self._model))]
        if isinstance(setup.loss, nn.Module) and list(setup.loss.parameters()):
            self._homes.append((setup.loss, home_of(setup.loss)))
        for module, home in self._homes:
            if home != devices[0]:
                module.to(devices[0])
        self.optimizer = make_optimizer(setup.optimizer, self._model, setup.loss)
        self.store = TorchStore(setup, self.optimizer, self._streams)

    @property
    def reducer(self) -> Reducer:
        return self._rigged.reducer

    @property
    def statistics(self) -> Statistics | None:
        statistics = self._rigging and self._rigging.statistics
        return statistics if statistics and statistics.has_any else None

    @property
    def edition(self) -> int:
        return self._rigging.edition if self._rigging else 0

    @property
    def has_gradient_hooks(self) -> bool:
        return self._rigging is not None and hooks.any_on(self._rigging.roster.parameters)

    def native_rate(self) -> float:
        rate = self.optimizer.param_groups[0].get("lr")
        return float("nan" if rate is None else rate)

    def in_use(self, training: bool | None = None) -> AbstractContextManager[object]:
        scopes = [] if training is None else self._scopes_of_pass(training)
        return all_of([self._after_caller(), *scopes] if self.runs_behind else scopes)

    def is_ready(self, for_step: bool = False) -> bool:
        return bool(self._rigging and not self._is_stale and self._rigging.is_current(for_step))

    def prepare(self, batch: Batch | None) -> None:
        everything, self._is_stale = self._is_stale, False
        roster = self._rigging and self._rigging.roster
        with lanes.on_all(self._lanes):
            if self._rigging is not None:
                self._rigging.catch_up(everything)
            else:
                if batch and has_lazy_layers(self._model):
                    self._materialize(batch)
                self._rigging = Rigging(
                    self._setup, self.replicas, self._habits, self.optimizer, self.store, self._nccl
                )
        if roster is not self._rigging.roster:
            self._read_layers()

    def examine(self, batch: Batch, training: bool) -> Findings | None:
        findings = try_model(self._model, batch, training, self._lanes[0], self._habits)
        if self._habits.draws:
            self._streams.take_turns()
        self._rigged.part_if_written()
        return findings

    def begin_pass(self, shards: Sequence[Batch], plan: Pass) -> Mapping[int, Callable[[], None]]:
        first, rigging, reducer = self.replicas[0], self._rigged, self.reducer
        first.leaves_gradients = len(shards) > 1 and (
            self._habits.leaks or plan.program.may_reach_first
        )
        reducer.gradients[0].clear_grads()  # Left by the user's own work.
        # Sums must not come between a pass's meetings with other ranks.
        meets_ranks = plan.meets and self._setup.world.size > 1
        reducer.begin_pass(plan.last and not (first.leaves_gradients or meets_ranks))
        self._streams.begin_pass(first.bench.recurrent)
        tasks = {0: first.hold_accumulators} if first.leaves_gradients and self.runs_behind else {}
        if not (self._setup.graphs and rigging.following and self._captures()):
            return tasks
        rigging.forget_stale_graphs()
        modes = tuple(module.training for module in rigging.roster.modules)
        for index, (replica, shard) in enumerate(zip(self.replicas, shards, strict=False)):
            adds = any(reducer.gradients[index].written)
            replica.key = replica.graphs.key(shard, plan, adds, modes)
            if task := replica.due_captures(shard, plan, rigging.following.generators):
                tasks[index] = task
        return tasks

    def needs_merging(self, training: bool) -> bool:
        if len(self.replicas) == 1 or not (following := self._rigged.following):
            return False
        strays = training and self._has_stray_gradients()
        return strays or self._habits.writes or following.needs_merging(training)

    def merge(self, rows: Sequence[int]) -> None:
        following = self._rigged.following
        assert following is not None
        with lanes.on_all(self._lanes):
            if self._mode and self._has_stray_gradients():
                self._take_stray_gradients()
            wrote = following.merge(rows)
        self._habits.writes |= wrote and following.shares_weights
        self._rigged.part_if_written()
        self._is_stale |= self._habits.writes

    def show_gradients(self, scale: float) -> dict[str, Tensor]:
        roster, shares = self._rigged.roster, [replica.share for replica in self.replicas]
        shown = shares[:1] if self.reducer.all_update else shares
        with lanes.on_all(self._lanes):
            hooks.give_all(roster.parameters, shown, scale)
        named = zip(roster.names, roster.parameters, strict=True)
        return {name: parameter.grad for name, parameter in named if parameter.grad is not None}

    def take_gradients(self) -> None:
        edited = [parameter.grad for parameter in self._rigged.roster.parameters]
        with lanes.on_all(self._lanes):
            for replica in self.replicas:
                replica.share.receive_edited(edited)
        self.reducer.gradients[0].clear_grads()

    def follow_unseen_edit(self) -> None:
        following = self._rigged.following
        assert following is not None
        self._setup.notices.inexact(
            "weights were edited through .data, which leaves no trace, and the other GPUs computed "
            "one step without the edit. They now copy the weights before every pass",
            "Edit under torch.no_grad() instead, which is seen at once and costs nothing.",
        )
        following.copies_always = True
        with lanes.on_all(self._lanes):
            self._rigged.catch_up(everything=True)

    def close(self) -> None:
        for replica in self.replicas:
            replica.graphs.forget()
            replica.lane.close()
        for module, home in self._homes:
            if home != self._lanes[0].device:
                module.to(home)

    @property
    def _rigged(self) -> Rigging:
        assert self._rigging is not None, "prepare comes first"
        return self._rigging

    def _captures(self) -> bool:
        return any(replica.graphs.is_on for replica in self.replicas)

    def _has_stray_gradients(self) -> bool:
        """Tell whether other threads may have run the first replica's weights."""
        return self.replicas[0].leaves_gradients or self.reducer.gradients[0].any_left()

    def _take_stray_gradients(self) -> None:
        if not self.replicas[0].leaves_gradients:
            self._habits.leaks = True  # From now on the first replica waits for the others.
            self._setup.notices.inexact(
                "the model or the loss has begun to use the first device's weights on the other "
                "shards too, so a term in them may count once for each",
                "Keep such a term in the loss from the first step, if need be times zero.",
            )
        self.reducer.spoil()
        self.reducer.gradients[0].take_all()

    def _scopes_of_pass(self, training: bool) -> list[AbstractContextManager[None]]:
        roster = self._rigging and self._rigging.roster
        scopes: list[AbstractContextManager[None]] = []
        if not (training and self._model.training):
            modules = roster.modules if roster and roster.unchanged() else [*self._model.modules()]
            scopes.append(in_mode(self._model, modules, training))
        if self._switches_by_hand and training is not self._mode:
            self._is_stale = True
        self._mode = training
        if training and (roster is None or self.has_gradient_hooks):
            scopes.append(
                hooks.suspended(roster.parameters if roster else self._model.parameters())
            )
        if self._setup.deterministic and self.runs_behind:
            scopes.append(_deterministic_cudnn())
        return scopes

    @contextmanager
    def _after_caller(self) -> Iterator[None]:
        with ExitStack() as stack:
            for lane in self._lanes:
                lane.after()
                stack.callback(lane.before_caller)
            yield

    def _materialize(self, batch: Batch) -> None:
        lane = lanes.lane_for(self._setup.devices[0], self._setup.seeds[0] + 1)
        with lane.own_turn():
            inputs = InputTypes(self._model).on(lane.device, batch.take(slice(2)).inputs)
            settle_lazy_layers(self._model, inputs)

    def _read_layers(self) -> None:
        modules = list(self._model.modules())
        normalises = any(map(normalises_batches, modules))
        self.least_training_rows = 2 if normalises else 1
        has_own = any(isinstance(module, nn.SyncBatchNorm) for module in modules)
        self.synchronises = has_own or (normalises and self._setup.sync_batch_norm)
        scripted = (getattr(module, "original_name", "") for module in modules)
        if self._setup.sync_batch_norm and any("BatchNorm" in name for name in scripted):
            self._setup.notices.inexact(
                "a BatchNorm inside TorchScript cannot be synchronised", "Train it unscripted."
            )
        self._switches_by_hand = switches_by_hand(modules)


@contextmanager
def _deterministic_cudnn() -> Iterator[None]:
    cudnn: Any = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before
