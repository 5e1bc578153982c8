"""What the ranks of a job tell each other in a step, beside the gradients: plain numbers."""

import io
import json
import math
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from trainbridge.engines.common.statistics import merged
from trainbridge.engines.contract.checkpoint import Restore
from trainbridge.engines.contract.step import Group, Reduction, Setup
from trainbridge.errors import TrainBridgeError
from trainbridge.ranks.world import STEP, STEP_RESULTS, known_to_all
from trainbridge.step.missed_passes import Attendance
from trainbridge.step.records import PendingStep, StepRequest
from trainbridge.step.splitter import refusal_between_ranks
from trainbridge.values.tallies import pack, unpack
from trainbridge.values.totals import Total, Totals, add_up, from_plain, to_plain
from trainbridge.values.trees import Array

_OTHER_KINDS = "their batches or their losses' terms are of different kinds"


class Agreed(NamedTuple):
    """One step, over all the ranks."""

    rows: int
    signal: int
    totals: Totals  # Empty where they are still to be read.
    reached: Array


class _Head(NamedTuple):
    rows: float
    steps: float
    layout: float
    is_stale: float
    passes: float
    signal: float
    tallies: float  # How many numbers they take.
    way: float
    unit: float
    remedy: float


class RankSync:
    """Every rank makes the same calls. In a lone process they cost nothing."""

    def __init__(self, setup: Setup, group: Group) -> None:
        self._world, self._run_on = setup.world, setup.run_on
        self._group = group
        self._unshared_rows = 0  # This rank's, since the ranks last merged their statistics.
        self._statistics_differ = False
        self._leader = 0  # A rank that took part in every pass of the last step.

    def agree(
        self,
        request: StepRequest,
        reduction: Reduction,
        pending: PendingStep,
        steps: int,
        read_totals: Callable[[], Totals],
        remedy: int,
    ) -> Agreed | Attendance:
        """Tell the others of our passes, while the reduction that backward has begun goes on.

        Nothing is agreed if a rank must first catch up.
        """
        world, reached, names = self._world, reduction.reached, request.names
        if world.size == 1:
            return Agreed(pending.rows, request.signal, {}, reached)
        form = len(reached), reduction.layout, request.is_late, request.edit is None
        layout = zlib.crc32(repr(form).encode())
        is_stale = reduction.is_stale or not world.has_agreed_on(reduction.round)
        scores, tallies = _as_numbers({} if request.is_late else read_totals(), names)
        statistics = self._statistics(pending.rows) if request.with_statistics else ()
        way = zlib.crc32(repr(pending.way).encode())
        counts = pending.passes, request.signal, len(tallies)
        own = _Head(pending.rows, steps, layout, is_stale, *counts, way, pending.unit, remedy)
        reports = world.gather(STEP, np.concatenate([own, scores, reached, tallies, statistics]))
        heads = [_Head(*report[: len(own)]) for report in reports]
        rows, signal = int(sum(h.rows for h in heads)), int(max(h.signal for h in heads))
        is_unlike = any(head[1:3] != own[1:3] for head in heads) or _ways(heads) > 1
        attendance = Attendance([int(h.passes) for h in heads], [int(h.remedy) for h in heads])
        if not rows or is_unlike or attendance.has_gaps or any(h.is_stale for h in heads):
            world.abandon_round()
            _require_alike(heads)
        if attendance.has_gaps:
            return attendance
        self._unshared_rows += pending.rows
        world.agree_on(reduction.round, is_due=rows > 0)
        ends = np.cumsum([len(own), len(scores), len(reached)]).tolist()
        parts = [
            _cut(report, [*ends, ends[-1] + int(head.tallies), len(report)])
            for report, head in zip(reports, heads, strict=True)
        ]
        all_scores, all_reached, all_tallies, all_statistics = zip(*parts, strict=True)
        if rows:
            self._follow_statistics(attendance.passes, all_statistics)
        pairs = zip(all_scores, all_tallies, strict=True)
        totals = add_up(_as_totals(*each, names) for each in pairs)
        return Agreed(rows, signal, totals, _combined(all_reached))

    def whole_magnitude(self, own: float) -> float:
        """Return the norm of all the ranks' shards. One that failed in reducing says so here."""
        if self._world.size == 1:
            return own
        return math.hypot(*np.concatenate(self._world.gather("a check", np.array([own]))))

    def add_up(self, own: Totals) -> Totals:
        """Return all the ranks' totals of a late step. The next may have begun its reduction."""
        if self._world.size == 1:
            return own
        return add_up(map(from_plain, self._world.exchange(STEP_RESULTS, to_plain(own))))

    def merge_statistics(self) -> None:
        """Catch up on the statistics that steps have left out. It is free if none has."""
        if self._statistics_differ and self._group.traits.has_statistics:
            with self._group.in_use():
                self._merge(self._world.gather("the batch statistics", self._statistics()))

    def share_statistics(self, rows: int) -> None:
        """End a pass with the mean by rows, since the next may give the ranks other shares."""
        own = self._group.statistics()
        reports = self._world.share_numbers("its statistics", np.concatenate([[rows], own.flat]))
        self._load_merged(reports, own.rules, leader=0)

    def _follow_statistics(self, passes: Sequence[float], reports: Sequence[Array]) -> None:
        self._statistics_differ, self._leader = True, int(np.argmax(passes))
        if all(map(len, reports)):
            self._merge(reports)
        elif self._group.traits.synchronises and len(set(passes)) > 1:
            self.merge_statistics()  # A rank that had no rows has missed their updates.

    def _statistics(self, pending_rows: int = 0) -> Array:
        if not self._group.traits.has_statistics:
            return np.zeros(0)
        return np.concatenate([[self._unshared_rows + pending_rows], self._group.statistics().flat])

    def _merge(self, reports: Sequence[Array]) -> None:
        self._load_merged(reports, self._group.statistics().rules, self._leader)
        self._unshared_rows, self._statistics_differ = 0, False

    def _load_merged(self, reports: Sequence[Array], rules: Array, leader: int) -> None:
        rows, copies = [report[0] for report in reports], [report[1:] for report in reports]
        flat = merged(copies, rows, rules, leader)
        self._run_on(0, partial(self._group.store.load, Restore(statistics=flat)))


