"""What a checkpoint holds of a PyTorch model, its optimizer and its replicas."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainbridge.engines.contract.checkpoint import (
    BESIDE_THE_MODEL,
    OptimizerState,
    PlainState,
    Restore,
    WeightSpec,
)
from trainbridge.engines.contract.step import Setup
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.copies.parameter_index import (
    loss_parameters,
    named_parameters,
    optimized_by,
)
from trainbridge.engines.torch.copies.statistics import MergedBuffers
from trainbridge.engines.torch.copies.tensors import copy_all
from trainbridge.engines.torch.device.rng import GroupRng
from trainbridge.engines.torch.modes.memory import has_plain_memory
from trainbridge.engines.torch.ops.functional import FunctionalModel
from trainbridge.engines.torch.ops.operations import host_tensor, to_numpy, to_source
from trainbridge.engines.torch.optim.optimizer import TrainerOptimizer
from trainbridge.values.sources import Source
from trainbridge.values.trees import Array


class TorchStore:
    def __init__(self, setup: Setup, optimizer: TrainerOptimizer, rng: GroupRng) -> None:
        self._model: nn.Module = setup.model
        self._loss, self._sync_batch_norm = setup.loss, setup.sync_batch_norm
        self._optimizer, self._rng = optimizer, rng
        self.ever_trained: set[str] = set()

    def specs(self) -> dict[str, WeightSpec]:
        keys: dict[int, str] = {}
        return {
            name: WeightSpec(
                keys.setdefault(id(x), name), None if nn.parameter.is_lazy(x) else tuple(x.shape)
            )
            for name, x in self._tensors().items()
        }

    def weights(self) -> dict[str, Source]:
        tensors = self._tensors().items()
        return {name: to_source(x)[0] for name, x in tensors if not nn.parameter.is_lazy(x)}

    def buffers(self) -> dict[str, Array]:
        each = self._model.named_buffers()
        return {name: to_numpy(x.clone()) for name, x in each if has_plain_memory(x)}

    def blend(self, averages: dict[str, Tensor], share: float) -> None:
        kinds = compat.NormBase, FunctionalModel  # All the buffers of the second are statistics.
        layers = (m for m in self._model.modules() if isinstance(m, kinds))
        statistics = {id(x) for layer in layers for x in layer.buffers() if x.is_floating_point()}
        # A wrapper, such as activation checkpointing's, is in a weight's name and not in its key.
        trained = {id(x) for n, x in self._model.named_parameters() if n in self.ever_trained}
        moving, weights, seen, changing = [], [], set(), statistics | trained
        for key, x in self._tensors().items():
            if id(x) not in seen and (key in self.ever_trained or id(x) in changing):
                seen.add(id(x))
                wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))
                averages[key] = averages[key].to(wide) if key in averages else wide.clone()
                moving.append(averages[key])
                weights.append(wide)
        if moving:
            compat.foreach_lerp_(moving, weights, share)

    def optimizer_state(self) -> OptimizerState[Source]:
        return self._optimizer.state()

    def random_states(self) -> list[Array]:
        return self._rng.states()

    def plain_state(self) -> PlainState:
        scheduler = self._optimizer.scheduler
        scheduled = scheduler.state() if scheduler else None
        extra = {name: module.get_extra_state() for name, module in self._with_extra_state()}
        return PlainState(
            optimizer_kind=self._optimizer.kind,
            scheduler_kind=scheduler.kind if scheduler else None,
            scheduler=scheduled,
            # A tensor is stored as a weight is.
            extra={name: x for name, x in extra.items() if not isinstance(x, Tensor)},
            never_trained=self._never_trained(),
            switches={name: getattr(*place) for name, place in self._switch_places().items()},
            settings=self._settings(scheduled or {}),
        )

    def load(self, restore: Restore) -> None:
        for name, place in self._switch_places().items() if restore.switches else ():
            if name in restore.switches:
                setattr(*place, restore.switches[name])
        if restore.optimizer is not None:
            self._optimizer.load(restore.optimizer)
        if restore.weights:
            self._assign(restore.weights)
        for name, module in self._with_extra_state() if restore.extra else ():
            if name in restore.extra:
                module.set_extra_state(restore.extra[name])
        if restore.statistics is not None:
            MergedBuffers([self._model], self._sync_batch_norm).assign(restore.statistics)
        if restore.buffers:  # One of another shape is a cache, which this model has sized itself.
            each = ((x, restore.buffers.get(name)) for name, x in self._model.named_buffers())
            alike = [(x, new) for x, new in each if new is not None and new.shape == x.shape]
            copy_all((x.detach(), host_tensor(new).to(x)) for x, new in alike)
        if restore.scheduler is not None and self._optimizer.scheduler:
            self._optimizer.scheduler.load(restore.scheduler)
        self.ever_trained.update(restore.trained)
        if restore.random is not None:
            self._rng.load(restore.random)
        if restore.seed is not None:
            self._rng.start(restore.seed)

    def _assign(self, weights: Mapping[str, Array]) -> None:
        specs = self.specs().items()
        tensors = {name: host_tensor(weights[s.key]) for name, s in specs if s.key in weights}
        beside = self._beside_the_model()
        self._model.load_state_dict({n: x for n, x in tensors.items() if n not in beside}, False)
        for name in beside.keys() & tensors.keys():
            beside[name].copy_(tensors[name])

    def _never_trained(self) -> set[str]:
        optimized = optimized_by(self._optimizer.given)
        chosen = set(self._model.parameters() if optimized is None else optimized)
        named = self._model.named_parameters()
        frozen = {name for name, x in named if not (x.requires_grad and x in chosen)}
        return frozen - self.ever_trained

    def _settings(self, scheduled: Mapping[str, Any]) -> dict[str, Any]:
        groups = enumerate(getattr(self._optimizer.given, "param_groups", ()))
        owners = {f"group {index}'s": group for index, group in groups}
        owners["the scheduler's"] = scheduled
        return {
            f"{owner} {key}": float(value)
            for owner, values in owners.items()
            for key, value in values.items()
            if isinstance(value, (int, float)) or (key == "lr" and isinstance(value, Tensor))
        }

    def _tensors(self) -> dict[str, Tensor]:
        own = self._model.state_dict(keep_vars=True).items()
        return {name: x for name, x in own if isinstance(x, Tensor)} | self._beside_the_model()

    def _with_extra_state(self) -> list[tuple[str, nn.Module]]:
        stock = nn.Module.get_extra_state
        return [
            (f"{name}._extra_state".removeprefix("."), module)
            for name, module in self._model.named_modules(remove_duplicate=False)
            if getattr(type(module), "get_extra_state", stock) is not stock
        ]

    def _switch_places(self) -> dict[str, tuple[object, str]]:
        weights = dict(self._model.named_parameters()) | loss_parameters(self._model, self._loss)
        owners = {"requires_grad": weights.items(), "training": self._model.named_modules()}
        return {
            f"{name}.{attribute}": (owner, attribute)
            for attribute, named in owners.items()
            for name, owner in named
        }

    def _beside_the_model(self) -> dict[str, Tensor]:
        """A loss that learns is stored with its buffers. A frozen teacher inside one is not."""
        named = named_parameters(self._model, self._loss, self._optimizer.given).items()
        beside = {name: x for name, x in named if name.startswith(BESIDE_THE_MODEL)}
        if beside.keys() & loss_parameters(self._model, self._loss).keys():
            assert isinstance(self._loss, nn.Module)
            own = set(self._model.buffers())
            buffers = self._loss.named_buffers()
            beside |= {BESIDE_THE_MODEL + name: x for name, x in buffers if x not in own}
        return beside
