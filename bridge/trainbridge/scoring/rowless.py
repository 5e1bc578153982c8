"""Telling a sum from a mean by its operations alone, on a batch that no audit can cut."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from numbers import Real
from typing import NamedTuple

from trainbridge.audit.term_rules import is_zeroed, weight_of
from trainbridge.engines.contract.audit import Findings
from trainbridge.engines.contract.terms import (
    PRODUCT,
    UNSEEN,
    Factor,
    Lineage,
    LossHistory,
    Site,
    Term,
    TermRule,
)
from trainbridge.errors import TrainBridgeError
from trainbridge.values.batch import Batch

_LEAST_RECIPROCAL = 1e-10
_LOOP = "loop"  # The origin of a term that adds up one value for each item, and they are no sums.
_SAY_WHICH = (
    "Batches would combine differently as a sum and as a mean, and this one has no rows to tell "
    "which it is. Have a loss function return (sum, count) for a mean, or (sum, None) for a sum."
)
_Ruled = Sequence[tuple[Term, TermRule | str]]  # A text is a doubt.


class _Earlier(NamedTuple):
    findings: Findings
    history: LossHistory


def surveyed_without_rows(terms: Sequence[Term], batch: Batch, findings: Findings) -> Findings:
    """An audit follows the lineage that a compiled pass cannot, so it too may refuse."""
    coefficients = tuple(_number_of(factor) for term in terms for factor in term.factors)
    findings = replace(findings, coefficients=coefficients)
    ruled = ruled_without_rows(terms, batch, findings, LossHistory())
    sites = _by_site(term for term, rule in ruled if rule.kind != "same")
    return replace(findings, may_have_heads=any(len(alike) > 1 for alike in sites.values()))


def ruled_without_rows(
    terms: Sequence[Term], batch: Batch, findings: Findings, history: LossHistory
) -> list[tuple[Term, TermRule]]:
    """A doubt is borne beside a term that is surely averaged, where it changes nothing."""
    rows, earlier = [] if batch.labels is None else [batch.rows], _Earlier(findings, history)
    sites = _by_site(terms)
    penalties = _penalties_among(sites, history)
    if any(
        site not in history.sites or (len(alike) > 1 and site not in penalties)
        for site, alike in sites.items()
    ):
        history.plain_passes = 0
    ruled = [(t, _rule_or_doubt(t, rows, earlier)) for t in terms if _site_of(t) is None]
    for site, alike in sites.items():
        length = max(Counter(term.lineage.weights for term in alike if term.lineage).values())
        known = history.sites.setdefault(site, Site(length))
        if site in penalties:
            ruled += [(term, TermRule("same")) for term in alike]
        else:
            is_loop = known.is_loop or length != known.length or _is_loop(alike, earlier)
            ruled += (_as_a_loop if is_loop else _one_by_one)(known, alike, rows, earlier)
    if not any(rule.is_averaged for _, rule in ruled if isinstance(rule, TermRule)):
        for term, rule in ruled:
            if isinstance(rule, str) and not _is_a_plain_zero(term):
                raise TrainBridgeError(f"{rule}. {_SAY_WHICH}")
    return [(term, TermRule("rows") if isinstance(rule, str) else rule) for term, rule in ruled]


def _is_a_plain_zero(term: Term) -> bool:
    """It may stand in for the loss of a batch with nothing to learn from. This waits for a card."""
    return not term.origin and (is_zeroed(term) or not term.core)


def _site_of(term: Term) -> int | None:
    return term.lineage.site if term.lineage else None


def _by_site(terms: Iterable[Term]) -> dict[int, list[Term]]:
    sites = defaultdict[int, list[Term]](list)
    for term in terms:
        if (site := _site_of(term)) is not None:
            sites[site].append(term)
    return sites


def _penalties_among(sites: Mapping[int, Sequence[Term]], history: LossHistory) -> set[int]:
    """Return the sites of terms in the weights alone, unless the loss has no others."""
    for site, alike in sites.items():
        if not any(term.lineage and term.lineage.pieces for term in alike):
            history.penalties.add(site)
        elif not any(term.lineage and term.lineage.is_partial for term in alike):
            history.penalties.discard(site)
    return history.penalties & sites.keys() if sites.keys() - history.penalties else set()


def _as_a_loop(site: Site, alike: Sequence[Term], rows: list[int], earlier: _Earlier) -> _Ruled:
    """Batches are combined by their weights, so a site must be weighed in one way on them all."""
    total = _as_one(alike, rows, earlier)
    rule = _rule_or_doubt(total, rows, earlier)
    is_as_before = rule == TermRule("sum") or (total.origin == "sum" and site.length == 1)
    if site.is_loop is False and isinstance(rule, TermRule) and not is_as_before:
        return [(total, "The loss is a loop over items, which earlier batches did not show")]
    site.is_loop = True
    return [(total, rule)]


def _one_by_one(site: Site, alike: Sequence[Term], rows: list[int], earlier: _Earlier) -> _Ruled:
    """Only a term that may be a loop's only item is weighed as a loop."""
    each = [(term, _rule_or_doubt(term, rows, earlier)) for term in alike]
    weight = _weight_before_division_by_one(each, rows) if site.is_loop is None else None
    if weight is None and site.lone_weight in (None, 1):
        site.is_loop = False
        return each
    if site.lone_weight not in (None, weight):
        return [(alike[0], "The loss divides by 1, which may be a constant or a loop's length")]
    site.lone_weight = weight  # While it stays, an only item and a plain mean combine alike.
    total = _as_one(alike, rows, earlier)
    return [(total, _rule_or_doubt(total, rows, earlier))]


