"""Finding all the state that a model holds, and all that its code refers to."""

import argparse
import copyreg
import logging
import random
import sys
import sysconfig
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from io import IOBase
from itertools import chain
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

ATOMS = (bool, int, float, complex, str, bytes, type(None), Enum)
_COLLECTIONS = (list, set, deque)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_NOT_STATE = (logging.Logger, threading.Thread, *ATOMS)
# Most of what a layer holds has just one of these types, and needs no other question.
_PLAIN_ATOMS, _PLAIN_TABLES = frozenset(ATOMS), frozenset((dict, OrderedDict, set))
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
)
# Its own state on a layer, which no run may take back.
_FULLY_SHARD = "torch.distributed.fsdp._fully_shard", "torch.distributed._composable"
_MOST_OUTSIDE = 10_000  # A larger collection outside the model is data, and no setting.
MISSING = object()


@dataclass(frozen=True, eq=False)
class Variable:
    """A global, a variable in a closure, or an object's slot, as a holder of one value."""

    place: Any
    name: str

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.place, dict):
            yield self.place.get(self.name, MISSING)
        elif isinstance(self.place, CellType):
            yield contents_of_cell(self.place)
        else:
            yield getattr(self.place, self.name, MISSING)

    def assign(self, value: Any) -> None:
        if isinstance(self.place, dict):
            self.place[self.name] = value
        else:
            name = "cell_contents" if isinstance(self.place, CellType) else self.name
            (type if isinstance(self.place, type) else object).__setattr__(self.place, name, value)


_OWN_CONTENTS = (dict, Variable, *_COLLECTIONS)


@dataclass
class ObjectGraph:
    holders: list[Any] = field(default_factory=list)  # Collections, objects and variables.
    tensors: list[Any] = field(default_factory=list)
    arrays: list[Any] = field(default_factory=list)
    generators: list[Any] = field(default_factory=list)
    iterators: list[Any] = field(default_factory=list)
    long_lists: list[Any] = field(default_factory=list)  # They are not entered.
    code: list[Any] = field(default_factory=list)  # Functions and hooks, which are not entered.
    followed: set[CodeType] = field(default_factory=set)  # Code whose variables are holders.
    skipped: list[Any] = field(default_factory=list)  # Classes, modules, and all else not entered.
    seen: dict[int, Any] = field(default_factory=dict)


def inside(*roots: object, besides: dict[int, Any] | None = None) -> ObjectGraph:
    """Find what a copy of a model copies, without entering the objects that have these ids."""
    return _walk(ObjectGraph(seen=dict(besides or {})), list(roots), lambda _: True)


def outside(model: ObjectGraph, callables: Iterable[object]) -> ObjectGraph:
    """Find what the user's own code, and no library's, reads through closures and globals."""
    code = model.code + _methods_in(model.holders)
    return _follow(ObjectGraph(seen=dict(model.seen)), list(callables), code, _is_a_setting)


def extend(found: ObjectGraph, values: Iterable[object]) -> None:
    """Add to what ``outside`` has found."""
    _follow(found, list(values), [], _is_a_setting)


def is_the_users_code(code: CodeType) -> bool:
    return not code.co_filename.startswith((*_LIBRARIES, "<frozen"))


def is_led_back_to(model: ObjectGraph, around: ObjectGraph) -> bool:
    """Tell whether a model's code names the model itself, which a copy's code would use too.

    What is ``around`` it has the loss's variables too, and mostly spares a second walk.
    """
    return _holds_part_of(model, around) and _holds_part_of(model, outside(model, ()))


def _holds_part_of(model: ObjectGraph, around: ObjectGraph) -> bool:
    own, found = set(map(id, (*model.holders, *model.tensors))), around.holders
    # A copy gets closures of its own.
    shared = (h for h in found if not (isinstance(h, Variable) and isinstance(h.place, CellType)))
    places = (contents(holder) for holder in shared)
    return any(id(x) in own for at in places for x in (at.values() if isinstance(at, dict) else at))


def is_layer(value: object) -> bool:
    """Tell a PyTorch module or a Gluon block."""
    return "_forward_hooks" in getattr(value, "__dict__", ())


def contents(holder: Any) -> Any:
    return holder if isinstance(holder, _OWN_CONTENTS) else vars(holder)


def contents_of_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Not yet assigned.
        return MISSING


def _follow(
    found: ObjectGraph, pending: list[Any], code: list[Any], enters: Callable[[Any], bool]
) -> ObjectGraph:
    entered = set()
    while pending or code:
        for each in code:
            if id(each) not in entered:
                entered.add(id(each))
                pending += _used_by(each, found)
        known = len(found.holders)
        _walk(found, pending, enters)
        code, found.code = found.code + _methods_in(found.holders[known:]), []
    return found


