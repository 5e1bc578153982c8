"""Holding Ctrl-C and SIGTERM back until a run has been saved."""

import signal
import threading
from types import FrameType
from typing import Any


class Interrupts:
    """A second signal is not held back. Only the main thread can receive any."""

    def __init__(self) -> None:
        self.pending: int | None = None
        self._previous: dict[int, Any] = {}

    def hold(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # None is a handler that Python did not install, and so could not put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)

    def release(self) -> None:
        """Put the handlers back, and let a signal that came meanwhile take its course."""
        while self._previous:
            signal.signal(*self._previous.popitem())
        pending, self.pending = self.pending, None
        if pending is not None:
            signal.raise_signal(pending)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        impatient, self.pending = self.pending is not None, number
        if impatient:
            self.release()
