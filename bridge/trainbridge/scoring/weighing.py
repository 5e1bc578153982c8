"""A scalar loss as a sum and a weight, so that a mean stays a mean and a sum a sum."""

import zlib
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise, product
from numbers import Real
from typing import Any

import numpy as np

from trainbridge.audit.comparison import LOSS_VALUE
from trainbridge.audit.term_rules import Ruled, matched, number, numerator_of, times, weight_of
from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.contract.program import PassContext
from trainbridge.engines.contract.scores import Score
from trainbridge.engines.contract.terms import ByTerms, Place, Term, TermRule, Weighed, form_of
from trainbridge.errors import UnsplittableError
from trainbridge.scoring.doubts import doubt_of
from trainbridge.scoring.named_losses import Loss
from trainbridge.scoring.ruling import as_audited, guessed, ruled_shard, ruled_whole
from trainbridge.scoring.steady_weights import IsZero, steady_weight
from trainbridge.scoring.ways import is_one_count, one_mean, pass_weight, way_of
from trainbridge.values.outputs import Path


def weigh_whole(context: PassContext, loss: Loss, rows: int) -> dict[str, Score]:
    """Weigh a whole batch's loss. Its gradient is the plain loop's, whatever the rules say.

    Its named terms get the same weight, so that over any batches they still add up to it.
    """
    ops, plan = context.ops, context.plan
    ruled, rules = ruled_whole(context, loss.total)
    own = _weighed(loss, ruled, rows)
    if plan.findings.is_proven or not plan.is_split:  # Else it is to have DDP's meaning.
        own = _with_doubt(context, own, ruled, rules)
    weight = _steady(context, own, lambda _: not number(ops, loss.total))

    def score(value: Tensor) -> Score:
        wide = ops.widened(value) if ops.is_tensor(value) else value
        if weight is None:
            return Score(wide, None)
        return Score(times(ops, wide, weight, _undivided(context, value, ruled, weight)), weight)

    return {name: score(value) for name, value in {"loss": loss.total, **loss.named}.items()}


def weigh_shard(context: PassContext, loss: Loss) -> dict[str, Score]:
    findings, rows = context.plan.findings, context.shard.rows
    if not findings.is_proven:
        return weigh_whole(context, loss, rows)  # The mean of the shards' losses, as DDP takes.
    ruled = ruled_shard(context, findings.loss, loss.total, LOSS_VALUE)

    def is_zero(of_all: bool) -> bool:
        own = [abs(number(context.ops, loss.total))]
        return not (context.all_sum("whether the loss is zero", own) if of_all else own)[0]

    weight = _steady(context, _weighed(loss, ruled, rows), is_zero)
    ruled, places = _by_name(context, ruled, loss.named) if loss.named else (ruled, {})
    if findings.loss and findings.loss.needs_peers:
        shares, total = _shares(context, ruled, "the loss", weight)
        addends = shares if weight is None else [share * _or_one(total) for share in shares]
    else:
        numerators = ((numerator_of(context.ops, *pair), pair[1].kind) for pair in ruled)
        scale = 1.0 if weight is None else weight
        addends = [x if kind in ("mean", "sum") else x * scale for x, kind in numerators]
    named = {name: Score(_added(addends[place] or [0.0]), weight) for name, place in places.items()}
    return {"loss": Score(_added(addends), weight), **named}


def share_of(context: PassContext, join: ByTerms, value: Tensor, path: Path) -> Tensor:
    """Return this shard's part of a scalar output. The parts add up to the whole batch's."""
    if context.plan.findings.is_proven:
        ruled = ruled_shard(context, join, value, path)
    else:
        ruled = as_audited(context, join, value) or guessed(context, value)
        ruled = [(Term(value), TermRule("sum" if pass_weight(ruled, 1) is None else "rows"))]
    share = _added(_shares(context, ruled, f"the output{list(path)}")[0])
    return share if context.ops.is_tensor(share) else context.put(lambda _: np.float32(share))


