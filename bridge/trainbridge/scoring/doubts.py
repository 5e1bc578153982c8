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
from trainbridge.engines.contract.terms import Doubt, Factor, Term, TermRule


def doubt_of_batch(context: PassContext, term: Term, rule: TermRule, rows: int) -> Doubt | None:
    """A whole batch can be counted again, so a doubt costs only time."""
    if not (counts := _inexact_counts(term, rule)):
        return None
    count, weight = counts[0], number(context.ops, weight_of(term, rule, rows))
    if count.clamped_from is not None:
        share = count.clamped_from / number(context.ops, count.value)
        return Doubt(weight, weight * share) if share < 1 else None
    if not (context.plan.batch.is_divisible and may_be_least(weight, rule.unit)):
        return None
    term = term._replace(core=number(context.ops, term.core))  # One wait for all that follows.
    signs = follows_zero, is_zero = signs_of(term, rule)
    is_a_row = _is_of_rows(rule, weight, rows) and not count.is_computed
    has_one_item = count.follows_one and not is_zero
    if has_one_item or (is_a_row and not _may_be_empty(context, term, rule)):
        return None
    has_fractions = 0 < 2 * rule.unit < weight and not follows_zero
    return Doubt(weight, signs=signs, has_fractions=has_fractions)


def signs_of(term: Term, rule: TermRule) -> tuple[bool, bool]:
    """Of a batch that has no items."""
    return any(count.follows_zero for count in _inexact_counts(term, rule)), has_no_loss(term)


def is_shard_in_doubt(context: PassContext, term: Term, rule: TermRule) -> bool:
    """Its batch then runs whole. Between ranks that is an error, so it takes more evidence."""
    if not (counts := _inexact_counts(term, rule)):
        return False
    rows, values = context.shard.rows, [number(context.ops, each.value) for each in counts]
    weight = values[0] if len(rule.counts) == 1 and counts[0].divides else math.nan
    if not _is_of_rows(rule, weight, rows):
        if any(map(may_be_clamped, counts, values)):
            return True
    elif not context.plan.can_be_repeated:
        return rows == 1 and counts[0].is_of_nothing
    return may_be_least(weight, rule.unit) and _may_be_empty(context, term, rule)


def _inexact_counts(term: Term, rule: TermRule) -> list[Factor]:
    counts = (term.factors[index] for index in rule.counts)
    return [count for count in counts if not (count.is_exact or count.is_unclamped)]


def _is_of_rows(rule: TermRule, weight: float, rows: int) -> bool:
    """A sample of equal shards is in proportion by itself. Then a row's weight is not the unit."""
    pairs = (rule.per_row, rule.unit), (weight, rule.unit * rows)
    return rule.per_row > 0 and all(math.isclose(*pair, rel_tol=1e-5) for pair in pairs)


def _may_be_empty(context: PassContext, term: Term, rule: TermRule) -> bool:
    if any(count.follows_zero for count in _inexact_counts(term, rule)):
        return not rule.ignores_zeros
    is_unproven = rule.is_blind and not rule.per_row
    return is_unproven or is_zeroed(term) or not number(context.ops, term.core)
