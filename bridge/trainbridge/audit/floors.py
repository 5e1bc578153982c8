"""Finding a count's floor, as in ``max(count, 10)``. Under it, the count looks like a constant."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from trainbridge.audit.comparison import LOSS, Comparison
from trainbridge.audit.samples import Sample, crowded, fullness, repeated, twice
from trainbridge.audit.term_rules import Scalar, weight_of
from trainbridge.engines.contract.audit import Findings, Join
from trainbridge.engines.contract.terms import NEGLIGIBLE, UNSEEN, ByTerms, Term, TermRule
from trainbridge.values.batch import Batch
from trainbridge.values.outputs import Path

_FEWEST_ROWS, _ENOUGH_ROWS, _MOST_ROWS = 4, 64, 256
_MOST_BATCHES = 16  # In a crowd, which keeps its cost to that of a few steps.
_VALUE = LOSS, 0
_NO_SUM = "what looked like a sum over the rows is divided by something else when it has more items"


def may_have_floors(findings: Findings) -> bool:
    return any(_may_have_floor(r) for join in _scalars(findings).values() for r in join.every_rule)


def scope_of_search(findings: Findings, batch: Batch) -> frozenset[Hashable]:
    """Another search can find more only in other terms, or with far fuller rows."""
    terms = {
        (path, form, tuple((rule.kind, rule.is_blind, rule.saw_no_items) for rule in rules))
        for path, join in _scalars(findings).items()
        for form, rules in join.rules.items()
    }
    return frozenset({*terms, *fullness(batch)})


def with_floors(
    findings: Findings,
    batch: Batch,
    compare: Callable[[Sample], Comparison],
    describe: Callable[[Comparison], Findings],
) -> Findings:
    """Run one row, which is at any floor, and then a crowd of items, which is to be past it."""
    rows = findings.least_rows
    one = compare(Sample(repeated(batch.first_rows(1), rows), [rows]))
    known = _scalars(findings)
    if not any(_is_scaled(one.whole.parts.get(path)) for path in known):
        return findings
    wanted = min(max(_MOST_BATCHES * batch.rows, _ENOUGH_ROWS), _MOST_ROWS, one.room)
    crowd = compare(crowded(batch, max(_FEWEST_ROWS, batch.rows, wanted)))
    joins = [crowd.joins.get(path) for path in known]
    if any(isinstance(join, ByTerms) and join.straddles_a_floor for join in joins):
        crowd = compare(twice(crowd.sample))
    found = {path: _revised(join, one, crowd, path) for path, join in known.items()}
    changed = {path for path in known if _kinds(found[path]) != _kinds(known[path])}
    on_shards = changed if findings.loss_on_shards else changed - {_VALUE}
    if findings.is_proven and any(
        p in crowd.mixed or "rows" in _kinds(found[p]) for p in on_shards
    ):
        findings = replace(findings, obstacle=_NO_SUM, is_proven=False)
    way = describe(crowd).way if _VALUE in changed else findings.way
    loss = found.pop(_VALUE, None)
    return replace(findings, loss=loss, way=way, joins={**findings.joins, **found})


def _scalars(findings: Findings) -> dict[Path, ByTerms]:
    joins: Mapping[Path, Join | None] = {**findings.joins, _VALUE: findings.loss}
    return {path: join for path, join in joins.items() if isinstance(join, ByTerms)}


def _kinds(join: ByTerms) -> list[str]:
    return [rule.kind for rule in join.every_rule]


def _may_have_floor(rule: TermRule) -> bool:
    return rule.kind == "sum" or (rule.kind == "rows" and rule.least > 0)


def _is_scaled(value: object) -> bool:
    """Or it may have been, where nobody saw."""
    terms = value.terms if isinstance(value, Scalar) else ()
    return any(term.factors or term.origin in ("", UNSEEN) for term in terms)


def _revised(known: ByTerms, one: Comparison, crowd: Comparison, path: Path) -> ByTerms:
    join, few, many = crowd.joins.get(path), one.whole.parts.get(path), crowd.whole.parts.get(path)
    if not (isinstance(join, ByTerms) and isinstance(few, Scalar) and isinstance(many, Scalar)):
        return known
    (form,), of_one_row = join.rules, few.matched_to(join)
    if form not in known.rules or of_one_row is None or not math.isfinite(many.value):
        return known
    each = zip(known.rules[form], of_one_row, many.matched_to(join) or (), strict=True)
    rules = (_with_floor(old, new, term, of_crowd) for old, (term, new), (of_crowd, _) in each)
    return ByTerms({**known.rules, form: tuple(rules)})


def _with_floor(old: TermRule, new: TermRule, of_one_row: Term, of_crowd: Term) -> TermRule:
    if not _may_have_floor(old) or new.kind in ("sum", "zero"):
        return old
    if new.kind != "mean":
        return old if new.is_blind else TermRule("rows")
    floor = old.least or weight_of(of_one_row, new, 0)
    if not weight_of(of_crowd, new, 0) > floor > NEGLIGIBLE:
        return old
    return TermRule("mean", new.counts, unit=min(new.unit, 1), floor=floor)
