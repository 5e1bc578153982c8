"""Pairing a pass's terms with the rules of its audit, and noticing where those do not hold."""

from trainbridge.audit.floors.rules import like_known_terms
from trainbridge.audit.term_rules import (
    Ruled,
    guess,
    is_hard_to_guess,
    matched,
    number,
    with_empty_counts,
    without_epsilons,
)
from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.contract.program import PassContext
from trainbridge.engines.contract.terms import ByTerms, Place, Term, TermRule, form_of
from trainbridge.errors import UnsplittableError
from trainbridge.scoring.doubts import RAISED, doubt_of, is_shard_in_doubt
from trainbridge.scoring.rowless import ruled_without_rows
from trainbridge.scoring.ways import one_mean
from trainbridge.values.outputs import Path


def ruled_whole(context: PassContext, value: Tensor) -> tuple[Ruled, ByTerms | None]:
    """Return a whole batch's terms with their rules, and all the rules that those came from."""
    plan = context.plan
    audited = as_audited(context, rules := plan.findings.loss, value)
    if audited is None and plan.survey and any(map(is_hard_to_guess, context.terms_of(value))):
        audited = as_audited(context, rules := plan.survey(), value)
    if audited is None and rules and not plan.survey:
        rules = like_known_terms(rules, terms := context.terms_of(value))
        audited = matched(rules, terms) if rules else None
    return audited or guessed(context, value), rules


def ruled_shard(context: PassContext, join: ByTerms | None, value: Tensor, path: Path) -> Ruled:
    """Return a shard's terms with their rules, or raise ``UnsplittableError``."""
    if join is None or (ruled := as_audited(context, join, value)) is None:
        raise UnsplittableError("the loss has other terms on some rows than its audit saw")
    if any(is_shard_in_doubt(context, *pair) for pair in ruled):
        raise UnsplittableError(RAISED)
    if not context.plan.can_be_repeated:
        _note_doubts(context, join, ruled, path)
    return ruled if context.shard is context.plan.first_shard else without_epsilons(ruled)


def _note_doubts(context: PassContext, join: ByTerms, ruled: Ruled, path: Path) -> None:
    form = own if (own := form_of([term for term, _ in ruled])) in join.rules else None
    for index, pair in [(None, mean)] if (mean := one_mean(ruled)) else enumerate(ruled):
        doubt = doubt_of(context, *pair, context.shard.rows, Place(path, form, index))
        if doubt and doubt.needs_proof:
            context.plan.doubts.append((context.shard, doubt._replace(rules=join)))


def as_audited(context: PassContext, join: ByTerms | None, value: Tensor) -> Ruled | None:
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


def guessed(context: PassContext, value: Tensor) -> Ruled:
    terms, plan, batch = context.terms_of(value), context.plan, context.plan.batch
    if batch.is_rowless:
        ruled = ruled_without_rows(terms, batch, plan.findings, plan.loss_history)
        return with_empty_counts(ruled)
    return [(term, guess(term)) for term in terms]  # The next audit will tell.
