"""Telling, from a whole run and its shards, whether each term is a mean, a sum or neither."""

import math
from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any, NamedTuple

from trainbridge.engines.contract.operations import Operations, Tensor
from trainbridge.engines.contract.terms import (
    PRODUCT,
    UNSEEN,
    ByTerms,
    Factor,
    Term,
    TermRule,
    form_of,
)

_NEGLIGIBLE = 1e-3  # A count that is clamped to less adds nothing to the others'.


class Scalar(NamedTuple):
    """One run's, read back to the host."""

    value: float
    terms: tuple[Term, ...]

    @classmethod
    def of(cls, ops: Operations, x: Tensor, terms: Sequence[Term]) -> "Scalar":
        # Terms that share a factor still do.
        values = {id(f.value): number(ops, f.value) for term in terms for f in term.factors}

        def read(term: Term) -> Term:
            factors = tuple(f._replace(value=values[id(f.value)]) for f in term.factors)
            return term._replace(core=number(ops, term.core), factors=factors)

        return cls(number(ops, x), tuple(map(read, terms)))

    def matched_to(self, join: ByTerms) -> list[tuple[Term, TermRule]] | None:
        return matched(join, self.terms)


def number(ops: Operations, x: Any) -> float:
    return float(ops.to_numpy(x).item() if ops.is_tensor(x) else x)


def matched(join: ByTerms, terms: Sequence[Term]) -> list[tuple[Term, TermRule]] | None:
    """Pair terms with their rules, if they have a form that has been audited."""
    if (rules := join.rules.get(form_of(terms))) is not None:
        return list(zip(terms, rules, strict=True))
    return [(_as_one(terms), join.rules[None][0])] if None in join.rules else None


def _as_one(terms: Sequence[Term]) -> Term:
    """Add up the terms of a loop over the rows, and keep apart what all were last divided by."""
    last = [next((f for f in reversed(t.factors) if f.divides), None) for t in terms]
    # A number is its own mark, and a tensor has its id.
    values = [None if f is None or f.is_inside else f.value for f in last]
    marks = {value if isinstance(value, Real) else id(value) for value in values}
    divisor = last[0] if len(marks) == 1 and last[0] and not last[0].is_inside else None
    total: Any = 0.0
    for term, own in zip(terms, last, strict=True):
        others = tuple(f for f in term.factors if not (divisor and f is own))
        total = total + _scaled(term.core, others)
    # Terms with counts of their own hide no common one, though on other rows theirs may be equal.
    has_own_counts = len(marks) > 1 and all(value is not None for value in values)
    return Term(total, "terms", factors=(divisor or Factor(1.0, True, is_exact=has_own_counts),))


def _scaled(value: Any, factors: Sequence[Factor]) -> Any:
    for factor in (factor for factor in factors if not factor.is_inside):
        value = _over(value, factor.value) if factor.divides else value * factor.value
    return value


def weight_of(term: Term, rule: TermRule, rows: int) -> Any:
    if rule.kind != "mean":
        return rows
    first, *others = (_as_divisor(term.factors[index]) for index in rule.counts)
    return math.prod(others, start=first)


def numerator_of(ops: Operations, term: Term, rule: TermRule, scaled: bool = True) -> Any:
    """Return a mean's sum, or any other term's value. Its coefficients count if ``scaled``."""
    value = term.core
    for index, factor in enumerate(term.factors):
        if index in rule.counts:
            value = times(ops, value, _as_divisor(factor)) if factor.is_inside else value
        elif scaled:
            value = _scaled(value, [factor])
    return value


def times(ops: Operations, mean: Any, count: Any) -> Any:
    """The mean of nothing is NaN, and its sum is zero."""
    if isinstance(count, Real):
        return mean * count if count else 0.0
    return ops.where(ops.gt(count, 0), mean * count, count * 0)


def may_be_clamped(factor: Factor, value: float) -> bool:
    """A count of 1 may stand for none. Only a plain division can be undone if it was by zero."""
    if factor.is_exact or factor.is_unclamped:
        return False
    if factor.may_be_raised or (factor.is_clamped and value > 1):
        return True
    if factor.divides:
        return value <= 1 and (factor.is_inside or value > _NEGLIGIBLE)
    return value == 1 or not math.isfinite(value)


