"""Telling a sum from a mean by its operations alone, on a batch that no audit can cut."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Hashable, Sequence
from itertools import pairwise
from numbers import Real
from typing import NamedTuple

from trainbridge.engines.contract.terms import PRODUCT, UNSEEN, Factor, Lineage, Term, TermRule
from trainbridge.errors import TrainBridgeError
from trainbridge.values.batch import Batch

_LEAST_RECIPROCAL = 1e-10
_LOOP = "loop"  # The origin of a term that adds up one value for each item, and they are no sums.
_SAY_WHICH = (
    "Batches would combine differently as a sum and as a mean, and this one has no rows to tell "
    "which it is. Have a loss function return (sum, count) for a mean, or (sum, None) for a sum."
)


class Earlier(NamedTuple):
    """What earlier runs have shown of a loss."""

    coefficients: Collection[float]  # The very objects, as the first run had them.
    constants: dict[Hashable, int]  # See ``Pass``.


def ruled_without_rows(
    terms: Sequence[Term], batch: Batch, earlier: Earlier
) -> list[tuple[Term, TermRule]]:
    """A doubt is borne beside a term that is surely averaged, where it changes nothing."""
    rows = [] if batch.labels is None else [batch.rows]
    terms = _with_loops_as_one(terms, rows, earlier)
    has_data = not all(map(_is_without_data, terms))
    found = [
        TermRule("same") if has_data and _is_without_data(t) else _rule_or_doubt(t, rows, earlier)
        for t in terms
    ]
    doubts = [each for each in found if isinstance(each, str)]
    if doubts and not any(each.is_averaged for each in found if isinstance(each, TermRule)):
        raise TrainBridgeError(f"{doubts[0]}. {_SAY_WHICH}")
    rules = (TermRule("rows") if isinstance(each, str) else each for each in found)
    return list(zip(terms, rules, strict=True))


def coefficients_of(terms: Sequence[Term]) -> tuple[float, ...]:
    return tuple(_number_of(factor) for term in terms for factor in term.factors)


def _is_without_data(term: Term) -> bool:
    return term.origin == "number" or (term.lineage is not None and not term.lineage.pieces)


def _with_loops_as_one(terms: Sequence[Term], rows: list[int], earlier: Earlier) -> list[Term]:
    by_site = defaultdict[int | None, list[Term]](list)
    for term in terms:
        by_site[term.lineage.site if term.lineage else None].append(term)
    found = by_site.pop(None, [])
    for site, alike in by_site.items():
        lineages = [term.lineage for term in alike if term.lineage]
        most = max(Counter(each.weights for each in lineages).values())
        has_varied = earlier.constants.setdefault(("terms", site), most) != most
        is_loop = (
            has_varied
            or _is_over_items(lineages)
            or (len(alike) == 1 and _is_over_one_item(*alike))
        )
        found += [_as_one(alike, rows, earlier)] if is_loop else alike
    return found


def _is_over_items(lineages: Sequence[Lineage]) -> bool:
    """Items go through the same weights, each with data of its own, and none needs another's pass.

    Heads have other weights or columns, or the same data. A rollout's steps build on each other.
    """

    def are_items(one: Lineage, other: Lineage) -> bool:
        is_rollout = one.uses != other.uses and one.uses | other.uses in (one.uses, other.uses)
        are_apart = one.pieces | other.pieces not in (one.pieces, other.pieces)
        return not is_rollout and (are_apart or not (one.pieces or other.pieces))

    by_head = defaultdict[Hashable, list[Lineage]](list)
    for each in lineages:
        by_head[each.weights, each.columns].append(each)
    return any(are_items(*pair) for alike in by_head.values() for pair in pairwise(alike))


def _as_one(loop: Sequence[Term], rows: list[int], earlier: Earlier) -> Term:
    """Return a loop's total, with the factors that apply to all of it."""

    def is_shared(factor: Factor) -> bool:
        if len(loop) == 1:
            return factor is not _own_count(loop[0])
        return all(any(_is_same(factor, own, term) for own in term.factors) for term in loop)

    def is_a_sum(term: Term) -> bool:
        own = tuple(f for f in term.factors if not any(_is_same(x, f, term) for x in shared))
        return _rule_or_doubt(term._replace(factors=own), rows, earlier) == TermRule("sum")

    shared = tuple(f for f in loop[0].factors if not f.is_inside and is_shared(f))
    origin = "sum" if all(map(is_a_sum, loop)) else _LOOP
    size = sum(term.size for term in loop) if origin == "sum" else len(loop)
    lineage = loop[0].lineage if all(map(_is_without_data, loop)) else None
    return Term(math.nan, origin, size, shared, len(loop), lineage)


def _own_count(term: Term) -> Factor | None:
    """Of several divisors the first is an item's, and the others may be the loop's."""
    divisors = [factor for factor in term.factors if factor.divides]
    return divisors[0] if len(divisors) > 1 else None


def _is_over_one_item(term: Term) -> bool:
    own = _own_count(term)
    return bool(own) and any(
        f is not own and f.divides and _number_of(f) == 1 for f in term.factors
    )


def _is_same(factor: Factor, own: Factor, term: Term) -> bool:
    """Items of one size have equal counts, and still each has its own."""
    if own.is_inside or own.divides != factor.divides:
        return False
    number = _number_of(own)
    may_count = number in (term.size, term.length) and (_own_count(term) or own) is own
    return own.value is factor.value or (number == _number_of(factor) and not may_count)


def _rule_or_doubt(term: Term, rows: list[int], earlier: Earlier) -> TermRule | str:
    if term.origin == UNSEEN:
        return "The loss is one number, and MXNet does not show how it was made"
    if term.origin in ("", "number"):
        return TermRule("same" if term.origin else "rows")
    sizes = {term.size, term.length, *rows}
    divisors = {index: f for index, f in enumerate(term.factors) if f.divides}
    counts = [index for index, f in divisors.items() if _is_a_count(f, term)]
    counts = counts or [index for index, f in divisors.items() if _number_of(f) in sizes][:1]
    if counts:
        return TermRule("mean", tuple(counts))
    if divisors:
        return "The loss divides a sum by something that may be a count or a constant"
    if term.origin == _LOOP:
        return "The loss may add up one value for each item"
    if any(_may_be_a_reciprocal(_number_of(f), sizes, earlier) for f in term.factors):
        return "The loss multiplies a sum by what may be the reciprocal of a count"
    return (
        "The loss is a norm or a product of vectors" if term.origin == PRODUCT else TermRule("sum")
    )


def _may_be_a_reciprocal(value: float, sizes: Container[int], earlier: Earlier) -> bool:
    """It is a constant if it is older than this run, or has once fitted none of a batch's sizes."""
    n = round(1 / value) if _LEAST_RECIPROCAL < value < 1 else 0
    if not math.isclose(n * value, 1, rel_tol=1e-6):
        return False
    if n not in sizes:
        earlier.constants["reciprocal", n] = n
    is_older = any(value is each for each in earlier.coefficients)
    return not (is_older or ("reciprocal", n) in earlier.constants)


def _is_a_count(factor: Factor, term: Term) -> bool:
    """A mean that is then summed may have been over the columns."""
    return (factor.is_exact or factor.is_unclamped) and not (
        factor.is_inside and term.origin == "sum"
    )


def _number_of(factor: Factor) -> float:
    """A tensor's value is left alone, since on a card it would have to be waited for."""
    is_plain = isinstance(factor.value, Real) and not factor.is_computed
    return float(factor.value) if is_plain else math.nan
