"""Reading a pass again, which shows whether lazy data and its noise come back.

Each comparison gives True or False, or None if there was nothing to compare.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from enum import Enum
from itertools import islice
from typing import Any

import numpy as np

from trainbridge.errors import CheckpointError
from trainbridge.fitting import data_random
from trainbridge.fitting.data_marks import is_read_whole, length_of, mark_of_batch, mark_of_contents
from trainbridge.fitting.listeners import keeps_state
from trainbridge.fitting.passes import Dataset, Reader, batches_of
from trainbridge.storage.packing import pack
from trainbridge.values.batch import Batch

Batches = Iterator[Batch | None]
# A pass's second batch, with the loader's state and the generators' just before it. A loader's
# state can be trusted only once it has begun, so the first batch would not do.
Bookmark = dict[str, Any]
# A pass's batches so far: their count, one mark of them all, whether that covers all they held,
# the last one's own mark, and the generators' state just before that one.
Seen = dict[str, Any]
NOTHING_SEEN: Seen = {"count": 0, "all": 0, "is_whole": True, "last": 0, "random": None}


class Match(Enum):
    """How much of the data has been found to be what the run had."""

    OTHER, UNKNOWN, SAMPLE, ALL = range(4)

    @classmethod
    def of(cls, sample: bool | None, whole: bool | None = None) -> "Match":
        if False in (sample, whole):
            return cls.OTHER
        return cls.ALL if whole else cls.SAMPLE if sample else cls.UNKNOWN

    @classmethod
    def over(cls, parts: Iterable["Match"]) -> "Match":
        found = set(parts) or {cls.UNKNOWN}
        if cls.OTHER in found:
            return cls.OTHER
        return found.pop() if len(found) == 1 else cls.SAMPLE


def start_workers(data: Dataset) -> None:
    """Persistent workers draw their seed in the first pass alone, which must not shift a later."""
    if getattr(data, "persistent_workers", False):
        iter(data)


def has_mark(batch: Batch | None, mark: int | None) -> bool | None:
    """A batch of nothing but text, say, has the mark 0."""
    if mark is None:
        return None
    return mark_of_batch(batch) == mark and (True if mark else None)


def seeing(seen: Seen, batch: Batch | None, random: data_random.State | None = None) -> Seen:
    mark, is_whole = mark_of_contents(batch, may_wait=False)
    return {
        "count": seen["count"] + 1,
        "all": zlib.crc32(mark.to_bytes(4, "little"), seen["all"]),
        "is_whole": seen["is_whole"] and is_whole,
        "last": mark,
        "random": random,
    }


def reads_as_before(
    data: Dataset, first: Batch | None, batches: Batches, then: Seen, *, has_ended: bool
) -> bool | None:
    """Read as many batches as the run had, of which ``first`` has come. Compare every one."""
    now, begun, is_shared = seeing(NOTHING_SEEN, first), data_random.capture(data), False
    if then["count"] > 1:
        for batch in islice(batches, then["count"] - 2):
            now = seeing(now, batch)
        is_shared = data_random.is_shared(data, begun, then["random"])
        now = seeing(now, next(batches, None))
    has_more = has_ended and bool(list(islice(batches, 1)))
    if now["all"] == then["all"] and not has_more:
        return then["is_whole"] or None
    # A model or a listener that draws from the data's generators has changed the noise. That does
    # no harm, unless it has left the pass that goes on in another state, as in a shuffle buffer.
    return None if is_shared and (has_ended or now["last"] == then["last"]) else False


def bookmark(loader: Any, random: data_random.State | None, batch: Batch | None) -> Bookmark:
    return {"loader": loader, "random": random, "mark": mark_of_batch(batch)}


def goes_on_as_before(data: Dataset, batches: Batches, bookmark: Bookmark) -> bool | None:
    """``batches`` have been begun from the bookmark's state."""
    data_random.restore(data, bookmark["random"])
    return has_mark(next(batches, None), bookmark["mark"])


class ValidationWitness:
    """Notes what each validation pass was of. The best is chosen by it, so every batch counts."""

    def __init__(self, data: Dataset | None, read: Reader) -> None:
        self._data: Any = data
        self._read = read
        self.last: dict[str, Any] | None = None

    def watching(
        self, through: Callable[[Batches], Batches], is_first: bool
    ) -> Callable[[Batches], Batches]:
        """Call it just before the pass."""
        data = self._data
        if is_read_whole(data):
            return through
        begun = {"random": data_random.capture(data), "is_first": is_first}
        begun["batches"] = length_of(data)

        def watched(batches: Batches) -> Batches:
            loader = random = None
            marks = []
            for index, batch in enumerate(through(batches)):
                marks.append(_mark_of(batch))
                if index == 0:
                    self.last = begun | {"first_batch": mark_of_batch(batch)}
                elif index == 1 and self.last and loader is not None:
                    self.last = self.last | {"bookmark": bookmark(loader, random, batch)}
                yield batch
                if index == 0:
                    loader, random = _storable_state(data), data_random.capture(data)
            ended = {"random_after": data_random.capture(data), "contents": np.array(marks)}
            self.last = self.last and self.last | ended

        return watched

    def repeats(self, own: Callable[[int], slice]) -> bool | None:
        """It moves the global generators, so restore them afterwards."""
        data, last = self._data, self.last
        if last is None or is_read_whole(data) or isinstance(data, Iterator):
            return None
        if keeps_state(data) and "bookmark" not in last:
            return None
        if not last["is_first"]:
            start_workers(data)
        data_random.restore(data, last["random"])
        # Data with another number of batches has been compared by its rows.
        is_rebatched = last.get("batches", length_of(data)) != length_of(data)
        is_same = None if is_rebatched and keeps_state(data) else self._compare(last, own)
        data_random.restore(data, last.get("random_after"))
        return None if is_rebatched else is_same

    def _compare(self, last: dict[str, Any], own: Callable[[int], slice]) -> bool | None:
        """It reads to the end, where a loader and its generators were."""
        data, has_state = self._data, keeps_state(self._data)
        if has_state:
            data.load_state_dict(deepcopy(last["bookmark"]["loader"]))
        batches = batches_of(data, "validation", own, read=self._read)
        if has_state:
            data_random.restore(data, last["bookmark"]["random"])
        first, begun = next(batches, None), data_random.capture(data)
        marks = [_mark_of(first), *map(_mark_of, batches)]
        if has_mark(first, last["bookmark"]["mark"] if has_state else last["first_batch"]) is False:
            return False
        if "contents" not in last:
            return None
        if marks == list(last["contents"][int(has_state) :]):
            return any(marks) or None
        # A model that draws from the data's generators has changed the later batches' noise.
        return None if data_random.is_shared(data, begun, last["random_after"]) else False


def _mark_of(batch: Batch | None) -> int:
    return mark_of_contents(batch, may_wait=True)[0]


def _storable_state(data: Any) -> Any:
    if not keeps_state(data):
        return None
    try:
        pack(state := data.state_dict(), "")
    except CheckpointError:
        return None
    return deepcopy(state)
