"""Data sets."""

from collections.abc import Iterator

import numpy as np

from trainbridge.batch import Batch
from trainbridge.settings import whole_number
from trainbridge.trees import Tree


class ArrayDataset:
    """Batches of ``(x, y)`` from arrays in memory. The last batch may be short.

    With ``shuffle``, each pass has a new order. ``Trainer.fit`` draws it from the trainer's seed.
    A loop of your own, which no trainer steers, draws it from ``seed``.
    """

    def __init__(
        self,
        x: object,
        y: object,
        batch_size: int = 32,
        shuffle: bool = False,
        *,
        seed: int | None = None,
    ) -> None:
        self._rows = Batch.of(x, y)
        self._batch_size = whole_number("batch_size", batch_size, least=1)
        self._shuffle = shuffle
        checked_seed = None if seed is None else whole_number("seed", seed, least=0)
        self._random = np.random.default_rng(checked_seed)

    def __len__(self) -> int:
        """Return the number of batches in one pass."""
        return -(-self._rows.rows // self._batch_size)

    def __iter__(self) -> Iterator[tuple[Tree, Tree]]:
        return self._batches(self._random)

    def _batches(self, random: np.random.Generator) -> Iterator[tuple[Tree, Tree]]:
        order = random.permutation(self._rows.rows) if self._shuffle else None
        for start in range(0, self._rows.rows, self._batch_size):
            rows = slice(start, start + self._batch_size)
            batch = self._rows.take(rows if order is None else order[rows])
            yield batch.inputs, batch.labels
