"""The one replica that a rank has of a sharded model. Nothing of ours copies or reduces."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainbridge.audit.object_graph import inside
from trainbridge.audit.watch import Watch
from trainbridge.engines.contract.audit import Manner, Rehearsal
from trainbridge.engines.contract.program import Pass
from trainbridge.engines.contract.step import Purpose, Reduction, Setup, Statistics, Traits
from trainbridge.engines.torch.copies.parameter_index import named_parameters, optimized_by
from trainbridge.engines.torch.copies.statistics import normalises_batches
from trainbridge.engines.torch.device.input_trial import try_input_types
from trainbridge.engines.torch.device.rng import GroupRng
from trainbridge.engines.torch.device.slot import DeviceSlot
from trainbridge.engines.torch.device.streams import after_caller, streams_for
from trainbridge.engines.torch.fully_sharded import wrapping
from trainbridge.engines.torch.fully_sharded.functional import ShardedFunctionalModel
from trainbridge.engines.torch.fully_sharded.layer_order import keep_in_step, requiring_one_order
from trainbridge.engines.torch.fully_sharded.optimizer import OptimizerOfShards
from trainbridge.engines.torch.fully_sharded.rehearsal import RehearsalOnShards, refusing_writes
from trainbridge.engines.torch.fully_sharded.replica import ReplicaOfShards, naming_stray_weights
from trainbridge.engines.torch.fully_sharded.shards import local
from trainbridge.engines.torch.fully_sharded.store import StoreOfShards
from trainbridge.engines.torch.gradients import hooks
from trainbridge.engines.torch.gradients.tripwires import Tripwires
from trainbridge.engines.torch.habits import Habits
from trainbridge.engines.torch.modes import backends
from trainbridge.engines.torch.modes import training as modes
from trainbridge.engines.torch.optim.making import make_optimizer
from trainbridge.engines.torch.pass_context import ReplicaContext
from trainbridge.engines.torch.rehearsal import rehearsing
from trainbridge.errors import GRADIENTS_ARE_NOT_THERE, TrainBridgeError
from trainbridge.values.batch import Batch
from trainbridge.values.scopes import NOTHING, all_of
from trainbridge.values.trees import Array


class GroupOfShards:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._world = setup, setup.world
        self._model: nn.Module = setup.model
        self._root = self._model  # What fully_shard has wrapped last.
        self._streams = streams_for(setup.devices[0], setup.world.size > 1)
        self._rng, self._tripwires = GroupRng(setup, [self._streams.device]), Tripwires()
        slot = setup.run_on(0, partial(DeviceSlot, setup, 0, [self._streams], self._rng.each[0]))
        with self.in_use():
            self._optimizer: OptimizerOfShards = setup.run_on(0, self._move_in)
        self._hooks = keep_in_step(self._root, self._world)
        self._weights = list(self._optimizer.weights.values())
        self._modules = list(self._model.modules())
        self._normalising = list(filter(normalises_batches, self._root.modules()))
        self._context = ReplicaContext(setup, slot, [slot], Habits(), self._model, self._weights)
        self._replica = ReplicaOfShards(self._context, self._optimizer)
        self.replicas = [self._replica]
        self.store = StoreOfShards(setup, self._optimizer, self._rng)
        self._watch, self._edits, self._training = Watch(inside(self._model).holders), 0, False
        scheduler = self._optimizer.scheduler
        self.traits = Traits(scheduler_maximizes=scheduler.maximizes if scheduler else None)

    def in_use(
        self, batch: Batch | None = None, training: bool | None = None
    ) -> AbstractContextManager[object]:
        scopes = [after_caller([self._streams], batch)] if self._streams.is_async else []
        if training is not None:
            modes.require_no_autocast(self._setup, {self._streams.device.type})
            self._training = training
            scopes.append(modes.in_mode(self._model, self._modules, training))
            if self._setup.deterministic and self._streams.is_async:
                scopes.append(backends.keeping_cudnn(True))
        return all_of(scopes)

    def sync(self, batch: Batch | None, purpose: Purpose) -> None:
        """With a batch it may run the model, so every rank must then pass the same."""
        if self._tripwires.remove():
            raise TrainBridgeError(GRADIENTS_ARE_NOT_THERE)
        if purpose is Purpose.STEP and self._optimizer.scheduler:
            self._optimizer.scheduler.require_no_step_by_hand()
        if purpose is Purpose.TRAINING:
            self._require_trainable()
        if purpose is not Purpose.STEP and not self._watch.unchanged():
            self._follow_edit()
        if batch and (given := self._context.types.untried(batch.inputs)):
            trial = self._context, batch, self._training, given, RehearsalOnShards
            self._setup.run_on(0, partial(try_input_types, *trial))

    @contextmanager
    def rehearsal(self, manner: Manner) -> Iterator[Rehearsal]:
        try:
            with (
                naming_stray_weights(),
                refusing_writes(self._model),
                requiring_one_order(self._model) if self._world.size > 1 else NOTHING,
                rehearsing(self._context, manner, RehearsalOnShards) as made,
            ):
                yield made
        finally:
            if self._context.habits.draws:
                self._rng.take_turns()

    def snapshot(self, with_statistics: bool) -> Callable[[], None]:
        raise NotImplementedError("no pass of sharded weights is run again whole")

    def guard_gradients(self) -> None:
        self._tripwires.set(self._weights)

    def prepare_pass(self, shards: Sequence[Batch], plan: Pass) -> Sequence[None]:
        self._rng.begin_pass(self._context.recurrent)
        return [None]

    def finish_pass(self, rows: Sequence[int], plan: Pass) -> None:
        pass

    def reduction(self) -> Reduction:
        """The passes have reduced all that they reached. The optimizer may not have it all."""
        replica, optimized = self._replica, optimized_by(self._optimizer.given)
        weights, chosen = self._optimizer.weights, set(optimized or self._weights)
        replica.gradients = {n: x for n, x in replica.gradients.items() if weights[n] in chosen}
        reached = np.array([name in replica.gradients for name in weights], np.int8)
        return Reduction(reached, False, replica.reach, round=(), is_stale=False)

    def finish_reduction(self, reached: Array) -> None:
        if self._world.size > 1:
            self._world.end_round()
        self.store.ever_trained.update(self._replica.gradients)

    @contextmanager
    def whole_gradients(self, scale: float) -> Iterator[dict[str, Tensor]]:
        """They are DTensors, whose operations are of the whole gradient."""
        replica = self._replica

        def rescale() -> None:
            for gradient in replica.gradients.values():
                local(gradient).mul_(scale * replica.factor)
            replica.factor = 1.0

        with self.in_use():
            self._setup.run_on(0, rescale)
        yield dict(replica.gradients)
        with self.in_use():  # The update follows the edits.
            pass

    def learning_rate(self, number: int) -> float:
        return self._optimizer.learning_rate(number)

    def record(self, updated: bool) -> None:
        if updated and self._optimizer.scheduler:
            self._optimizer.scheduler.after_update()

    def record_result(self, value: float) -> None:
        if self._optimizer.scheduler:
            self._optimizer.scheduler.after_result(value)

    def statistics(self) -> Statistics:
        raise NotImplementedError("a model with batch statistics is refused")

    def close(self) -> None:
        self._tripwires.remove()
        self._hooks.close()
        self._setup.run_on(0, self._streams.close)

    def _move_in(self) -> OptimizerOfShards:
        setup, device = self._setup, self._streams.device
        if isinstance(self._model, ShardedFunctionalModel):
            self._root = self._model.shard(device, self._world)
        elif not wrapping.sharded_layers(self._model):
            wrapping.shard(self._model, device, self._world, setup.optimizer)
        wrapping.require_supported(self._root, device, self._world)
        for buffer in self._model.buffers():
            wrapping.take_from_rank_0(buffer, self._world)
        given = make_optimizer(setup.optimizer, self._model, setup.loss)
        if len(named_parameters(self._model, setup.loss, given)) > len([*self._model.parameters()]):
            raise TrainBridgeError(
                "The loss or the optimizer has weights that are not the sharded model's. Make them "
                "a part of the model, and make the optimizer after fully_shard."
            )
        return OptimizerOfShards(setup, given, self._streams)

    def _require_trainable(self) -> None:
        if any(layer.training for layer in self._normalising):
            raise TrainBridgeError(
                "With sharded weights, BatchNorm cannot take the whole batch's statistics. Put "
                "those layers in eval mode, or use GroupNorm or LayerNorm."
            )
        if hooks.any_on(self._weights):
            raise TrainBridgeError(
                "A hook on a sharded weight would not see the step's gradient. Give fit a listener "
                "with on_gradients."
            )

    def _follow_edit(self) -> None:
        now: list[Any] = list(self._model.parameters())
        if list(map(id, now)) != list(map(id, self._weights)):
            raise TrainBridgeError(
                "The model's weights are no longer the shards that this trainer was made for. Call "
                "reshard after a forward pass of your own, and make a new trainer for new layers."
            )
        self._edits += any(new.keys() != {"training"} for _, _, new in self._watch.changes())
        self._watch.accept()
        self.traits = self.traits._replace(edits=self._edits.bit_length())
