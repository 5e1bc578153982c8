"""The replicas' random streams: who takes turns with the default generator, and what seeds them."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from trainbridge.engines.common.numerics import mixed_seed
from trainbridge.engines.contract.checkpoint import RandomStates
from trainbridge.engines.contract.step import Setup
from trainbridge.values.scopes import NOTHING
from trainbridge.values.trees import Array

# PyTorch has one default generator for each device, so replicas that draw from it take turns.
_turns: defaultdict[torch.device, Any] = defaultdict(threading.RLock)
_making_turns = threading.Lock()


def turn_on(device: torch.device) -> Any:
    with _making_turns:
        return _turns[device]


class ReplicaRng:
    """One replica's generator."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self._device = device
        self.generator = torch.Generator(device).manual_seed(seed)
        self.takes_turns = device.type == "cuda"
        self.reseeds_cudnn = False
        self._users_state: Any = None  # Of the default generator, during our turn.
        self._turn = turn_on(device)

    @property
    def has_turn(self) -> bool:
        return self._users_state is not None

    def own_turn(self, wanted: bool = True) -> AbstractContextManager[None]:
        """Make our generator the device's default, or with ``wanted`` false give that up."""
        return NOTHING if wanted == self.has_turn else self._changing_turn(wanted)

    @contextmanager
    def _changing_turn(self, wanted: bool) -> Iterator[None]:
        moves = self._take_turn, self._end_turn
        enter, leave = moves if wanted else reversed(moves)
        enter()
        try:
            yield
        finally:
            leave()

    def _take_turn(self) -> None:
        self._turn.acquire()
        if self._device.type == "cpu":
            self._users_state = torch.get_rng_state()
            torch.set_rng_state(self.generator.get_state())
            return
        # By reference, so that a graph goes on drawing from the generator it was captured with.
        default = torch.cuda.default_generators[self._device.index]
        self._users_state = default.graphsafe_get_state()
        default.graphsafe_set_state(self.generator)
        if self.reseeds_cudnn:
            # An RNN's dropout has a state of cuDNN's own, which a new state here makes it redraw.
            default.set_state(default.get_state())

    def _end_turn(self) -> None:
        users, self._users_state = self._users_state, None
        try:
            if self._device.type == "cpu":
                self.generator.set_state(torch.get_rng_state())
                torch.set_rng_state(users)
            else:
                torch.cuda.default_generators[self._device.index].graphsafe_set_state(users)
        finally:
            self._turn.release()


class GroupRng:
    """All the replicas' generators."""

    def __init__(self, setup: Setup, devices: Sequence[torch.device]) -> None:
        self._setup = setup
        self.each = [ReplicaRng(*pair) for pair in zip(devices, setup.seeds, strict=True)]
        # One unseeded CPU device is the plain loop, down to its random numbers.
        self._is_global = not (
            setup.is_split or setup.seeded or setup.deterministic or self.each[0].takes_turns
        )
        self._users_seed: int | None = torch.initial_seed()
        if setup.deterministic or (setup.seeded and len(devices) == 1):
            self.take_turns()

    def take_turns(self) -> None:
        for rng in self.each:
            rng.takes_turns = not self._is_global

    def begin_pass(self, recurrent: Sequence[torch.nn.RNNBase]) -> None:
        """Without a seed of our own, follow ``torch.manual_seed`` whenever the user calls it."""
        seed = torch.initial_seed()
        if not self._setup.seeded and self._users_seed not in (seed, None):
            self.start(seed, self._setup.world.rank)
        self._users_seed = seed
        may_reseed = self._setup.seeded and not self._setup.graphs
        if may_reseed and any(layer.dropout and layer.training for layer in recurrent):
            for rng in self.each:
                rng.reseeds_cudnn = True

    def start(self, *seed: int) -> None:
        for index, rng in enumerate(self.each):
            rng.generator.manual_seed(mixed_seed(*seed, index))

    def states(self) -> list[Array]:
        return [generator.get_state().numpy() for generator in self._generators()]

    def load(self, stored: RandomStates) -> None:
        # Each engine and kind of device has a random state of its own size.
        if [state.shape for state in self.states()] == [state.shape for state in stored.states]:
            for generator, state in zip(self._generators(), stored.states, strict=True):
                generator.set_state(torch.tensor(state))
        elif not self._is_global:
            for rng, seed in zip(self.each, self._setup.seeds, strict=True):
                rng.generator.manual_seed(mixed_seed(seed, stored.salt))
        self._users_seed = None  # A resumed run restores the global generator too.

    def _generators(self) -> list[torch.Generator]:
        if self._is_global:
            return [torch.default_generator]
        return [rng.generator for rng in self.each]
