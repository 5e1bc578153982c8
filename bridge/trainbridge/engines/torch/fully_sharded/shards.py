"""Between sharded tensors and the whole arrays of a checkpoint, with no collective.

A thread on each rank serves its shards, so that rank 0 can save alone, a shard at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from trainbridge.engines.torch.device.streams import DeviceStreams
from trainbridge.engines.torch.ops.operations import host_tensor, to_numpy, to_source
from trainbridge.ranks.world import World
from trainbridge.values.sources import Source, source_of
from trainbridge.values.trees import Array

Name = Sequence[str]  # A weight's, and then any key in its optimizer's state.


def local(x: Any) -> Tensor:
    """View this rank's shard."""
    with torch.no_grad():
        own: Tensor = x.to_local()
    return own.detach()


class Shards:
    def __init__(
        self, world: World, streams: DeviceStreams, find: Callable[[Name], Tensor]
    ) -> None:
        self._world, self._streams, self._find = world, streams, find
        world.serve(self._answer)

    def source(self, name: Name, x: Tensor) -> Source:
        if not isinstance(x, DTensor):
            return to_source(x)[0]

        def blocks(elements: int) -> Iterator[Array]:
            parts = self._parts(name, x)
            for part in [torch.cat(list(parts), axis)] if (axis := _axis_of(x)) else parts:
                yield from source_of([part], to_numpy).blocks(elements)

        return Source(tuple(x.shape), to_numpy(torch.empty(0, dtype=x.dtype)).dtype, blocks)

    def own_part(self, whole: Array, like: Any) -> Tensor:
        """Return a tensor that is sharded as another is."""
        sharded = torch.empty_like(like, requires_grad=False)
        local(sharded).copy_(host_tensor(whole.reshape(like.shape)[self.own_place(like)]))
        return sharded

    def own_place(self, x: Tensor) -> tuple[slice, ...]:
        if not isinstance(x, DTensor):
            return ()
        sizes, rank = self._sizes(x), self._world.rank
        return *[slice(None)] * _axis_of(x), slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))

    def _parts(self, name: Name, x: Any) -> Iterator[Tensor]:
        for rank, size in enumerate(self._sizes(x)):
            shape = [size if axis == _axis_of(x) else n for axis, n in enumerate(x.shape)]
            if rank == self._world.rank:
                yield local(x).cpu()
            elif 0 not in shape:
                yield torch.from_numpy(self._world.ask(rank, name)).view(x.dtype).view(shape)

    def _sizes(self, x: Any) -> list[int]:
        """As ``torch.chunk`` cuts, so the last ranks may have less, or nothing."""
        length, ranks = x.shape[_axis_of(x)], self._world.size
        most = -(-length // ranks)
        return [min(most, max(length - rank * most, 0)) for rank in range(ranks)]

    def _answer(self, name: Name) -> Array:
        self._streams.wait_until_done()
        return local(self._find(name)).cpu().contiguous().view(-1).view(torch.uint8).numpy()


def _axis_of(x: Any) -> int:
    return int(x.placements[0].dim)
