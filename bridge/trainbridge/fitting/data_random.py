"""The generators that a user's data set, loss or listener may draw from."""

import pickle
import random
import sys
from typing import Any

import numpy as np

from trainbridge.audit.watch import accessors_of
from trainbridge.fitting.samplers import parts_of_loader

State = dict[str, Any]


def capture(dataset: object) -> State:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": [generator.get_state().numpy() for generator in _torch_generators(dataset)],
        "own": [accessors_of(generator)[0]() for generator in _own_generators(dataset)],
    }


def restore(dataset: object, state: State | None) -> None:
    if state is None:
        return
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(tuple(state["numpy"]))
    for generator, values in zip(_torch_generators(dataset), state["torch"], strict=False):
        generator.set_state(generator.get_state().new_tensor(values))
    for generator, own in zip(_own_generators(dataset), state.get("own", ()), strict=False):
        accessors_of(generator)[1](own)


def is_shared(dataset: object, begun: State, then: State) -> bool:
    """Tell whether reading has drawn from a generator that something else drew from in the run.

    Reading has gone on since ``begun``. At this point the run had ``then``, which is restored.
    """
    now = capture(dataset)
    restore(dataset, then)
    states = zip(*map(_of_each, (begun, now, capture(dataset))), strict=False)
    return any(first != later != wanted for first, later, wanted in states)


def _of_each(state: State) -> list[bytes]:
    each = state["python"], state["numpy"], *state["torch"], *state["own"]
    return list(map(pickle.dumps, each))


def _own_generators(dataset: object) -> list[Any]:
    kinds = np.random.Generator, np.random.RandomState, random.Random
    held = (x for part in parts_of_loader(dataset) for x in getattr(part, "__dict__", {}).values())
    return [x for x in held if isinstance(x, kinds) and not isinstance(x, random.SystemRandom)]


def _torch_generators(dataset: object) -> list[Any]:
    """Return the global one, and a DataLoader's own. Without PyTorch loaded there are none."""
    if (torch := sys.modules.get("torch")) is None:
        return []
    batched = getattr(dataset, "batch_sampler", None)
    owners = dataset, getattr(dataset, "sampler", None), getattr(batched, "sampler", None)
    own = [getattr(owner, "generator", None) for owner in owners]
    return [torch.default_generator, *(g for g in own if isinstance(g, torch.Generator))]
