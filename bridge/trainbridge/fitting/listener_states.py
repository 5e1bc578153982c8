"""The states of a run's listeners, as its checkpoints hold them."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from trainbridge.fitting.listeners import keeps_state, overrides
from trainbridge.storage.packing import pack

States = dict[str, Any]
_MOST_KEPT_TWICE = 1 << 20  # Elements of a state's arrays.


class ListenerStates:
    """They are named by class and not by position, so that others may come and go between runs."""

    def __init__(self, listeners: Sequence[Any]) -> None:
        self._named, counts = {}, Counter[str]()
        for listener in filter(keeps_state, listeners):
            counts[kind := type(listener).__name__] += 1
            self._named[kind if counts[kind] == 1 else f"{kind} {counts[kind]}"] = listener
        self.before_results: States = {}
        self._stateless = [each for each in listeners if not keeps_state(each)]

    def now(self) -> States:
        return {name: listener.state_dict() for name, listener in self._named.items()}

    def missing_from(self, states: States) -> list[str]:
        return [name for name in self._named if name not in states]

    def load(self, states: States) -> None:
        for name, listener in self._named.items():
            if name in states:
                listener.load_state_dict(states[name])

    def note_before_results(self) -> None:
        """``on_epoch`` may set the data up anew. Some states are too large to keep twice."""
        small = {name: x for name, x in self.now().items() if _size_of(x, name) < _MOST_KEPT_TWICE}
        self.before_results = deepcopy(small)

    def cannot_go_back(self) -> str:
        """Name the user's listeners that act after an epoch, and cannot be taken back before it."""
        own = (x for x in self._stateless if not type(x).__module__.startswith("trainbridge."))
        return " or ".join(type(x).__name__ for x in own if overrides(x, "on_epoch"))

    @contextmanager
    def as_before_results(self, latest: States) -> Iterator[None]:
        """Take those in ``latest`` back to before their last ``on_epoch``, for a while."""
        names = latest.keys() & self.before_results.keys()
        self.load({name: deepcopy(self.before_results[name]) for name in names})
        try:
            yield
        finally:
            self.load({name: latest[name] for name in names})


def _size_of(state: object, name: str) -> int:
    return sum(math.prod(source.shape) for source in pack(state, name).sources)
