"""Telling, from a whole run and its shards, whether each term is a mean, a sum or neither."""

import math
from collections.abc import Hashable, Sequence

from trainbridge.audit.term_rules import (
    Scalar,
    as_one,
    common_unit,
    guess,
    has_no_loss,
    is_zeroed,
    may_be_clamped,
    may_be_least,
    numerator_of,
    scales_of,
    weight_of,
)
from trainbridge.engines.contract.operations import Operations
from trainbridge.engines.contract.terms import (
    NEGLIGIBLE,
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
    is_empty = _may_be_over_nothing(whole.terms)
    found = (_rule(ops, term, each, rows, tolerance, is_empty) for term, *each in columns)
    rules, hold = zip(*found, strict=True)
    if is_lone and rules[0].kind in ("sum", "rows"):
        return ByTerms({form: (TermRule("rows", is_blind=True),)}), False
    if _are_chunks_of_a_sum(rules, whole, parts, tolerance):
        rules = tuple(map(_as_chunk, rules, whole.terms))
    return ByTerms({form: rules}), all(hold)


def with_earlier_rules(join: ByTerms, earlier: ByTerms) -> ByTerms:
    """Return ``join``, with what was known before of other forms, and of terms left open."""
    each = ((form, earlier.rules.get(form, rules), rules) for form, rules in join.rules.items())
    better = {form: tuple(map(_better, old, new)) for form, old, new in each}
    return ByTerms({**earlier.rules, **better})


def with_free_coefficients(join: ByTerms) -> ByTerms:
    """A sum's factor may have been drawn, and then moves in every pass but an audit's."""

    def freed(rule: TermRule) -> TermRule:
        ones = tuple((index, value) for index, value in rule.held if value == 1)
        return rule if rule.saw_no_items else rule._replace(held=ones)

    return ByTerms({form: tuple(map(freed, rules)) for form, rules in join.rules.items()})


def _better(old: TermRule, new: TermRule) -> TermRule:
    """On some rows a count is alike in all the shards, or is that of the rows, only by chance."""
    if old.floor and (new.kind != "sum" or new.is_blind or _has_lost_a_count(old, new)):
        return old
    # A count that has turned into the number of rows may have them for its floor.
    is_read = old.is_read and (new.is_read or bool(new.per_row and not old.per_row))
    if old.counts and not math.isclose(old.per_row, new.per_row):
        new = new._replace(per_row=0.0)
    if old.counts and old.counts == new.counts:
        least = min(old.least or new.least, new.least or old.least)
        shown = [rule.is_even for rule in (old, new) if rule.is_even is not None]
        is_even, scales = all(shown) if shown else None, old.scales & new.scales
        new = new._replace(least=least, is_read=is_read, scales=scales, is_even=is_even)
    if old.is_blind or (old.saw_no_items and not new.saw_no_items):
        return new._replace(unit=common_unit(old.unit if old.per_row else 0, new.unit))
    if old.kind == new.kind == "sum":  # What has moved on all the shards alike is no floor.
        new = new._replace(
            held=tuple(each for each in new.held if each in old.held or each[1] == 1)
        )
    knows_less = new.is_blind or (new.saw_no_items and not old.saw_no_items)
    better = old if knows_less or _has_lost_a_count(old, new) else new
    ignores_zeros = bool(new.per_row) and (old.ignores_zeros or new.ignores_zeros)
    unit = common_unit(old.unit, new.unit)
    return better._replace(
        per_row=new.per_row, ignores_zeros=ignores_zeros, unit=unit, is_even=new.is_even
    )


def _has_lost_a_count(old: TermRule, new: TermRule) -> bool:
    """At its floor, a count looks like a constant. Any higher constant is one, after an edit."""
    highest = max(1, old.floor, old.least) * (1 + 1e-6)
    floors = {index for index, value in new.held if value <= highest}
    return {*new.counts} < {*old.counts} and bool(new.counts or {*old.counts} <= floors)


def _are_chunks_of_a_sum(
    rules: Sequence[TermRule], whole: Scalar, parts: Sequence[Scalar], tolerance: float
) -> bool:
    """A shard cuts its chunks elsewhere, so only their total adds up."""
    kinds, values = [rule.kind for rule in rules], [part.value for part in parts]
    if kinds.count("rows") < 2 or "mean" in kinds or sum(map(bool, values)) < 2:
        return False
    return math.isfinite(whole.value) and _adds_up(values, whole.value, tolerance)


def _as_chunk(rule: TermRule, term: Term) -> TermRule:
    if rule.kind != "rows":
        return rule
    return TermRule("sum", held=tuple(_possible_floors(term, ()).items()))


def _is_no_sum(term: Term) -> bool:
    return bool(term.core) and guess(term).kind not in ("sum", "same")


def _rule(
    ops: Operations,
    whole: Term,
    parts: Sequence[Term],
    rows: Sequence[int],
    tolerance: float,
    is_empty: bool,
) -> tuple[TermRule, bool]:
    varied = _varied_factors(whole, parts)
    is_blind = has_no_loss(whole) or (is_empty and not varied)
    varied = varied or _raised_count(whole, is_empty)
    ones = tuple(
        (index, 1.0)
        for index, factor in enumerate(whole.factors)
        if index not in varied and factor.divides and not factor.is_exact and factor.value == 1
    )
    mean = TermRule("mean", varied, held=ones, is_blind=is_blind)
    is_learnt = any(whole.factors[index].has_gradient for index in varied)
    is_counted = varied and not is_learnt and _counts_add_up(whole, parts, mean)
    if is_counted:
        wanted, *sums = (numerator_of(ops, x, mean, scaled=False) for x in (whole, *parts))
        mean = _with_unit(mean, whole, parts, rows)
        if _adds_up(sums, wanted, tolerance):
            return mean, True
    least = 0.0 if is_counted else _least_if_raised(whole, parts, mean)
    hides_a_floor = least > 1 and has_no_loss(whole)  # Zeros add up, whatever divides them.
    if not hides_a_floor and (found := _as_no_mean(ops, whole, parts, tolerance, mean)):
        return found
    # A mean of the shards' values may fit today. But so does a mean whose count is hidden, until
    # there is padding, and a clamped mean, until it reaches its bound.
    if is_counted:
        return mean, False
    return TermRule("rows", least=least, held=ones), False


def _as_no_mean(
    ops: Operations, whole: Term, parts: Sequence[Term], tolerance: float, mean: TermRule
) -> tuple[TermRule, bool] | None:
    """Try it as a sum, and as the same on all the shards. It has been tried as this ``mean``."""
    varied, is_blind = mean.counts, mean.is_blind
    # A coefficient that is zero today must not hide what it multiplies.
    wanted, *values = (
        numerator_of(ops, x._replace(factors=tuple(x.factors[i] for i in varied)), TermRule("sum"))
        for x in (whole, *parts)
    )
    summed = _as_sum(whole, parts, mean)
    if not (wanted or any(values)):
        sums_rows = not varied and all(part.size < whole.size for part in parts)
        return summed._replace(kind="sum" if sums_rows else "zero", is_blind=True), True
    # If only one shard has any, it takes the operations to show a sum, and one over the rows.
    is_lone = sum(map(bool, values)) == 1
    # Then a count that it is divided by must also be one that it is multiplied by.
    is_counted_once = len({whole.factors[index].divides for index in varied}) == 1
    shows_a_sum = whole.origin and not is_counted_once
    if _adds_up(values, wanted, tolerance) and (shows_a_sum or not is_lone):
        is_over_columns = whole.size and all(part.size == whole.size for part in parts)
        has_few_items = is_lone or (any(map(_follows_zero, parts)) and not _follows_zero(whole))
        may_count = has_few_items and bool(whole.factors) and not (varied or is_blind)
        held = dict(summed.held) | _possible_floors(whole, varied)
        rule = summed._replace(
            held=tuple(held.items()), is_blind=is_blind or may_count, is_lone=may_count
        )
        return rule, not (is_lone and is_over_columns)
    if all(_adds_up([value], wanted, min(tolerance, 1e-5)) for value in values):
        return TermRule("same", held=mean.held), True
    return None


def _as_sum(whole: Term, parts: Sequence[Term], mean: TermRule) -> TermRule:
    """Some divisors may be the same on every shard only since none had an item."""
    empty = {
        index: factor.value
        for index, factor in enumerate(whole.factors)
        if factor.divides
        and not (factor.is_inside or factor.has_gradient)
        and (factor.follows_zero or (factor.is_exact and factor.is_computed and factor.value == 1))
        and all(part.factors[index].value == factor.value for part in parts)
    }
    held = tuple((dict(mean.held) | empty).items())
    return TermRule("sum", held=held, saw_no_items=bool(empty), is_blind=mean.is_blind)


def _possible_floors(whole: Term, varied: Sequence[int]) -> dict[int, float]:
    """A sum's factor may be a count that has yet to pass its floor, or the reciprocal of one."""

    def may_be_one(factor: Factor) -> bool:
        if factor.is_computed and not factor.divides:  # Reading it may cost a wait.
            return factor.value == 1
        return factor.value > 0 and not (factor.is_exact or factor.has_gradient)

    return {i: f.value for i, f in enumerate(whole.factors) if i not in varied and may_be_one(f)}


def _varied_factors(whole: Term, parts: Sequence[Term]) -> tuple[int, ...]:
    """A share that a mean is divided by is a part of its count, though all shards have the same."""
    is_a_mean = any(factor.is_inside and factor.divides for factor in whole.factors)
    return tuple(
        index
        for index, factor in enumerate(whole.factors)
        if not all(_adds_up([part.factors[index].value], factor.value, 1e-6) for part in parts)
        or _may_count_nothing(whole, factor)
        or any(part.factors[index].clamped_from is not None for part in parts)
        or (factor.is_ratio and is_a_mean)
    )


def _may_count_nothing(term: Term, factor: Factor) -> bool:
    """A count that is empty on the whole sample does not vary. It is 0, tiny, or clamped to 1."""
    if not factor.divides or (factor.is_exact and factor.is_inside and factor.value):
        return False
    is_one = factor.value == 1 and factor.is_computed
    is_raised = is_one or factor.clamped_from is not None
    may_be_empty = factor.is_exact or factor.follows_zero or has_no_loss(term)
    return bool(is_raised or (factor.value < NEGLIGIBLE and may_be_empty))


def _may_be_over_nothing(terms: Sequence[Term]) -> bool:
    """Tell whether they have one divisor, which counts and constants would give alike."""
    divisors = {f.value for term in terms for f in term.factors if f.divides and not f.is_inside}
    if not all(any(f.divides and not f.is_inside for f in term.factors) for term in terms):
        return False
    if all(map(has_no_loss, terms)):
        return len(divisors) == 1
    return 1 in divisors and all(
        any(f.value == 1 and f.follows_zero for f in t.factors) for t in terms
    )


def _raised_count(term: Term, is_empty: bool) -> tuple[int, ...]:
    """Python may have raised it to 1. Where there is no loss at all, it may also have scaled it."""

    def may_be_raised(factor: Factor) -> bool:
        if factor.value == 1:
            return (is_empty or not term.core) and not (factor.is_exact and factor.is_inside)
        return is_empty and has_no_loss(term) and not factor.is_computed

    return tuple(i for i, f in enumerate(term.factors) if f.divides and may_be_raised(f))[:1]


def _with_unit(mean: TermRule, whole: Term, parts: Sequence[Term], rows: Sequence[int]) -> TermRule:
    weights = [weight_of(term, mean, 0) for term in (whole, *parts)]
    first, *others = (weight / n for weight, n in zip(weights, (sum(rows), *rows), strict=True))
    if all(math.isclose(first, each) for each in others):
        mean = mean._replace(per_row=first, ignores_zeros=_follows_zero(whole))
    if not all(whole.factors[i].is_exact or whole.factors[i].is_unclamped for i in mean.counts):
        counted = [term for term in (whole, *parts) if not _follows_zero(term)]
        counts = [term.factors[mean.counts[0]] for term in counted or [whole]]
        is_read = all(count.is_read for count in counts)
        scales = frozenset.intersection(*(scales_of(count.value, count.seen) for count in counts))
        least = min((weight for weight in weights if weight > NEGLIGIBLE), default=0.0)
        is_even = None if mean.per_row and len({*rows}) == 1 else bool(mean.per_row)
        mean = mean._replace(least=least, is_read=is_read, scales=scales, is_even=is_even)
    return mean._replace(unit=common_unit(*weights))


def _least_if_raised(whole: Term, parts: Sequence[Term], mean: TermRule) -> float:
    """Counts that add up to too much may have a floor, which is then the least of them."""
    counts = [whole.factors[index] for index in mean.counts]
    if not counts or any(count.is_exact or count.has_gradient for count in counts):
        return 0.0
    weights = [weight_of(part, mean, 0) for part in parts]
    return min(weights) if max(weights) <= weight_of(whole, mean, 0) < sum(weights) else 0.0


def _follows_zero(term: Term) -> bool:
    return any(factor.follows_zero for factor in term.factors)


def _counts_add_up(whole: Term, parts: Sequence[Term], rule: TermRule) -> bool:
    def is_doubtful(part: Term) -> bool:
        count, *others = (part.factors[index] for index in rule.counts)
        if others or count.is_exact or count.is_unclamped:
            return False
        may_be_empty = count.follows_zero or has_no_loss(part)
        is_least = may_be_least(weight_of(part, rule, 0), wanted)
        return may_be_clamped(count, count.value) or (may_be_empty and is_least)

    wanted = weight_of(whole, rule, 0)
    least = sum(weight_of(part, rule, 0) for part in parts if not is_doubtful(part))
    most = sum(weight_of(part, rule, 0) for part in parts)
    return bool(least * (1 - 1e-4) - NEGLIGIBLE <= wanted <= most * (1 + 1e-4))


def _adds_up(values: Sequence[float], wanted: float, tolerance: float) -> bool:
    if not all(map(math.isfinite, (*values, wanted))):
        return not (math.isfinite(wanted) or math.isfinite(sum(values)))
    return abs(sum(values) - wanted) <= tolerance * max(abs(wanted), sum(map(abs, values)))
