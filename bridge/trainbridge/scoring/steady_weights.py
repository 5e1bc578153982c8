"""Keeping a step's weights in one unit, though a loss may have other terms on other batches.

A count of tokens cannot be added to one of rows, nor a mean to a sum. So the first batch sets the
way of weighing, and once another differs they all count by rows. Gradients that have been added
cannot be weighed again, so the step in which that happens is checked.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from trainbridge.audit.comparison import LOSS_VALUE
from trainbridge.engines.contract.audit import Findings
from trainbridge.engines.contract.program import Pass
from trainbridge.engines.contract.terms import Doubt, Place, Weighed, Weighing
from trainbridge.errors import TrainBridgeError
from trainbridge.values.totals import BY_ROWS, SUMMED

IsZero = Callable[[bool], bool]  # Of this shard's loss, or given True of all the shards'.
_REMEDY = (
    "The step was dropped. Have a loss function say how every batch counts: (loss * n, n) gives "
    "the mean over batches of n rows, and (loss, None) their sum."
)


def steady_weight(plan: Pass, own: Weighed, is_zero: IsZero) -> tuple[Weighed, Any]:
    """Return what a shard turned out to be, and its weight. ``is_zero`` may wait for a card."""
    if (known := plan.weighing) is None:
        return own, own.weight
    # A batch with nothing to learn from may give 0 * x.sum(), or a plain zero, in place of a mean.
    is_set = way_in_use(known) not in ("", BY_ROWS)
    may_stand_in = own.way != known.way and (own.way == SUMMED or is_set)
    if may_stand_in and is_zero(bool(known.way)):
        weight = None if own.way == SUMMED else 0
        return own._replace(way="", weight=weight, is_empty=True, doubt=None), None
    if known.is_empty and not (may_stand_in or own.is_empty):
        own = own._replace(is_empty=is_zero(False))
    if known.is_empty and own.is_empty and own.way == BY_ROWS:  # A mean may yet follow.
        doubt = Doubt(own.rows, Place(LOSS_VALUE), 0.0, is_least=False, names=own.names)
        own = own._replace(doubt=doubt)
    keeps_the_way = known.way in ("", own.way) and not known.is_mixed
    if keeps_the_way or _begins_anew(known, own.way):
        return own, own.weight
    return own, known.per_row * own.rows


def begin_step(known: Weighing) -> None:
    known.counted = []
    if known.is_empty and known.way == BY_ROWS:  # Plain zeros have shown nothing of the loss.
        known.way, known.is_mixed = "", False
    if known.is_mixed:
        known.per_row = 1.0


def learn_from(plan: Pass, known: Weighing) -> None:
    """Call it once the pass is over, so that nothing depends on the order of its threads."""
    shards, was_mixed = [*plan.weighed.values()], known.is_mixed
    known.is_in_use = bool(shards)
    if ways := {each.way for each in shards} - {""}:
        if not known.way or _begins_anew(known, max(ways)):
            known.way, known.is_mixed, known.per_row = max(ways), False, 1.0
        known.is_empty &= all(each.is_empty for each in shards)
        known.is_mixed |= ways != {known.way}
    if was_mixed or known.way in ("", SUMMED, BY_ROWS):
        return
    counted = [each for each in shards if each.way in ("", known.way) and each.weight is not None]
    if not shards or (counted and plan.is_split):  # A loss may give its weight itself.
        known.counted.append(counted)
    else:
        known.counted += ([each] for each in counted)
    if counted and not known.is_mixed:
        on_host = all(isinstance(each.weight, Real) for each in counted)
        per_row = _per_row(known.counted[-1], float) if on_host else plan.findings.weight_per_row
        known.per_row = per_row or known.per_row


def require_counts_to_fit_rows(known: Weighing, read: Callable[[Any], float]) -> None:
    """The pending step now goes by rows. That is exact only if its earlier batches did too."""
    each = (_per_row(shards, read) for shards in known.counted)
    if not all(math.isclose(per_row, known.per_row, rel_tol=1e-6) for per_row in each):
        raise TrainBridgeError(
            "The loss has other terms on this batch than on the earlier ones, so from here on "
            "batches count by their rows. But others of this step have been weighed by their "
            f"means' counts, which padding or their sizes made unequal. {_REMEDY}"
        )


def require_a_sum_to_stay_one(known: Weighing) -> None:
    if known.way == SUMMED and known.is_mixed:
        raise TrainBridgeError(
            "The loss was a sum, so a step's batches were added up. Now it has a mean in it, "
            f"and they would be averaged. {_REMEDY}"
        )


def for_shards(known: Weighing, findings: Findings) -> Findings:
    """Shards must exchange their counts before they can take other weights than those."""
    if findings.loss and (known.is_mixed or known.way not in ("", findings.way)):
        return replace(findings, loss=replace(findings.loss, is_reweighed=True))
    return findings


def way_in_use(known: Weighing) -> str:
    return BY_ROWS if known.is_mixed else known.way


def unit_of(known: Weighing) -> str:
    """Ranks must agree on it, unless it is still empty."""
    return known.way and f"{way_in_use(known)} {known.per_row if known.is_mixed else 1.0}"


def _begins_anew(known: Weighing, way: str) -> bool:
    """The batches so far have had no items, and can be taken for padding."""
    return known.is_empty and (way == SUMMED or known.way == BY_ROWS)


def goes_by_counts(known: Weighing) -> bool:
    return way_in_use(known) not in ("", SUMMED, BY_ROWS)


def _per_row(shards: Sequence[Weighed], read: Callable[[Any], float]) -> float:
    rows = sum(each.rows for each in shards)
    return math.fsum(read(each.weight) for each in shards) / rows if rows else math.nan
