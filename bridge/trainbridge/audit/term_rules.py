"""What a term weighs and adds up to, under the rule that says whether it is a mean or a sum."""

import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple

from trainbridge.engines.contract.operations import Operations, Tensor
from trainbridge.engines.contract.terms import (
    NEGLIGIBLE,
    PRODUCT,
    UNSEEN,
    ByTerms,
    Factor,
    Term,
    TermRule,
    form_of,
)

Ruled = Sequence[tuple[Term, TermRule]]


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
    return [(as_one(terms), join.rules[None][0])] if None in join.rules else None


def as_one(terms: Sequence[Term]) -> Term:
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


def times(ops: Operations, mean: Any, count: Any, of_nothing: Any = None) -> Any:
    """The mean of nothing is NaN, and its sum is zero unless another is given."""
    of_nothing = count * 0.0 if of_nothing is None else of_nothing
    if isinstance(count, Real):
        return mean * count if count else of_nothing
    return ops.where(ops.gt(count, 0), mean * count, of_nothing)


def may_be_clamped(factor: Factor, value: float) -> bool:
    """A count of 1 may stand for none. Only a plain division can be undone if it was by zero."""
    if factor.is_exact or factor.is_unclamped:
        return False
    if factor.is_of_nothing or factor.clamped_from is not None:
        return True
    if factor.divides:
        return value <= 1 and (factor.is_inside or value > NEGLIGIBLE)
    return value == 1 or not math.isfinite(value)


def common_unit(*weights: float) -> float:
    """Return their greatest common divisor, which for reals is as small as a weight can be."""
    unit, noise = 0.0, 1e-5 * min((x for x in weights if x > NEGLIGIBLE), default=0.0)
    for weight in (x for x in weights if NEGLIGIBLE < x < math.inf):
        while weight > noise:
            unit, weight = weight, abs(math.remainder(unit, weight))
    return unit and max(unit, math.nextafter(NEGLIGIBLE, 1))


def scales_of(count: float, seen: Iterable[float]) -> frozenset[float]:
    """What Python may have multiplied one of these numbers by, as in ``n * width``."""
    return frozenset(round(count / x, 4) for x in seen)


def may_be_least(weight: float, unit: float) -> bool:
    """Tell whether it may be one item's weight, to which a count of none is raised."""
    is_a_unit = unit > 0 and math.isclose(common_unit(unit, weight), weight, rel_tol=1e-4)
    return weight > NEGLIGIBLE and (weight <= 1 or is_a_unit)


def with_empty_counts(ruled: Ruled) -> Ruled:
    """Take a raised 1 for the nothing that it stands for. Only a rule tells it from a constant."""

    def emptied(count: Factor) -> Factor:
        if not (count.is_of_nothing and count.value == 1):
            return count
        nothing = count.value * (0.0 if count.divides else math.inf)
        return count._replace(value=nothing, is_unclamped=True)

    return _with_counts(ruled, emptied)


def without_epsilons(ruled: Ruled) -> Ruled:
    """A whole batch adds its epsilon once, so all its shards but one must leave theirs out."""
    return _with_counts(ruled, lambda f: f._replace(value=f.value - f.epsilon) if f.epsilon else f)


def _with_counts(ruled: Ruled, change: Callable[[Factor], Factor]) -> Ruled:
    values: dict[int, Any] = {}  # Terms that share a count still do, and no others.

    def changed(count: Factor) -> Factor:
        new = change(count)
        return (
            new
            if new is count
            else new._replace(value=values.setdefault(id(count.value), new.value))
        )

    def counted(term: Term, rule: TermRule) -> Term:
        each = enumerate(term.factors)
        return term._replace(factors=tuple(changed(f) if i in rule.counts else f for i, f in each))

    return [(counted(term, rule), rule) for term, rule in ruled]


def has_no_loss(term: Term) -> bool:
    return not abs(term.core) > 0 or is_zeroed(term)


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


def is_hard_to_guess(term: Term) -> bool:
    """A sum's factor may be a count or a constant."""
    is_a_mean = any(factor.is_exact for factor in term.factors)
    return term.origin == UNSEEN or (bool(term.factors) and not (is_a_mean or is_zeroed(term)))


def _as_divisor(factor: Factor) -> Any:
    return factor.value if factor.divides else _over(1.0, factor.value)


def _over(value: Any, divisor: Any) -> Any:
    return value * math.inf if isinstance(divisor, Real) and not divisor else value / divisor
