"""Collectives of host arrays, over the replicas of all the ranks."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

from trainbridge.engines.contract.program import Peers
from trainbridge.values.trees import Array

Value = TypeVar("Value")
Result = TypeVar("Result")


def all_sum(peers: Peers, topic: str, array: Array) -> Array:
    def add_up(arrays: list[Array]) -> list[Array]:
        ranks, _ = peers.world.across(topic, [sum(arrays[1:], arrays[0])])
        return [sum((part for (part,) in ranks[1:]), ranks[0][0])] * len(arrays)

    return peers.gather(topic, array, add_up)


class YieldingPeers:
    """For a replica that holds a lock, which the others need while it waits for them."""

    def __init__(self, peers: Peers, unlocked: Callable[[], AbstractContextManager[None]]) -> None:
        self._peers, self._unlocked = peers, unlocked
        self.world = peers.world

    def gather(
        self,
        topic: str,
        value: Value,
        combine: Callable[[list[Value]], Sequence[Result]],
        on_any_thread: bool = False,
    ) -> Result:
        with self._unlocked():
            return self._peers.gather(topic, value, combine, on_any_thread)

    def bucket_ready(self, bucket: int, start_reduction: Callable[[int], None]) -> None:
        with self._unlocked():
            self._peers.bucket_ready(bucket, start_reduction)
