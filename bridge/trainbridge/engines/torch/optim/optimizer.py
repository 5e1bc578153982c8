"""A trainer's optimizer and scheduler, which last while replicas and reducers come and go."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from trainbridge.engines.contract.checkpoint import OptimizerState
from trainbridge.engines.contract.step import Setup
from trainbridge.engines.torch.copies.parameter_index import named_parameters
from trainbridge.engines.torch.gradients.reducer import Reducer
from trainbridge.engines.torch.ops.operations import host_tensor, to_source
from trainbridge.engines.torch.optim import serialization
from trainbridge.engines.torch.optim.formulas import is_elementwise
from trainbridge.engines.torch.optim.scheduler import TorchSchedulers
from trainbridge.engines.torch.optim.several import members_of
from trainbridge.engines.torch.optim.sharded import ShardedOptimizer
from trainbridge.engines.torch.optim.state import Moments, ShardedState
from trainbridge.engines.torch.optim.torch_state import TorchStateView
from trainbridge.engines.torch.optim.unsharded import UnshardedOptimizer
from trainbridge.optimizers import Optimizer, kind_of, rate_of, require_engines_own
from trainbridge.values.sources import Source
from trainbridge.values.trees import Array

Updater = ShardedOptimizer | UnshardedOptimizer


class TrainerOptimizer:
    def __init__(self, setup: Setup, given: Any) -> None:
        """``given`` is one of ours, or one of PyTorch's."""
        self.given, self._world = given, setup.world
        self._is_ours = isinstance(given, Optimizer)
        self._members = members_of(given)
        name = kind_of if self._is_ours else serialization.kind_of
        self.kind = " and ".join(map(name, self._members))
        self.scheduler: TorchSchedulers | None = None
        if setup.scheduler is not None:
            require_engines_own(given)
            self.scheduler = TorchSchedulers(setup.scheduler, self._members)
        self._names = partial(_names_of, setup.model, setup.loss, given)
        self._state = ShardedState(setup.world)
        self._view = None if self._is_ours else TorchStateView(given, self._state, self._names)
        self._world.serve(self._state.answer)

    def updater(self, reducer: Reducer, after_own_step: Callable[[], None]) -> Updater:
        if self._view is not None:
            self._view.follow_names()
        if is_elementwise(self.given):
            return ShardedOptimizer(self.given, reducer, self._state, self._view)
        self.give_back()
        return UnshardedOptimizer(self.given, reducer, self._world, after_own_step)

    def learning_rate(self, number: int) -> float:
        if self._is_ours:
            return rate_of(self.given, number)
        rate = self.given.param_groups[0].get("lr")
        return math.nan if rate is None else float(rate)

    def state(self) -> OptimizerState[Source]:
        if not self._is_ours:
            return self._state_of_members(lambda _, x: to_source(x)[0])
        state, updates = (
            self._state,
            {n: count for n, count in self._state.updates.items() if count},
        )
        arrays = {
            name: [state.source(name, key) for key in state.keys_of(name)] for name in updates
        }
        return OptimizerState(self.kind, arrays, updates)

    def load(self, stored: OptimizerState[Array]) -> None:
        if not self._is_ours:
            self._load_members(stored, serialization.copied)
            return
        moments = {
            name: Moments(
                {str(i): host_tensor(x) for i, x in enumerate(own)}, stored.settings[name]
            )
            for name, own in stored.arrays.items()
        }
        self._state.load(moments)

    def give_back(self) -> None:
        """Leave the user's optimizer with its whole state, where its weights now are."""
        if self._view is not None:
            self._view.give_back()
            for member in self._members:
                serialization.move_state_to_weights(member)

    def _state_of_members(self, read: serialization.Read) -> OptimizerState[Source]:
        is_one = len(self._members) == 1
        view = self._view if is_one else None
        each = [serialization.export(x, self._names(), view, read) for x in self._members]
        arrays = {name: own for state in each for name, own in state.arrays.items()}
        settings = [state.settings for state in each]
        return OptimizerState(self.kind, arrays, settings[0] if is_one else settings)

    def _load_members(self, stored: OptimizerState[Array], place: serialization.Place) -> None:
        settings = stored.settings if len(self._members) > 1 else [stored.settings]
        serialization.load(self._members, self._names(), settings, stored.arrays, place)


def _names_of(model: Any, loss: object, optimizer: Any) -> dict[Tensor, str]:
    return {x: name for name, x in named_parameters(model, loss, optimizer).items()}
