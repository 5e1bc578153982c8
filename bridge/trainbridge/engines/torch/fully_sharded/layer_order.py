"""Each sharded layer is a collective, so all the ranks must run the same ones, in one order."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from trainbridge.engines.torch import compat
from trainbridge.engines.torch.fully_sharded.wrapping import sharded_layers
from trainbridge.errors import TrainBridgeError
from trainbridge.ranks.world import World, known_to_all

_SELECT = "run every layer, and select from the results with torch.where."


def keep_in_step(root: nn.Module, world: World) -> ExitStack:
    """Until the result is closed, the ranks tell each other which layer they will gather next."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def meet(number: int, *_: Any) -> None:
        if compat.is_in_backward():  # A checkpoint runs its layer again.
            return
        with compat.without_dispatch_modes(), compat.without_function_modes():
            if len(set(world.exchange("a sharded layer", number))) > 1:
                raise _other_layers()

    hooks = ExitStack()
    for number, layer in enumerate(sharded_layers(root) if world.size > 1 else ()):
        if layer is root:  # At its end, one rank may have a layer left.
            hook = root.register_forward_hook(partial(meet, number))
        else:
            hook = layer.register_forward_pre_hook(partial(meet, number), prepend=True)
        hooks.callback(hook.remove)
    return hooks


def require_one_backward(layers: Sequence[Any], starts: Sequence[Any], world: World) -> None:
    """Backward gathers the layers that it reaches, and reduces the weights that it reaches."""
    if world.size == 1:
        return
    starts = [x for x in starts if getattr(x, "requires_grad", False)]
    with compat.without_dispatch_modes(), compat.without_function_modes():
        ranks = world.exchange("the end of forward", _reach(layers, starts) if starts else None)
    if len(set(ranks)) == 1:
        return
    if None in ranks:
        message = (
            "On some ranks the loss reaches no weight, and sharded weights need a backward pass on "
            "all. Return the outputs times zero there, and not a constant."
        )
    else:
        message = (
            "The loss reaches other sharded weights on one rank than on another, so they would "
            f"reduce different gradients at once. Set any layerdrop to 0, or {_SELECT}"
        )
    raise known_to_all(TrainBridgeError(message))


@contextmanager
def requiring_one_order(model: nn.Module) -> Iterator[None]:
    """Hold it around an audit's runs, to refuse at once what the ranks would meet later on."""
    running: list[nn.Module] = []
    orders: set[tuple[nn.Module, ...]] = set()

    def note(layer: nn.Module, _: Any) -> None:
        if not compat.is_in_backward():  # A checkpoint runs its layer again.
            running.append(layer)

    with ExitStack() as stack:
        for hook in (
            model.register_forward_pre_hook(lambda *_: running.clear()),
            *(layer.register_forward_pre_hook(note) for layer in sharded_layers(model)),
            model.register_forward_hook(lambda *_: orders.add(tuple(running))),
        ):
            stack.callback(hook.remove)
        yield
    if len(orders) > 1:
        raise _other_layers()


def _other_layers() -> Exception:
    return known_to_all(
        TrainBridgeError(
            "Which of the sharded layers run depends on chance or on the rows, so the ranks would "
            f"gather different layers at once. Set any layerdrop to 0, or {_SELECT}"
        )
    )


def _reach(layers: Sequence[Any], starts: Sequence[Any]) -> int:
    """Return a checksum of the layers' calls and the weights that are in a graph."""
    parts = (part for layer in layers for part in compat.parts_in_graphs(layer))
    numbers = {id(part): number for number, part in enumerate(parts)}
    pending = [*{x.grad_fn for x in starts} - {None}]
    seen, reached = {None, *pending}, []
    while pending:
        node = pending.pop()
        if (number := numbers.get(id(compat.part_at(node)))) is not None:
            reached.append(number)
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
    return zlib.crc32(repr(sorted(reached)).encode())
