"""A random stream per replica. Each GPU has its own generator, but CPU threads share one.

CPU replicas that run side by side get dropout modules that draw from their own generators. Nothing
else can be redirected cheaply, so for the rest they must take turns with the global one.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainbridge.errors import TrainBridgeError

_global_generator_turn = threading.RLock()
# How many trailing axes share one draw.
_SHARED_AXES = {nn.Dropout: 0, nn.Dropout1d: 1, nn.Dropout2d: 2, nn.Dropout3d: 3}


class _ThreadState(threading.local):
    generator: torch.Generator | None = None
    in_backward = False


this_thread = _ThreadState()


def replica_generator() -> torch.Generator | None:
    """Return this thread's own generator, or None for the device's default."""
    return this_thread.generator


@contextmanager
def as_global_generator(generator: torch.Generator) -> Iterator[None]:
    with _global_generator_turn:
        users_state = torch.get_rng_state()
        torch.set_rng_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(torch.get_rng_state())
            torch.set_rng_state(users_state)


def redirect_dropout(model_copy: nn.Module) -> None:
    for module in model_copy.modules():
        if type(module) in _SHARED_AXES:
            module.forward = partial(_dropout, module)


def _dropout(module: Any, input: Tensor) -> Tensor:
    if not module.training or module.p == 0:
        return input
    if this_thread.in_backward:
        raise TrainBridgeError(
            "Activation checkpointing ran a dropout layer again, and CPU devices side by side "
            "cannot repeat its mask. Pass deterministic=True."
        )
    shared = min(_SHARED_AXES[type(module)], max(input.ndim - 2, 0))
    return drop(input, module.p, input.shape[: input.ndim - shared] + (1,) * shared)


def drop(x: Tensor, rate: float, mask_shape: tuple[int, ...]) -> Tensor:
    mask = x.new_empty(mask_shape).bernoulli_(1 - rate, generator=this_thread.generator)
    return x * (mask.div_(1 - rate) if rate < 1 else mask)
