"""Combining a small tensor of every replica of every rank, in the middle of a pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from trainbridge.engines.contract.program import Peers
from trainbridge.engines.torch.device.streams import Stream, together
from trainbridge.ranks.world import World

# From tensors or arrays, stacked, to one of their shape. Its results can be reduced again.
Reduce = Callable[[Any], Any]
Rows = Sequence[Any]  # Vectors of one length. A number stands for a vector that is full of it.
Result = TypeVar("Result")
_NO_NUMBERS = np.zeros(0)


class Pooling(NamedTuple):
    """Two ways to the same result."""

    pair: Callable[[Rows, Rows], Rows]
    stacked: Reduce


def add_up(stacked: Any) -> Any:
    return stacked.sum(0)


def combined(peers: Peers, topic: str, doubles: Tensor, reduce: Reduce = add_up) -> Tensor:
    """Cards copy to and from the first, in their streams, so the host waits for none."""
    stream = _stream_of(doubles)
    is_local = stream is None and peers.world.size == 1
    combine = functools.partial(_answers, peers.world, topic, reduce)
    return peers.gather(topic, (doubles, stream), combine, on_any_thread=is_local)


def pooled(
    peers: Peers | None, topic: str, own: Rows, pooling: Pooling, finish: Callable[..., Result]
) -> Result:
    """Combine the rows of a table, and return what ``finish`` makes of them.

    CPU devices of one process need no table, and ``finish`` runs once while the others still wait.
    """
    stream = _stream_of(own[-1])
    if peers is None:
        return finish(*own)
    is_local = stream is None and peers.world.size == 1

    def combine(parts: list[tuple[Any, Stream]]) -> list[Any]:
        rows, streams = zip(*parts, strict=True)
        if is_local and streams.count(None) == len(parts):
            return [finish(*functools.reduce(pooling.pair, rows))] * len(parts)
        tables = [(_table(x) if stream is None else x, stream) for x, stream in parts]
        return _answers(peers.world, topic, pooling.stacked, tables)

    whole = peers.gather(topic, (own if stream is None else _table(own), stream), combine, is_local)
    return finish(*whole.to(own[-1].dtype)) if isinstance(whole, Tensor) else whole


def _stream_of(x: Tensor) -> Stream:
    return torch.cuda.current_stream(x.device) if x.is_cuda else None


def _table(rows: Rows) -> Tensor:
    filled = functools.partial(torch.full_like, rows[-1], dtype=torch.float64)
    return torch.stack([x.double() if isinstance(x, Tensor) else filled(x) for x in rows])


def _answers(
    world: World, topic: str, reduce: Reduce, parts: list[tuple[Tensor, Stream]]
) -> list[Tensor]:
    if not world.has_nccl and all(stream is None for _, stream in parts):
        return [_on_host(world, topic, [x for x, _ in parts], reduce)] * len(parts)
    with together([stream for _, stream in parts]):
        own = reduce(torch.stack([x.to(parts[0][0].device) for x, _ in parts]))
        whole = own if world.size == 1 else _of_ranks(world, topic, own, reduce)
        answers = [whole.to(x.device) for x, _ in parts]
    for answer, (_, stream) in zip(answers, parts, strict=True):
        if stream is not None:
            answer.record_stream(stream)
    return answers


def _on_host(world: World, topic: str, parts: list[Tensor], reduce: Reduce) -> Tensor:
    """For so few numbers NumPy is several times as fast."""
    with np.errstate(all="ignore"):
        own = reduce(np.array([x.numpy(force=True) for x in parts]))
        if world.size > 1:
            own = reduce(np.reshape(world.share_numbers(topic, own.ravel()), (-1, *own.shape)))
    return torch.from_numpy(own)


def _of_ranks(world: World, topic: str, own: Tensor, reduce: Reduce) -> Tensor:
    # NCCL needs every rank, and cannot tell of one that has no rows or has failed. Gloo says first.
    if world.has_nccl and len(world.share_numbers(topic, _NO_NUMBERS)) == world.size:
        stacked = own.expand(world.size, *own.shape).to("cuda").contiguous()
        world.all_gather([stacked.view(-1)])
    else:
        each = np.stack(world.share_numbers(topic, own.numpy(force=True).ravel()))
        stacked = torch.from_numpy(each).view(-1, *own.shape)
    whole: Tensor = reduce(stacked.to(own.device))
    return whole
