"""When floors are looked for, and what those that are found make of an audit's findings."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from trainbridge.audit.comparison import LOSS_VALUE, Compare, Comparison
from trainbridge.audit.floors.by_crowd import by_crowd
from trainbridge.audit.floors.by_max import by_max
from trainbridge.audit.floors.rules import Scalars, in_every_form, lacks_a_floor
from trainbridge.audit.samples import fullness
from trainbridge.engines.contract.audit import Findings, Join
from trainbridge.engines.contract.terms import ByTerms
from trainbridge.values.batch import Batch
from trainbridge.values.outputs import Path

# It takes the fewest rows of a shard too. What it finds comes with the run that shows it.
Search = Callable[[Scalars, Batch, int, Compare], tuple[Scalars, Comparison] | None]
SEARCHES: tuple[Search, ...] = by_crowd, by_max
_NO_SUM = "what looked like a sum over the rows is divided by something else when it has more items"


def may_have_floors(findings: Findings) -> bool:
    return any(lacks_a_floor(r) for join in _scalars(findings).values() for r in join.every_rule)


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
    search: Search,
    batch: Batch,
    compare: Compare,
    describe: Callable[[Comparison], Findings],
) -> Findings:
    known = _scalars(findings)
    found, run = search(known, batch, findings.least_rows, compare) or (known, None)
    found = {path: _with_shared_floors(join) for path, join in found.items()}
    changed = {path for path in known if _kinds(found[path]) != _kinds(known[path])}
    on_shards = changed if findings.loss_on_shards else changed - {LOSS_VALUE}
    mixed = run.mixed if run and len(run.shards) > 1 else ()
    if findings.is_proven and any(p in mixed or "rows" in found[p].kinds for p in on_shards):
        findings = replace(findings, obstacle=_NO_SUM, is_proven=False)
    way = describe(run).way if run and LOSS_VALUE in changed else findings.way
    loss = found.pop(LOSS_VALUE, None)
    return replace(findings, loss=loss, way=way, joins={**findings.joins, **found})


def _with_shared_floors(join: ByTerms) -> ByTerms:
    for mean in join.common_means:
        join = in_every_form(join, mean.floor, mean.unit) if mean.floor else join
    return join


def _scalars(findings: Findings) -> Scalars:
    joins: Mapping[Path, Join | None] = {**findings.joins, LOSS_VALUE: findings.loss}
    return {path: join for path, join in joins.items() if isinstance(join, ByTerms)}


def _kinds(join: ByTerms) -> list[str]:
    return [rule.kind for rule in join.every_rule]
