"""MXNet's own asynchronous engine, which runs what our threads enqueue."""

import ctypes
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import mxnet as mx
from mxnet.base import _LIB, check_call

from trainbridge.engines.contract.operations import Tensor
from trainbridge.values.trees import Array

Node = dict[str, Any]  # As in a symbol's JSON, where a node comes after its inputs.

# MXNet lets one thread at a time push work. Enqueue under this lock, and wait outside it.
enqueueing = threading.RLock()


def handle_of(operator: str) -> int | None:
    handle = ctypes.c_void_p()
    check_call(_LIB.NNGetOpHandle(operator.encode(), ctypes.byref(handle)))
    return handle.value


def wait_for(arrays: Iterable[Tensor]) -> None:
    """Wait for these arrays alone: waitall() could raise another worker's error here."""
    for array in arrays:
        array.wait_to_read()


def drain(arrays: Iterable[Tensor]) -> None:
    """Take a reported failure off the other arrays that carry it, or the next step would see it."""
    for array in arrays:
        with suppress(mx.MXNetError):
            array.wait_to_read()


def host_copy(array: Array, context: mx.Context) -> Tensor:
    """Copy a contiguous array. nd.array would first wait for all the work queued on cpu(0)."""
    fresh = mx.nd.empty(array.shape, context, array.dtype)
    address = ctypes.c_void_p()
    check_call(_LIB.MXNDArrayGetData(fresh.handle, ctypes.byref(address)))
    ctypes.memmove(address, array.ctypes.data, array.nbytes)
    return fresh


class _Context(ctypes.Structure):
    _fields_ = (("device_type", ctypes.c_int), ("device_id", ctypes.c_int))


def limit_compute_threads(context: mx.Context, threads: int) -> None:
    """Narrow the OpenMP width of the engine thread behind a CPU context, by running on it.

    It must never widen: the oneDNN kernels that it has cached have buffers for so many threads.
    """

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)  # type: ignore[untyped-decorator]
    def on_engine_thread(_run_context: int, _argument: int) -> None:
        if hasattr(_LIB, "omp_get_max_threads"):
            _LIB.MXSetNumOMPThreads(min(threads, _LIB.omp_get_max_threads()))

    place = _Context(context.device_typeid, context.device_id)
    with enqueueing:
        done = mx.nd.zeros(1, context)
        writes = (ctypes.c_void_p * 1)(done.handle)
        check_call(
            _LIB.MXEnginePushSyncND(
                on_engine_thread, None, None, ctypes.byref(place), None, 0, writes, 1, None, 0, None
            )
        )
    done.wait_to_read()
