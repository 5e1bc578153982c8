"""Running a Python block again for its gradient, so that it gives the outputs that Java has."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from trainbridge.engines.contract.engine import Engine
from trainbridge.engines.contract.native import Draws
from trainbridge.engines.contract.operations import Operations, Tensor
from trainbridge.errors import TrainBridgeError, UnsplittableError
from trainbridge.java_graphs.block_outputs import Returned, javas_type

_CALL_BITS = 24  # A ticket is the number of Java's recording, and then that of the call in it.
_MOST_RECORDINGS = 16
_SAMPLED = 1024
_TOLERANCE = 2e-2  # Backward may take other kernels, and those may have sixteen bits.
Rows = range | None  # A shard's, or None for the whole batch.


class _FirstRun(NamedTuple):
    draws: Draws
    samples: list[Tensor]


class Reruns:
    def __init__(self, engine: Engine, model: str) -> None:
        self._engine, self._model = engine, model
        self.has_drawn = False
        self._recordings: dict[int, dict[tuple[int, Rows], _FirstRun]] = {}
        self._lock = threading.Lock()

    def first(self, ticket: int, rows: Rows, like: Tensor, run: Callable[[], Returned]) -> Returned:
        draws = self._engine.draws(like)
        returned = run()
        self.has_drawn |= draws.have_moved()
        first = _FirstRun(draws, self._samples(returned.tensors))
        with self._lock:
            self._recordings.setdefault(ticket >> _CALL_BITS, {})[ticket, rows] = first
            if len(self._recordings) > _MOST_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
        return returned

    def again(self, ticket: int, rows: Rows, like: Tensor, run: Callable[[], Returned]) -> Returned:
        earlier = self._recordings.get(ticket >> _CALL_BITS, {})
        if (first := earlier.get((ticket, rows))) is None:
            if not self.has_drawn:
                return run()
            if (ticket, None) in earlier:
                raise UnsplittableError("a Python block has drawn its random numbers for all rows")
            raise self._refusal(
                "its random numbers were drawn for other shards of the batch, or in a CUDA graph",
                "Use one device and no graphs",
            )
        present = self._engine.draws(like)
        first.draws.rewind()
        try:
            returned = run()
        finally:
            present.rewind()
        samples = self._samples(returned.tensors)
        if len(samples) != len(first.samples) or any(map(self._differ, samples, first.samples)):
            raise self._refusal(
                "it gives others when it runs again, so it keeps a state or has its own generator",
                "Draw from the engine's default generator, and pass any state in and out",
            )
        return returned

    def _samples(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        reals = (x for x in tensors if javas_type(x).startswith("float") and math.prod(x.shape))
        return [sample_of(self._engine.operations, x) for x in reals]

    def _differ(self, sample: Tensor, other: Tensor) -> bool:
        new, old = (self._engine.operations.to_numpy(x).astype(float) for x in (sample, other))
        return new.shape != old.shape or np.linalg.norm(new - old) > _TOLERANCE * np.linalg.norm(
            old
        )

    def _refusal(self, cause: str, remedy: str) -> TrainBridgeError:
        return TrainBridgeError(
            f"The gradient of {self._model} would not belong to the outputs that the program "
            f"has, because {cause}. {remedy}. Or call backward once, before you read them."
        )


def sample_of(ops: Operations, x: Tensor) -> Tensor:
    """Return elements from all over a tensor. An odd step keeps off the columns of most shapes."""
    size = math.prod(x.shape)
    return ops.copy(ops.reshape(ops.detach(x), [size])[:: size // _SAMPLED | 1])
