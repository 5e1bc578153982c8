"""What Java holds handles to, and the thread on which engines work for it."""

import gc
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from typing import Any, TypeVar

from trainbridge import engines
from trainbridge.devices.names import resolve
from trainbridge.engines.contract.engine import Engine
from trainbridge.fitting.tensorboard import EventFile
from trainbridge.java_graphs.executor import DeviceExecutor
from trainbridge.java_graphs.python_block import PythonBlock
from trainbridge.java_graphs.residents import Residents
from trainbridge.jvm.listeners import JavaListeners
from trainbridge.jvm.search import JavaSearch
from trainbridge.jvm.session import Session
from trainbridge.ranks.world import World
from trainbridge.storage.folder import RunFolder

Reply = dict[str, Any]
Thing = TypeVar("Thing")


class Registry:
    """Java chooses each handle, so it can give up what it has asked for and has not waited for."""

    def __init__(self) -> None:
        self.sessions: dict[int, Session] = {}
        self.blocks: dict[int, PythonBlock] = {}
        self.worlds: dict[int, World] = {}
        self.folders: dict[int, RunFolder] = {}
        self.events: dict[int, EventFile] = {}
        self.listeners: dict[int, JavaListeners] = {}
        self.searches: dict[int, JavaSearch] = {}
        self.residents = Residents()
        self._executors: dict[str, DeviceExecutor] = {}
        self._unwanted: set[int] = set()
        self._lock = threading.Lock()
        self._host = ThreadPoolExecutor(1, thread_name_prefix="trainbridge-host")

    def add(self, table: dict[int, Thing], handle: int, thing: Thing) -> None:
        with self._lock:
            table[handle] = thing
            is_unwanted = handle in self._unwanted
            self._unwanted.discard(handle)
        if is_unwanted:
            self.release(handle)

    def release(self, handle: int) -> None:
        """Close what a handle holds. What it does not hold yet is closed as it is added."""
        tables: list[dict[int, Any]] = [self.sessions, self.blocks, self.worlds]
        tables += self.folders, self.events, self.listeners, self.searches
        with self._lock:
            found = [table.pop(handle) for table in tables if handle in table]
            if not found:
                self._unwanted.add(handle)
        for thing in found:
            if isinstance(thing, PythonBlock):  # It holds only memory.
                for executor in list(self._executors.values()):
                    executor.forget_block(handle)
            else:
                with thing.turn if isinstance(thing, Session) else nullcontext():
                    thing.close()

    def abandon(self, handle: int) -> None:
        """Release a handle, without waiting for a step that may be stuck."""
        slow = self.sessions, self.worlds, self.events, self.listeners
        if any(handle in table for table in slow):
            threading.Thread(target=self.release, args=[handle], daemon=True).start()
        else:
            self.release(handle)  # At once, since Java's next request may be for that folder.

    def executor(self, place: str) -> DeviceExecutor:
        """A place is an engine and a device, such as "PyTorch gpu:0"."""
        if place not in self._executors:
            self._executors.setdefault(place, self.off_java(lambda: self._new_executor(place)))
        return self._executors[place]

    def off_java(self, task: Callable[[], Thing]) -> Thing:
        """Java's threads lose their Python state between calls, so models are made on ours."""
        return self._host.submit(task).result()

    def _new_executor(self, place: str) -> DeviceExecutor:
        name, device = place.split()
        engine = loaded(name)
        (checked,) = resolve([device], engine.visible_gpus)
        return DeviceExecutor(engine, checked, self.blocks, self.residents)


class Service:
    def __init__(self, registry: Registry) -> None:
        self._held = registry


def loaded(name: str) -> Engine:
    engine = engines.by_name(name)
    _freeze_modules()
    return engine


@cache
def _freeze_modules() -> None:
    """JPype follows each of Java's collections with a full one here, which can pass these by.

    Only once, before there is any trainer: what is frozen is never freed.
    """
    gc.freeze()
