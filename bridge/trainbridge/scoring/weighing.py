"""A scalar loss as a sum and a weight, so that a mean stays a mean and a sum a sum."""

import zlib
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any

import numpy as np

from trainbridge.audit.comparison import LOSS_VALUE
from trainbridge.audit.floors.rules import like_known_terms
from trainbridge.audit.term_rules import (
    Ruled,
    guess,
    is_hard_to_guess,
    is_zeroed,
    matched,
    number,
    numerator_of,
    times,
    weight_of,
    with_empty_counts,
    without_epsilons,
)
from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.contract.program import PassContext
from trainbridge.engines.contract.scores import Score
from trainbridge.engines.contract.terms import (
    ByTerms,
    Factor,
    Place,
    Term,
    TermRule,
    Weighed,
    form_of,
)
from trainbridge.errors import UnsplittableError
from trainbridge.scoring.doubts import RAISED, doubt_of, is_raised, may_be_raised
from trainbridge.scoring.named_losses import Loss
from trainbridge.scoring.rowless import ruled_without_rows
from trainbridge.scoring.steady_weights import IsZero, steady_weight
from trainbridge.values.outputs import Path
from trainbridge.values.totals import BY_ROWS, SUMMED


def weigh_whole(context: PassContext, loss: Loss, rows: int) -> dict[str, Score]:
    """Weigh a whole batch's loss. Its gradient is the plain loop's, whatever the rules say.

    Its named terms get the same weight, so that over any batches they still add up to it.
    """
    ops, plan = context.ops, context.plan
    audited = _as_audited(context, rules := plan.findings.loss, loss.total)
    if audited is None and plan.survey and any(map(is_hard_to_guess, context.terms_of(loss.total))):
        audited = _as_audited(context, rules := plan.survey(), loss.total)
    if audited is None and rules and not plan.survey:
        rules = like_known_terms(rules, terms := context.terms_of(loss.total))
        audited = matched(rules, terms) if rules else None
    ruled = audited or _guessed(context, loss.total)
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
    ruled = _required(context, findings.loss, loss.total, LOSS_VALUE)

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
        ruled = _required(context, join, value, path)
    else:
        ruled = _as_audited(context, join, value) or _guessed(context, value)
        ruled = [(Term(value), TermRule("sum" if pass_weight(ruled, 1) is None else "rows"))]
    share = _added(_shares(context, ruled, f"the output{list(path)}")[0])
    return share if context.ops.is_tensor(share) else context.put(lambda _: np.float32(share))


def pass_weight(ruled: Ruled, rows: int) -> Any:
    """One divisor makes several passes one large batch. With more, each counts by its rows."""
    if mean := one_mean(ruled):
        return weight_of(*mean, rows)
    return None if way_of(ruled) == SUMMED else rows


def way_of(ruled: Ruled) -> str:
    if mean := one_mean(ruled):
        term, rule = mean
        # Each of PyTorch's losses counts things of its own.
        is_stock = term.factors[rule.counts[0]].is_inside and term.origin != "sum"
        return f"count of {term.origin if is_stock else 'mean'}"
    kinds = {"sum" if (r.kind, term.origin) == ("zero", "sum") else r.kind for term, r in ruled}
    return SUMMED if "sum" in kinds and not kinds & {"mean", "rows"} else BY_ROWS


def one_mean(ruled: Ruled) -> tuple[Term, TermRule] | None:
    """Several sums that are divided by one count are one mean too."""
    means = [pair for pair in ruled if pair[1].kind == "mean"]
    if not means or any(rule.kind in ("sum", "rows") for _, rule in ruled):
        return None
    first, *others = ([term.factors[index] for index in rule.counts] for term, rule in means)
    if first[0].is_inside and all(is_zeroed(term) for term, _ in ruled):
        return None  # It stands in for a mean, and counts nothing.
    if not all(len(own) == len(first) == 1 and _is_one_count(*own, *first) for own in others):
        return None
    # A term that is zero may have had its count taken for nothing, while another has a loss.
    return next((mean for mean in means if not _counts_nothing(*mean)), means[0])


def _counts_nothing(term: Term, rule: TermRule) -> bool:
    count = term.factors[rule.counts[0]].value
    return isinstance(count, Real) and not count


