"""Finding what a whole batch's count was, before a clamp or Python's ``max`` raised it.

The batch's gradients are those of its sum in any case. Only the total weight is put right.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from trainbridge.audit.comparison import LOSS, Comparison
from trainbridge.audit.term_rules import Scalar, guess
from trainbridge.engines.contract.program import Pass, Program
from trainbridge.engines.contract.terms import ByTerms, Doubt
from trainbridge.errors import TrainBridgeError
from trainbridge.scoring.weighing import pass_weight
from trainbridge.values.batch import Batch
from trainbridge.values.totals import Totals


class Recount(NamedTuple):
    doubt: Doubt
    batch: Batch
    program: Program
    rules: ByTerms | None
    training: bool

    def settled_by(self, twice_over: Comparison) -> Doubt:
        """A count doubles with the batch, unless it has been raised."""
        loss, weight = twice_over.whole.parts[LOSS, 0], self.doubt.weight
        assert isinstance(loss, Scalar)
        ruled = self.rules and loss.matched_to(self.rules)
        twice = pass_weight(ruled or [(term, guess(term)) for term in loss.terms], rows=0)
        if not twice:
            raise uncounted("the loss has other terms on more rows")
        if not math.isclose(twice, weight, rel_tol=1e-4):
            # A mask that is drawn at random may give any number.
            return self.doubt._replace(true_weight=min(twice / 2, weight))
        if self.doubt.has_fractions:
            raise uncounted("its items may count for less than half of that")
        return self.doubt._replace(true_weight=0.0)


def recounts_of(shards: Sequence[Batch], plan: Pass) -> Iterator[Recount]:
    for shard in shards:
        if (own := plan.weighed.get(id(shard))) and own.doubt:
            batch = plan.batch if plan.is_split else shard
            doubt = own.doubt._replace(names=own.names)
            yield Recount(doubt, batch, plan.program, plan.findings.loss, plan.training)


def with_true_weights(totals: Totals, settled: Iterable[Doubt]) -> Totals:
    totals = dict(totals)
    for doubt in settled:
        assert doubt.true_weight is not None
        is_raised = doubt.is_floor and doubt.true_weight < doubt.weight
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
        f"A batch has so few items that the loss's count may have been raised to 1, and {cause}. "
        "So it cannot be combined with other batches. Have a loss function return (sum, count), "
        "with the count as it is."
    )
