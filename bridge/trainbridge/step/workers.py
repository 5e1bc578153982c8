"""One long-lived thread per device. Work that is handed out is always joined."""

import ctypes
import gc
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from trainbridge.devices.names import Device
from trainbridge.errors import (
    DeviceError,
    TrainBridgeError,
    UnsplittableError,
    WorkerError,
    is_fatal_to_card,
    is_out_of_memory,
)
from trainbridge.ranks.world import is_known_to_all
from trainbridge.step.threads import DeviceThread

Result = TypeVar("Result")
_LONGEST_WAIT = 0.1
_GRACE = 2.0  # Seconds for a healthy task to end in, once we will not wait for ever.


class AbandonedError(Exception):
    """A task could not go on, because another had failed. That one's error is what counts."""


def insisting(interrupt: BaseException) -> BaseException:
    """Mark an interrupt that is the user's second, and so must not wait for a stuck task."""
    vars(interrupt)["_insists"] = True
    return interrupt


def never_free(held: object) -> None:
    """PyTorch aborts the process on freeing a lost card's tensor that two streams have used."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))
    gc.freeze()  # Garbage from earlier trainers may hold such tensors too.


class _Round(Generic[Result]):
    """A task for each of some threads. The caller is woken once, by the last to end."""

    def __init__(self, tasks: Sequence[Callable[[], Result]]) -> None:
        self._tasks = tasks
        self.results: list[Any] = [None] * len(tasks)
        self.errors: dict[int, BaseException] = {}
        self.has_lost_a_card = False
        self._running = set(range(len(tasks)))
        self._ended: SimpleQueue[None] = SimpleQueue()

    def carry_out(self, index: int) -> None:
        if index not in self._running:  # Handed out twice, around an interrupt.
            return
        try:
            self.results[index] = self._tasks[index]()
        except BaseException as error:
            self.errors[index] = error
            self.has_lost_a_card |= is_fatal_to_card(error)
        self._running.remove(index)
        if not self._running:
            self._ended.put(None)

    def hand_out_and_join(self, inboxes: Sequence["_Inbox"], seconds: float | None = None) -> bool:
        """Tell whether all have ended. The other cards may wait for a lost one for ever."""
        for index in range(len(self._tasks)):
            inboxes[index].put((self, index))
        while self._running:
            try:
                # A signal that comes just before a wait does not end it, so no wait is long.
                self._ended.get(timeout=seconds or _LONGEST_WAIT)
            except Empty:
                if seconds is not None:
                    return False
                seconds = _GRACE if self.has_lost_a_card else None
        return True


_Inbox = SimpleQueue[tuple[_Round[Any], int] | None]


class Workers:
    """The device threads of one trainer. ``run`` is for one caller at a time."""

    def __init__(self, devices: Sequence[Device], keeps_threads: bool = False) -> None:
        self._devices = devices
        self._is_stuck = False
        self._fault: str | None = None
        self._inboxes: list[_Inbox] = [SimpleQueue() for _ in devices]
        self._serving: set[int] = set()
        self._threads = [
            DeviceThread(partial(_serve, inbox, self._serving), f"trainbridge-{d}", keeps_threads)
            for d, inbox in zip(devices, self._inboxes, strict=True)
        ]

    def run(
        self,
        tasks: Sequence[Callable[[], Result]],
        context: Callable[[int], str] | None = None,
        first: int = 0,
    ) -> list[Result]:
        """Run a task on each thread from the ``first``. Return or raise only when all have ended.

        ``context(i)`` describes what task ``i`` was working on, for its error message.
        """
        self.require_usable()
        work, inboxes = _Round(tasks), self._inboxes[first:]
        try:
            self._is_stuck = not work.hand_out_and_join(inboxes)
        except BaseException as interrupt:
            self._finish_after(interrupt, work, inboxes)
            raise
        if work.errors:
            index, cause = min(sorted(work.errors.items()), key=lambda pair: _relevance(pair[1]))
            if is_known_to_all(cause):
                raise cause
            for error in work.errors.values() if is_out_of_memory(cause) else ():
                traceback.clear_frames(error.__traceback__)  # Their variables hold the activations.
            # A healthy card's thread can hear of another's fault, as in PyTorch's pinned allocator.
            heard = [i for i, error in sorted(work.errors.items()) if is_fatal_to_card(error)]
            place = " or ".join(str(self._devices[first + i]) for i in heard or [index])
            place += f" ({context(index)})" if context else ""
            failure = _failure_on(place, cause)
            if work.has_lost_a_card:
                self._lose_card(failure)
            raise failure from cause
        return work.results

    def run_on(self, index: int, task: Callable[[], Result]) -> Result:
        """From a device's thread, only that same device may be named."""
        return task() if self.includes_this_thread() else self.run([task], first=index)[0]

    @contextmanager
    def watching_cards(self) -> Iterator[None]:
        """A card runs behind, so the caller's own thread may be the first to hear it is lost."""
        try:
            yield
        except RuntimeError as cause:
            if isinstance(cause, TrainBridgeError) or not is_fatal_to_card(cause):
                raise
            cards = dict.fromkeys(str(device) for device in self._devices if device.is_gpu)
            failure = _failure_on(" or ".join(cards), cause)
            self._lose_card(failure)
            raise failure from cause

    def require_usable(self) -> None:
        """After a card is lost, any wait for the others might never end."""
        if self._fault:
            raise DeviceError(self._fault)
        if self._is_stuck:
            raise DeviceError(
                "This trainer was interrupted twice, and left a device in the middle of its work. "
                "Make a new model and trainer, and load a checkpoint."
            )

    def includes_this_thread(self) -> bool:
        return threading.get_ident() in self._serving

    def close(self) -> None:
        for inbox in self._inboxes:
            inbox.put(None)
        # The garbage collector may call this on any thread, ours included.
        if not (self._is_stuck or self.includes_this_thread()):
            for thread in self._threads:
                thread.join()

    def _lose_card(self, failure: Exception) -> None:
        self._fault = str(failure)
        never_free(failure)  # Its frames hold the trainer and the tensors of the pass.

    def _finish_after(
        self, interrupt: BaseException, work: _Round[Any], inboxes: Sequence[_Inbox]
    ) -> None:
        """Ctrl-C must not leave an update half applied, or a worker in the caller's arrays."""
        self._is_stuck = True
        try:
            if not hasattr(interrupt, "_insists"):
                work.hand_out_and_join(inboxes)
        finally:
            self._is_stuck = not work.hand_out_and_join(inboxes, _GRACE)


