"""Telling, from a whole run and its shards, whether each term is a mean, a sum or neither."""

import math
from collections.abc import Hashable, Sequence

from trainbridge.audit.term_rules import (
    NEGLIGIBLE,
    Scalar,
    as_one,
    guess,
    is_zeroed,
    may_be_clamped,
    numerator_of,
    weight_of,
)
from trainbridge.engines.contract.operations import Operations
from trainbridge.engines.contract.terms import (
    ByTerms,
    Factor,
    Term,
    TermRule,
    form_of,
)


def find_rules(
    ops: Operations, whole: Scalar, parts: Sequence[Scalar], rows: Sequence[int], tolerance: float
) -> tuple[ByTerms, bool]:
    """Return the rules that fit best, and whether they do give the whole."""
    form: Hashable = form_of(whole.terms)
    is_lone = False  # What only one shard has adds up whatever it is, be it a mean or a norm.
    if any(form_of(part.terms) != form for part in parts):  # As with a loop over the rows.
        others = [[term for term in part.terms if _is_no_sum(term)] for part in parts]
        with_values = [terms for terms in others if not all(map(is_zeroed, terms))]
        is_lone = 1 in (sum(map(bool, others)), len(with_values))
        form, (whole, *parts) = (
            None,
            [Scalar(x.value, (as_one(x.terms),)) for x in (whole, *parts)],
        )
    columns = zip(whole.terms, *(part.terms for part in parts), strict=True)
    rules, hold = zip(*(_rule(ops, w, each, rows, tolerance) for w, *each in columns), strict=True)
    if is_lone and rules[0].kind in ("sum", "rows"):
        return ByTerms({form: (TermRule("rows", is_blind=True),)}), False
    return ByTerms({form: rules}), all(hold)


def with_earlier_rules(join: ByTerms, earlier: ByTerms) -> ByTerms:
    """Return ``join``, with what was known before of the terms that its sample left open."""
    each = ((form, earlier.rules.get(form, rules), rules) for form, rules in join.rules.items())
    return ByTerms({form: tuple(map(_better, old, new)) for form, old, new in each})


def _better(old: TermRule, new: TermRule) -> TermRule:
    """On some rows a count is alike in all the shards, or is that of the rows, only by chance."""
    if old.is_blind:
        return new
    lost = {*old.counts} - {*new.counts}
    has_lost_a_count = {*new.counts} < {*old.counts} and (new.counts or lost <= {*new.ones})
    better = old if new.is_blind or has_lost_a_count else new
    return better._replace(counts_rows=new.counts_rows and (old.counts_rows or not old.counts))


def _is_no_sum(term: Term) -> bool:
    return bool(term.core) and guess(term).kind not in ("sum", "same")


def _rule(
    ops: Operations, whole: Term, parts: Sequence[Term], rows: Sequence[int], tolerance: float
) -> tuple[TermRule, bool]:
    varied = tuple(
        index
        for index, factor in enumerate(whole.factors)
        if not all(_adds_up([part.factors[index].value], factor.value, 1e-6) for part in parts)
        or _may_count_nothing(whole, factor)
    )
    if not (varied or whole.core):  # Python may have raised a count to 1.
        varied = tuple(i for i, f in enumerate(whole.factors) if _is_a_plain_one(f))[:1]
    is_blind = not abs(whole.core) > 0
    ones = tuple(
        index
        for index, factor in enumerate(whole.factors)
        if index not in varied and factor.divides and not factor.is_exact and factor.value == 1
    )
    mean = TermRule("mean", varied, ones=ones)
    is_learnt = any(whole.factors[index].has_gradient for index in varied)
    is_counted = varied and not is_learnt and _counts_add_up(whole, parts, mean)
    if is_counted:
        wanted, *sums = (numerator_of(ops, x, mean, scaled=False) for x in (whole, *parts))
        counts_rows = [weight_of(x, mean, 0) for x in (whole, *parts)] == [sum(rows), *rows]
        mean = mean._replace(counts_rows=counts_rows, is_blind=is_blind)
        if _adds_up(sums, wanted, tolerance):
            return mean, True
    # A coefficient that is zero today must not hide what it multiplies.
    wanted, *values = (
        numerator_of(ops, x._replace(factors=tuple(x.factors[i] for i in varied)), TermRule("sum"))
        for x in (whole, *parts)
    )
    sums_rows = not varied and all(part.size < whole.size for part in parts)
    if not (wanted or any(values)):
        return TermRule("sum" if sums_rows else "zero", ones=ones, is_blind=True), True
    # If only one shard has any, it takes the operations to show a sum, and one over the rows.
    is_lone = sum(map(bool, values)) == 1
    # Then a count that it is divided by must also be one that it is multiplied by.
    is_counted_once = len({whole.factors[index].divides for index in varied}) == 1
    shows_a_sum = whole.origin and not is_counted_once
    if _adds_up(values, wanted, tolerance) and (shows_a_sum or not is_lone):
        is_over_columns = whole.size and all(part.size == whole.size for part in parts)
        each = enumerate(whole.factors)  # A 1.0 may also be the reciprocal of a count.
        ones += tuple(i for i, f in each if i not in varied and not f.divides and f.value == 1)
        may_count = is_lone and not varied and bool(whole.factors)
        rule = TermRule("sum", ones=ones, is_blind=is_blind or may_count, is_lone=may_count)
        return rule, not (is_lone and is_over_columns)
    if all(_adds_up([value], wanted, min(tolerance, 1e-5)) for value in values):
        return TermRule("same", ones=ones), True
    # A mean of the shards' values may fit today. But so does a mean whose count is hidden, until
    # there is padding, and a clamped mean, until it reaches its bound.
    return (mean if is_counted else TermRule("rows", ones=ones)), False


def _may_count_nothing(term: Term, factor: Factor) -> bool:
    """A count that is empty on the whole sample does not vary. It is 0, tiny, or clamped to 1."""
    if not factor.divides or (factor.is_exact and factor.is_inside and factor.value):
        return False
    is_one = factor.value == 1 and factor.is_computed
    is_raised = is_one or factor.is_clamped
    return bool(is_raised or (factor.value < NEGLIGIBLE and not abs(term.core) > 0))


def _is_a_plain_one(factor: Factor) -> bool:
    return factor.divides and factor.value == 1 and not (factor.is_exact and factor.is_inside)


def _counts_add_up(whole: Term, parts: Sequence[Term], rule: TermRule) -> bool:
    def is_doubtful(part: Term) -> bool:
        count, *others = (part.factors[index] for index in rule.counts)
        return not others and may_be_clamped(count, count.value)

    wanted = weight_of(whole, rule, 0)
    least = sum(weight_of(part, rule, 0) for part in parts if not is_doubtful(part))
    most = sum(weight_of(part, rule, 0) for part in parts)
    return bool(least * (1 - 1e-4) - NEGLIGIBLE <= wanted <= most * (1 + 1e-4))


def _adds_up(values: Sequence[float], wanted: float, tolerance: float) -> bool:
    if not all(map(math.isfinite, (*values, wanted))):
        return not (math.isfinite(wanted) or math.isfinite(sum(values)))
    return abs(sum(values) - wanted) <= tolerance * max(abs(wanted), sum(map(abs, values)))
