"""Telling when a mean's count may have been raised, as by ``max(count, 1)``."""

import math

from trainbridge.audit.term_rules import (
    has_no_loss,
    is_zeroed,
    may_be_clamped,
    may_be_least,
    number,
    scales_of,
    weight_of,
)
from trainbridge.engines.contract.program import PassContext
from trainbridge.engines.contract.terms import NEGLIGIBLE, Doubt, Factor, Place, Term, TermRule

RAISED = "a count that the loss divides by may have been clamped"


def doubt_of(
    context: PassContext, term: Term, rule: TermRule, rows: int, place: Place
) -> Doubt | None:
    """The rows can be counted again, so a doubt costs only time."""
    if not (counts := _inexact_counts(term, rule)):
        return None
    count, weight = counts[0], number(context.ops, weight_of(term, rule, rows))
    if count.clamped_from is not None:
        share = count.clamped_from / number(context.ops, count.value)
        return Doubt(weight, place, weight * share) if share < 1 else None
    is_replaced = _is_replaced(count, rule, rows)
    is_low = is_replaced or _may_be_at_a_floor(count, weight, rule, rows)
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
    is_at_floor = is_low and bool(rule.floor)
    is_told = (count.follows_zero and weight <= unit) or (count.follows_one and weight <= 1)
    is_usual = math.isclose(weight, rule.per_row * rows) and rule.is_even is not False
    looks_true = (is_usual or _was_seen(count, rule, rows)) and not (is_at_floor or is_replaced)
    return Doubt(
        weight,
        place,
        signs=signs_of(term, rule),
        core=float(term.core),
        unit=unit,
        is_at_floor=is_at_floor,
        is_replaced=is_replaced,
        needs_proof=not (is_told or looks_true),
        is_least=not (is_replaced and weight > max(rule.least, rule.floor)),
    )


def signs_of(term: Term, rule: TermRule) -> tuple[bool, bool]:
    """Of a batch that has no items."""
    return any(count.follows_zero for count in _inexact_counts(term, rule)), has_no_loss(term)


def is_shard_in_doubt(context: PassContext, term: Term, rule: TermRule) -> bool:
    """Its batch then runs whole. Between ranks that is an error, so it takes more evidence."""
    if not (counts := _inexact_counts(term, rule)):
        return False
    rows = context.shard.rows
    if any(count.clamped_from is not None for count in counts):
        return True
    values = [number(context.ops, each.value) for each in counts]
    weight = values[0] if len(rule.counts) == 1 and counts[0].divides else math.nan
    if not _is_of_rows(rule, weight, rows):
        if any(map(may_be_clamped, counts, values)) or _is_replaced(counts[0], rule, rows):
            return True
        if values[0] < NEGLIGIBLE and counts[0].divides:  # Nothing but an epsilon.
            return bool(number(context.ops, term.core))
        own = number(context.ops, weight_of(term, rule, rows)) if math.isnan(weight) else weight
        is_evidence = context.plan.can_be_repeated or rule.is_read or rule.floor
        if is_evidence and _may_be_at_a_floor(counts[0], own, rule, rows):
            return True
    elif not context.plan.can_be_repeated:
        return rows == 1 and counts[0].is_of_nothing
    return may_be_least(weight, rule.unit) and _may_be_empty(context, term, rule)


def _is_replaced(count: Factor, rule: TermRule, rows: int) -> bool:
    """Python has always divided by the very count that it read, and now by something else."""
    if not rule.is_read or rule.per_row or count.is_read or count.is_computed:
        return False
    return count.follows_zero or not _was_seen(count, rule, rows)


def _may_be_at_a_floor(count: Factor, weight: float, rule: TermRule, rows: int) -> bool:
    """A weight that is above any other is no floor. Nor is a count that Python has read."""
    highest = rule.floor or (0 if count.is_read else rule.least)
    if math.isclose(weight, highest, rel_tol=1e-6):  # True counts often reach their least.
        # An audit of one row has only its copies, which are always even.
        is_even = rule.is_even and (rows > 1 or math.isclose(weight, rule.per_row))
        looks_true = not rule.floor and (is_even or _was_seen(count, rule, rows))
        return weight > NEGLIGIBLE and (rule.is_read or not looks_true)
    return NEGLIGIBLE < weight < highest


def _was_seen(count: Factor, rule: TermRule, rows: int) -> bool:
    """Python has read just that many, or such a part of it as it always has."""
    seen = count.seen - {rows} if rule.is_even is False else count.seen  # Most code asks for those.
    return not scales_of(count.value, seen).isdisjoint({1, *rule.scales})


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
