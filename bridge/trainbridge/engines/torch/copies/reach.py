"""Everything that a pass could read in Python, since a graph freezes it however it was reached."""

import gc
import weakref
from collections.abc import Hashable, Iterable
from types import BuiltinFunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from trainbridge.audit.object_graph import ObjectGraph, extend, is_the_users, outside

_MOST_HOLDERS = 20_000  # More are data, and would cost each step more than a graph gains.
_GLOBAL_HOOKS = [
    table
    for name, table in vars(nn.modules.module).items()
    if name.startswith("_global_") and name.endswith("_hooks")
]


def whole_reach(model: ObjectGraph, callables: Iterable[object]) -> ObjectGraph | None:
    """Find what ``outside`` does, the user's classes and modules whole, and what hangs on tensors.

    Return None if something could still change unseen.
    """
    found, opened = outside(model, [*callables, *_GLOBAL_HOOKS]), dict[int, Any]()
    while _can_be_watched(model, found):
        kinds = set(map(type, (*model.holders, *found.holders)))
        met = *kinds, *model.skipped, *found.skipped, *model.tensors, *found.tensors
        if not (new := {id(x): x for x in met if id(x) not in opened}):
            return found
        opened |= new
        extend(found, [x for value in new.values() for x in _open(value, found)])
    return None


def _can_be_watched(*graphs: ObjectGraph) -> bool:
    if sum(len(each.holders) for each in graphs) > _MOST_HOLDERS:
        return False
    if any(each.long_lists or each.arrays or each.iterators for each in graphs):
        return False
    return not any(_may_change_unseen(x) for each in graphs for x in each.skipped)


def _open(value: Any, found: ObjectGraph) -> Iterable[Any]:
    if isinstance(value, (type, ModuleType)) and is_the_users(value):
        names = vars(value)
        # A class shows only a view of its dict.
        found.holders += [names] if isinstance(names, dict) else gc.get_referents(names)
        held = (x for name, x in names.items() if name[:2] != "__" or name == "__call__")
        return [*getattr(value, "__bases__", ()), *map(_function_in, held)]
    if isinstance(value, Tensor):
        return [vars(value)]
    if isinstance(value, weakref.ref):
        return [value()]
    return [value.__self__] if isinstance(value, BuiltinFunctionType) else []


def _function_in(member: Any) -> Any:
    if isinstance(member, (staticmethod, classmethod)):
        return member.__func__
    return member.fget if isinstance(member, property) else member


def _may_change_unseen(value: Any) -> bool:
    """What a call would show, the screening sees."""
    if isinstance(value, (type, ModuleType)):
        return False
    return hasattr(value, "__dict__") or not isinstance(value, Hashable)
