"""A device's thread, which may be one that an earlier trainer has left."""

import os
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

_IDLE_NAME = "idle-trainbridge"
_idle: deque[tuple[threading.Thread, SimpleQueue["DeviceThread"]]] = deque()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # Threads do not survive a fork.


class DeviceThread:
    """Runs ``work`` at once. A thread that is ``kept`` then waits for another trainer's."""

    def __init__(self, work: Callable[[], None], name: str, kept: bool) -> None:
        self._work, self._kept, self._ended = work, kept, threading.Event()
        self._thread, self._jobs = (_take_idle() if kept else None) or _start()
        self._thread.name = name
        self._jobs.put(self)

    def join(self) -> None:
        if not self._kept:
            self._thread.join()
        elif self._thread.is_alive():
            self._ended.wait()

    def carry_out(self) -> bool:
        """On the thread. Tell whether it is to wait for more."""
        self._work()
        if self._kept:
            self._thread.name = _IDLE_NAME
            _idle.append((self._thread, self._jobs))
        self._ended.set()
        return self._kept


def _take_idle() -> tuple[threading.Thread, SimpleQueue[DeviceThread]] | None:
    try:
        return _idle.pop()
    except IndexError:
        return None


def _start() -> tuple[threading.Thread, SimpleQueue[DeviceThread]]:
    jobs: SimpleQueue[DeviceThread] = SimpleQueue()

    def serve() -> None:
        while jobs.get().carry_out():
            pass

    # A daemon, so that a trainer nobody closed cannot keep the process alive. Its finalizer still
    # waits for the work in hand before the interpreter goes.
    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    return thread, jobs
