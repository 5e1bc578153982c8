"""What surrounds a trainer: its ranks, its folder, its events, and a search."""

import threading
from pathlib import Path
from typing import Any

from trainbridge import engines
from trainbridge.fitting.tensorboard import EventFile
from trainbridge.jvm.search import JavaSearch
from trainbridge.jvm.services.registry import Registry, Reply, Service
from trainbridge.storage import checkpoints
from trainbridge.storage.folder import RunFolder
from trainbridge.values.settings import positive
from trainbridge.values.trees import Array


class Runs(Service):
    def __init__(self, registry: Registry) -> None:
        super().__init__(registry)
        self._opening = threading.Lock()
        self._searches: list[JavaSearch] = []  # With those that Java has cancelled.

    def join(self, new_handle: int, timeout: float) -> Reply:
        seconds = positive("The rank timeout", timeout)
        world = self._held.off_java(lambda: engines.join_world(seconds))
        self._held.add(self._held.worlds, new_handle, world)
        return {"rank": world.rank, "size": world.size}

    def from_first(self, handle: int, value: int) -> Reply:
        return {"value": self._held.worlds[handle].exchange("a pass", value)[0]}

    def saved_position(self, handle: int, path: str) -> Reply:
        return {"position": checkpoints.read_position(Path(path), self._held.worlds[handle])}

    def open_folder(self, handle: int, new_handle: int, path: str) -> Reply:
        with self._opening:  # So that one which Java has given up is free again first.
            folder = RunFolder(Path(path), self._held.worlds[handle])
            self._held.add(self._held.folders, new_handle, folder)
        return {"latest": folder.latest and str(folder.latest)}

    def keep_earlier(self, handle: int, new_best: bool) -> Reply:
        return {"kept": str(self._held.folders[handle].keep_earlier(with_a_new_best=new_best))}

    def open_events(self, new_handle: int, path: str, run: str | None, steps: int) -> Reply:
        file = EventFile(path, run, steps)
        self._held.add(self._held.events, new_handle, file)
        return {"run": file.run}

    def add_event(self, handle: int, step: int, scalars: dict[str, float]) -> None:
        self._held.events[handle].add(step, scalars)

    def search(
        self,
        new_handle: int,
        space: Any,
        options: dict[str, Any],
        java: list[str],
        arrays: list[Array],
    ) -> Reply:
        for earlier in list(self._searches):  # It may hold this one's storage.
            earlier.wait_if_cancelled()
        self._searches.append(search := JavaSearch(java, arrays[0].tobytes()))
        self._held.add(self._held.searches, new_handle, search)
        try:
            return {"folder": str(search.run(space, options))}
        finally:
            self._searches.remove(search)
            self._held.release(new_handle)
