"""The bookkeeping that the replicas of both engines share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from trainbridge.engines.contract import Reading, Update
from trainbridge.engines.operations import Operations, Tensor
from trainbridge.engines.scores import Score, read_back
from trainbridge.totals import Totals


class Share(Protocol):
    """The part of the parameters that one worker reduces and updates."""

    def reduce(self) -> Sequence[Tensor]:
        """Sum the share's gradients over the replicas. Return only those that some replica had."""

    def update(self, update: Update) -> None: ...


class ReplicaBase(ABC):
    share: Share  # Set by the group, once the parameters have shapes.

    def __init__(self, ops: Operations) -> None:
        self._ops = ops
        self._scores: list[dict[str, Score]] = []
        # This replica's weight in the next average of the batch statistics.
        self.rows_since_average = 0
        self._before_step: tuple[int, list[Tensor]] | None = None

    def reduce(self) -> Reading:
        gradients = self.share.reduce()
        rough = [self._rough_norm(gradients)] if gradients else []
        totals, norms = read_back(self._ops, self._scores, rough)
        magnitude = sum(norms)
        if magnitude == 0 or not math.isfinite(magnitude):
            # Squares are quick, but they underflow and overflow. Look again before a verdict.
            peaks = [np.abs(self._ops.to_numpy(gradient)).max() for gradient in gradients]
            magnitude = float(np.max(peaks, initial=0))
        return Reading(totals, magnitude)

    def update(self, update: Update) -> None:
        self.share.update(update)
        self._end_step()

    def discard(self) -> None:
        before_step = self._before_step
        self._end_step()
        if before_step is not None:
            self.rows_since_average, statistics = before_step
            self._restore_statistics(statistics)

    def pending_totals(self) -> Totals:
        return read_back(self._ops, self._scores)[0]

    def _begin_shard(self, rows: int) -> None:
        if self._before_step is None:
            # One NaN in a batch that is then dropped must not spoil the statistics for good.
            self._before_step = self.rows_since_average, self._copy_statistics()
        self.rows_since_average += rows

    def _keep_scores(self, scores: dict[str, Score]) -> None:
        def detached(part: Tensor) -> Tensor:
            return self._ops.detach(part) if self._ops.is_tensor(part) else part

        self._scores.append({name: Score(*map(detached, score)) for name, score in scores.items()})

    def _end_step(self) -> None:
        self._scores.clear()
        self._before_step = None
        self._forget_gradients()

    @abstractmethod
    def _rough_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        """Return a scalar that grows with the sum of all the squares."""

    @abstractmethod
    def _forget_gradients(self) -> None: ...

    @abstractmethod
    def _copy_statistics(self) -> list[Tensor]: ...

    @abstractmethod
    def _restore_statistics(self, statistics: list[Tensor]) -> None: ...
