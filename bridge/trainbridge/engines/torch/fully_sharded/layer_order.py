"""Each sharded layer is a collective, so all the ranks must run the same ones, in one order."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from trainbridge.engines.torch import compat
from trainbridge.engines.torch.fully_sharded.wrapping import sharded_layers
from trainbridge.errors import TrainBridgeError
from trainbridge.ranks.world import known_to_all


@contextmanager
def requiring_one_order(model: nn.Module) -> Iterator[None]:
    """Hold it around an audit's runs, which differ in their rows and draws as the ranks will."""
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
        raise known_to_all(
            TrainBridgeError(
                "Which of the sharded layers run depends on chance or on the rows, so the ranks "
                "would gather different layers at once. Set any layerdrop to 0, or run every layer "
                "and select from the results."
            )
        )
