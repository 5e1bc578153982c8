"""One long-lived thread per device. Work that is handed out is always joined."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from trainbridge.devices import Device
from trainbridge.errors import TrainBridgeError, WorkerError

Result = TypeVar("Result")
_Job = tuple[Future[Any], Callable[[], Any]]


class Workers:
    """The device threads of one trainer. ``run`` is for one caller at a time."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = devices
        self._inboxes: list[SimpleQueue[_Job | None]] = [SimpleQueue() for _ in devices]
        # Daemons, so that a trainer nobody closed cannot keep the process alive. Its finalizer
        # still joins them before the interpreter goes.
        self._threads = [
            threading.Thread(target=_serve, args=(inbox,), name=f"trainbridge-{d}", daemon=True)
            for d, inbox in zip(devices, self._inboxes, strict=True)
        ]
        for thread in self._threads:
            thread.start()

    def run(
        self, tasks: Sequence[Callable[[], Result]], context: Callable[[int], str] | None = None
    ) -> list[Result]:
        """Run ``tasks[i]`` on device ``i``'s thread. Return or raise only when all have ended.

        ``context(i)`` describes what task ``i`` was working on, for its error message.
        """
        futures: list[Future[Result]] = [Future() for _ in tasks]
        try:
            self._hand_out_and_join(futures, tasks)
        except BaseException:
            # Ctrl-C must not leave an update half applied, or a worker in the caller's arrays.
            self._hand_out_and_join(futures, tasks)
            raise
        for index, future in enumerate(futures):
            if (cause := future.exception()) is not None:
                place = f"{self._devices[index]}" + (f" ({context(index)})" if context else "")
                raise _failure_on(place, cause) from cause
        return [future.result() for future in futures]

    def run_on_first(self, task: Callable[[], Result]) -> Result:
        return self.run([task])[0]

    def includes_this_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def close(self) -> None:
        for inbox in self._inboxes:
            inbox.put(None)
        # The garbage collector may call this on any thread, ours included.
        if not self.includes_this_thread():
            for thread in self._threads:
                thread.join()

    def _hand_out_and_join(
        self, futures: list[Future[Result]], tasks: Sequence[Callable[[], Result]]
    ) -> None:
        for inbox, job in zip(self._inboxes, zip(futures, tasks, strict=True), strict=False):
            inbox.put(job)
        _join(futures)


def _join(futures: Sequence[Future[Any]]) -> None:
    for future in futures:
        future.exception()


def _serve(inbox: SimpleQueue[_Job | None]) -> None:
    while (job := inbox.get()) is not None:
        _carry_out(*job)
        del job  # An idle thread must not keep a batch, or its trainer, alive.


def _carry_out(future: Future[Result], task: Callable[[], Result]) -> None:
    if future.done():  # Handed out twice, around an interrupt.
        return
    try:
        future.set_result(task())
    except BaseException as error:
        future.set_exception(error)


def _failure_on(place: str, cause: BaseException) -> Exception:
    if isinstance(cause, TrainBridgeError):
        return type(cause)(f"On {place}: {cause}")
    return WorkerError(f"On {place}: {type(cause).__name__}: {cause}")
