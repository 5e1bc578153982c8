"""Which worker reduces and updates which part of the parameters.

Every element has one owner, who passes its new value on. So replicas cannot drift, and optimizer
state is held once. The plan ignores which parameters are frozen, so that it never has to change.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

# Below this many elements, cutting a tensor up costs more calls than it saves in arithmetic.
_WORTH_CUTTING = 1 << 16


@dataclass(frozen=True)
class Piece:
    parameter: int
    rows: slice | None  # None for the whole tensor.


def plan_shares(
    shapes: Sequence[Sequence[int]], workers: int, can_cut: Callable[[int], bool]
) -> list[list[Piece]]:
    shares: list[list[Piece]] = [[] for _ in range(workers)]
    loads = [0] * workers
    for index in sorted(range(len(shapes)), key=lambda index: -math.prod(shapes[index])):
        size = math.prod(shapes[index])
        if size >= _WORTH_CUTTING and shapes[index][0] >= workers > 1 and can_cut(index):
            bounds = [shapes[index][0] * worker // workers for worker in range(workers + 1)]
            for worker, share in enumerate(shares):
                share.append(Piece(index, slice(bounds[worker], bounds[worker + 1])))
        elif size:
            lightest = loads.index(min(loads))
            shares[lightest].append(Piece(index, None))
            loads[lightest] += size
    return shares
