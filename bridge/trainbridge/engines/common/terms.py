"""What the engines' tapes do alike with terms."""

import math
from collections.abc import Sequence

from trainbridge.engines.contract.terms import NEGLIGIBLE, Factor, Term

MOST_TERMS = 64  # More come from a loop over the rows.


def with_factor(terms: Sequence[Term], factor: Factor) -> list[Term]:
    return [term._replace(factors=(*term.factors, factor)) for term in terms]


def negated(terms: Sequence[Term]) -> list[Term]:
    return with_factor(terms, Factor(-1.0, False))


def combined(kind: str, ours: Sequence[Term], theirs: Sequence[Term]) -> list[Term]:
    """The kind is "add", "sub", or "rsub" for theirs less ours."""
    return [
        *(negated(ours) if kind == "rsub" else ours),
        *(negated(theirs) if kind == "sub" else theirs),
    ]


def are_made_of(terms: Sequence[Term], reduction: str) -> bool:
    return bool(terms) and all(term.origin in (reduction, "number") for term in terms)


def epsilon_in(count: Sequence[Term]) -> float:
    """It is scaled with the count, as in ``(n + 1e-6) * 3``."""
    return sum(
        term.core * math.prod(1 / f.value if f.divides else f.value for f in term.factors)
        for term in count
        if term.origin == "number"
        and 0 < term.core <= NEGLIGIBLE
        and all(isinstance(f.value, float) and f.value for f in term.factors)
    )
