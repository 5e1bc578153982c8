"""Serving a JVM that started this process.

Each line of standard input names a socket to connect to: by its path, or by its port and two
secrets. Java's ``Listener`` is the other end. Or it names a handle that Java gives up, which
needs no answer and so no waiting. The input's end means that the JVM has gone.
"""

import faulthandler
import hmac
import itertools
import json
import mmap
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from trainbridge.devices.allocator import keep_freed_memory
from trainbridge.devices.cores import available_cores
from trainbridge.errors import TrainBridgeError
from trainbridge.jvm import wire
from trainbridge.jvm.endpoint import QUICK, Endpoint, error_reply

_GREETING_SECONDS = 300
_AWAKE_SECONDS = 500e-6
_CAN_STAY_AWAKE = hasattr(socket, "MSG_DONTWAIT") and len(available_cores()) > 1
_replies = itertools.count()


def serve_parent() -> NoReturn:
    keep_freed_memory()
    faulthandler.enable(all_threads=False)  # So that Java can say where a crash happened.
    endpoint = Endpoint()
    _leave_ctrl_c_to_the_jvm()
    signal.signal(
        signal.SIGTERM, lambda *_: endpoint.has_open_runs() or os._exit(128 + signal.SIGTERM)
    )
    requests = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for line in requests:
        if line.startswith(b"abandon "):
            endpoint.abandon(int(line.split()[1]))
        elif (connection := answer(os.fsdecode(line.rstrip(b"\n")))) is not None:
            threading.Thread(target=converse, args=(connection, endpoint), daemon=True).start()
    with suppress(OSError):
        sys.stdout.flush()
    try:
        endpoint.leave_job()
    finally:
        os._exit(0)  # At once, since an engine may be busy and nobody waits for its answer.


def _leave_ctrl_c_to_the_jvm() -> None:
    """It may still need us to save its run."""
    if hasattr(os, "setsid"):
        with suppress(OSError):
            os.setsid()
    else:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def answer(invitation: str) -> socket.socket | None:
    """Return the connection, or None if the JVM has died or has stopped waiting."""
    if invitation.startswith("port "):
        port, ours, theirs = invitation.split()[1:]
        return _connect_by_port(int(port), bytes.fromhex(ours), bytes.fromhex(theirs))
    return _connect_by_path(Path(invitation))


def _connect_by_path(path: Path) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(str(path))
    except (ConnectionError, FileNotFoundError):
        connection.close()
        return None
    finally:
        with suppress(OSError):  # Java does this too, but may be killed first.
            if path.is_socket():
                path.unlink()
                path.parent.rmdir()
    return connection


def _connect_by_port(port: int, ours: bytes, theirs: bytes) -> socket.socket | None:
    """Any local user may have taken over a port that Java has given up, so Java shows a secret."""
    connection = socket.socket()
    with suppress(ConnectionError, TimeoutError):
        connection.settimeout(_GREETING_SECONDS)
        connection.connect(("127.0.0.1", port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connection.sendall(ours)
        shown = b""
        while len(shown) < len(theirs) and (more := connection.recv(len(theirs) - len(shown))):
            shown += more
        if hmac.compare_digest(shown, theirs):
            connection.settimeout(None)
            return connection
    connection.close()
    return None


def converse(connection: socket.socket, endpoint: Endpoint) -> None:
    area, number = _Area(), 0
    with connection, connection.makefile("rb") as stream, suppress(EOFError, OSError):
        try:
            while True:
                operation, header, buffers = wire.receive(stream, area.memory)
                if operation == "area":
                    wire.send(connection, "ok", json.dumps(area.grow(header)), [])
                else:
                    reply = endpoint.serve(operation, header, buffers)
                    wire.send(connection, *reply)
                    earlier, number = number, next(_replies)
                    # If another thread has replied in between, it will need the GIL again.
                    if reply[0] == QUICK and number == earlier + 1:
                        _stay_awake(connection)
        except (wire.MalformedError, MemoryError) as error:
            remedy = "Send less at a time, with the jar of this version."
            refusal = f"A message from Java was refused: {error}. {remedy}"
            wire.send(connection, *error_reply(TrainBridgeError(refusal)))
        finally:
            area.close()


def _stay_awake(connection: socket.socket) -> None:
    """Watch for the next request for a moment. To wake a core takes longer than a small graph."""
    deadline = time.perf_counter() + _AWAKE_SECONDS
    while _CAN_STAY_AWAKE and time.perf_counter() < deadline:
        with suppress(BlockingIOError):
            connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            return


class _Area:
    """Shared memory that has no name, so it needs no /dev/shm and cannot be left behind."""

    def __init__(self) -> None:
        self.memory = memoryview(b"")
        self._descriptor: int | None = None

    def grow(self, size: str) -> str | None:
        """Return the path by which Java can map a new area, or None if there can be none."""
        if not size.isdecimal() or not 0 < int(size) <= wire.MOST_ARRAY_BYTES:
            raise wire.MalformedError(f"it asks for an area of {size[:20]!r} bytes")
        self.close()
        try:
            self._descriptor = os.memfd_create("trainbridge")
            os.fchmod(self._descriptor, 0o600)
            # Reserved now, since running out at the first write would be a bus error.
            os.posix_fallocate(self._descriptor, 0, int(size))
            self.memory = memoryview(mmap.mmap(self._descriptor, int(size)))
        except (AttributeError, OSError):
            self.close()
            return None
        return f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self.memory, self._descriptor = memoryview(b""), None
