"""Finding what a batch's count was, before a clamp or Python raised it.

The batch's gradients are those of its sum in any case. Only the total weight is put right.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from trainbridge.audit.comparison import Comparison
from trainbridge.audit.samples import repeated, spread_rows
from trainbridge.audit.term_rules import Scalar, guess, weight_of
from trainbridge.engines.contract.program import Pass, Program
from trainbridge.engines.contract.terms import Doubt, Term, TermRule, form_of
from trainbridge.errors import TrainBridgeError
from trainbridge.scoring.doubts import signs_of
from trainbridge.scoring.ways import one_mean
from trainbridge.values.batch import Batch
from trainbridge.values.totals import Totals

_ROUNDING = 1e-4
_MANY_TIMES = 32
_MOST_TIMES = 512  # For a high floor, or for items that are fractions.


class RunLive(Protocol):
    def __call__(self, batch: Batch, a_pass_later: bool = False) -> Comparison | None:
        """Run a batch as a pass would, if the model takes it."""


class UncountedError(TrainBridgeError):
    def __init__(self, cause: str) -> None:
        self.cause = cause
        super().__init__(
            f"A batch has so few items that the loss's count may have been raised, and {cause}. "
            "So it cannot be combined with other batches. Have a loss function return "
            "(sum, count), with the count as it is."
        )


class Recount(NamedTuple):
    doubt: Doubt
    batch: Batch
    program: Program
    training: bool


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


def true_weight(doubt: Doubt, batch: Batch, run: RunLive) -> float:
    """Or raise ``UncountedError``."""
    if doubt.true_weight is not None:
        return doubt.true_weight
    may_be_true = doubt.needs_proof and not (doubt.is_at_floor or doubt.is_replaced)
    if may_be_true and doubt.weight > 1 and _fewer_rows_weigh_less(doubt, batch, run):
        return doubt.weight
    weight = _by_copies(doubt, batch, run, times=2)
    if doubt.is_replaced and weight == doubt.weight:
        raise UncountedError("what stands in its place grows with the rows")
    return weight


def _fewer_rows_weigh_less(doubt: Doubt, batch: Batch, run: RunLive) -> bool:
    """Then it is above any floor, whichever items the model picks this time."""
    for power in range((batch.rows - 1).bit_length()):
        mean = _mean_in(run(spread_rows(batch, 2**power)), doubt)
        if mean and weight_of(*mean, 0) < doubt.weight * (1 - _ROUNDING):
            return True
    return False


def _by_copies(doubt: Doubt, batch: Batch, run: RunLive, times: int) -> float:
    """A count grows with the batch, once it has passed its floor."""
    follows_zero, is_zero = doubt.signs
    if (copies := run(repeated(batch, times))) is None:
        is_suspect = times > 2 or doubt.is_at_floor or doubt.needs_proof
        if follows_zero != is_zero or (is_suspect and not is_zero):
            raise UncountedError("the model fails on more of its rows, or has no room")
        return 0.0 if is_zero else doubt.weight
    if not _is_close(_weight_in(copies, doubt), doubt.weight):
        return _past_the_floor(doubt, batch, run, copies)
    wanted = _MOST_TIMES if times > 2 and not follows_zero else _MANY_TIMES
    more = min(wanted, copies.room // batch.rows)
    if more > times and not (follows_zero and doubt.weight == 1):
        return _by_copies(doubt, batch, run, more)
    if times * doubt.unit <= doubt.weight and not follows_zero:
        raise UncountedError("its items may count for too small a part of that")
    return 0.0


def _past_the_floor(doubt: Doubt, batch: Batch, run: RunLive, copies: Comparison) -> float:
    follows_zero, is_zero = doubt.signs
    per_copy = _weight_in(copies, doubt) * batch.rows / copies.sample.rows
    if per_copy >= doubt.weight * (1 - _ROUNDING) and not doubt.needs_proof:
        return doubt.weight
    if _have_the_same_items(doubt, batch, run, copies):
        return doubt.weight if _is_close(per_copy, doubt.weight) else min(per_copy, doubt.weight)
    if doubt.needs_proof and not (follows_zero and is_zero):
        raise UncountedError("the model picks other items each time it runs")
    return 0.0 if follows_zero else doubt.weight


def _have_the_same_items(doubt: Doubt, batch: Batch, run: RunLive, copies: Comparison) -> bool:
    """Each copy has those of the pass, unless the model picks them by chance or by a state."""
    mean, times = _alike_mean_in(copies, doubt), copies.sample.rows // batch.rows
    once = mean and run(batch)
    if not (mean and once and _is_close(_weight_in(once, doubt), doubt.weight)):
        return False
    # Dropout changes the sum in any case, and then a few copies' counts may agree by accident.
    has_the_sum = bool(doubt.core) and _is_close(mean[0].core, times * doubt.core)
    most = times if has_the_sum else max(times, min(_MANY_TIMES, once.room // batch.rows))
    for more in sorted({most + 1, times + 1}, reverse=True):
        if later := run(repeated(batch, more), a_pass_later=True):
            return _is_close(_weight_in(later, doubt) / more, weight_of(*mean, 0) / times)
    return has_the_sum


def _weight_in(comparison: Comparison, doubt: Doubt) -> float:
    mean = _alike_mean_in(comparison, doubt)
    return float(weight_of(*mean, rows=0)) if mean else math.nan


def _alike_mean_in(comparison: Comparison, doubt: Doubt) -> tuple[Term, TermRule] | None:
    """There is none if that run is unlike the pass."""
    mean = _mean_in(comparison, doubt)
    return mean if mean and signs_of(*mean) == doubt.signs else None


def _mean_in(comparison: Comparison | None, doubt: Doubt) -> tuple[Term, TermRule] | None:
    path, form, index = doubt.place
    if not isinstance(scalar := comparison and comparison.whole.parts.get(path), Scalar):
        return None
    ruled = doubt.rules and scalar.matched_to(doubt.rules)
    if index is None:
        return one_mean(ruled or [(term, guess(term)) for term in scalar.terms])
    return ruled[index] if ruled and form_of(scalar.terms) == form else None


def _is_close(found: Any, wanted: float) -> bool:
    return math.isclose(found, wanted, rel_tol=_ROUNDING)
