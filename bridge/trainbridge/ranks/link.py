"""A trainer's own process groups in torch.distributed. Both engines use them."""

import atexit
import os
import time
import uuid
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from trainbridge.ranks import point_to_point
from trainbridge.ranks.server import Server
from trainbridge.ranks.world import Waitable
from trainbridge.values.launch import launch
from trainbridge.values.trees import Array

_LEAST_FRAME, _CHEAP_FRAME, _MOST_FRAME = 256, 1 << 15, 1 << 20
_LENGTH_BYTES = 8
_POLL_SECONDS = 0.01
# PyTorch 2.13 gave these new names.
_reduce_scatter = getattr(distributed, "reduce_scatter_single", distributed.reduce_scatter_tensor)
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)


class TorchLink:
    def __init__(self, seconds: float) -> None:
        self._timeout = timedelta(seconds=seconds)
        if not distributed.is_initialized():
            own, rank, size = _meet(self._timeout)
            distributed.init_process_group(
                "gloo", store=own, rank=rank, world_size=size, timeout=self._timeout
            )
            atexit.register(
                lambda: distributed.is_initialized() and distributed.destroy_process_group()
            )
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        # Groups of our own have our timeout, and never meet the program's collectives.
        self._gloo = distributed.new_group(backend="gloo", timeout=self._timeout)
        # Reductions begin during backward, so they cannot share an order with the messages.
        self._gradients = distributed.new_group(backend="gloo", timeout=self._timeout)
        self._nccl: Any = None
        self._server: Server | None = None
        self._frame = _LEAST_FRAME

    def use_nccl(self) -> None:
        if distributed.is_nccl_available():
            self._nccl = distributed.new_group(backend="nccl", timeout=self._timeout)

    def gather(self, message: bytes) -> list[bytes]:
        framed = len(message).to_bytes(_LENGTH_BYTES, "little") + message
        parts = self._gather(framed, self._frame)
        ends = [_LENGTH_BYTES + int.from_bytes(part[:_LENGTH_BYTES], "little") for part in parts]
        if max(ends) > self._frame:
            parts = self._gather(framed, max(ends))
        # One step's message is as long as the last one's, and so takes one round.
        least = self._frame if self._frame <= _CHEAP_FRAME else _LEAST_FRAME
        self._frame = max(least, *ends) if max(ends) <= _MOST_FRAME else _LEAST_FRAME
        return [part[_LENGTH_BYTES:end] for part, end in zip(parts, ends, strict=True)]

    def broadcast(self, array: Array) -> None:
        if array.size:
            distributed.broadcast(torch.from_numpy(array.reshape(-1).view(np.uint8)), 0, self._gloo)

    # With NCCL, only the current stream waits for a collective.

    def start_all_reduce(self, flat: Any) -> Waitable:
        tensor = torch.from_numpy(flat) if isinstance(flat, np.ndarray) else flat
        group = self._nccl if self._takes(tensor) else self._gradients
        work: Waitable = distributed.all_reduce(tensor, group=group, async_op=True)
        return work

    def start_reduce_scatter(self, flat: Tensor, shard: Tensor, tag: int) -> Waitable:
        if not self._takes(flat):
            return point_to_point.ReduceScatter(self._gradients, flat, shard, tag)
        _reduce_scatter(shard, flat, group=self._nccl)
        return _Launched()

    def all_gather(self, flats: Sequence[Tensor]) -> None:
        if flats and not self._takes(flats[0]):
            point_to_point.all_gather(self._gradients, flats)
            return
        for flat in flats:
            _all_gather(flat, flat.chunk(self.size)[self.rank], group=self._nccl)

    def serve(self, answer: Callable[[Any], Array]) -> None:
        """Every rank must call it."""
        if self._server is None:
            group = distributed.new_group(backend="gloo", timeout=self._timeout)
            self._server = Server(group, self._timeout.total_seconds(), answer)
            atexit.register(self.close, False)
        self._server.answer = answer

    def ask(self, rank: int, question: Any) -> Array:
        if self._server is None:
            raise RuntimeError("The trainer is closed.")
        return self._server.ask(rank, question)

    def abort_nccl(self) -> None:
        nccl, self._nccl = self._nccl, None
        if nccl is not None:
            distributed.distributed_c10d._abort_process_group(nccl)

    def close(self, has_lost_a_rank: bool) -> None:
        """The other groups go first, so that a rank which waits in one learns that we have left."""
        atexit.unregister(self.close)
        if has_lost_a_rank:
            self.abort_nccl()
        _destroy(self._nccl, self._gradients, self._gloo)
        self._nccl = self._gradients = self._gloo = None
        server, self._server = self._server, None
        if server is not None:
            server.close(has_lost_a_rank)
            _destroy(server.group)

    def _takes(self, tensor: Tensor) -> bool:
        return tensor.is_cuda and self._nccl is not None

    def _gather(self, data: bytes, length: int) -> list[bytes]:
        frames = torch.empty(self.size, length, dtype=torch.uint8)
        frames.numpy()[self.rank] = np.frombuffer(data[:length].ljust(length), np.uint8)
        point_to_point.fill_in(self._gloo, [frames])
        return [frame.tobytes() for frame in frames.numpy()]


class _Launched:
    def wait(self) -> None:
        pass


def _destroy(*groups: Any) -> None:
    for group in groups:
        if group is not None and distributed.is_initialized():
            distributed.destroy_process_group(group)


def _meet(timeout: timedelta) -> tuple[PrefixStore, int, int]:
    found = launch()
    assert found is not None
    rank, size = found.rank, found.size
    try:
        store, _, _ = next(rendezvous("env://", rank, size, timeout=timeout))
    except distributed.DistNetworkError:
        if rank > 0:
            raise
        # The port is taken: the process that started this one, a Ray Train worker say, hosts it.
        store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timeout)
    ours = PrefixStore("trainbridge", store)
    prefix = _follow(ours, rank) if rank else _lead(ours, size, timeout.total_seconds())
    return PrefixStore(prefix, ours), rank, size


def _lead(store: PrefixStore, size: int, seconds: float) -> str:
    """Give every rank a new prefix, since a store can outlive a restart, with its addresses.

    No count of restarts would do: each of torchrun's agents has its own. A greeting may be a dead
    rank's, so it is answered, and read again until a live one has taken the answer.
    """
    prefix, deadline = uuid.uuid4().hex, time.monotonic() + seconds
    waiting = list(range(1, size))
    while waiting := [rank for rank in waiting if not store.check([f"{prefix}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"The ranks {waiting} have not come.")
        for rank in waiting:
            if store.check([f"greeting/{rank}"]):
                store.set(f"answer/{store.get(f'greeting/{rank}').decode()}", prefix)
        time.sleep(_POLL_SECONDS)
    return prefix


def _follow(store: PrefixStore, rank: int) -> str:
    greeting = uuid.uuid4().hex
    store.set(f"greeting/{rank}", greeting)
    prefix: str = store.get(f"answer/{greeting}").decode()
    store.set(f"{prefix}/joined/{rank}", "")
    return prefix