def _weight_before_division_by_one(each: _Ruled, rows: list[int]) -> float | None:
    """Return None for anything but one mean that was then divided by 1, as an only item is."""
    match each:
        case [(term, TermRule(is_averaged=True) as rule)] if _is_divided_by_one(term):
            return float(weight_of(term, rule, max(rows, default=1)))
    return None


def _is_loop(alike: Sequence[Term], earlier: _Earlier) -> bool:
    """A mask picks an item if the term is then divided by a count that was computed."""
    if len(alike) == 1:
        return False
    lineages = [
        own._replace(pieces=own.pieces | own.masks)
        if any(f.divides and f.is_computed for f in term.factors)
        else own
        for term in alike
        if (own := term.lineage)
    ]
    if lineages[0].is_partial:
        return not earlier.findings.may_have_heads
    # A PINN's boundaries look like items, but its residual beside them is a higher derivative.
    orders = {each.order for each in lineages}
    return all(_is_over_items([each for each in lineages if each.order == n]) for n in orders)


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


def _as_one(loop: Sequence[Term], rows: list[int], earlier: _Earlier) -> Term:
    """Return a loop's total, with the factors that apply to all of it."""

    def is_shared(factor: Factor) -> bool:
        if len(loop) == 1:
            counts = _own_count(loop[0]), *_before_division_by_one(loop[0])
            return not any(factor is own for own in counts)
        return all(any(_is_same(factor, own, term) for own in term.factors) for term in loop)

    def is_a_sum(term: Term) -> bool:
        own = tuple(f for f in term.factors if not any(_is_same(x, f, term) for x in shared))
        return _rule_or_doubt(term._replace(factors=own), rows, earlier) == TermRule("sum")

    shared = tuple(f for f in loop[0].factors if not f.is_inside and is_shared(f))
    origin = "sum" if all(map(is_a_sum, loop)) else _LOOP
    size = sum(term.size for term in loop) if origin == "sum" else len(loop)
    return Term(math.nan, origin, size, shared, len(loop))


def _own_count(term: Term) -> Factor | None:
    """Of several divisors the first is an item's, and the others may be the loop's."""
    divisors = [factor for factor in term.factors if factor.divides]
    return divisors[0] if len(divisors) > 1 else None


