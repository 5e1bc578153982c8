"""Finding a count's floor, as in ``max(count, 10)``. Under it, the count looks like a constant."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from trainbridge.audit.comparison import LOSS, Comparison
from trainbridge.audit.maxima import Floored, floored, watching_max
from trainbridge.audit.samples import (
    Sample,
    crowded,
    fullest_row,
    fullness,
    has_listed_rows,
    repeated,
    twice,
    whole,
)
from trainbridge.audit.term_rules import Scalar, as_one, has_no_loss, weight_of
from trainbridge.engines.contract.audit import Findings, Join
from trainbridge.engines.contract.terms import NEGLIGIBLE, UNSEEN, ByTerms, Term, TermRule, form_of
from trainbridge.errors import unless_fatal
from trainbridge.values.batch import Batch
from trainbridge.values.outputs import Path

Compare = Callable[[Sample], Comparison]
Describe = Callable[[Comparison], Findings]
Search = Callable[[Findings, Batch, Compare, Describe], Findings]
_MOST_CALLS = 16  # Of ``max``, which take a run each.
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


def _by_a_crowd(findings: Findings, batch: Batch, compare: Compare, describe: Describe) -> Findings:
    """Run one row, which is at any floor, and then a crowd of items, which is to be past it."""
    known, rows = _scalars(findings), findings.least_rows
    if not any(_may_be_under_a_floor(rule) for x in known.values() for rule in x.every_rule):
        return findings
    one = compare(whole(repeated(batch.first_rows(1), rows)))
    if not any(_is_scaled(one.whole.parts.get(path)) for path in known):
        return findings
    wanted = min(max(_MOST_BATCHES * batch.rows, _ENOUGH_ROWS), _MOST_ROWS, one.room)
    crowd = compare(crowded(batch, max(_FEWEST_ROWS, batch.rows, wanted)))
    joins = [crowd.joins.get(path) for path in known]
    if any(isinstance(join, ByTerms) and join.straddles_a_floor for join in joins):
        crowd = compare(twice(crowd.sample))
    found = {path: _revised(join, one, crowd, path) for path, join in known.items()}
    return _with_joins(findings, found, crowd.mixed, partial(describe, crowd))


def _by_max(findings: Findings, batch: Batch, compare: Compare, describe: Describe) -> Findings:
    """Find the calls of ``max`` that take a count, and then which terms they divide."""
    row, found = repeated(fullest_row(batch), findings.least_rows), _scalars(findings)
    with watching_max() as once:
        one = compare(whole(row))
    with watching_max() as on_two:
        if once:
            compare(whole(repeated(row, 2)))
    sees_items = has_listed_rows(batch) or one.whole.trace.reads_values
    for call in islice(floored(once, on_two), _MOST_CALLS):
        with unless_fatal(), watching_max(doubled=call.call):
            doubled = compare(whole(row)).whole.parts
            for path, join in found.items():
                runs = one.whole.parts.get(path), doubled.get(path)
                if isinstance(runs[0], Scalar) and isinstance(runs[1], Scalar):
                    found[path] = _divided_by(call, join, runs[0], runs[1], sees_items)
    one.joins |= found
    return _with_joins(findings, found, set(), partial(describe, one))


SEARCHES: tuple[Search, ...] = _by_a_crowd, _by_max


def _with_joins(
    findings: Findings,
    found: dict[Path, ByTerms],
    mixed: set[Path],
    describe: Callable[[], Findings],
) -> Findings:
    known = _scalars(findings)
    for path, join in found.items():
        for first, *others in join.rules.values():
            if first.floor and all(rule.floor == first.floor for rule in others):
                found[path] = _in_every_form(found[path], first.floor, first.unit)
    changed = {path for path in known if _kinds(found[path]) != _kinds(known[path])}
    on_shards = changed if findings.loss_on_shards else changed - {_VALUE}
    if findings.is_proven and any(p in mixed or "rows" in _kinds(found[p]) for p in on_shards):
        findings = replace(findings, obstacle=_NO_SUM, is_proven=False)
    way = describe().way if _VALUE in changed else findings.way
    joins = {**findings.joins, **{path: x for path, x in found.items() if path != _VALUE}}
    return replace(findings, loss=found.get(_VALUE), way=way, joins=joins)


def _scalars(findings: Findings) -> dict[Path, ByTerms]:
    joins: Mapping[Path, Join | None] = {**findings.joins, _VALUE: findings.loss}
    return {path: join for path, join in joins.items() if isinstance(join, ByTerms)}


def _kinds(join: ByTerms) -> list[str]:
    return [rule.kind for rule in join.every_rule]


def _may_have_floor(rule: TermRule) -> bool:
    return not rule.floor and (rule.kind == "sum" or rule.least > 0)


def _may_be_under_a_floor(rule: TermRule) -> bool:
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
    if not math.isfinite(many.value):
        return known
    floor, count = (as_one(x.terms).factors[0].value for x in (few, many))
    if count > floor > NEGLIGIBLE and {*_kinds(join)} == {"mean"}:
        known = _in_every_form(known, floor, min(1, *(rule.unit for rule in join.every_rule)))
    if form not in known.rules or of_one_row is None:
        return known
    each = zip(known.rules[form], of_one_row, many.matched_to(join) or (), strict=True)
    rules = (_with_floor(old, new, term, of_crowd) for old, (term, new), (of_crowd, _) in each)
    return ByTerms({**known.rules, form: tuple(rules)})


def _in_every_form(known: ByTerms, floor: Any, unit: float) -> ByTerms:
    """Other terms, such as those of a batch with no items, may be all over that floor too."""

    def revised(form: Any, rules: tuple[TermRule, ...]) -> tuple[TermRule, ...]:
        lasts = [0] if form is None else [len(factors) - 1 for _, *factors in form]
        divide = form is None or all(term[-1] == (True, False) for term in form)
        each = list(zip(rules, lasts, strict=True))
        at_floor = (r.least == floor or (last, floor) in r.held for r, last in each)
        if not (divide and all(map(_may_be_under_a_floor, rules)) and all(at_floor)):
            return rules
        return tuple(TermRule("mean", (last,), unit=unit, floor=floor) for last in lasts)

    return ByTerms({form: revised(form, rules) for form, rules in known.rules.items()})


def _with_floor(old: TermRule, new: TermRule, of_one_row: Term, of_crowd: Term) -> TermRule:
    if not _may_be_under_a_floor(old) or new.kind in ("sum", "zero"):
        return old
    if new.kind != "mean":
        return old if new.is_blind else TermRule("rows")
    floor = old.least or weight_of(of_one_row, new, 0)
    if not weight_of(of_crowd, new, 0) > floor > NEGLIGIBLE:
        return old
    return TermRule("mean", new.counts, unit=min(new.unit, 1), floor=floor)


def _divided_by(
    call: Floored, known: ByTerms, plain: Scalar, doubled: Scalar, sees_items: bool
) -> ByTerms:
    ruled, others = plain.matched_to(known), doubled.matched_to(known)
    form = form_of(plain.terms)
    if not ruled or form != form_of(doubled.terms) or all(map(has_no_loss, plain.terms)):
        return known
    each = zip(ruled, others or (), strict=True)
    rules = tuple(_after_max(call, *own, other, sees_items) for own, (other, _) in each)
    return ByTerms({**known.rules, form if form in known.rules else None: rules})


def _after_max(
    call: Floored, term: Term, old: TermRule, doubled: Term, sees_items: bool
) -> TermRule:
    values = zip(_values(term), _values(doubled), strict=True)
    moved = [not math.isclose(*pair, rel_tol=1e-6) for pair in values]
    if not (any(moved) and _may_have_floor(old)):
        return old
    mean = TermRule("mean", old.counts or (moved.index(True),))
    is_a_count = moved.count(True) == 1 and not moved[-1]
    weight = weight_of(term, mean, 0) if is_a_count else math.nan
    if not (weight > 0 and math.isclose(weight_of(doubled, mean, 0), 2 * weight, rel_tol=1e-3)):
        # With no items it may be any other number, such as a layer's padding.
        return TermRule("rows") if call.items and old.kind == "sum" else old
    per_item = weight / max(call.items, call.floor)
    mean = mean._replace(floor=per_item * call.floor, unit=min(per_item * (call.items or 1), 1))
    # What has gone with the rows so far may yet be raised, for a row that has no item.
    may_hide_none = old.per_row and call.items <= call.floor and sees_items and not old.is_read
    return mean if old.kind != "mean" or call.floor > 1 or may_hide_none else old


def _values(term: Term) -> list[float]:
    return [*(float(factor.value) for factor in term.factors), float(term.core)]
