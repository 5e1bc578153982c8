"""Telling that two runs have the same operations, and that backward is only their derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainbridge.engines.torch.modes.memory import memory_of

_DETACH = torch.ops.aten.detach.default


class Route:
    def __init__(self) -> None:
        self.mark: int | None = 0
        self._detached: set[int] = set()  # By their memory, which must be free to go.

    def give_up(self) -> None:
        self.mark = None

    def note(self, op: Any, args: Sequence[Any]) -> None:
        if self.mark is None:
            return
        # Autograd detaches what it saves too, but forward never uses that.
        if op is _DETACH:
            self._detached.update(memory_of(x) for x in args if x.requires_grad)
        elif not torch.is_grad_enabled() or any(map(self._is_detached, args)):
            self.give_up()  # A function with its own backward records nothing.
        else:
            self.mark = hash((self.mark, op, *(x for x in args if type(x) in (bool, float))))

    def _is_detached(self, x: Any) -> bool:
        if isinstance(x, (list, tuple)):
            return any(map(self._is_detached, x))
        return isinstance(x, Tensor) and not x.requires_grad and memory_of(x) in self._detached
