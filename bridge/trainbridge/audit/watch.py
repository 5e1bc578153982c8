"""Noticing when Python state has changed, cheaply enough to ask before every pass."""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from operator import is_
from types import ModuleType
from typing import Any

import numpy as np

from trainbridge.audit.object_graph import ATOMS, MISSING, ObjectGraph, Variable, contents, outside
from trainbridge.values.outputs import Path, parts_of

_MOST_COPIED = 1 << 18
Change = tuple[Any, Any, dict[Any, Any]]


def refill(holder: Any, items: Any) -> None:
    """Give a holder these items, which ``snapshot`` would have taken from it."""
    place = contents(holder)
    if isinstance(place, Variable):
        place.assign(*items)
    else:
        place.clear()
        (place.update if isinstance(place, (dict, set)) else place.extend)(items)


def snapshot(holder: Any) -> Any:
    return _copy_of(contents(holder))


def _copy_of(place: Any) -> Any:
    return dict(place) if isinstance(place, dict) else list(place)


class PythonState:
    """All that a run may change in Python: a hook's list, a count of calls, a generator."""

    def __init__(
        self, own: ObjectGraph, callables: Sequence[object], puts_all_back: bool = True
    ) -> None:
        self.own, self.around = own, outside(own, callables)
        self._own, self._around = Watch(own.holders), Watch(self.around.holders)
        self._generators = own.generators + self.around.generators
        self._states = generator_states(self._generators)
        arrays = [x for x in (*own.arrays, *self.around.arrays) if x.ndim and x.flags.writeable]
        self._arrays = [(x, x.copy()) for x in arrays if x.size < _MOST_COPIED]
        self._large = [x for x in arrays if x.size >= _MOST_COPIED]
        self._lengths = [(each, len(each)) for each in self.around.long_lists]
        if puts_all_back and (own.iterators or self.around.iterators):
            raise ValueError("the model or the loss uses an iterator, which cannot be put back")

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """An array that is too large to copy is made read-only, so that a write fails."""
        for array in self._large:
            array.flags.writeable = False
        try:
            yield
        finally:
            for array in sorted(self._large, key=lambda x: x.base is not None):  # Views last.
                array.flags.writeable = True

    def changes(self) -> list[Change]:
        return self._own.any_changes()

    def changed_outside(self) -> list[Any]:
        return [holder for holder, _, _ in self._around.any_changes()]

    def reports(self) -> list[Change]:
        """What is new outside the model, even at the end of a list that is too long to watch."""
        changes = self._around.any_changes()
        grown = ((items, length) for items, length in self._lengths if len(items) > length)
        return changes + [(items, None, dict(enumerate(items[at:]))) for items, at in grown]

    def wrote_an_array(self) -> bool:
        """The replicas share NumPy's arrays, so each would write it again."""
        return any(array.tobytes() != saved.tobytes() for array, saved in self._arrays)

    def restore(self) -> None:
        self._own.undo()
        self.restore_shared()
        restore_generators(self._generators, self._states)

    def restore_shared(self) -> None:
        """Put back what no copy of the model has to itself."""
        self._around.undo()
        for array, saved in self._arrays:
            if array.tobytes() != saved.tobytes():
                array[:] = saved
        for items, length in self._lengths:
            del items[length:]


def left_in(
    changes: Iterable[Change], is_tensor: Callable[[Any], bool], read: Callable[[Any], Any]
) -> dict[tuple[Path, str], Any]:
    """Return the tensors, arrays, numbers and texts that are new, by their places and names."""
    seen: dict[int, Any] = {}

    def is_leaf(x: Any) -> bool:
        """A module leads to everything. An object with many ways to it is entered once."""
        is_known, seen[id(x)] = id(x) in seen, x
        return is_known or is_tensor(x) or isinstance(x, ModuleType)

    return {
        ((id(holder), *path), _name_of(holder, path)): read(x)
        for holder, _, new in changes
        for path, x in parts_of(new, is_leaf).items()
        if is_tensor(x) or isinstance(x, (int, float, str, np.ndarray, np.generic))
    }


def _name_of(holder: Any, path: Sequence[Any]) -> str:
    name = holder.name if isinstance(holder, Variable) else f"a {type(holder).__name__}"
    return next((key for key in path if isinstance(key, str)), name)


def generator_states(own: Sequence[Any]) -> list[Any]:
    """Read the host's generators: Python's, NumPy's, and these."""
    return [accessors_of(generator)[0]() for generator in (random, np.random, *own)]


def have_moved(own: Sequence[Any], states: Sequence[Any]) -> bool:
    return not all(map(_are_equal, generator_states(own), states))


def restore_generators(own: Sequence[Any], states: Sequence[Any]) -> bool:
    """Tell whether any had moved."""
    moved = False
    for generator, state in zip((random, np.random, *own), states, strict=True):
        read, write = accessors_of(generator)
        if not _are_equal(read(), state):
            write(state)
            moved = True
    return moved


class Watch:
    """Compares what holders hold, by identity, in a few calls that run in C."""

    def __init__(self, holders: Sequence[Any]) -> None:
        self._holders = holders
        self.accept()

    def accept(self) -> None:
        places = [contents(holder) for holder in self._holders]
        self._saved = [_copy_of(place) for place in places]
        self._empty = [p for p, saved in zip(places, self._saved, strict=True) if not saved]
        filled = [p for p, saved in zip(places, self._saved, strict=True) if saved]
        keyed = [h for h, p in zip(self._holders, places, strict=True) if h is p and h]
        # These views are live, so reading them again needs no walk.
        self._views = [p.values() if isinstance(p, dict) else p for p in filled]
        self._views += [holder for holder in keyed if isinstance(holder, dict)]
        self._values = list(chain.from_iterable(self._views))

    def unchanged(self) -> bool:
        now = list(chain.from_iterable(self._views))
        same = len(now) == len(self._values) and all(map(is_, now, self._values))
        return same and not any(self._empty)

    def changes(self) -> Iterator[Change]:
        """Yield each changed holder, what it held, and what is new in it by key."""
        for holder, saved in zip(self._holders, self._saved, strict=True):
            now = snapshot(holder)
            before, after = (x if isinstance(x, dict) else dict(enumerate(x)) for x in (saved, now))
            new = {k: v for k, v in after.items() if not _is_same(before.get(k, MISSING), v)}
            if new or list(before) != list(after):
                yield holder, saved, new

    def any_changes(self) -> list[Change]:
        """Mostly there are none, which is far quicker to tell."""
        return [] if self.unchanged() else list(self.changes())

    def undo(self) -> None:
        for holder, saved, _ in self.any_changes():
            refill(holder, saved)


def _is_same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and isinstance(now, ATOMS) and before == now)


def _are_equal(state: Any, other: Any) -> bool:
    if hasattr(state, "equal"):  # A tensor.
        return bool(state.equal(other))
    if type(state) is tuple and len(state) == 3:  # Python's own.
        return bool(state == other)
    if type(state) is tuple and len(state) == 5:  # NumPy's global one. Pickling it takes long.
        return bool(state[2:] == other[2:] and state[1].tobytes() == other[1].tobytes())
    return pickle.dumps(state) == pickle.dumps(other)


def accessors_of(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, partial(setattr, bits, "state")
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state
