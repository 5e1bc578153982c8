"""Collectives between the device threads of one process."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

from trainbridge.errors import UnsplittableError
from trainbridge.ranks.world import World
from trainbridge.step.inbox import Inbox
from trainbridge.step.workers import AbandonedError

Value = TypeVar("Value")
Result = TypeVar("Result")
_COMBINE = object()  # Tells the first replica that all have arrived.


class _Left(NamedTuple):
    failed: bool


class LocalCollective:
    """The replicas that take part in one pass or step. Nobody waits for an idle one."""

    def __init__(self, size: int, world: World, has_own_cores: bool) -> None:
        self.size = size
        self.world = world
        self.launches = _Launches(size)
        self.seconds_in_batch_norm = 0.0  # The first replica's.
        self._lock = threading.Lock()
        self._arrivals = 0
        self._topics = [""] * size
        self._values: list[Any] = [None] * size
        self._errors: dict[int, BaseException] = {}  # Of gathers. The model may catch them.
        self._inboxes = [Inbox(has_own_cores and size > 1) for _ in range(size)]

    def run(self, index: int, task: Callable[["LocalPeer"], Result]) -> Result:
        """Run a replica's task. However it ends, those who would wait for it hear of that."""
        failed = True
        try:
            result = task(LocalPeer(self, index))
            if index in self._errors:
                raise self._errors[index]
            failed = False
            return result
        finally:
            self._errors.pop(index, None)
            self._tell_others(index, [_Left(failed)] * self.size)
            self.launches.pause()

    def gather(self, index: int, topic: str, value: Any, combine: Any, on_any_thread: bool) -> Any:
        """Once it has failed on a replica, so does every later one, and that replica's task."""
        if self.size == 1:
            return combine([value])[0]
        if index in self._errors:
            raise self._errors[index]
        try:
            self.launches.pause()
            return self._exchange(index, topic, value, combine, on_any_thread)
        except BaseException as error:
            self._errors[index] = error
            self.launches.resume(1)
            raise

    def _exchange(
        self, index: int, topic: str, value: Any, combine: Any, on_any_thread: bool
    ) -> Any:
        """The last to arrive combines if it may, so that only the others have to be woken."""
        with self._lock:
            self._topics[index], self._values[index] = topic, value
            self._arrivals += 1
            is_last = self._arrivals == self.size
        if is_last and index and not on_any_thread:
            self._inboxes[0].put(_COMBINE)
            is_last = False
        if not is_last:
            heard = self._inboxes[index].get(is_soon=on_any_thread)
            if isinstance(heard, _Left):
                raise AbandonedError if heard.failed else _out_of_step(topic, "its end")
            if heard is not _COMBINE:
                return heard
        first_topic, *others = dict.fromkeys(self._topics)
        if others:
            raise _out_of_step(first_topic, others[0])
        answers = combine(self._values)
        self._arrivals, self._values = 0, [None] * self.size
        self.launches.resume(self.size)
        self._tell_others(index, answers)
        return answers[index]

    def _tell_others(self, index: int, messages: Sequence[object]) -> None:
        """Under the lock, so that nobody hears of a replica's end before its own answer."""
        with self._lock:
            for other, inbox in enumerate(self._inboxes):
                if other != index:
                    inbox.put(messages[other])


class LocalPeer:
    """One replica's side of ``Peers``."""

    def __init__(self, collective: LocalCollective, index: int) -> None:
        self._collective = collective
        self._index = index
        self.world = collective.world

    def gather(
        self,
        topic: str,
        value: Value,
        combine: Callable[[list[Value]], Sequence[Result]],
        on_any_thread: bool = False,
    ) -> Result:
        began = perf_counter()
        answer: Result = self._collective.gather(self._index, topic, value, combine, on_any_thread)
        if not self._index and "BatchNorm" in topic:
            self._collective.seconds_in_batch_norm += perf_counter() - began
        return answer

    def bucket_ready(self, bucket: int, start_reduction: Callable[[int], None]) -> None:
        self._collective.launches.wait_at(bucket, start_reduction)


class _Launches:
    """Starts each bucket's reduction at a moment when no replica runs.

    NCCL can deadlock if another thread allocates on one of its cards while it launches.
    """

    def __init__(self, size: int) -> None:
        self._size = self._running = size
        self._lock = threading.Lock()
        self._filled = Counter[int]()
        self._ready: list[tuple[Callable[[int], None], int]] = []
        self._waiting: list[SimpleQueue[None]] = []

    def wait_at(self, bucket: int, start_reduction: Callable[[int], None]) -> None:
        release: SimpleQueue[None] = SimpleQueue()
        with self._lock:
            self._filled[bucket] += 1
            if self._filled[bucket] == self._size:
                self._ready.append((start_reduction, bucket))
            self._waiting.append(release)
        self.pause()
        release.get()

    def pause(self) -> None:
        """The last replica to stop, at a bucket, a gather or its end, launches for all."""
        with self._lock:
            self._running -= 1
            if self._running > 0:
                return
            ready, waiting, self._ready, self._waiting = self._ready, self._waiting, [], []
            self._running += len(waiting)
            try:
                for start_reduction, bucket in ready:
                    start_reduction(bucket)
            finally:
                for release in waiting:
                    release.put(None)

    def resume(self, replicas: int) -> None:
        with self._lock:
            self._running += replicas


def _out_of_step(ours: str, theirs: str) -> UnsplittableError:
    return UnsplittableError(
        f"the shards took different paths: one came to {ours}, and another to {theirs}"
    )
