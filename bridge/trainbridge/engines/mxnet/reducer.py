"""Summing the replicas' gradients: between local contexts, and then between ranks.

MXNet runs an operation as soon as its inputs are there, so a sum that is enqueued behind backward
overlaps it. It goes into an array of its own, and one that began too early is just made again. CPU
contexts without ranks gain nothing by that: each worker adds up its share in place, in the step.
"""

from collections.abc import Sequence
from itertools import accumulate

import mxnet as mx
import numpy as np
from mxnet import kvstore, nd

from trainbridge.engines.mxnet.operations import on_context
from trainbridge.engines.mxnet.roster import Roster, weight_on
from trainbridge.engines.mxnet.runtime import enqueueing
from trainbridge.engines.operations import Tensor
from trainbridge.engines.planning import plan_buckets
from trainbridge.ranks.world import World
from trainbridge.values.trees import Array


class Reducer:
    def __init__(
        self,
        roster: Roster,
        contexts: Sequence[mx.Context],
        shares: Sequence[Sequence[int]],
        world: World,
        copying: bool,
        lazy: Sequence[int],
    ) -> None:
        """Of the ``lazy`` parameters, the optimizer moves only the rows that a step has touched."""
        self._roster, self._contexts, self._world = roster, contexts, world
        self.shares = shares
        self._owners = {index: owner for owner, share in enumerate(shares) for index in share}
        # By replica, then by parameter. One that a replica's shards did not reach is absent.
        self.gradients: list[dict[int, Tensor]] = [{} for _ in contexts]
        # CPU contexts can read each other's memory, so they need no store unless it is asked for.
        self._store = kvstore.create("device") if copying and len(contexts) > 1 else None
        self.is_bucketed = self._store is not None or world.size > 1
        self.plan: list[list[int]] = []
        self.buffers: list[Array] = []
        self._sums: dict[int, Tensor] = {}
        self._on_host: dict[int, Array] = {}
        self._reached: Array = np.zeros(0)
        # Their gradients, from all the replicas. Reading the rows in a pass would be a wait.
        self.sparse: dict[int, list[Tensor]] = {index: [] for index in lazy}
        self.end_step()

    def covers(self, trained: Sequence[int]) -> bool:
        return not self.is_bucketed or self._sums.keys() >= set(trained)

    def lay_out(self, trained: Sequence[int]) -> None:
        """Buckets only ever grow, so that freezing and thawing in turn lays nothing out again."""
        self._spoilt |= bool(self._sent)
        with enqueueing:
            for index in set(trained) - self._sums.keys():
                owner = self._contexts[self._owners[index]]
                self._sums[index] = nd.zeros_like(weight_on(self._roster.parameters[index], owner))
                if self._store:
                    self._store.init(index, self._sums[index])
        kinds = {i: (x.size, np.result_type(x.dtype, "f4")) for i, x in self._sums.items()}
        self.plan, self.buffers = plan_buckets(kinds), []
        for bucket in self.plan if self._world.size > 1 else ():
            *starts, total = accumulate((kinds[index][0] for index in bucket), initial=0)
            self.buffers.append(np.zeros(total, kinds[bucket[0]][1]))
            for index, part in zip(bucket, np.split(self.buffers[-1], starts[1:]), strict=True):
                self._on_host[index] = part.reshape(self._sums[index].shape)

    def end_step(self) -> None:
        self._sent, self._spoilt, self.overlaps = 0, False, False
        for gradients in self.sparse.values():
            gradients.clear()
        self.sparse_rows: dict[int, Array] = {}

    def begin_pass(self, may_overlap: bool) -> None:
        self._spoilt |= bool(self._sent or self._world.sums_begun)
        agreed = self._world.size == 1 or self._world.has_agreed_on(self.buffers)
        self.overlaps = may_overlap and self.is_bucketed and agreed and not self._spoilt

    @property
    def is_spoilt(self) -> bool:
        return self._spoilt or (self._world.size > 1 and self._world.sums_begun != self._sent)

    @property
    def has_work(self) -> bool:
        return self.is_spoilt or self._sent < len(self.plan) or any(self.sparse.values())

    def reached(self) -> Array:
        self._reached = np.zeros(len(self._roster.parameters), np.int8)
        self._reached[[index for each in self.gradients for index in each]] = 1
        return self._reached

    def start_sum(self, bucket: int) -> None:
        """Any thread may call it, when no replica has more to add to the bucket."""
        with enqueueing:
            sums = {index: self._sum_apart(index) for index in self.plan[bucket]}
        if self._world.size > 1:
            for index, total in sums.items():
                self._on_host[index][...] = 0 if total is None else total.asnumpy()
            self._world.start_sum(bucket)
        self._sent = bucket + 1

    def start_sums(self) -> None:
        if self.is_spoilt:
            self._sent, self._spoilt = 0, False
        for bucket in range(self._sent, len(self.plan)):
            self.start_sum(bucket)

    def finish(self, reached: Array) -> None:
        self._reached = reached
        try:
            self.start_sums()
        finally:
            if self._world.size > 1:
                self._world.end_round()
        self.sparse_rows = {i: self._rows_touched(i) for i in self.sparse if reached[i]}

    def summed(self, owner: int) -> dict[int, Tensor]:
        """Return the sums of a replica's share. Frozen and unused parameters have none."""
        reached = [index for index in self.shares[owner] if self._reached[index]]
        context = self._contexts[owner]
        with enqueueing:
            if self._world.size > 1:
                dtypes = {index: self._sums[index].dtype for index in reached}
                return {i: on_context(self._on_host[i], context, dtypes[i]) for i in reached}
            if self.is_bucketed:
                return {index: self._sums[index] for index in reached}
            return {index: self._sum_in_place(index, owner) for index in reached}

    def _rows_touched(self, index: int) -> Array:
        found = [gradient.indices.asnumpy() for gradient in self.sparse[index]]
        rows = np.concatenate([np.zeros(0), *found])
        if self._world.size > 1:
            rows = np.concatenate(self._world.gather("a sparse gradient", rows))
        touched: Array = np.unique(rows).astype(np.int64)
        return touched

    def _sum_apart(self, index: int) -> Tensor | None:
        parts, total = [each.get(index) for each in self.gradients], self._sums[index]
        present = [part for part in parts if part is not None]
        if len(present) < 2 and (self._world.size > 1 or not present):
            return next(iter(present), None)
        if self._store is None:
            return nd.add_n(*present, out=total)
        # The store sizes its buffers by the first list that it is given.
        pairs = zip(parts, self._contexts, strict=True)
        parts = [nd.zeros(total.shape, at, total.dtype) if x is None else x for x, at in pairs]
        self._store.pushpull(index, parts, out=total)
        return total

    def _sum_in_place(self, index: int, owner: int) -> Tensor:
        # An operation runs on its first input's context, so the owner goes first.
        ordered = self.gradients[owner:] + self.gradients[:owner]
        first, *others = (each[index] for each in ordered if index in each)
        total = first.as_in_context(self._contexts[owner])
        for part in others:
            nd.elemwise_add(total, part, out=total)
        return total
