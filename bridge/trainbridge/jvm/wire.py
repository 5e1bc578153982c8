"""Messages on a socket. Java's ``Connection`` is the other end.

A frame is four little-endian uint32 (the mark, the lengths of the operation and of the header, and
the number of arrays), then for each array two int64 (its offset in the shared area or -1, and its
length), then the operation, the header, and the bytes of the arrays that are not in the area.
"""

import socket
import struct
from collections.abc import Sequence
from io import BufferedReader
from typing import NamedTuple

import numpy as np

from trainbridge.values.trees import Array

MARK = 0x31524254  # "TBR1"
MOST_TEXT_BYTES = 64 << 20
MOST_ARRAYS = 1 << 16
MOST_ARRAY_BYTES = (1 << 31) - 1
_ONE_WRITE_BYTES = 1 << 16
_START, _PLACE = struct.Struct("<4I"), struct.Struct("<2q")


class MalformedError(Exception):
    """Nothing more can be read from the connection, since its frames can no longer be found."""


class Request(NamedTuple):
    operation: str
    header: str
    buffers: list[memoryview]


def receive(stream: BufferedReader, area: memoryview) -> Request:
    mark, operation_bytes, header_bytes, count = _START.unpack(_read(stream, _START.size))
    _require(mark == MARK, "it does not begin with the mark of this protocol")
    text_bytes = operation_bytes + header_bytes
    _require(text_bytes <= MOST_TEXT_BYTES, f"its header is over {MOST_TEXT_BYTES} bytes")
    _require(count <= MOST_ARRAYS, f"it has over {MOST_ARRAYS} arrays")
    places = list(_PLACE.iter_unpack(_read(stream, count * _PLACE.size)))
    for offset, size in places:
        _require(0 <= size <= MOST_ARRAY_BYTES, f"an array claims {size} bytes")
        _require(offset == -1 or 0 <= offset <= len(area) - size, "an array is outside the area")
    text = _read(stream, text_bytes)
    buffers = [_read_array(stream, size) if at < 0 else area[at : at + size] for at, size in places]
    operation, header = text[:operation_bytes], text[operation_bytes:]
    return Request(operation.decode(errors="replace"), header.decode(errors="replace"), buffers)


def send(connection: socket.socket, status: str, header: str, arrays: Sequence[Array]) -> None:
    """A reply's arrays never go through the area, since they may be views of it."""
    operation, text = status.encode(), header.encode()
    places = b"".join(_PLACE.pack(-1, array.nbytes) for array in arrays)
    frame = _START.pack(MARK, len(operation), len(text), len(arrays)) + places + operation + text
    if sum(array.nbytes for array in arrays) <= _ONE_WRITE_BYTES:  # Each write wakes Java.
        connection.sendall(b"".join([frame, *(array.tobytes() for array in arrays)]))
        return
    connection.sendall(frame)
    for array in arrays:
        connection.sendall(array.ravel().view(np.uint8).data)


def _read(stream: BufferedReader, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    return data


def _read_array(stream: BufferedReader, size: int) -> memoryview:
    buffer = np.empty(size, np.uint8).data
    if stream.readinto(buffer) < size:
        raise EOFError
    return buffer


def _require(sound: bool, fault: str) -> None:
    if not sound:
        raise MalformedError(fault)
