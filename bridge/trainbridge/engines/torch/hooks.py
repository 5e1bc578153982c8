"""The user's hooks on parameters. They must see the whole batch's gradient, and see it once."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter

import torch
from torch import Tensor

from trainbridge.engines.torch.reducer import cut
from trainbridge.engines.torch.share import Share

_before, _after = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")


def any_on(parameters: Sequence[Tensor]) -> bool:
    return any(map(_before, parameters)) or any(map(_after, parameters))


@contextmanager
def suspended(parameters: Iterable[Tensor]) -> Iterator[None]:
    # Autograd holds the tables themselves, so they are emptied and not replaced.
    tables = [(t, dict(t)) for p in parameters for t in (_before(p), _after(p)) if t]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            added = dict(table)
            table.clear()
            table.update(hooks | added)


def give_all(parameters: Sequence[Tensor], shares: Sequence[Share], scale: float) -> None:
    """Put the shares' sums together, and leave them on the parameters."""
    whole: dict[int, Tensor] = {}
    for share in shares:
        for piece, part in zip(share.pieces, share.gradients, strict=True):
            if part is not None:
                if piece.parameter not in whole:
                    whole[piece.parameter] = torch.empty_like(parameters[piece.parameter])
                cut(whole[piece.parameter], piece).copy_(part).mul_(scale)
    for index, parameter in enumerate(parameters):
        parameter.grad = None
        if index in whole:
            _give(parameter, whole[index])


def _give(parameter: Tensor, gradient: Tensor) -> None:
    """Leave a gradient on its parameter as autograd would, hooks and all."""
    for hook in list((_before(parameter) or {}).values()):
        changed = hook(gradient)
        gradient = gradient if changed is None else changed
    parameter.grad = gradient
    for hook in list((_after(parameter) or {}).values()):
        hook(parameter)
