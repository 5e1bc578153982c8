"""Telling a sum from a mean by its operations alone, on a batch that no audit can cut."""

import math
from collections.abc import Container, Hashable, Sequence
from numbers import Real

from trainbridge.engines.contract.program import Pass
from trainbridge.engines.contract.terms import PRODUCT, UNSEEN, Factor, Term, TermRule, form_of
from trainbridge.errors import TrainBridgeError

_LEAST_RECIPROCAL = 1e-10
_SAY_WHICH = (
    "Batches would combine differently as a sum and as a mean, and this one has no rows to tell "
    "which it is. Have a loss function return (sum, count) for a mean, or (sum, None) for a sum."
)


def rules_for(terms: Sequence[Term], plan: Pass) -> list[TermRule]:
    """A doubt is borne beside a term that is surely averaged, where it changes nothing."""
    rows = [] if plan.batch.labels is None else [plan.batch.rows]
    known = set() if plan.constants is None else plan.constants
    found = [_rule_or_doubt(term, {term.size, term.length, *rows}, known) for term in terms]
    is_averaged = any(each.is_averaged for each in found if isinstance(each, TermRule))
    if is_averaged and _may_be_a_loop(terms, rows, known):
        raise TrainBridgeError(f"The loss may add up one value for each item. {_SAY_WHICH}")
    doubts = [each for each in found if isinstance(each, str)]
    if doubts and not is_averaged:
        raise TrainBridgeError(f"{doubts[0]}. {_SAY_WHICH}")
    return [TermRule("rows") if isinstance(each, str) else each for each in found]


def _may_be_a_loop(terms: Sequence[Term], rows: Container[int], constants: set[Hashable]) -> bool:
    """Alike terms that are added and not divided: as many as the labels, or single numbers."""
    if any(f.divides and not (f.is_inside and f.is_exact) for t in terms for f in t.factors):
        return False
    kept = [term for term in terms if not term.is_folded]
    if len(set(form_of(kept))) > 1:
        return False
    if len(kept) < len(terms) or (len(kept) > 2 and all(term.size <= 1 for term in kept)):
        return True
    return len(kept) > 1 and _may_be_a_count("terms", len(kept), rows, constants)


def _may_be_a_count(role: str, n: int, sizes: Container[int], constants: set[Hashable]) -> bool:
    """A number that has once been none of a batch's sizes is a constant of the program."""
    if n not in sizes:
        constants.add((role, n))
    return (role, n) not in constants


def _rule_or_doubt(term: Term, sizes: Container[int], constants: set[Hashable]) -> TermRule | str:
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
    inverses = {n for factor in term.factors if (n := _whole_inverse(_number_of(factor)))}
    if any(_may_be_a_count("inverse", n, sizes, constants) for n in inverses):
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


def _whole_inverse(value: float) -> int | None:
    n = round(1 / value) if _LEAST_RECIPROCAL < value < 1 else 0
    return n if math.isclose(n * value, 1, rel_tol=1e-6) else None
