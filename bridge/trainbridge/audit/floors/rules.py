"""Which rules may hide a floor, and which other terms have one that is known."""

from collections.abc import Sequence
from typing import Any

from trainbridge.audit.term_rules import as_one
from trainbridge.engines.contract.terms import ByTerms, Term, TermRule, form_of
from trainbridge.values.outputs import Path

Scalars = dict[Path, ByTerms]


def lacks_a_floor(rule: TermRule) -> bool:
    """It is a sum, or is over a count that Python makes, and has none that is known."""
    return not rule.floor and (rule.kind == "sum" or rule.least > 0)


def may_be_under_a_floor(rule: TermRule) -> bool:
    """It would be a mean with more items."""
    return rule.kind == "sum" or (rule.kind == "rows" and rule.least > 0)


def in_every_form(known: ByTerms, floor: Any, unit: float) -> ByTerms:
    """Other terms, such as those of a batch with no items, may be all over that floor too."""

    def revised(form: Any, rules: tuple[TermRule, ...]) -> tuple[TermRule, ...]:
        lasts = [0] if form is None else [len(factors) - 1 for _, *factors in form]
        divide = form is None or all(term[-1] == (True, False) for term in form)
        each = list(zip(rules, lasts, strict=True))
        at_floor = (r.least == floor or (last, floor) in r.held for r, last in each)
        if not (divide and all(map(may_be_under_a_floor, rules)) and all(at_floor)):
            return rules
        return tuple(TermRule("mean", (last,), unit=unit, floor=floor) for last in lasts)

    return ByTerms({form: revised(form, rules) for form, rules in known.rules.items()})


def like_known_terms(known: ByTerms, terms: Sequence[Term]) -> ByTerms | None:
    """Rule new terms that cannot be audited now, if they are all over a count like the others."""
    count = as_one(terms).factors[0]
    if not all(term.factors and term.factors[-1] is count for term in terms) or count.is_computed:
        return None
    for mean in known.common_means:
        if mean.least + mean.floor and (count.is_read or count.value == mean.floor):
            rules = (mean._replace(counts=(len(term.factors) - 1,), held=()) for term in terms)
            return ByTerms({**known.rules, form_of(terms): tuple(rules)})
    return None
