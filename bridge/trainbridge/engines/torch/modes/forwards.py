"""Giving some layers of one replica another ``forward``, for the length of a pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn


@contextmanager
def with_forward(layers: Sequence[nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    """``forward`` takes the layer first."""
    for layer in layers:
        vars(layer)["forward"] = partial(forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