def with_empty_counts(ruled: Sequence[tuple[Term, TermRule]]) -> list[tuple[Term, TermRule]]:
    """Take a raised 1 for the nothing that it stands for. Only a rule tells it from a constant."""
    nothings: dict[int, float] = {}  # Terms that share a count still do, and no others.

    def emptied(factor: Factor) -> Factor:
        if not (factor.may_be_raised and factor.value == 1):
            return factor
        nothing = factor.value * (0.0 if factor.divides else math.inf)
        value = nothings.setdefault(id(factor.value), nothing)
        return factor._replace(value=value, is_unclamped=True)

    def counted(term: Term, rule: TermRule) -> Term:
        each = enumerate(term.factors)
        return term._replace(factors=tuple(emptied(f) if i in rule.counts else f for i, f in each))

    return [(counted(term, rule), rule) for term, rule in ruled]


def with_earlier_rules(join: ByTerms, earlier: ByTerms) -> ByTerms:
    """Return ``join``, with what was known before of the terms that its sample left open."""

    each = ((form, earlier.rules.get(form, rules), rules) for form, rules in join.rules.items())
    return ByTerms({form: tuple(map(_better, old, new)) for form, old, new in each})


def _better(old: TermRule, new: TermRule) -> TermRule:
    """On some rows a count is alike in all the shards, or is that of the rows, only by chance."""
    if old.is_blind:
        return new
    has_lost_a_count = new.kind in ("mean", "sum") and {*new.counts} < {*old.counts}
    better = old if new.is_blind or has_lost_a_count else new
    return better._replace(counts_rows=new.counts_rows and (old.counts_rows or not old.counts))


def is_zeroed(term: Term) -> bool:
    """Tell whether it is multiplied by a plain zero, as in ``0 * x.mean()``."""
    return any(not (f.divides or f.is_computed) and f.value == 0 for f in term.factors)


def guess(term: Term) -> TermRule:
    """Judge by the operations alone, where no shards can be compared."""
    each = ((index, f) for index, f in enumerate(term.factors) if not f.has_gradient)
    counts = tuple(index for index, f in each if f.divides and (f.is_exact or f.is_computed))
    if counts and term.origin:
        return TermRule("mean", counts)
    if term.origin in ("number", UNSEEN, PRODUCT):
        return TermRule("same" if term.origin == "number" else "rows")
    is_scaled = any(factor.divides or factor.is_inside for factor in term.factors)
    return TermRule("sum" if term.origin and not is_scaled else "rows")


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
            [Scalar(x.value, (_as_one(x.terms),)) for x in (whole, *parts)],
        )
    columns = zip(whole.terms, *(part.terms for part in parts), strict=True)
    rules, hold = zip(*(_rule(ops, w, each, rows, tolerance) for w, *each in columns), strict=True)
    if is_lone and rules[0].kind in ("sum", "rows"):
        return ByTerms({form: (TermRule("rows", is_blind=True),)}), False
    return ByTerms({form: rules}), all(hold)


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
    return bool(is_raised or (factor.value < _NEGLIGIBLE and not abs(term.core) > 0))


def _is_a_plain_one(factor: Factor) -> bool:
    return factor.divides and factor.value == 1 and not (factor.is_exact and factor.is_inside)


def _counts_add_up(whole: Term, parts: Sequence[Term], rule: TermRule) -> bool:
    def is_doubtful(part: Term) -> bool:
        count, *others = (part.factors[index] for index in rule.counts)
        return not others and may_be_clamped(count, count.value)

    wanted = weight_of(whole, rule, 0)
    least = sum(weight_of(part, rule, 0) for part in parts if not is_doubtful(part))
    most = sum(weight_of(part, rule, 0) for part in parts)
    return bool(least * (1 - 1e-4) - _NEGLIGIBLE <= wanted <= most * (1 + 1e-4))


def _adds_up(values: Sequence[float], wanted: float, tolerance: float) -> bool:
    if not all(map(math.isfinite, (*values, wanted))):
        return not (math.isfinite(wanted) or math.isfinite(sum(values)))
    return abs(sum(values) - wanted) <= tolerance * max(abs(wanted), sum(map(abs, values)))


def _as_divisor(factor: Factor) -> Any:
    return factor.value if factor.divides else _over(1.0, factor.value)


def _over(value: Any, divisor: Any) -> Any:
    return value * math.inf if isinstance(divisor, Real) and not divisor else value / divisor
