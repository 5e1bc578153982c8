"""Keeping batches' weights in one unit, though a loss may have other terms on other batches.

A count of tokens cannot be added to one of rows, nor a mean to a sum. So the first batch sets the
way of weighing. Once another differs, they all count by rows, or are added if that one was a sum.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any

from trainbridge.engines.contract.audit import Findings
from trainbridge.engines.contract.program import Pass
from trainbridge.engines.contract.terms import BY_ROWS, SUMMED, Weighed, Weighing

IsZero = Callable[[bool], bool]  # Of this shard's loss, or given True of all the shards'.


def steady_weight(plan: Pass, way: str, weight: Any, rows: int, is_zero: IsZero) -> Any:
    """Return what a shard is to weigh. Asking whether its loss is zero may wait for a card."""
    if (known := plan.weighing) is None:
        return weight
    # A batch with nothing to learn from may give 0 * x.sum(), or a plain zero, in place of a mean.
    may_stand_in = way != known.way and (way == SUMMED or _is_counted(known, is_mixed=False))
    is_empty = (known.is_empty or may_stand_in) and is_zero(may_stand_in and bool(known.way))
    if may_stand_in and is_empty:
        plan.weighed.append(None)
        return None  # As a sum of nothing, it leaves the other batches' mean as it was.
    on_host = float(weight) if isinstance(weight, Real) else None
    plan.weighed.append(Weighed(way, on_host, rows, is_empty))
    if way == SUMMED and known.is_empty:
        return None
    if known.way in ("", way) and not known.is_mixed:
        return weight
    return None if known.way == SUMMED else known.per_row * rows


def settle(known: Weighing, plan: Pass) -> None:
    """Learn from a pass once it is over, so that nothing depends on the order of its threads."""
    known.is_in_use = bool(plan.weighed)
    if not (seen := [each for each in plan.weighed if each is not None]):
        return
    ways = {each.way for each in seen}
    if not known.way or (known.is_empty and SUMMED in ways):
        known.way, known.is_mixed = max(ways), False
    known.is_empty &= all(each.is_empty for each in seen)
    known.is_mixed |= ways != {known.way}
    if _is_counted(known, is_mixed=False):
        guessed = plan.findings.weight_per_row
        weights = (each.rows * guessed if each.weight is None else each.weight for each in seen)
        known.per_row = math.fsum(weights) / sum(each.rows for each in seen) or known.per_row


def for_shards(known: Weighing, findings: Findings) -> Findings:
    """Shards must exchange their counts before they can take other weights than those."""
    if findings.loss and (known.is_mixed or known.way not in ("", findings.way)):
        return replace(findings, loss=replace(findings.loss, is_reweighed=True))
    return findings


def unit_of(known: Weighing) -> str:
    """Ranks that each weigh a whole batch must agree on it, unless it is still empty."""
    return f"{known.way} {known.per_row}" if _is_counted(known, is_mixed=True) else known.way


def _is_counted(known: Weighing, is_mixed: bool) -> bool:
    return known.is_mixed == is_mixed and known.way not in ("", SUMMED, BY_ROWS)
