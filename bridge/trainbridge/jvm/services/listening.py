"""The average, the logs and the trace of one of Java's trainers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from trainbridge.jvm.listeners import JavaListeners
from trainbridge.jvm.services.registry import Service
from trainbridge.storage import snapshot


class Listening(Service):
    """All of it runs on one thread, since a profiler must stop on the one that started it."""

    def open_listeners(
        self, handle: int, new_handle: int, engine: str, settings: dict[str, Any]
    ) -> None:
        made = self._held.off_java(partial(JavaListeners, engine, settings))
        self._held.add(self._held.listeners, new_handle, made)

    def listen(self, handle: int, listeners: int) -> None:
        self._tell(handle, listeners, lambda _: None)

    def note_step(self, handle: int, listeners: int) -> None:
        if stepped := self._held.sessions[handle].last_step:
            self._tell(handle, listeners, lambda told: told.note_step(stepped.result()))

    def note_epoch(self, handle: int, listeners: int, results: dict[str, float]) -> None:
        self._tell(handle, listeners, lambda told: told.note_epoch(dict(sorted(results.items()))))

    def lend_average(self, handle: int, listeners: int, lent: bool) -> None:
        action = JavaListeners.lend_average if lent else JavaListeners.take_average_back
        self._tell(handle, listeners, action)

    def restore_listeners(self, handle: int, listeners: int, path: str, resumes: bool) -> None:
        contents = self._held.sessions[handle].read(Path(path))
        self._tell(
            handle,
            listeners,
            lambda told: told.restore(snapshot.state_in(contents, "java_listeners"), resumes),
        )

    def close_listeners(self, handle: int, has_failed: bool) -> None:
        self._held.off_java(partial(self._held.listeners.pop(handle).close, has_failed))

    def _tell(self, handle: int, listeners: int, news: Callable[[JavaListeners], None]) -> None:
        session, told = self._held.sessions[handle], self._held.listeners[listeners]

        def tell() -> None:
            session.be_heard_by(told)
            news(told)

        self._held.off_java(tell)
