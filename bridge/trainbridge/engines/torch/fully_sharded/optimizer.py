"""The update of sharded weights. The optimizer's state is sharded as they are."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from trainbridge.engines.contract.checkpoint import OptimizerState
from trainbridge.engines.contract.step import Setup, Update
from trainbridge.engines.torch.device.streams import DeviceStreams
from trainbridge.engines.torch.fully_sharded.shards import Name, Shards, local
from trainbridge.engines.torch.optim import serialization
from trainbridge.engines.torch.optim.formulas import DjlFormulas
from trainbridge.engines.torch.optim.kernels import FusedGroup, Gate, scale_now
from trainbridge.engines.torch.optim.optimizer import TrainerOptimizer
from trainbridge.errors import TrainBridgeError
from trainbridge.optimizers import moments_of
from trainbridge.values.sources import Source
from trainbridge.values.trees import Array

_OF_WHOLE_MATRICES = "Muon", "Adafactor"


class OptimizerOfShards(TrainerOptimizer):
    """Ours run on the shards themselves. PyTorch's make their own step, on its DTensors."""

    def __init__(self, setup: Setup, given: Any, streams: DeviceStreams) -> None:
        super().__init__(setup, given)
        for name in (type(member).__name__ for member in self._members):
            if name in _OF_WHOLE_MATRICES:
                raise TrainBridgeError(
                    f"{name} works on whole matrices, and fails on shards. Use one that treats "
                    "each element by itself, such as AdamW."
                )
        self.weights: dict[str, Tensor] = dict(setup.model.named_parameters())
        self.shards = Shards(setup.world, streams, self._find)
        self._moments: dict[str, list[Tensor]] = {}  # Of ours.
        self._updates: dict[str, int] = {}

    def step(self, gradients: Mapping[str, Tensor], update: Update, scale: float) -> None:
        if self._is_ours:
            self._our_step(gradients, update, Gate(scale, None))
            return
        scale_now([local(gradient) for gradient in gradients.values()], Gate(scale, None))
        for name, gradient in gradients.items():
            self.weights[name].grad = gradient
        try:
            self.given.step()
        finally:
            for weight in self.weights.values():
                weight.grad = None
        if self._updates.keys() != gradients.keys():
            self._updates = dict.fromkeys(gradients, 0)
            self._require_state_that_can_be_saved()

    def state(self) -> OptimizerState[Source]:
        if not self._is_ours:
            return self._state_of_members(self.shards.source)
        arrays = {
            name: [self.shards.source((name, str(i)), x) for i, x in enumerate(moments)]
            for name, moments in self._moments.items()
        }
        return OptimizerState(self.kind, arrays, dict(self._updates))

    def load(self, stored: OptimizerState[Array]) -> None:
        if not self._is_ours:
            self._load_members(stored, self._placed)
            return
        self._updates = {name: stored.settings[name] for name in stored.arrays}
        self._moments = {
            name: [self.shards.own_part(x, self.weights[name]) for x in arrays]
            for name, arrays in stored.arrays.items()
        }

    def _our_step(self, gradients: Mapping[str, Tensor], update: Update, gate: Gate) -> None:
        formulas = DjlFormulas(self.given)
        alike: defaultdict[tuple[Any, float, int], list[list[Tensor]]] = defaultdict(list)
        for index, (name, weight) in enumerate(self.weights.items()):
            if name not in gradients:
                continue
            if name not in self._moments:
                self._moments[name] = [
                    torch.zeros_like(weight) for _ in range(moments_of(self.given))
                ]
            count = self._updates[name] = self._updates.get(name, 0) + 1
            own = list(map(local, (weight, gradients[name], *self._moments[name])))
            if own[0].numel():
                alike[weight.dtype, update.rate_of(index), count].append(own)
        for (_, rate, count), members in alike.items():
            weights, own_gradients, *moments = map(list, zip(*members, strict=True))
            formulas.apply(FusedGroup(weights, own_gradients, moments), rate, count, update, gate)

    def _placed(self, weight: Tensor, array: Array) -> Tensor:
        is_alike = array.shape == weight.shape
        return (
            self.shards.own_part(array, weight) if is_alike else serialization.copied(weight, array)
        )

    def _find(self, name: Name) -> Tensor:
        weight, *key = name
        if not key:
            return self.weights[weight]
        if self._is_ours:
            return self._moments[weight][int(key[0])]
        (state,) = (each.state for each in self._members if self.weights[weight] in each.state)
        moment: Tensor = state[self.weights[weight]][key[0]]
        return moment

    def _require_state_that_can_be_saved(self) -> None:
        for member in self._members:
            for weight, entries in member.state.items():
                for key, x in entries.items():
                    form = (x.shape, x.placements) if isinstance(x, DTensor) else None
                    if form not in (None, (weight.shape, weight.placements)):
                        raise TrainBridgeError(
                            f"{type(member).__name__} keeps {key} in another form than its weight, "
                            "so it could not be saved from the shards. Use another, such as AdamW."
                        )