def _is_divided_by_one(term: Term) -> bool:
    divisors = [factor for factor in term.factors if factor.divides]
    after_own = divisors[1:] if term.origin else divisors
    return any(_number_of(factor) == 1 and not factor.is_inside for factor in after_own)


def _before_division_by_one(term: Term) -> list[Factor]:
    """Return the divisors of a loop's only item."""
    divisors = [factor for factor in term.factors if factor.divides]
    return divisors[: max((i for i, f in enumerate(divisors) if _number_of(f) == 1), default=0)]


def _is_same(factor: Factor, own: Factor, term: Term) -> bool:
    """Items of one size have equal counts, and still each has its own."""
    if own.is_inside or own.divides != factor.divides:
        return False
    number = _number_of(own)
    may_count = number in (term.size, term.length) and (_own_count(term) or own) is own
    return own.value is factor.value or (number == _number_of(factor) and not may_count)


def _rule_or_doubt(term: Term, rows: list[int], earlier: _Earlier) -> TermRule | str:
    if term.origin == UNSEEN:
        return "The loss is one number, and MXNet does not show how it was made"
    if not term.origin and _may_hide_a_sum(term, rows):
        return "The loss may be a sum in another form, such as a squared norm, or from TorchScript"
    if term.origin in ("", "number"):
        return TermRule("same" if term.origin else "rows")
    sizes: set[float] = {term.size, term.length, *rows}
    divisors = {index: f for index, f in enumerate(term.factors) if f.divides}
    counts = [index for index, f in divisors.items() if _is_a_count(f, term)]
    counts = counts or [index for index, f in divisors.items() if _number_of(f) in sizes][:1]
    if not counts and [(f.is_of_nothing, _number_of(f)) for f in divisors.values()] == [(True, 1)]:
        counts = [*divisors]
    if counts:
        sizes |= {_number_of(divisors[index]) for index in counts}
        if len(counts) == len(divisors) and any(_may_undo(f, sizes, earlier) for f in term.factors):
            return "The loss multiplies a mean by what may be its count"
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


def _may_hide_a_sum(term: Term, rows: list[int]) -> bool:
    is_divided = any(f.divides and (f.is_computed or _number_of(f) in rows) for f in term.factors)
    return bool(term.lineage and term.lineage.may_be_sum) and not is_divided


def _may_undo(factor: Factor, sizes: Container[float], earlier: _Earlier) -> bool:
    """Tell whether a factor may make a sum of a mean."""
    if factor.divides or factor.has_gradient:
        return False
    n = _number_of(factor)
    return factor.is_exact or (n > 1 and n.is_integer() and _may_vary(n, n in sizes, earlier))


def _may_be_a_reciprocal(value: float, sizes: Container[float], earlier: _Earlier) -> bool:
    n = round(1 / value) if _LEAST_RECIPROCAL < value < 1 else 0
    return math.isclose(n * value, 1, rel_tol=1e-6) and _may_vary(value, n in sizes, earlier)


def _may_vary(value: float, fits_a_size: bool, earlier: _Earlier) -> bool:
    """It is a constant if it is older than this run, or has once fitted none of a batch's sizes."""
    if not fits_a_size:
        earlier.history.constants.add(value)
    is_older = any(value is each for each in earlier.findings.coefficients or ())
    return not (is_older or value in earlier.history.constants)


def _is_a_count(factor: Factor, term: Term) -> bool:
    """A mean that is then summed may have been over the columns."""
    return (factor.is_exact or factor.is_unclamped) and not (
        factor.is_inside and term.origin == "sum"
    )


def _number_of(factor: Factor) -> float:
    """A tensor's value is left alone, since on a card it would have to be waited for."""
    is_plain = isinstance(factor.value, Real) and not factor.is_computed
    return float(factor.value) if is_plain else math.nan
