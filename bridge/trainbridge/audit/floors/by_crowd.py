"""Passing a floor with more items than a batch has, however the count was raised to it."""

import math

from trainbridge.audit.comparison import Compare, Comparison
from trainbridge.audit.floors.rules import Scalars, in_every_form, may_be_under_a_floor
from trainbridge.audit.samples import crowded, repeated, twice, whole
from trainbridge.audit.term_rules import Scalar, as_one, weight_of
from trainbridge.engines.contract.terms import NEGLIGIBLE, UNSEEN, ByTerms, Term, TermRule
from trainbridge.values.batch import Batch
from trainbridge.values.outputs import Path

_FEWEST_ROWS, _ENOUGH_ROWS, _MOST_ROWS = 4, 64, 256
_MOST_BATCHES = 16  # In a crowd, which keeps its cost to that of a few steps.


def by_crowd(
    known: Scalars, batch: Batch, least_rows: int, compare: Compare
) -> tuple[Scalars, Comparison] | None:
    """Run one row, which is at any floor, and then a crowd of items, which is to be past it."""
    if not any(may_be_under_a_floor(rule) for x in known.values() for rule in x.every_rule):
        return None
    one = compare(whole(repeated(batch.first_rows(1), least_rows)))
    if not any(_is_scaled(one.whole.parts.get(path)) for path in known):
        return None
    wanted = min(max(_MOST_BATCHES * batch.rows, _ENOUGH_ROWS), _MOST_ROWS, one.room)
    crowd = compare(crowded(batch, max(_FEWEST_ROWS, batch.rows, wanted)))
    if any(_has_fewer_items(join, known[path]) for path, join in _joins(crowd, known).items()):
        crowd = compare(twice(repeated(batch, max(1, wanted // (2 * batch.rows)))))
    if any(join.straddles_a_floor for join in _joins(crowd, known).values()):
        crowd = compare(twice(crowd.sample))
    return {path: _revised(join, one, crowd, path) for path, join in known.items()}, crowd


def _joins(crowd: Comparison, known: Scalars) -> Scalars:
    return {path: x for path, x in crowd.joins.items() if path in known and isinstance(x, ByTerms)}


def _has_fewer_items(crowd: ByTerms, known: ByTerms) -> bool:
    """A model that picks its own items may pick none in the row that looks fullest."""
    if crowd.is_blind:
        return not known.is_blind
    return known.straddles_a_floor and not (crowd.straddles_a_floor or "mean" in crowd.kinds)


def _is_scaled(value: object) -> bool:
    """Or it may have been, where nobody saw."""
    terms = value.terms if isinstance(value, Scalar) else ()
    return any(term.factors or term.origin in ("", UNSEEN) for term in terms)


def _revised(known: ByTerms, one: Comparison, crowd: Comparison, path: Path) -> ByTerms:
    join, few, many = crowd.joins.get(path), one.whole.parts.get(path), crowd.whole.parts.get(path)
    if not (isinstance(join, ByTerms) and isinstance(few, Scalar) and isinstance(many, Scalar)):
        return known
    (form,), of_one_row = join.rules, few.matched_to(join)
    if not math.isfinite(many.value):
        return known
    floor, count = (as_one(x.terms).factors[0].value for x in (few, many))
    if count > floor > NEGLIGIBLE and join.kinds == {"mean"}:
        known = in_every_form(known, floor, min(1, *(rule.unit for rule in join.every_rule)))
    if form not in known.rules or of_one_row is None:
        return known
    each = zip(known.rules[form], of_one_row, many.matched_to(join) or (), strict=True)
    rules = (_with_floor(old, new, term, of_crowd) for old, (term, new), (of_crowd, _) in each)
    return ByTerms({**known.rules, form: tuple(rules)})


def _with_floor(old: TermRule, new: TermRule, of_one_row: Term, of_crowd: Term) -> TermRule:
    if not may_be_under_a_floor(old) or new.kind in ("sum", "zero"):
        return old
    if new.kind != "mean":
        return old if new.is_blind else TermRule("rows")
    floor = old.least or weight_of(of_one_row, new, 0)
    if not weight_of(of_crowd, new, 0) > floor > NEGLIGIBLE:
        return old
    return TermRule("mean", new.counts, unit=min(new.unit, 1), floor=floor)
