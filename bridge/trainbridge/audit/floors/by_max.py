"""Reading a floor from Python's ``max``, which shows it however far the count is from it."""

import math
from itertools import islice

import numpy as np

from trainbridge.audit.comparison import Compare, Comparison
from trainbridge.audit.floors.max_calls import Floored, floored, watching_max
from trainbridge.audit.floors.rules import Scalars, in_every_form, lacks_a_floor
from trainbridge.audit.samples import fullest_rows, has_listed_rows, repeated, whole
from trainbridge.audit.term_rules import Scalar, as_one, has_no_loss, weight_of
from trainbridge.engines.contract.terms import ByTerms, Term, TermRule, form_of
from trainbridge.errors import unless_fatal
from trainbridge.values.batch import Batch

_MOST_CALLS = 16  # Each takes a run.


def by_max(
    known: Scalars, batch: Batch, least_rows: int, compare: Compare
) -> tuple[Scalars, Comparison] | None:
    """Find the calls that take a count, and then which terms they divide."""
    rows = repeated(batch.take(np.array(fullest_rows(batch) or [0])), least_rows)
    with watching_max() as once:
        plain = compare(whole(rows))
    if not once:
        return None
    has_no_items = any(0 in pair for pair in once.values())
    if has_no_items or any(_is_zero(plain.whole.parts.get(path)) for path in known):
        with watching_max() as once:  # The model may pick its items in other rows.
            plain = compare(whole(rows := batch))
    with watching_max() as on_two:
        compare(whole(repeated(rows, 2)))
    found, sees_items = dict(known), has_listed_rows(batch) or plain.whole.trace.reads_values
    for call in islice(floored(once, on_two), _MOST_CALLS):
        # A count that has gone with the rows may yet be raised, for a shard that has no item.
        hides_none = sees_items and call.items * least_rows <= call.floor * rows.rows
        with unless_fatal(), watching_max(doubled=call.call):
            doubled = compare(whole(rows)).whole.parts
            for path, join in found.items():
                before, after = plain.whole.parts.get(path), doubled.get(path)
                if isinstance(before, Scalar) and isinstance(after, Scalar):
                    found[path] = _with_call(join, call, before, after, hides_none)
    plain.joins |= found  # It has no shards, and so has found none itself.
    return found, plain


def _is_zero(value: object) -> bool:
    return isinstance(value, Scalar) and all(map(has_no_loss, value.terms))


def _with_call(
    known: ByTerms, call: Floored, plain: Scalar, doubled: Scalar, hides_none: bool
) -> ByTerms:
    form = form_of(plain.terms)
    if form != form_of(doubled.terms) or _is_zero(plain):
        return known
    common = _mean_over(call, (0,), as_one(plain.terms), as_one(doubled.terms))
    if common and call.adds_up:
        known = in_every_form(known, common.floor, common.unit)
    if not (ruled := plain.matched_to(known)):
        return known
    each = zip(ruled, doubled.matched_to(known) or (), strict=True)
    rules = tuple(_rule_with(call, old, x, other, hides_none) for (x, old), (other, _) in each)
    return ByTerms({**known.rules, form if form in known.rules else None: rules})


def _rule_with(
    call: Floored, old: TermRule, plain: Term, doubled: Term, hides_none: bool
) -> TermRule:
    if not (lacks_a_floor(old) and (call.adds_up or old.kind == "mean")):
        return old
    moved = _moved_factors(plain, doubled)
    if not (mean := _mean_over(call, old.counts or moved[:1], plain, doubled)):
        # Any less may be rounding, as when the call sets the size of a chunk.
        is_halved = plain.core and math.isclose(plain.core, 2 * doubled.core, rel_tol=1e-3)
        return TermRule("rows") if old.kind == "sum" and (moved or is_halved) else old
    if old.kind != "mean" or call.floor > 1:
        return mean
    return old._replace(floor=mean.floor) if hides_none and old.per_row and not old.is_read else old


def _mean_over(
    call: Floored, counts: tuple[int, ...], plain: Term, doubled: Term
) -> TermRule | None:
    """There is none unless the call's result is in these counts, and in no other factor."""
    moved, mean = _moved_factors(plain, doubled), TermRule("mean", counts)
    if len(moved) != 1 or moved[0] not in counts:
        return None
    weight = weight_of(plain, mean, 0)
    if not (weight > 0 and math.isclose(weight_of(doubled, mean, 0), 2 * weight, rel_tol=1e-3)):
        return None
    per_item = weight / max(call.items, call.floor)
    return mean._replace(floor=per_item * call.floor, unit=min(per_item * call.items, 1))


def _moved_factors(plain: Term, doubled: Term) -> tuple[int, ...]:
    pairs = enumerate(zip(plain.factors, doubled.factors, strict=True))
    return tuple(at for at, (x, y) in pairs if not math.isclose(x.value, y.value, rel_tol=1e-2))
