"""Where a Python block's random numbers come from, so that they can be drawn again."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from trainbridge.audit.watch import generator_states, have_moved, restore_generators
from trainbridge.engines.torch.device.rng import turn_on
from trainbridge.engines.torch.modes.randomness import replica_generator


class Draws:
    def __init__(self, like: Tensor) -> None:
        self._generators = [replica_generator() or torch.default_generator]
        if like.is_cuda:
            self._generators.append(torch.cuda.default_generators[like.device.index])
        self._states = generator_states(self._generators)

    def have_moved(self) -> bool:
        return have_moved(self._generators, self._states)

    def rewind(self) -> None:
        restore_generators(self._generators, self._states)


@contextmanager
def seeded(seed: int, like: Tensor | None = None) -> Iterator[None]:
    device = torch.device("cpu") if like is None else like.device
    on_card = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_card else torch.default_generator
    with turn_on(device):
        before = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(before)
