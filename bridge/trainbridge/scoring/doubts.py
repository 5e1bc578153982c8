"""Telling when a mean's count may have been raised, as by ``max(count, 1)``."""

import math

from trainbridge.audit.term_rules import (
    has_no_loss,
    is_zeroed,
    may_be_clamped,
    may_be_least,
    number,
    weight_of,
)
from trainbridge.engines.contract.program import PassContext
from trainbridge.engines.contract.terms import NEGLIGIBLE, Doubt, Factor, Place, Term, TermRule

RAISED = "a count that the loss divides by may have been clamped"


def doubt_of(context: PassContext, term: Term, rule: TermRule, place: Place) -> Doubt | None:
    """The rows can be counted again, so a doubt costs only time."""
    if not (counts := _inexact_counts(term, rule)):
        return None
    count, rows = counts[0], context.shard.rows
    weight = number(context.ops, weight_of(term, rule, rows))
    if count.clamped_from is not None:
        share = count.clamped_from / number(context.ops, count.value)
        return Doubt(weight, place, weight * share) if share < 1 else None
    is_low = _may_be_at_a_floor(count, weight, rule, rows)
    if not (context.plan.batch.is_divisible and (is_low or may_be_least(weight, rule.unit))):
        return None
    term = term._replace(core=number(context.ops, term.core))  # One wait for all that follows.
    is_a_row = _is_of_rows(rule, weight, rows) and not (is_low or count.is_computed)
    has_one_item = count.follows_one and not (is_low or has_no_loss(term))
    if has_one_item or (is_a_row and not _may_be_empty(context, term, rule)):
        return None
    if not context.plan.is_split:  # An audit may show it to be true.
        context.plan.has_new_terms |= is_low and weight < rule.least
    unit = rule.unit or weight
    unit = min(unit, 1) if is_low and weight < unit else unit
    doubt = Doubt(weight, place, signs=signs_of(term, rule), core=float(term.core), unit=unit)
    if not is_low:
        return doubt
    if rule.floor:
        return doubt._replace(is_at_floor=True, hides_items=weight > unit)
    may_be_some = weight > (unit if count.follows_zero else 1)
    return doubt._replace(hides_items=may_be_some and not _looks_true(count, rule, rows))


def signs_of(term: Term, rule: TermRule) -> tuple[bool, bool]:
    """Of a batch that has no items."""
    return any(count.follows_zero for count in _inexact_counts(term, rule)), has_no_loss(term)


def is_raised(context: PassContext, term: Term, rule: TermRule) -> bool:
    """A clamp has changed its count, or that is nothing but an epsilon."""
    if not (counts := _inexact_counts(term, rule)):
        return False
    if any(count.clamped_from is not None for count in counts):
        return True
    is_an_epsilon = counts[0].divides and number(context.ops, counts[0].value) < NEGLIGIBLE
    return is_an_epsilon and bool(number(context.ops, term.core))


def may_be_raised(context: PassContext, term: Term, rule: TermRule) -> bool:
    """For a shard whose batch can be run whole, which is cheaper than to count it again."""
    if not (counts := _inexact_counts(term, rule)):
        return False
    rows, values = context.shard.rows, [number(context.ops, each.value) for each in counts]
    weight = values[0] if len(rule.counts) == 1 and counts[0].divides else math.nan
    if not _is_of_rows(rule, weight, rows):
        if any(map(may_be_clamped, counts, values)):
            return True
        own = number(context.ops, weight_of(term, rule, rows)) if math.isnan(weight) else weight
        if _may_be_at_a_floor(counts[0], own, rule, rows):
            return True
    return may_be_least(weight, rule.unit) and _may_be_empty(context, term, rule)


def _may_be_at_a_floor(count: Factor, weight: float, rule: TermRule, rows: int) -> bool:
    """A weight that is above any other is no floor. Nor is a count that Python has read."""
    highest = rule.floor or (0 if count.is_read else rule.least)
    if math.isclose(weight, highest, rel_tol=1e-6):  # True counts often reach their least.
        is_suspect = rule.is_read or rule.floor or not _looks_true(count, rule, rows)
        return weight > NEGLIGIBLE and bool(is_suspect)
    return NEGLIGIBLE < weight < highest


def _looks_true(count: Factor, rule: TermRule, rows: int) -> bool:
    """It goes with the rows, or is a tensor's size. Most code asks for the rows in any case."""
    is_by_accident = count.is_size and count.value == rows and rule.is_even is False
    return bool(rule.is_even or (count.is_size and not is_by_accident))


def _inexact_counts(term: Term, rule: TermRule) -> list[Factor]:
    counts = (term.factors[index] for index in rule.counts)
    return [count for count in counts if not (count.is_exact or count.is_unclamped)]


def _is_of_rows(rule: TermRule, weight: float, rows: int) -> bool:
    """A sample of equal shards is in proportion by itself. Then a row's weight is not the unit."""
    pairs = (rule.per_row, rule.unit), (weight, rule.unit * rows)
    is_past_floor = weight > rule.floor * (1 + 1e-6)
    return (
        rule.per_row > 0
        and is_past_floor
        and all(math.isclose(*pair, rel_tol=1e-5) for pair in pairs)
    )


def _may_be_empty(context: PassContext, term: Term, rule: TermRule) -> bool:
    if any(count.follows_zero for count in _inexact_counts(term, rule)):
        return not rule.ignores_zeros
    is_unproven = rule.is_blind and not rule.per_row
    return is_unproven or is_zeroed(term) or not number(context.ops, term.core)