def _undivided(context: PassContext, value: Tensor, ruled: Ruled, weight: Any) -> Any:
    """With no items a batch may still have a sum, such as its background's, which others share."""
    may_be_zero = not (isinstance(weight, Real) and weight)
    if not (may_be_zero and context.ops.is_tensor(value) and (mean := one_mean(ruled))):
        return None
    counts = [mean[0].factors[index] for index in mean[1].counts]
    if all(count.is_inside for count in counts):
        return None

    def rule_of(term: Term) -> TermRule:
        each = product(enumerate(term.factors), counts)
        own = {i for (i, f), count in each if f.value is count.value or is_one_count(f, count)}
        return TermRule("mean", tuple(own))

    pairs = ((term, rule_of(term)) for term in context.terms_of(value))
    sums = [
        numerator_of(context.ops, x, rule) for x, rule in pairs if len(rule.counts) == len(counts)
    ]
    return _added(sums) if sums else None


def _weighed(loss: Loss, ruled: Ruled, rows: int) -> Weighed:
    return Weighed(way_of(ruled), pass_weight(ruled, rows), rows, ("loss", *loss.named))


def _with_doubt(context: PassContext, own: Weighed, ruled: Ruled, rules: ByTerms | None) -> Weighed:
    mean = one_mean(ruled)
    if not (doubt := mean and doubt_of(context, *mean, own.rows, Place(LOSS_VALUE))):
        return own
    may_be_a_sum = all(rule.is_blind for _, rule in ruled)  # Over 1, or of nothing but zeros.
    may_be_a_sum &= doubt.weight == 1 or doubt.signs[1]
    return own._replace(doubt=doubt._replace(names=own.names, rules=rules), is_empty=may_be_a_sum)


def _steady(context: PassContext, own: Weighed, is_zero: IsZero) -> Any:
    context.plan.weighed[id(context.shard)], weight = steady_weight(context.plan, own, is_zero)
    return weight


def _by_name(
    context: PassContext, ruled: Ruled, named: Mapping[str, Tensor]
) -> tuple[Ruled, dict[str, slice]]:
    """Find each named value among the terms of their sum, which has left plain zeros out."""
    each = [context.terms_of(x) if context.ops.is_tensor(x) or x else () for x in named.values()]
    if sum(counts := list(map(len, each))) != len(ruled):
        if len(ruled) > 1:
            raise UnsplittableError("the loss has too many terms to follow")
        as_one = ByTerms({None: (ruled[0][1],)})  # As the sum was taken, so is each of its parts.
        ruled = [pair for terms in each for pair in matched(as_one, terms) or ()]
        counts = [1] * len(each)
    ends = pairwise([0, *accumulate(counts)])
    return ruled, {name: slice(*end) for name, end in zip(named, ends, strict=True)}


def _shares(
    context: PassContext, ruled: Ruled, name: str, weight: Any = None
) -> tuple[list[Any], Any]:
    rows = context.shard.rows
    own = [weight_of(*pair, rows) for pair in ruled]
    kinds = [rule.kind if rule.kind in ("mean", "sum") else "" for _, rule in ruled]
    form = zlib.crc32(repr((form_of([term for term, _ in ruled]), kinds)).encode())
    topic = f"the weights of {name}, whose terms have the form {form:x}"
    counts = [*own, 0 if weight is None else weight]
    if over_pieces := context.plan.all_sum:
        *totals, total = over_pieces(topic, [number(context.ops, x) for x in counts])
    else:
        *totals, total = context.all_sum(topic, counts)
    addends = []
    for (term, rule), count, of_all in zip(ruled, own, totals, strict=True):
        part = numerator_of(context.ops, term, rule)
        part = part if rule.kind in ("mean", "sum") else part * count
        addends.append(part if rule.kind == "sum" else part / _or_one(of_all))
    return addends, total


def _or_one(count: Any) -> Any:
    return count + (count == 0)


def _added(addends: Sequence[Any]) -> Any:
    return sum(addends[1:], addends[0])
