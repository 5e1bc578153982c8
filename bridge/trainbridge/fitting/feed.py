"""The training data, epoch after epoch, and the place in it from which a run can go on."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import chain, islice
from time import perf_counter
from typing import Any, NamedTuple

from trainbridge.errors import CheckpointError
from trainbridge.fitting import data_random
from trainbridge.fitting.data_marks import is_read_whole, length_of, mark_of_batch
from trainbridge.fitting.interrupts import Interrupts
from trainbridge.fitting.listeners import keeps_state
from trainbridge.fitting.passes import Dataset, batches_of
from trainbridge.fitting.programs import Programs
from trainbridge.fitting.replay import (
    NOTHING_SEEN,
    Bookmark,
    Match,
    Seen,
    bookmark,
    goes_on_as_before,
    has_mark,
    reads_as_before,
    seeing,
    start_workers,
)
from trainbridge.step.core import Core
from trainbridge.storage.packing import pack
from trainbridge.values.batch import Batch


@dataclass(frozen=True)
class DataPosition:
    epoch: int = 0
    taken: int = 0  # Batches of this epoch.
    # A sampler's epochs are counted on from where the user had set it.
    sampler_epoch: int = 0
    shuffling: Any = None  # The trainer's generator as the epoch began, and then the global ones.
    epoch_random: data_random.State | None = None
    first_batch: int | None = None  # Its mark.
    loader: Any = None  # Its own state, after the last batch that was taken.
    random: data_random.State | None = None  # Before the next fetch.
    later_random: data_random.State | None = None  # Now, if that fetch has been made ahead.
    last_epoch: dict[str, Any] | None = None  # How the one before began, and what it held.
    bookmark: Bookmark | None = None  # In this epoch, of a loader that has a state.
    seen: Seen | None = None  # In this epoch, of other lazy data.

    def without_marks(self) -> "DataPosition":
        """Leave out what holds only for the very batches that the run had."""
        marks: dict[str, Any] = dict.fromkeys(("first_batch", "last_epoch", "bookmark", "seen"))
        return replace(self, loader=None, later_random=None, **marks)


class _Fetched(NamedTuple):
    batch: Batch | None = None  # None also for a rank that has no rows of this one.
    is_end: bool = False
    error: Exception | None = None
    loader: Any = None
    random_before: data_random.State | None = None


class Feed:
    def __init__(
        self, core: Core, data: Dataset, programs: Programs, interrupts: Interrupts, resumable: bool
    ) -> None:
        self._core, self._interrupts = core, interrupts
        self._data: Any = data
        self._resumable = resumable
        self._has_state = resumable and keeps_state(data)
        self.length = length_of(data)
        self._samplers, self._read = programs.samplers, programs.read
        self._place = DataPosition(sampler_epoch=self._samplers.first_epoch(data))
        self.taken = 0
        self._loader: Any = None
        self._batches: Iterator[Batch | None] | None = None
        self._ahead: _Fetched | None = None

    @property
    def has_ended(self) -> bool:
        return self._ahead is not None and self._ahead.is_end

    def take(self) -> Batch | None:
        """Return None once the epoch has ended."""
        fetched = self._ahead = self._ahead or self._fetch()
        if fetched.error:
            raise fetched.error
        if not fetched.is_end:
            if self._resumable:
                self._note(fetched)
            self.taken, self._loader, self._ahead = self.taken + 1, fetched.loader, None
        return fetched.batch

    def look_ahead(self) -> None:
        """Start the next batch on its way to the devices. Its error waits until it is taken."""
        if self._ahead is not None:
            return
        fetched = self._ahead = self._fetch()
        if fetched.batch is not None:
            try:
                with self._core.turn():
                    self._core.upload(fetched.batch)
            except Exception as error:
                self._ahead = fetched._replace(error=error)

    def is_used_up(self) -> bool:
        """Tell whether the epoch has ended, as far as that is known without losing a batch."""
        if self.taken == self.length:
            self._ahead = self._ahead or self._fetch()
        return self.has_ended

    def end_epoch(self) -> None:
        ended = self._place
        began = {"random": ended.epoch_random, "shuffling": ended.shuffling}
        began |= {"first_batch": ended.first_batch, "bookmark": ended.bookmark, "seen": ended.seen}
        self._place = DataPosition(
            ended.epoch + 1,
            sampler_epoch=ended.sampler_epoch,
            last_epoch=began if self._resumable and not is_read_whole(self._data) else None,
        )
        self.taken, self._batches, self._ahead = 0, None, None

    def place(self) -> DataPosition:
        now = data_random.capture(self._data)
        place = self._place if self._batches else self._epoch_start(now)
        before, later = (self._ahead.random_before, now) if self._ahead else (now, None)
        return replace(
            place, taken=self.taken, loader=self._loader, random=before, later_random=later
        )

    def resume(
        self,
        place: DataPosition,
        as_in_last_epoch: AbstractContextManager[None],
        *,
        is_live: bool,
        has_work: bool,
    ) -> Match:
        """Come back to a place, and tell whether the data gives the batches that it gave.

        ``is_live`` says that the place is where this very data was left.
        """
        self._place, self.taken = place, place.taken
        self._loader = place.loader if self._has_state else None
        last_epoch = None if is_live else place.last_epoch
        first_to_read = place.epoch - 1 if last_epoch else place.epoch
        if first_to_read > 0:
            start_workers(self._data)
        found = [Match.UNKNOWN] if first_to_read == place.epoch > 0 else []
        if last_epoch:
            with as_in_last_epoch:
                found.append(self._repeats_last_epoch(last_epoch))
        if place.bookmark and self._has_state and not is_live:
            data_random.restore(self._data, place.epoch_random)
            found.append(self._goes_on_from(place.bookmark, back=0))
        if self._loader is not None and not place.taken and has_work:
            self._finish_last_epoch()
        self._core.shuffling.bit_generator.state = place.shuffling
        data_random.restore(self._data, place.epoch_random)
        if place.taken:
            self._batches = self._begin_epoch(self._loader)
            stays = is_live and (isinstance(self._data, Iterator) or not has_work)
            found.append(Match.UNKNOWN if self._loader is not None or stays else self._pass_over())
            data_random.restore(self._data, place.random)
            if place.later_random is not None and self.taken and has_work:
                self._ahead = self._fetch()
                data_random.restore(self._data, place.later_random)
        if Match.OTHER in found:
            self._place = self._place.without_marks()
        return Match.over(found)

    def _note(self, fetched: _Fetched) -> None:
        place, batch = self._place, fetched.batch
        if not self.taken:
            # A loader with a state is not read again, so one bookmark is all that it needs.
            last_epoch = None if self._has_state else place.last_epoch
            seen = None if self._has_state or is_read_whole(self._data) else NOTHING_SEEN
            place = replace(
                place, first_batch=mark_of_batch(batch), last_epoch=last_epoch, seen=seen
            )
        elif self._has_state and self.taken == 1:
            place = replace(place, bookmark=bookmark(self._loader, fetched.random_before, batch))
        if place.seen:
            place = replace(place, seen=seeing(place.seen, batch, fetched.random_before))
        self._place = place

    def _repeats_last_epoch(self, began: dict[str, Any]) -> Match:
        if began["first_batch"] is None or is_read_whole(self._data):
            return Match.UNKNOWN
        data_random.restore(self._data, began["random"])
        if self._has_state:  # It does not go back by itself.
            return self._goes_on_from(began.get("bookmark"), back=1)
        if shuffling := began.get("shuffling"):
            self._core.shuffling.bit_generator.state = shuffling
        batches = self._begin_epoch(None, back=1)
        begins_alike = has_mark(first := next(batches, None), began["first_batch"])
        if begins_alike is False:
            return Match.OTHER
        if seen := began.get("seen"):
            reads_alike = reads_as_before(self._data, first, batches, seen, has_ended=True)
            return Match.of(begins_alike, reads_alike)
        if self._place.epoch == 1 and not isinstance(self._data, Iterator):
            deque(batches, maxlen=0)  # Bring a generator that we cannot restore to where it was.
        return Match.of(begins_alike)

    def _goes_on_from(self, noted: Bookmark | None, back: int) -> Match:
        if not noted:
            return Match.UNKNOWN
        batches = self._begin_epoch(noted["loader"], back)
        return Match.of(goes_on_as_before(self._data, batches, noted))

    def _pass_over(self) -> Match:
        place, batches = self._place, self._batches
        assert batches is not None
        first = list(islice(batches, 1))
        begins_alike = has_mark(batch := next(iter(first), None), place.first_batch)
        if begins_alike is False and self.length is None:  # A stream has moved on to new batches.
            self._batches, self.taken = chain(first, batches), 0
        elif place.seen and begins_alike is not False:
            reads_alike = reads_as_before(self._data, batch, batches, place.seen, has_ended=False)
            return Match.of(begins_alike, reads_alike)
        else:
            deque(islice(batches, place.taken - 1), maxlen=0)
        return Match.of(begins_alike)

    def _fetch(self) -> _Fetched:
        asked, before = perf_counter(), data_random.capture(self._data) if self._resumable else None
        try:
            if self._batches is None:
                self._place = self._epoch_start(before)
                self._batches = self._begin_epoch(None)
            for batch in self._batches:
                return _Fetched(batch, loader=self._loader_state(), random_before=before)
            return _Fetched(is_end=True, random_before=before)
        except Exception as error:
            return _Fetched(error=error, random_before=before)
        finally:
            self._core.counters.timings.data += perf_counter() - asked

    def _epoch_start(self, random: data_random.State | None) -> DataPosition:
        shuffling = self._core.shuffling.bit_generator.state
        return replace(self._place, shuffling=shuffling, epoch_random=random)

    def _begin_epoch(self, loader: Any, back: int = 0) -> Iterator[Batch | None]:
        self._samplers.tell(self._data, self._place.sampler_epoch, self._place.epoch - back)
        if loader is not None:
            self._data.load_state_dict(deepcopy(loader))
        own, shuffling = self._core.own_rows, self._core.shuffling
        return self._interrupts.during(
            batches_of(self._data, "training", own, shuffling, self._read)
        )

    def _finish_last_epoch(self) -> None:
        """The state is from after an epoch's last batch, so let the loader reach its end again."""
        for _ in islice(self._begin_epoch(self._loader, back=1), 1):
            self._data.load_state_dict(deepcopy(self._loader))  # It had turned over by itself.

    def _loader_state(self) -> Any:
        if not self._has_state:
            return None
        state = self._data.state_dict()
        if self._loader is None:
            try:
                pack(state, "The training data's state_dict()")
            except CheckpointError as error:
                self._has_state = False
                self._core.notices.warn(f"{error} A resumed run will read its batches again.")
                return None
        return deepcopy(state)
