"""Finding what a whole batch's count was, before a clamp or Python's ``max`` raised it.

The batch's gradients are those of its sum in any case. Only the total weight is put right.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from trainbridge.audit.comparison import LOSS_VALUE, Comparison
from trainbridge.audit.term_rules import guess, weight_of
from trainbridge.engines.contract.program import Pass, Program
from trainbridge.engines.contract.terms import Doubt, Term, TermRule
from trainbridge.errors import TrainBridgeError
from trainbridge.scoring.doubts import signs_of
from trainbridge.scoring.weighing import one_mean
from trainbridge.values.batch import Batch
from trainbridge.values.totals import Totals

_ROUNDING = 1e-4
_MANY_TIMES = 32
_MOST_TIMES = 512  # For a high floor, or for items that are fractions.


class RunOver(Protocol):
    def __call__(self, times: int, a_pass_later: bool = False) -> Comparison | None:
        """Run a batch so many times over, if the model takes that."""


class Recount(NamedTuple):
    doubt: Doubt
    batch: Batch
    program: Program
    training: bool

    def settled(self, run_over: RunOver) -> Doubt:
        return self.doubt._replace(true_weight=_true_weight(self.doubt, run_over, times=2))


def recounts_of(shards: Sequence[Batch], plan: Pass) -> Iterator[Recount]:
    for shard in shards:
        if (own := plan.weighed.get(id(shard))) and own.doubt:
            batch = plan.batch if plan.is_split else shard
            yield Recount(own.doubt, batch, plan.program, plan.training)


def with_true_weights(totals: Totals, settled: Iterable[Doubt]) -> Totals:
    totals = dict(totals)
    for doubt in settled:
        assert doubt.true_weight is not None
        is_raised = doubt.is_least and doubt.true_weight < doubt.weight
        for name in doubt.names:
            if (total := totals[name]).weight is not None:
                left = total.weight - doubt.weight + doubt.true_weight
                left = left if left > 1e-6 * doubt.weight else 0.0  # Weights may have 32 bits.
                floor = max(total.floor, doubt.weight if is_raised else 0.0)
                totals[name] = replace(total, weight=left, floor=floor)
    return totals


def at_their_floors(totals: Totals) -> Totals:
    """A step's totals get the weights that it divides by. With no loss, it is padding."""
    each = totals.items() if totals["loss"].sum else ()
    return totals | {name: replace(total, weight=total.divisor) for name, total in each}


def uncounted(cause: str) -> TrainBridgeError:
    return TrainBridgeError(
        f"A batch has so few items that the loss's count may have been raised, and {cause}. "
        "So it cannot be combined with other batches. Have a loss function return (sum, count), "
        "with the count as it is."
    )


def _true_weight(doubt: Doubt, run_over: RunOver, times: int) -> float:
    """A count grows with the batch, once it has passed its floor."""
    follows_zero, is_zero = doubt.signs
    if (comparison := run_over(times)) is None:
        if follows_zero != is_zero or (not is_zero and (times > 2 or doubt.is_at_floor)):
            raise uncounted("the model fails on more of its rows, or has no room")
        return 0.0 if is_zero else doubt.weight
    if not _is_close(_weight_in(comparison, doubt), doubt.weight):
        return _past_the_floor(doubt, run_over, times, comparison)
    wanted = _MOST_TIMES if times > 2 and not follows_zero else _MANY_TIMES
    more = min(wanted, times * comparison.room // comparison.sample.rows)
    if more > times and not (follows_zero and doubt.weight == 1):
        return _true_weight(doubt, run_over, more)
    if times * doubt.unit <= doubt.weight and not follows_zero:
        raise uncounted("its items may count for too small a part of that")
    return 0.0


def _past_the_floor(doubt: Doubt, run_over: RunOver, times: int, copies: Comparison) -> float:
    hides_items = doubt.is_at_floor and doubt.weight > doubt.unit
    per_copy, (follows_zero, is_zero) = _weight_in(copies, doubt) / times, doubt.signs
    if per_copy >= doubt.weight * (1 - _ROUNDING) and not hides_items:
        return doubt.weight
    if _have_the_same_items(doubt, run_over, times, copies):
        return min(per_copy, doubt.weight)
    if hides_items and not (follows_zero and is_zero):
        raise uncounted("the model picks other items each time it runs")
    return 0.0 if follows_zero else doubt.weight


def _have_the_same_items(doubt: Doubt, run_over: RunOver, times: int, copies: Comparison) -> bool:
    """Each copy has those of the pass, unless the model picks them by chance or by a state."""
    mean = _mean_in(copies, doubt)
    once = mean and run_over(1)
    if not (mean and once and _is_close(_weight_in(once, doubt), doubt.weight)):
        return False
    if doubt.core and _is_close(mean[0].core, times * doubt.core):
        return True
    # Dropout changes the sum in any case. The counts of a few copies may agree by accident.
    most = max(times, min(_MANY_TIMES, once.room // once.sample.rows))
    for more in sorted({most + 1, times + 1}, reverse=True):
        if later := run_over(more, a_pass_later=True):
            return _is_close(_weight_in(later, doubt) / more, weight_of(*mean, 0) / times)
    return False


def _weight_in(comparison: Comparison, doubt: Doubt) -> float:
    mean = _mean_in(comparison, doubt)
    return float(weight_of(*mean, rows=0)) if mean else math.nan


def _mean_in(comparison: Comparison, doubt: Doubt) -> tuple[Term, TermRule] | None:
    """There is none if that run is unlike the pass."""
    loss = comparison.whole.parts[LOSS_VALUE]
    ruled = doubt.rules and loss.matched_to(doubt.rules)
    mean = one_mean(ruled or [(term, guess(term)) for term in loss.terms])
    return mean if mean and signs_of(*mean) == doubt.signs else None


def _is_close(found: Any, wanted: float) -> bool:
    return math.isclose(found, wanted, rel_tol=_ROUNDING)
