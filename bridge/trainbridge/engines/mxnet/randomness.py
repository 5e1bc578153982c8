"""A replica's random stream. MXNet's generators cannot be read, so ours start afresh on each shard.

Seeding takes milliseconds, so it stops once a shard has shown that the model draws nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import mxnet as mx
import numpy as np
from mxnet import nd

from trainbridge.engines.common.numerics import mixed_seed
from trainbridge.engines.mxnet.runtime import enqueueing
from trainbridge.values.trees import Array


class Stream:
    """Used under the enqueueing lock, on the replica's thread: random state is per thread."""

    def __init__(self, seed: int) -> None:
        self.first_seed = seed
        self.restore(np.array([seed, 0]))

    def state(self) -> Array:
        return np.array([self._seed, self._shards])

    def restore(self, state: Array) -> None:
        self._seed, self._shards = map(int, state)
        self._model_draws: bool | None = None

    @property
    def draws(self) -> bool:
        return bool(self._model_draws)

    def begin_shard(self, context: mx.Context) -> None:
        self._context = context
        self._shards += 1
        if self._model_draws is not False:
            self._start()

    def end_shard(self) -> None:
        if self._model_draws is None:
            after_model = _draw(self._context)
            self._start()
            self._model_draws = bool((after_model != _draw(self._context)).sum().asscalar())

    def _start(self) -> None:
        mx.random.seed(mixed_seed(self._seed, self._shards), self._context)


class Draws:
    """It starts the stream afresh, from a seed that the stream itself gives."""

    def __init__(self, like: nd.NDArray) -> None:
        self._context = like.context
        self._seed = int(nd.random.randint(0, 2**31 - 2, ctx=self._context).asscalar())
        self.rewind()

    def have_moved(self) -> bool:
        now = _draw(self._context)
        self.rewind()
        moved = bool((now != _draw(self._context)).sum().asscalar())
        mx.random.seed(self._seed + 1, self._context)  # What follows must not draw the same again.
        return moved

    def rewind(self) -> None:
        mx.random.seed(self._seed, self._context)


@contextmanager
def seeded(seed: int, like: nd.NDArray | None = None) -> Iterator[None]:
    """What was there before cannot be read, and so is not put back."""
    with enqueueing:
        mx.random.seed(seed % 2**31, mx.cpu() if like is None else like.context)
    yield


def _draw(context: mx.Context) -> nd.NDArray:
    """Sample both kinds of generator that a context has."""
    uniform = nd.random.uniform(shape=16, ctx=context)
    return nd.concat(uniform, nd.shuffle(nd.arange(16, ctx=context)), dim=0)
