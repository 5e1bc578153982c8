"""Whether a split pass leaves, in the model and around it, what a whole one does."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, TypeVar

from trainbridge.audit.comparison import Comparison
from trainbridge.audit.joins import Sketch
from trainbridge.audit.watch import refill, snapshot
from trainbridge.audit.writes import require_writes_to_join, writes_from_rows
from trainbridge.engines.contract.audit import Trace
from trainbridge.engines.contract.program import PassContext
from trainbridge.errors import UnsplittableError, is_fatal_to_card
from trainbridge.values.outputs import Path
from trainbridge.values.trees import Tree

Seen = TypeVar("Seen")


def check_state(comparison: Comparison) -> None:
    """The first replica's state is kept, so it must be the whole batch's, or of no account."""
    whole, parts = comparison.whole.trace, [run.trace for run in comparison.parts]
    if whole.wrote_shared:
        raise UnsplittableError("forward writes an array that all the devices share")
    rows = [len(shard) for shard in comparison.shards]
    require_writes_to_join(whole, parts, rows, comparison.tolerance, comparison.rehearsal.is_rough)
    if any(comparison.differences(trace.left, whole.left) for trace in parts):
        _check_history(comparison)
    if whole.outside:
        _check_meddling(comparison)


def why_one_device(comparison: Comparison) -> str | None:
    """Name what forward leaves from its rows, if a split would change it with nothing to show that.

    The model keeps the first shard's, which an axis of rows does show. Outside it the shards'
    values would come in any order, or replace each other.
    """
    whole, left, reported = comparison.whole.trace, [], []
    for run in comparison.parts:
        reported += comparison.differences(run.trace.reported, whole.reported)
        for key in comparison.differences(run.trace.left, whole.left):
            own, wanted = run.trace.left.get(key), whole.left.get(key)
            if not (isinstance(own, Sketch) or isinstance(wanted, Sketch)):
                left.append(key)
            elif getattr(own, "shape", None) == getattr(wanted, "shape", None):
                return str(writes_from_rows(key[1]))
    if not (left or reported):
        return None
    # A size is the same on as many other rows, and a time differs even on the same ones.
    count = comparison.sample.rows // 2
    first, last = comparison.all_rows[:count], comparison.all_rows[-count:]
    one, other, again = (_trace_of(comparison, rows) for rows in (first, last, first))

    def of_rows(values: Callable[[Trace], Mapping[Any, Any]]) -> list[Any]:
        unsteady = comparison.differences(values(again), values(one))
        return [k for k in comparison.differences(values(other), values(one)) if k not in unsteady]

    if keys := of_rows(attrgetter("reported")):
        return f"forward or a hook puts values from its rows in {keys[0][1]}, outside the model"
    keys = [key for key in of_rows(attrgetter("left")) if key in left]
    return str(writes_from_rows(keys[0][1])) if keys else None


def loss_remembers_rows(comparison: Comparison) -> bool:
    """Whether it gives another value after other rows, which a log or a counter would not."""
    if not (comparison.whole.loss_has_state and comparison.parts):
        return False

    def loss(context: PassContext, output: Tree) -> dict[Path, Any]:
        return comparison.read(context, comparison.loss(context, output, comparison.all_rows))

    firsts = comparison.shards[0], comparison.shards[-1]
    values = (_after(comparison, first, comparison.all_rows, loss) for first in firsts)
    return bool(comparison.differences(*values))


def _check_history(comparison: Comparison) -> None:
    """What a pass leaves is harmless if the next neither reads it nor adds to it."""

    def end(context: PassContext, output: Tree) -> tuple[Mapping[Any, Any], ...]:
        return comparison.outputs(context, output), comparison.rehearsal.trace().left

    last = comparison.shards[-1]
    outputs, left = _after(comparison, comparison.all_rows, last, end)
    other_outputs, other_left = _after(comparison, last, last, end)
    if kept := comparison.differences(left, other_left):
        raise writes_from_rows(kept[0][1])
    if comparison.differences(outputs, other_outputs):
        left = comparison.parts[-1].trace.left
        raise writes_from_rows(
            (comparison.differences(left, comparison.whole.trace.left) or [*left])[0][1]
        )


def _after(
    comparison: Comparison, first: range, second: range, read: Callable[[PassContext, Tree], Seen]
) -> Seen:
    """Read a pass that follows another, and take both back."""
    try:
        for rows in first, second:
            with comparison.running(rows) as (context, output):
                seen = read(context, output)
        return seen
    finally:
        comparison.rehearsal.restore()


def _check_meddling(comparison: Comparison) -> None:
    """Have another replica seem to write, all through a pass, to what they share."""
    try:
        for _ in range(2):
            with comparison.running(comparison.shards[-1], 1 - comparison.coin):
                theirs = [(holder, snapshot(holder)) for holder in comparison.whole.trace.outside]
        comparison.rehearsal.restore()

        def meddle() -> None:
            for holder, items in theirs:
                refill(holder, items)

        with comparison.running(comparison.all_rows, meddle=meddle) as (context, output):
            parts = comparison.outputs(context, output)
        wanted = {path: comparison.whole.parts.get(path) for path in parts}
        differs = bool(comparison.differences(parts, wanted))
    except Exception as error:
        if is_fatal_to_card(error):
            raise
        differs = True
    finally:
        comparison.rehearsal.restore()
    if differs:
        raise UnsplittableError(
            "forward writes and reads a value outside the model, which all the devices share"
        )


def _trace_of(comparison: Comparison, rows: range) -> Trace:
    try:
        with comparison.running(rows):
            return comparison.rehearsal.trace()
    finally:
        comparison.rehearsal.restore()