def _is_one_count(one: Factor, other: Factor) -> bool:
    has_one_source = one.source is not None and one.source == other.source
    return not one.is_inside and (one.value is other.value or has_one_source)


def _undivided(context: PassContext, value: Tensor, ruled: Ruled, weight: Any) -> Any:
    """With no items a batch may still have a sum, such as its background's, which others share."""
    may_be_zero = not (isinstance(weight, Real) and weight)
    if not (may_be_zero and context.ops.is_tensor(value) and (mean := one_mean(ruled))):
        return None
    counts, sums = [mean[0].factors[index] for index in mean[1].counts], []
    for term in context.terms_of(value):
        own = (i for i, f in enumerate(term.factors) if any(_is_one_count(f, x) for x in counts))
        if len((rule := TermRule("mean", tuple(own))).counts) == len(counts):
            sums.append(numerator_of(context.ops, term, rule))
    return _added(sums) if sums else None


def _weighed(loss: Loss, ruled: Ruled, rows: int) -> Weighed:
    return Weighed(way_of(ruled), pass_weight(ruled, rows), rows, ("loss", *loss.named))


def _with_doubt(context: PassContext, own: Weighed, ruled: Ruled, rules: ByTerms | None) -> Weighed:
    mean = one_mean(ruled)
    if not (doubt := mean and doubt_of(context, *mean, Place(LOSS_VALUE))):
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


def _required(context: PassContext, join: ByTerms | None, value: Tensor, path: Path) -> Ruled:
    if join is None or (ruled := _as_audited(context, join, value)) is None:
        raise UnsplittableError("the loss has other terms on some rows than its audit saw")
    if any(is_raised(context, *pair) for pair in ruled):
        raise UnsplittableError(RAISED)
    if not context.plan.can_be_repeated:
        _note_doubts(context, join, ruled, path)
    elif any(may_be_raised(context, *pair) for pair in ruled):
        raise UnsplittableError(RAISED)
    return ruled if context.shard is context.plan.first_shard else without_epsilons(ruled)


def _note_doubts(context: PassContext, join: ByTerms, ruled: Ruled, path: Path) -> None:
    form = own if (own := form_of([term for term, _ in ruled])) in join.rules else None
    for index, pair in [(None, mean)] if (mean := one_mean(ruled)) else enumerate(ruled):
        if doubt := doubt_of(context, *pair, Place(path, form, index)):
            context.plan.doubts.append((context.shard, doubt._replace(rules=join)))


def _as_audited(context: PassContext, join: ByTerms | None, value: Tensor) -> Ruled | None:
    def has_moved(term: Term, rule: TermRule) -> bool:
        if rule.kind == "zero" and number(context.ops, term.core):
            return True
        held = [(term.factors[index], old) for index, old in rule.held]
        moved = [(factor, old) for factor, old in held if number(context.ops, factor.value) != old]
        if any(old == 1 or (rule.saw_no_items and factor.divides) for factor, old in moved):
            return True
        signs = [f.follows_zero or f.is_computed for f, _ in held if f.divides and not f.is_inside]
        may_have_one = rule.saw_no_items and bool(signs) and not any(signs)
        context.plan.has_new_terms |= bool(moved)
        return bool(moved or may_have_one) and (
            context.plan.can_be_repeated or bool(context.plan.survey)
        )

    ruled = matched(join, context.terms_of(value)) if join else None
    if ruled is not None and not any(has_moved(*pair) for pair in ruled):
        if all(rule.is_blind for _, rule in ruled):
            context.plan.has_new_terms = True
        if context.shard.rows == 1 and any(rule.per_row for _, rule in ruled):
            return ruled  # A 1 may then be the number of rows.
        return with_empty_counts(ruled)
    context.plan.has_new_terms = True
    return None


def _guessed(context: PassContext, value: Tensor) -> Ruled:
    terms, plan, batch = context.terms_of(value), context.plan, context.plan.batch
    if batch.is_rowless:
        ruled = ruled_without_rows(terms, batch, plan.findings, plan.loss_history)
        return with_empty_counts(ruled)
    return [(term, guess(term)) for term in terms]  # The next audit will tell.


def _or_one(count: Any) -> Any:
    return count + (count == 0)


def _added(addends: Sequence[Any]) -> Any:
    return sum(addends[1:], addends[0])
