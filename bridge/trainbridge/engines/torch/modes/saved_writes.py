"""Saving a tensor's memory just before an operation writes it, so that it can be put back."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from torch import Tensor

from trainbridge.engines.torch import compat
from trainbridge.engines.torch.modes.memory import memory_of


class SavedWrites:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._held = set(map(memory_of, tensors)) - {0}
        self._saved: dict[int, tuple[Any, Any]] = {}

    def before(self, op: Any, args: Sequence[Any], kwargs: Any) -> None:
        for position, name in _written_by(op):
            given = args[position] if position < len(args) else (kwargs or {}).get(name)
            for x in compat.tree_leaves(given):
                at = memory_of(x) if isinstance(x, Tensor) else 0
                if at in self._held and at not in self._saved:
                    self._saved[at] = x.untyped_storage(), x.untyped_storage().clone()

    def was_written(self, x: Tensor) -> bool:
        return memory_of(x) in self._saved

    def restore(self) -> None:
        for storage, before in self._saved.values():
            if storage.nbytes() != before.nbytes():  # An observer sizes its buffers on first use.
                storage.resize_(before.nbytes())
            storage.copy_(before)


@cache
def _written_by(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(compat.schema_of(op)[1])
    return [(i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write]
