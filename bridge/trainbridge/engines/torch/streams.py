"""The replicas' random streams: who takes turns with the global generator, and what seeds them."""

from collections.abc import Sequence

import torch

from trainbridge.engines.contract import Setup
from trainbridge.engines.replica import mixed_seed
from trainbridge.engines.torch.lanes import Lane
from trainbridge.values.trees import Array


class Streams:
    def __init__(self, setup: Setup, lanes: Sequence[Lane]) -> None:
        self._setup, self._lanes = setup, lanes
        # One unseeded CPU device is the plain loop, down to its random numbers.
        self._is_global = not (
            setup.is_split or setup.seeded or setup.deterministic or lanes[0].takes_turns
        )
        self._users_seed: int | None = torch.initial_seed()
        if setup.deterministic or (setup.seeded and len(lanes) == 1):
            self.take_turns()

    def take_turns(self) -> None:
        for lane in self._lanes:
            lane.takes_turns = not self._is_global

    def begin_pass(self, recurrent: Sequence[torch.nn.RNNBase]) -> None:
        """Without a seed of our own, follow ``torch.manual_seed`` whenever the user calls it."""
        seed = torch.initial_seed()
        if not self._setup.seeded and self._users_seed not in (seed, None):
            self.start(seed, self._setup.world.rank)
        self._users_seed = seed
        may_reseed = self._setup.seeded and not self._setup.graphs
        if may_reseed and any(layer.dropout and layer.training for layer in recurrent):
            for lane in self._lanes:
                lane.reseeds_cudnn = True

    def start(self, *seed: int) -> None:
        for index, lane in enumerate(self._lanes):
            lane.generator.manual_seed(mixed_seed(*seed, index))

    def states(self) -> list[Array]:
        return [generator.get_state().numpy() for generator in self._generators()]

    def load(self, states: Sequence[Array], salt: int) -> None:
        # Each engine and kind of device has a random state of its own size.
        if [state.shape for state in self.states()] == [state.shape for state in states]:
            for generator, state in zip(self._generators(), states, strict=True):
                generator.set_state(torch.tensor(state))
        elif not self._is_global:
            for lane, seed in zip(self._lanes, self._setup.seeds, strict=True):
                lane.generator.manual_seed(mixed_seed(seed, salt))
        self._users_seed = None  # A resumed run restores the global generator too.

    def _generators(self) -> list[torch.Generator]:
        if self._is_global:
            return [torch.default_generator]
        return [lane.generator for lane in self._lanes]
