"""What calls leave in a copy of a model besides its weights, and giving that to other copies."""

import threading
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from functools import partial
from io import IOBase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from trainbridge.audit.object_graph import ObjectGraph, Variable, inside
from trainbridge.audit.watch import Watch, refill, snapshot
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.copies import scripts
from trainbridge.engines.torch.copies.deep_copy import Memo, copy_with, tensor_for
from trainbridge.engines.torch.copies.tensors import TensorWatch

_HOST = torch.device("cpu")
_OF_ANY_LAYER = vars(nn.Module()).keys()
_WITHOUT_COPIES = IOBase, type(threading.Lock()), type(threading.RLock())
_RECENT_ENTRIES = 64  # Of a list that grows. A call is taken not to edit the older ones.


class State(NamedTuple):
    """It is never edited. It refers to the parts of the original model, which no call runs."""

    home: torch.device
    contents: Mapping[Hashable, Any]  # Of the holders that have changed, and scripts' attributes.
    tensors: Mapping[int, Tensor]  # By the id of the original.
    has_aliases: bool = False  # Whether a call has put a weight in a new place.
    shared: Mapping[int, Any] = {}  # What all the copies refer to, by its id.


class CopyState:
    """A state of None is the original's. Each use needs that one's weights in the copy."""

    def __init__(
        self,
        module: nn.Module,
        original: ObjectGraph,
        memo: Memo,
        weights: Collection[int],
        device: torch.device,
    ) -> None:
        self._device = device
        self._ours = {key: memo[key] for key in original.seen if key in memo}
        self._theirs = {id(x): original.seen[key] for key, x in self._ours.items()}
        own = scripts.object_graph_of(module)
        compiled = {id(x): x for x in own.holders if isinstance(x, ScriptModule)}
        self._all = inside(module, besides=compiled).holders
        self._graph = replace(own, holders=list({type(x): x for x in own.holders}.values()))
        self._holders = {self._key_of(holder): holder for holder in self._all}
        self._tensors = [x for x in own.tensors if id(x) in self._theirs and id(x) not in weights]
        self._scripts = scripts.ScriptWatch(own, besides={*weights, *_OF_ANY_LAYER})
        # Few holders ever change, and it takes long to find out which. So they are watched apart.
        self._changing: set[Hashable] = set()
        self._steady = Watch(self._all)
        self._accept(None, ObjectGraph())

    def graph(self) -> ObjectGraph:
        """Return what the copy holds. One holder of each class is enough to lead to its code."""
        first, new = self._graph, self._new
        return replace(
            first,
            tensors=first.tensors + new.tensors,
            arrays=first.arrays + new.arrays,
            seen=first.seen | new.seen,
        )

    def has_changed(self) -> bool:
        watches = self._steady, self._restless, self._values
        return not all(watch.unchanged() for watch in watches) or bool(self._scripts.edits())

    def read(self, bound: Mapping[int, Tensor]) -> State:
        """``bound`` has the original weights, by the ids of those that calls were given."""

        def convert(x: Tensor) -> Tensor:
            return bound[id(x)] if id(x) in bound else self._here(self._device, x)

        self._find_changing()
        contents = {key: snapshot(self._holders[key]) for key in self._changing}
        for script, name, value in self._scripts.read():
            contents[id(self._theirs[id(script)]), name] = value
        shared = self._old_entries(contents)
        new = inside(*contents.values(), besides=shared | self._theirs)
        found = (new.seen[key] for key in new.seen.keys() - shared.keys() - self._theirs.keys())
        shared |= {id(x): x for x in found if isinstance(x, _WITHOUT_COPIES)}
        copied = copy_with(contents, new, convert, shared | self._theirs)[id(contents)]
        tensors = {id(self._theirs[id(x)]): x.detach().clone() for x in self._tensors}
        has_aliases = any(id(x) in bound for x in new.tensors)
        state = State(self._device, copied, tensors, has_aliases, shared)
        self._accept(state, new)
        return state

    def write(self, state: State | None) -> None:
        home, given, tensors, _, shared = state or State(_HOST, {}, {})
        self._find_changing(*given.keys() & self._holders.keys())
        contents = {key: snapshot(self._original_of(self._holders[key])) for key in self._changing}
        places = {}
        for script, name, _ in self._scripts.read():
            original = self._theirs[id(script)]
            places[id(original), name] = compat.compiled(script), name
            contents[id(original), name] = compat.compiled(original).getattr(name)
        contents |= given
        known = {**shared, **self._ours}
        found = inside(*contents.values(), besides=known)
        copied = copy_with(contents, found, partial(self._here, home), known)[id(contents)]
        for key in self._changing:
            refill(self._holders[key], copied[key])
        for key, (script, name) in places.items():
            script.setattr(name, copied[key])
        for x in self._tensors:
            original = self._theirs[id(x)]
            x.data = tensors.get(id(original), original).detach().to(x.device, copy=True)
        self._accept(state, inside(*copied.values(), besides={**shared, **self._theirs}))

    def _old_entries(self, contents: Mapping[Hashable, Any]) -> dict[int, Any]:
        """To copy all of a log on every call would make each slower than the last."""
        before = self.state.contents if self.state else {}
        lists = ((x, before.get(key)) for key, x in contents.items() if isinstance(x, list))
        logs = (x for x, old in lists if old is not None and len(x) > len(old))
        return {id(entry): entry for log in logs for entry in log[:-_RECENT_ENTRIES]}

    def _accept(self, state: State | None, new: ObjectGraph) -> None:
        """``new`` has what calls have made, which later ones may edit in place."""
        self.state, self._new = state, new
        self._restless = Watch([*(self._holders[key] for key in self._changing), *new.holders])
        self._values = TensorWatch([*self._tensors, *new.tensors])
        self._scripts.accept()

    def _find_changing(self, *more: Hashable) -> None:
        is_steady = self._steady.unchanged()
        changes = () if is_steady else self._steady.changes()
        keys = {*more, *(self._key_of(holder) for holder, _, _ in changes)}
        if None in keys:  # A __deepcopy__ has made that one, so it goes whole with what holds it.
            keys |= {key for key, x in self._holders.items() if key and self._holds_strangers(x)}
        if not (is_steady and keys <= self._changing):
            self._changing |= keys - {None}
            self._steady = Watch([x for x in self._all if self._key_of(x) not in self._changing])

    def _holds_strangers(self, holder: Any) -> bool:
        return len(inside(snapshot(holder), besides=self._theirs).holders) > 1

    def _original_of(self, holder: Any) -> Any:
        if not isinstance(holder, Variable):
            return self._theirs[id(holder)]
        return Variable(self._theirs[id(holder.place)], holder.name)

    def _key_of(self, holder: Any) -> Hashable:
        """It is the same in every copy, or else None."""
        place, name = (holder.place, holder.name) if isinstance(holder, Variable) else (holder, "")
        return (id(self._theirs[id(place)]), name) if id(place) in self._theirs else None

    def _here(self, home: torch.device, x: Tensor) -> Tensor:
        return tensor_for(x, home, self._device, shared=False)
