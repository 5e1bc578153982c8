"""Telling a sum from a mean by its operations alone, on a batch that no audit can cut."""

import math
from collections.abc import Container, Sequence
from numbers import Real

from trainbridge.engines.contract.terms import PRODUCT, UNSEEN, Factor, Term, TermRule
from trainbridge.errors import TrainBridgeError
from trainbridge.values.batch import Batch

_SAY_WHICH = (
    "Batches would combine differently as a sum and as a mean, and this one has no rows to tell "
    "which it is. Have a loss function return (sum, count) for a mean, or (sum, None) for a sum."
)


def rules_for(terms: Sequence[Term], batch: Batch) -> list[TermRule]:
    """A doubt is borne beside a term that is surely averaged, where it changes nothing."""
    rows = [] if batch.labels is None else [batch.rows]
    found = [_rule_or_doubt(term, {term.size, term.length, *rows}) for term in terms]
    doubts = [each for each in found if isinstance(each, str)]
    if doubts and not any(each.is_averaged for each in found if isinstance(each, TermRule)):
        raise TrainBridgeError(f"{doubts[0]}. {_SAY_WHICH}")
    return [TermRule("rows") if isinstance(each, str) else each for each in found]


def _rule_or_doubt(term: Term, sizes: Container[int]) -> TermRule | str:
    if term.origin == UNSEEN:
        return "The loss is one number, and MXNet does not show how it was made"
    if term.origin in ("", "number"):
        return TermRule("same" if term.origin else "rows")
    divisors = {index: f for index, f in enumerate(term.factors) if f.divides}
    counts = [index for index, f in divisors.items() if _is_a_count(f, term)]
    counts = counts or [index for index, f in divisors.items() if _number_of(f) in sizes][:1]
    if counts:
        return TermRule("mean", tuple(counts))
    if divisors:
        return "The loss divides a sum by something that may be a count or a constant"
    if any(_may_be_a_reciprocal(_number_of(factor), sizes) for factor in term.factors):
        return "The loss multiplies a sum by what may be the reciprocal of a count"
    return (
        "The loss is a norm or a product of vectors" if term.origin == PRODUCT else TermRule("sum")
    )


def _is_a_count(factor: Factor, term: Term) -> bool:
    """A mean that is then summed may have been over the columns."""
    return (factor.is_exact or factor.is_unclamped) and not (
        factor.is_inside and term.origin == "sum"
    )


def _number_of(factor: Factor) -> float:
    """A tensor's value is left alone, since on a card it would have to be waited for."""
    is_plain = isinstance(factor.value, Real) and not factor.is_computed
    return float(factor.value) if is_plain else math.nan


def _may_be_a_reciprocal(value: float, sizes: Container[int]) -> bool:
    """A round one, such as 0.1, is a coefficient even if the batch happens to have ten nodes."""
    if not 0 < value < 1 or float(f"{value:.2g}") == value:
        return False
    return round(1 / value) in sizes and math.isclose(round(1 / value) * value, 1, rel_tol=1e-6)
