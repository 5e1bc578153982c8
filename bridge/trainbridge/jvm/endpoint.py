"""Python's end of the one interface to Java. It knows nothing of how requests travel."""

import inspect
import json
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from trainbridge.errors import describe, without_passwords
from trainbridge.jvm.services.arrays import Arrays
from trainbridge.jvm.services.blocks import Blocks
from trainbridge.jvm.services.hosts import Hosts
from trainbridge.jvm.services.listening import Listening
from trainbridge.jvm.services.registry import Registry, Reply
from trainbridge.jvm.services.runs import Runs
from trainbridge.jvm.services.trainers import Trainers
from trainbridge.ranks.world import is_known_to_all
from trainbridge.values.trees import Array

QUICK = "quick"  # The status of a success that took one core for a moment.
_warnings: deque[str] = deque(maxlen=100)


class _Operation(NamedTuple):
    method: Callable[..., Reply | None]
    takes_arrays: bool


class Endpoint:
    """Serves any number of Java threads at once. It takes over the process's warnings."""

    def __init__(self) -> None:
        self._held = Registry()
        self._operations = {
            name: _Operation(method, "arrays" in inspect.signature(method).parameters)
            for service in (Hosts, Arrays, Blocks, Runs, Trainers, Listening)
            for name, method in inspect.getmembers(service(self._held), inspect.ismethod)
            if not name.startswith("_")
        }
        warnings.showwarning = _keep_warning

    def serve(
        self, operation: str, header: str, buffers: Sequence[memoryview]
    ) -> tuple[str, str, list[Array]]:
        """Return a status, a header and arrays. An error is a reply like any other."""
        try:
            request = json.loads(header)
            arrays: list[Array] = [
                np.ndarray(shape, dtype, buffer)
                for buffer, (dtype, shape) in zip(buffers, request.pop("arrays"), strict=True)
            ]
            method, takes_arrays = self._operations[operation]
            if takes_arrays:
                request["arrays"] = arrays
            # Java may have stopped waiting for an earlier call, which is then still running.
            session = self._held.sessions.get(request.get("handle"))
            with session.turn if session else nullcontext():
                reply = method(**request) or {}
        except BaseException as error:
            return error_reply(error)
        if operation == "ping" or (not reply and not _warnings):  # Nobody reads a ping's reply.
            return "ok", '{"arrays": []}', []
        results = reply.get("arrays", [])
        reply["arrays"] = [(_type_name(array.dtype), array.shape) for array in results]
        return QUICK if reply.pop(QUICK, False) else "ok", _with_warnings(reply), results

    def abandon(self, handle: int) -> None:
        self._held.abandon(handle)

    def has_open_runs(self) -> bool:
        return bool(self._held.folders)

    @property
    def is_in_a_job(self) -> bool:
        return any(world.size > 1 for world in list(self._held.worlds.values()))

    def leave_job(self) -> None:
        """Wait for the other ranks, which may still be saving our shard of the optimizer state."""
        for world in list(self._held.worlds.values()):
            world.close()

    def close(self) -> None:
        for session in list(self._held.sessions.values()):
            session.close()


def error_reply(error: BaseException) -> tuple[str, str, list[Array]]:
    failure = {
        **describe(error),
        "known_to_all": is_known_to_all(error),
        "traceback": without_passwords("".join(traceback.format_exception(error))),
    }
    return "error", _with_warnings(failure), []


@cache
def _type_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy works it out anew each time, in Python.


def _keep_warning(message: object, category: type, *_: object, **__: object) -> None:
    _warnings.append(f"{category.__name__}: {message}")


def _with_warnings(reply: Reply) -> str:
    with suppress(IndexError):  # Another thread's reply has taken the last.
        while _warnings:
            reply.setdefault("warnings", []).append(_warnings.popleft())
    return json.dumps(reply)
