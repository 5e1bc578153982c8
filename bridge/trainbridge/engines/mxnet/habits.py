"""What audits have seen of a block's Python state, which all its replicas share."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from trainbridge.audit.object_graph import Variable, is_layer
from trainbridge.audit.watch import Watch
from trainbridge.audit.writes import is_a_log
from trainbridge.engines.mxnet.operations import is_tensor
from trainbridge.engines.mxnet.saved_state import users_changes

_WATCHED_TOGETHER = (
    128  # One change, such as of a count of steps, has all these compared in Python.
)


class Habits:
    def __init__(self) -> None:
        self._written: dict[int, Any] = {}  # What forward changes, such as a count of calls.
        self._before = Watch([])
        self._settings: list[Watch] = []
        self._edits = Counter[Hashable]()

    @property
    def edits(self) -> int:
        return sum(count.bit_length() for count in self._edits.values())

    def learn(self, holders: Sequence[Any], written: dict[int, Any]) -> None:
        """Call it once an audit has put back all these holders, of which forward wrote some."""
        starts = range(0, len(holders), _WATCHED_TOGETHER)
        self._settings = [Watch(holders[start : start + _WATCHED_TOGETHER]) for start in starts]
        if written.keys() - self._written.keys():
            self._written |= written
            self._before = Watch([*self._written.values()])

    def begin_pass(self) -> None:
        self._before.accept()
        for watch in (watch for watch in self._settings if not watch.unchanged()):
            self._edits.update(set(self._edited(watch)))
            watch.accept()

    def begin_forward(self) -> None:
        """Each replica starts from what the pass has found."""
        self._before.undo()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Give a replica back what it has written so far, once the others have had their turns."""
        own = Watch([*self._written.values()])
        try:
            yield
        finally:
            own.undo()

    def _edited(self, watch: Watch) -> Iterator[Hashable]:
        for holder, old, new in users_changes(watch.changes()):
            if is_a_log(holder) and len(holder) > len(old):
                continue
            if isinstance(holder, Variable):  # Each audit makes a new one for the same place.
                yield id(holder.place), holder.name
                continue
            for key, value in new.items():
                # Ever new keys, as in a table of results, must not each bring an audit.
                is_named = isinstance(key, str) and (key in old or is_layer(holder))
                if not (is_tensor(value) and id(holder) in self._written):
                    yield id(holder), key if is_named else None
