"""Python's own threads, for work that keeps state on its thread."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


class Threads:
    """No task waits for another. There are as many threads as there have been tasks at once."""

    def __init__(self) -> None:
        self._idle: list[ThreadPoolExecutor] = []

    def run(self, task: Callable[[], Result]) -> Result:
        try:
            thread = self._idle.pop()  # The last one used, whose state is there already.
        except IndexError:
            thread = ThreadPoolExecutor(1, thread_name_prefix="trainbridge-device")
        try:
            return thread.submit(task).result()
        finally:
            self._idle.append(thread)