def _walk(found: ObjectGraph, pending: list[Any], enters: Callable[[Any], bool]) -> ObjectGraph:
    while pending:
        value = pending.pop()
        if type(value) in _PLAIN_ATOMS or id(value) in found.seen:
            continue
        if type(value) in _PLAIN_TABLES and not value:
            found.seen[id(value)] = value
            found.holders.append(value)
            continue
        if isinstance(value, _NOT_STATE):
            continue
        found.seen[id(value)] = value
        if isinstance(value, (type, ModuleType)):
            found.skipped.append(value)
        elif hasattr(type(value), "grad_fn") or hasattr(type(value), "asnumpy"):
            found.tensors.append(value)
        elif type(value).__module__.startswith(_FULLY_SHARD) and not is_layer(value):
            continue
        elif isinstance(value, np.ndarray):
            found.arrays.append(value)
        elif isinstance(value, _GENERATORS) or hasattr(type(value), "initial_seed"):
            found.generators.append(value)
        elif isinstance(value, (FunctionType, MethodType, partial)):
            found.code.append(value)
        elif isinstance(value, Iterator) and not (
            isinstance(value, IOBase) or is_the_users(type(value))
        ):
            found.iterators.append(value)
        elif isinstance(value, list) and not enters(value):
            found.long_lists.append(value)
        elif isinstance(value, (tuple, frozenset)):
            pending += value
        elif (isinstance(value, (dict, *_COLLECTIONS)) or hasattr(value, "__dict__")) and enters(
            value
        ):
            found.holders.append(value)
            place = contents(value)
            pending += place.values() if isinstance(place, dict) else place
            if is_layer(value):
                _set_hooks_aside(value, found)
        elif hasattr(type(value), "__slots__") and enters(value):
            slots = [Variable(value, name) for name in copyreg._slotnames(type(value))]  # type: ignore[attr-defined]
            found.holders += slots
            pending += chain.from_iterable(slots)
        else:
            found.skipped.append(value)
    return found


def _set_hooks_aside(module: Any, found: ObjectGraph) -> None:
    """A hook that is an object, such as a recorder, is the user's and not the model's."""
    for name, table in vars(module).items():
        if isinstance(table, dict) and table and name.endswith("_hooks"):
            for hook in table.values():
                if callable(hook) and not is_layer(hook):
                    found.seen[id(hook)] = hook
                    found.code.append(hook)


def _used_by(code: Any, found: ObjectGraph) -> list[Any]:
    if isinstance(code, MethodType):
        return [code.__self__, *_used_by(code.__func__, found)]
    if isinstance(code, partial):
        return [code.func, *code.args, code.keywords]
    if not isinstance(code, FunctionType):
        found.seen.pop(id(code), None)
        return [code]
    if not is_the_users_code(code.__code__):
        return [getattr(code, "__wrapped__", None)]
    found.followed.update(_with_inner(code.__code__))
    cells = zip(code.__closure__ or (), code.__code__.co_freevars, strict=True)
    named = code.__globals__.keys() & _names_in(code.__code__)
    variables = [Variable(cell, name) for cell, name in cells]
    variables += (Variable(code.__globals__, name) for name in named)
    # What it keeps on a class, a function or a module of the user's, such as a count of calls.
    names = _names_in(code.__code__)
    for owner in list(chain.from_iterable(variables)):
        if isinstance(owner, (type, ModuleType, FunctionType)) and is_the_users(owner):
            variables += (Variable(owner, name) for name in names & _plain_attributes(owner))
    found.holders += variables
    return [
        *chain.from_iterable(variables),
        code.__defaults__,
        *(code.__kwdefaults__ or {}).values(),
    ]


def _with_inner(code: CodeType) -> list[CodeType]:
    inner = (_with_inner(each) for each in code.co_consts if isinstance(each, CodeType))
    return [code, *chain.from_iterable(inner)]


def _names_in(code: CodeType) -> set[str]:
    return {name for each in _with_inner(code) for name in each.co_names}


def _methods_in(holders: Iterable[Any]) -> list[FunctionType]:
    classes = {base for kind in set(map(type, filter(callable, holders))) for base in kind.__mro__}
    members = (m.fget if isinstance(m, property) else m for c in classes for m in vars(c).values())
    functions = (m for m in members if isinstance(m, FunctionType) and m.__name__ != "__init__")
    return [f for f in functions if is_the_users_code(f.__code__) or hasattr(f, "__wrapped__")]


def _is_a_setting(value: Any) -> bool:
    if isinstance(value, (dict, *_COLLECTIONS)):
        return len(value) <= _MOST_OUTSIDE
    if is_layer(value) or isinstance(value, (SimpleNamespace, argparse.Namespace)):
        return True
    fields = getattr(value, "__dict__", {})
    is_a_record = bool(fields) and _PLAIN_ATOMS.issuperset(map(type, fields.values()))  # A meter.
    return is_a_record or "param_groups" in fields or is_the_users(type(value))


def is_the_users(owner: type | ModuleType | FunctionType) -> bool:
    module = owner if isinstance(owner, ModuleType) else sys.modules.get(owner.__module__)
    if (file := getattr(module, "__file__", None)) is not None:
        return not file.startswith(_LIBRARIES)
    name = getattr(module, "__name__", "")
    return name == "__main__" or (owner is module and name not in sys.modules)


def _plain_attributes(owner: object) -> set[str]:
    kinds = (*ATOMS, *_COLLECTIONS, dict)
    return {name for name, x in vars(owner).items() if isinstance(x, kinds) and name[:2] != "__"}
