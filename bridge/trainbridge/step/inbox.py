"""Where a device's thread waits for the others."""

import ctypes
import os
from functools import cache
from queue import SimpleQueue
from typing import Any


class Inbox:
    """A queue for one reader, who may wait as OpenMP's threads do: spinning at first, then asleep.

    A core that has gone to sleep is slow to wake, and Python has no way to spin without the GIL.
    ``OMP_WAIT_POLICY=passive`` turns the spinning off.
    """

    def __init__(self, may_spin: bool) -> None:
        self._queue: SimpleQueue[Any] = SimpleQueue()
        self._calls = _lock_calls() if may_spin else None
        self._lock = ctypes.byref(ctypes.c_int()) if self._calls else None

    def put(self, message: object) -> None:
        self._queue.put(message)
        if self._calls:
            self._calls[1](self._lock)

    def get(self, is_soon: bool) -> Any:
        while is_soon and self._calls and self._queue.empty():
            self._calls[0](self._lock)  # Once we hold it, this waits until the next ``put``.
        return self._queue.get()


@cache
def _lock_calls() -> tuple[Any, Any] | None:
    """Of GNU's OpenMP, if an engine has loaded it. Its lock is an int that any thread may unset."""
    try:
        library = "libgomp.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY
        return ctypes.CDLL(*library).omp_set_lock, ctypes.PyDLL(*library).omp_unset_lock
    except (AttributeError, OSError):
        return None