def _serve(inbox: _Inbox, serving: set[int]) -> None:
    serving.add(threading.get_ident())
    while (order := inbox.get()) is not None:
        order[0].carry_out(order[1])
        del order  # An idle thread must not keep a batch, or its trainer, alive.
    serving.remove(threading.get_ident())


def _relevance(error: BaseException) -> int:
    """One fault brings others after it. The lowest is the one to report."""
    return 0 if is_fatal_to_card(error) else 2 if isinstance(error, AbandonedError) else 1


def _failure_on(place: str, cause: BaseException) -> Exception:
    if isinstance(cause, UnsplittableError):
        return UnsplittableError(*cause.args)
    if isinstance(cause, TrainBridgeError):
        return type(cause)(f"On {place}: {cause}")
    if is_out_of_memory(cause):
        return DeviceError(
            f"On {place}: the device is out of memory. A pass needs less with smaller batches, "
            f"and the optimizer's state with more devices. {cause}"
        )
    if is_fatal_to_card(cause):
        return DeviceError(
            f"On {place}: a kernel's check failed, most often for an index past the end of an "
            "embedding. CUDA cannot use the card again in this process. Start it anew, and run the "
            f"batch on a CPU device to find the value. {cause}"
        )
    return WorkerError(f"On {place}: {type(cause).__name__}: {cause}")
