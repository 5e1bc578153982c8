"""Reduce-scatter and all-gather over Gloo, whose own copy their whole input and send twice as much.

A card's tensors go through the host.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor


class ReduceScatter:
    """It adds in the order of the ranks, so a sum does not depend on which of them owns it."""

    def __init__(self, group: Any, flat: Tensor, shard: Tensor, tag: int) -> None:
        self._group, self._shard, self._tag = group, shard, tag
        self._stream = torch.cuda.current_stream(flat.device) if flat.is_cuda else None
        self._parts = flat.cpu().chunk(group.size())
        self._total = torch.empty_like(shard, device="cpu") if flat.is_cuda else shard
        self._first, *_ = others = _others(group)
        self._arriving = group.recv([self._total], self._first, tag)
        self._leaving = [group.send([self._parts[rank]], rank, tag) for rank in others]

    def wait(self) -> None:
        group, total = self._group, self._total
        self._arriving.wait()
        # The other parts come one by one, since all at once would take the bucket's memory again.
        spare = torch.empty_like(total) if group.size() > 2 else total
        for rank, own in enumerate(self._parts):
            if rank == group.rank():
                total.add_(own)
            elif rank != self._first:
                group.recv([spare], rank, self._tag).wait()
                total.add_(spare)
        for work in self._leaving:
            work.wait()
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            self._shard.copy_(total)


def all_gather(group: Any, flats: Sequence[Tensor]) -> None:
    on_host = [flat.cpu() for flat in flats]
    fill_in(group, on_host)
    for flat, gathered in zip(flats, on_host, strict=True):
        flat.copy_(gathered)


def fill_in(group: Any, tensors: Sequence[Tensor]) -> None:
    """Give each every rank's own part of it. That takes one hop, where Gloo's ring takes N - 1."""
    work: list[Any] = []
    own, others = group.rank(), _others(group)
    for tag, tensor in enumerate(tensors):
        parts = tensor.chunk(group.size())
        work += (group.recv([parts[rank]], rank, tag) for rank in others)
        work += (group.send([parts[own]], rank, tag) for rank in others)
    for each in work:
        each.wait()


def _others(group: Any) -> list[int]:
    return [rank for rank in range(group.size()) if rank != group.rank()]
