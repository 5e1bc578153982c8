"""Combining a small tensor of every replica of every rank, in the middle of a pass."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainbridge.engines.contract.program import Peers
from trainbridge.engines.torch.device.streams import Stream, together
from trainbridge.ranks.world import World

# From tensors or arrays, stacked, to one of their shape. Its results can be reduced again.
Reduce = Callable[[Any], Any]
_NO_NUMBERS = np.zeros(0)


def add_up(stacked: Any) -> Any:
    return stacked.sum(0)


def combined(peers: Peers, topic: str, doubles: Tensor, reduce: Reduce = add_up) -> Tensor:
    """Cards copy to and from the first, in their streams, so the host waits for none."""

    def combine(parts: list[tuple[Tensor, Stream]]) -> list[Tensor]:
        if not peers.world.has_nccl and all(stream is None for _, stream in parts):
            return [_on_host(peers.world, topic, [x for x, _ in parts], reduce)] * len(parts)
        with together([stream for _, stream in parts]):
            own = reduce(torch.stack([x.to(parts[0][0].device) for x, _ in parts]))
            whole = own if peers.world.size == 1 else _of_ranks(peers.world, topic, own, reduce)
            answers = [whole.to(x.device) for x, _ in parts]
        for answer, (_, stream) in zip(answers, parts, strict=True):
            if stream is not None:
                answer.record_stream(stream)
        return answers

    stream = torch.cuda.current_stream(doubles.device) if doubles.is_cuda else None
    is_local = stream is None and peers.world.size == 1
    return peers.gather(topic, (doubles, stream), combine, on_any_thread=is_local)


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
