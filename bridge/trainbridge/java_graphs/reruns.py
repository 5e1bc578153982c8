"""Running a Python block again for its gradient, so that it gives the outputs that Java has."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trainbridge.engines.contract.engine import Engine
from trainbridge.engines.contract.native import Draws, NativeFunction
from trainbridge.engines.contract.operations import Operations, Tensor
from trainbridge.errors import TrainBridgeError, UnsplittableError
from trainbridge.java_graphs.block_outputs import Returned, javas_type

_CALL_BITS = 24  # A ticket is the number of Java's recording, and then that of the call in it.
_MOST_RECORDINGS = 16
_MOST_WITH_STATE = 2  # Each may hold as much memory as the model.
_SAMPLED = 1024
_TOLERANCE = 2e-2  # Backward may take other kernels, and those may have sixteen bits.
Rows = range | None  # A shard's, or None for the whole batch.


class Computation(NamedTuple):
    function: NativeFunction
    weights: Sequence[Tensor | None]
    run: Callable[[Sequence[Tensor | None]], Returned]


class _Start(NamedTuple):
    """What a call has found, and may have changed."""

    state: object
    weights: Mapping[int, Tensor]
    restore_shared: Callable[[], None] | None

    @classmethod
    def of(cls, function: NativeFunction, like: Tensor, weights: Mapping[int, Tensor]) -> "_Start":
        shared = function.save_shared(like) if function.writes_shared else None
        return cls(function.state_beside(like), weights, shared)

    @property
    def holds_any(self) -> bool:
        return bool(self.weights or self.restore_shared) or self.state is not None

    def return_to(self, function: NativeFunction, like: Tensor) -> None:
        function.take_up(self.state, like)
        if self.restore_shared:
            self.restore_shared()


class _FirstRun(NamedTuple):
    draws: Draws
    start: _Start
    samples: list[Tensor]


class Reruns:
    def __init__(self, engine: Engine, model: str) -> None:
        self._engine, self._model = engine, model
        self.has_drawn = False
        self._recordings: dict[int, dict[tuple[int, Rows], _FirstRun]] = {}
        self._lock = threading.Lock()

    def first(self, ticket: int, rows: Rows, like: Tensor, call: Computation) -> Returned:
        ops, function = self._engine.operations, call.function
        written = ((i, x) for i in function.written if (x := call.weights[i]) is not None)
        saved = {index: ops.copy(ops.detach(x)) for index, x in written}
        start = _Start.of(function, like, saved)
        draws = self._engine.draws(like)
        returned = call.run(call.weights)
        self.has_drawn |= draws.have_moved()
        first = _FirstRun(draws, start, self._samples(returned.tensors))
        most = _MOST_WITH_STATE if start.holds_any else _MOST_RECORDINGS
        with self._lock:
            self._recordings.setdefault(ticket >> _CALL_BITS, {})[ticket, rows] = first
            while len(self._recordings) > most:
                del self._recordings[next(iter(self._recordings))]
        return returned

    def again(self, ticket: int, rows: Rows, like: Tensor, call: Computation) -> Returned:
        earlier = self._recordings.get(ticket >> _CALL_BITS, {})
        if (first := earlier.get((ticket, rows))) is None:
            if not self.has_drawn:
                starts = (x.start for (other, _), x in earlier.items() if other == ticket)
                return self._from(next(starts, None), like, call)
            if (ticket, None) in earlier:
                raise UnsplittableError("a Python block has drawn its random numbers for all rows")
            raise self._refusal(
                "its random numbers were drawn for other shards of the batch, or in a CUDA graph",
                "Use one device and no graphs",
            )
        present = self._engine.draws(like)
        first.draws.rewind()
        try:
            returned = self._from(first.start, like, call)
        finally:
            present.rewind()
        samples = self._samples(returned.tensors)
        if len(samples) != len(first.samples) or any(map(self._differ, samples, first.samples)):
            raise self._refusal(
                "it gives others when it runs again, so it keeps a state or has its own generator",
                "Draw from the engine's default generator, and pass any state in and out",
            )
        return returned

    def _from(self, start: _Start | None, like: Tensor, call: Computation) -> Returned:
        """Run it from where its first run began, and keep nothing that it writes."""
        function, weights = call.function, list(call.weights)
        present = _Start.of(function, like, {})
        begun = start or present
        for index, x in begun.weights.items():
            weights[index] = self._standing_for(weights[index], x)
        begun.return_to(function, like)
        try:
            returned = call.run(weights)
            has_stepped = function.state_beside(like) is not begun.state
        finally:
            present.return_to(function, like)
        written = {index for index in function.written if weights[index] is not None}
        if written - begun.weights.keys() or (
            not start and (has_stepped or present.restore_shared)
        ):
            raise self._refusal(
                "it has since changed a state or a weight of its own", "Do that between steps"
            )
        return returned

    def _standing_for(self, weight: Tensor, values: Tensor) -> Tensor:
        """Return a new tensor of these values, whose gradient is the weight's."""
        ops = self._engine.operations
        here = ops.copy_into(ops.copy(ops.detach(weight)), values)
        return here + (weight - ops.detach(weight)) if "float" in javas_type(weight) else here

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