def _cut(report: Array, bounds: Sequence[int]) -> list[Array]:
    return [report[start:stop] for start, stop in pairwise(bounds)]


def _as_numbers(totals: Totals, names: Sequence[str]) -> tuple[list[float], Array]:
    """Return four numbers for each name, and the bytes of all the tallies, viewed as doubles."""
    numbers: list[float] = []
    tallies = b""
    for total in map(totals.get, names):
        weight = math.nan if total is None or total.weight is None else total.weight
        packed = pack(total.tally) if total and total.tally else b""
        numbers += (0, 0, 0, 0) if total is None else (1, total.sum, weight, len(packed))
        tallies += packed
    if terms := {name: total for name, total in totals.items() if name not in names}:
        tallies += json.dumps(to_plain(terms)).encode()  # A rank with no rows has not met them.
    # A message that is longer than the last step's costs a second round, so lengths are rounded.
    return numbers, np.frombuffer(tallies and tallies.ljust(1 << len(tallies).bit_length()))


def _as_totals(numbers: Array, tallies: Array, names: Sequence[str]) -> Totals:
    totals, packed = {}, io.BytesIO(tallies.tobytes())
    rows = numbers.reshape(-1, 4).tolist()
    for name, (present, summed, weight, length) in zip(names, rows, strict=True):
        tally = unpack(packed.read(int(length))) if length else None
        if length and tally is None:
            raise TrainBridgeError(f"The ranks differ in {name}. Give them all the same metrics.")
        if present:
            totals[name] = Total(summed, None if math.isnan(weight) else weight, tally)
    return totals | from_plain(json.loads(terms)) if (terms := packed.read().strip()) else totals


def _combined(reached: Sequence[Array]) -> Array:
    """A gradient is sparse only if it is on every rank that has one."""
    marks = np.stack(reached).astype(np.int8)
    return np.where((marks == 1).any(0), np.int8(1), marks.max(0))


def _ways(heads: Sequence[_Head]) -> int:
    return max(len({h.way for h in heads if h.rows}), len({h.unit for h in heads} - {0}))


def _require_alike(heads: Sequence[_Head]) -> None:
    if len({head.layout for head in heads}) > 1:
        fault = "train different parameters. Build, freeze and hook the model alike on every rank"
    elif len({head.steps for head in heads}) > 1:
        fault = "have made different numbers of updates. Load a checkpoint on every rank"
    elif _ways(heads) > 1:
        raise known_to_all(refusal_between_ranks(_OTHER_KINDS))
    else:
        return
    raise known_to_all(TrainBridgeError(f"The ranks {fault}."))
