"""Whether a loss's terms make one mean, a sum or neither, which is how its batches combine."""

from numbers import Real
from typing import Any

from trainbridge.audit.term_rules import Ruled, is_zeroed, weight_of
from trainbridge.engines.contract.terms import Factor, Term, TermRule
from trainbridge.values.totals import BY_ROWS, SUMMED


def pass_weight(ruled: Ruled, rows: int) -> Any:
    """One divisor makes several passes one large batch. With more, each counts by its rows."""
    if mean := one_mean(ruled):
        return weight_of(*mean, rows)
    return None if way_of(ruled) == SUMMED else rows


def way_of(ruled: Ruled) -> str:
    if mean := one_mean(ruled):
        term, rule = mean
        # Each of PyTorch's losses counts things of its own.
        is_stock = term.factors[rule.counts[0]].is_inside and term.origin != "sum"
        return f"count of {term.origin if is_stock else 'mean'}"
    kinds = {"sum" if (r.kind, term.origin) == ("zero", "sum") else r.kind for term, r in ruled}
    return SUMMED if "sum" in kinds and not kinds & {"mean", "rows"} else BY_ROWS


def one_mean(ruled: Ruled) -> tuple[Term, TermRule] | None:
    """Several sums that are divided by one count are one mean too."""
    means = [pair for pair in ruled if pair[1].kind == "mean"]
    if not means or any(rule.kind in ("sum", "rows") for _, rule in ruled):
        return None
    first, *others = ([term.factors[index] for index in rule.counts] for term, rule in means)
    if first[0].is_inside and all(is_zeroed(term) for term, _ in ruled):
        return None  # It stands in for a mean, and counts nothing.
    if not all(len(own) == len(first) == 1 and is_one_count(*own, *first) for own in others):
        return None
    # A term that is zero may have had its count taken for nothing, while another has a loss.
    return next((mean for mean in means if not _counts_nothing(*mean)), means[0])


def _counts_nothing(term: Term, rule: TermRule) -> bool:
    count = term.factors[rule.counts[0]].value
    return isinstance(count, Real) and not count


def is_one_count(one: Factor, other: Factor) -> bool:
    has_one_source = one.source is not None and one.source == other.source
    return not one.is_inside and (one.value is other.value or has_one_source)
