"""One audit: which samples it runs, in what order, and what it makes of their failures."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol, TypeVar

from trainbridge.audit.comparison import (
    Comparison,
    FewItemsError,
    GradientsDifferError,
    NoItemsError,
    Subject,
    other_layers,
)
from trainbridge.audit.floors.search import (
    SEARCHES,
    Search,
    may_have_floors,
    scope_of_search,
    with_floors,
)
from trainbridge.audit.rule_finding import with_earlier_rules
from trainbridge.audit.samples import Sample, as_cut, few_rows, twice, whole
from trainbridge.audit.state import check_state, loss_remembers_rows, why_one_device
from trainbridge.engines.contract.audit import Findings, Join, Manner, Rehearsal
from trainbridge.engines.contract.program import PassContext
from trainbridge.engines.contract.terms import ByTerms
from trainbridge.errors import (
    TrainBridgeError,
    UnsplittableError,
    is_fatal_to_card,
    is_out_of_memory,
    unless_fatal,
)
from trainbridge.values.batch import Batch
from trainbridge.values.outputs import Path

Seen = TypeVar("Seen")
_COINS = 0.97, 0.03  # A model that draws is tried on both sides of its coins.


class Auditable(Subject, Protocol):
    """A program that can be audited."""

    def other_parts(self, context: PassContext) -> Sequence[object]:
        """Return the models that it runs beside the trainer's own."""

    def describe(self, comparison: Comparison) -> Findings:
        """Say how its outputs join, and how its loss is weighed and read."""

    def choose(self, comparison: Comparison, findings: Findings, shares_model: bool) -> Findings:
        """Say how to split it, with its gradients checked, or raise ``UnsplittableError``."""

    def backward_joins(self, findings: Findings) -> Mapping[Path, Join]:
        """Return the joins of what backward would start from."""


@dataclass
class Auditor:
    """It runs on the first device's thread. No audit leaves a trace in the model."""

    rehearse: Callable[[Manner], AbstractContextManager[Rehearsal]]
    program: Auditable
    batch: Batch
    training: bool
    devices: int
    earlier: Findings
    with_gradients: bool = True
    with_ranks: bool = False  # Then one may miss a pass.
    is_brief: bool = False  # Gradients need no second check where the operations are the same.
    has_failed: bool = False  # It could not run, so another batch may do better.
    saw_nan: bool = False
    saw_no_items: bool = False
    _seen: Findings = field(default_factory=Findings, init=False)
    _saw_only_part: bool = field(default=False, init=False)

    def survey(self, is_divisible: bool) -> Findings:
        """Describe a pass with no proof. What cannot be seen is left to a guess."""

        def describe(rehearsal: Rehearsal, sample: Sample) -> Findings:
            return self.program.describe(Comparison(rehearsal, self.program, *sample, _COINS[0]))

        def survey(rehearsal: Rehearsal) -> Findings:
            if not is_divisible:
                findings = describe(rehearsal, whole(self.batch))
                first = self.earlier.coefficients
                return findings if first is None else replace(findings, coefficients=first)
            try:
                findings = describe(rehearsal, few_rows(self.batch, 1))
                # A loop's terms show nothing if they all fell into one shard.
                is_open = findings.loss.is_open if findings.loss else bool(findings.way)
                if is_open and self.batch.rows > 1:
                    on_all = describe(rehearsal, as_cut(self.batch, 2, 1))
                    findings = _with_rules_of(findings, on_all)
                known = _with_rules_of(self.earlier, findings).loss
                if known.has_lone_terms if known else findings.way:
                    findings = describe(rehearsal, twice(self.batch))
                if "never" not in findings.joins.values():
                    return findings
            except Exception as error:
                _raise_if_final(error)
            return replace(describe(rehearsal, few_rows(self.batch, 2)), least_rows=2)

        try:
            findings = _with_rules_of(self.earlier, self._rehearsing(survey))
        except Exception as error:
            _raise_if_final(error)
            return Findings()
        return self._with_floors(findings) if is_divisible else findings

    def prove(self, is_full: bool) -> Findings:
        try:
            findings = self._rehearsing(lambda rehearsal: self._prove(rehearsal, is_full))
        except UnsplittableError as error:
            self.saw_no_items = isinstance(error, NoItemsError)
            if self.saw_no_items and self.earlier.is_proven:
                return self.earlier
            seen = _with_rules_of(self.earlier, self._seen)
            return self._with_floors(replace(seen, obstacle=str(error), is_proven=False))
        except Exception as error:
            _raise_if_final(error)
            self.has_failed, line = True, str(error).strip().partition("\n")[0].rstrip(".")
            cause = f"the audit of a split could not run ({type(error).__name__}: {line})"
            return replace(self._seen, obstacle=cause, is_proven=False)
        findings = self._with_floors(findings)
        if self._saw_only_part and self._checks_gradients and findings.is_proven:
            return self.on_many_rows(self.batch, findings)
        return findings

    def on_many_rows(self, batch: Batch, findings: Findings) -> Findings:
        """Look for mixing that the proof had too few rows for. Without gradients, far more fit."""
        fresh = Findings(least_rows=findings.least_rows)
        auditor = replace(self, batch=batch, earlier=fresh, with_gradients=False)
        many = auditor.prove(is_full=True)
        if auditor.has_failed or auditor.saw_nan:
            return findings
        obstacle = many.obstacle
        if findings.loss_on_shards and not many.loss_on_shards:
            obstacle = obstacle or "the loss is no sum or mean over independent rows"
        if many.mixed - findings.mixed:
            obstacle = obstacle or "the model mixes rows when there are many"
        return replace(findings, obstacle=obstacle, is_proven=False) if obstacle else findings

    def run_live(self, a_pass_later: bool) -> Comparison | None:
        """Run the whole batch as a pass would, if the model takes it."""
        with unless_fatal(), self._rehearsal(True, is_live=True) as rehearsal:
            if a_pass_later:
                rows = range(self.batch.rows)
                with rehearsal.running(self.batch, rows, _COINS[0]) as context:
                    self.program.loss(context, self.program.forward(context, rows))
            return Comparison(rehearsal, self.program, *whole(self.batch), _COINS[0])
        return None

    def raise_own_error(self) -> None:
        """Raise what the batch would raise in any case."""
        with self._rehearsal(True) as rehearsal:
            Comparison(rehearsal, self.program, *whole(self.batch), _COINS[0])

    @property
    def _checks_gradients(self) -> bool:
        return self.training and self.with_gradients

    @contextmanager
    def _rehearsal(self, in_own_precision: bool, is_live: bool = False) -> Iterator[Rehearsal]:
        manner = Manner(self.training, self._checks_gradients, in_own_precision, is_live=is_live)
        with self.rehearse(manner) as rehearsal:
            with rehearsal.running(self.batch, range(self.batch.rows), _COINS[0]) as context:
                parts = self.program.other_parts(context)
            for part in parts:
                rehearsal.include(part)
            yield rehearsal

    def _rehearsing(self, audit: Callable[[Rehearsal], Seen]) -> Seen:
        """Sixteen bits round by as much as some mixing changes, but some models need autocast."""
        try:
            with self._rehearsal(False) as rehearsal:
                return audit(rehearsal)
        except RuntimeError as error:
            with self._rehearsal(True) as rehearsal:
                if is_fatal_to_card(error) or not rehearsal.is_rough:
                    raise
                return audit(rehearsal)

    def _with_floors(self, findings: Findings) -> Findings:
        def search(way: Search, rehearsal: Rehearsal) -> Findings:
            def compare(sample: Sample) -> Comparison:
                return Comparison(rehearsal, self.program, *sample, _COINS[0])

            return with_floors(findings, way, self.batch, compare, self.program.describe)

        searched = self.earlier.searched
        if may_have_floors(findings) and not scope_of_search(findings, self.batch) <= searched:
            for way in SEARCHES:
                with unless_fatal():  # A model need not take more rows than its batches have.
                    findings = replace(self, with_gradients=False)._rehearsing(partial(search, way))
            searched |= scope_of_search(findings, self.batch)
        return replace(findings, searched=searched)

    def _prove(self, rehearsal: Rehearsal, is_full: bool) -> Findings:
        batch, earlier, least_rows = self.batch, self.earlier, self.earlier.least_rows
        try:
            findings = self._check(rehearsal, few_rows(batch, least_rows), earlier, True)
        except FewItemsError:
            if len(as_cut(batch, self.devices, least_rows).sizes) == 1:
                raise
            findings, is_full = earlier, True
        except Exception as error:
            # A bare squeeze() loses the axis of one row. And rounding may have flipped a ReLU.
            may_pass = least_rows == 1 or isinstance(error, GradientsDifferError)
            if not may_pass or is_fatal_to_card(error) or is_out_of_memory(error):
                raise
            sample, least_rows = few_rows(batch, 2, others=least_rows > 1), 2
            findings = self._check(rehearsal, sample, earlier, True)
        is_full |= (findings.loss, findings.joins) != (earlier.loss, earlier.joins)
        while is_full and len((sample := as_cut(batch, self.devices, least_rows)).sizes) > 1:
            try:
                findings = self._check_all(rehearsal, sample, findings)
                break
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            batch = batch.take(slice(sample.sizes[0]))  # A batch need not fit on one device.
            self._saw_only_part = True
        return replace(findings, least_rows=least_rows)

    def _check_all(self, rehearsal: Rehearsal, sample: Sample, earlier: Findings) -> Findings:
        try:
            earlier = self._check(rehearsal, sample, earlier, is_strict=False)
            if not (earlier.loss and earlier.loss.has_lone_terms):
                return earlier
            earlier = replace(earlier, loss=earlier.loss.without_lone_terms())
        except FewItemsError as error:
            if isinstance(error, NoItemsError):
                raise
        return self._check(rehearsal, twice(sample.batch), earlier, is_strict=False)

    def _check(
        self, rehearsal: Rehearsal, sample: Sample, earlier: Findings, is_strict: bool
    ) -> Findings:
        findings, comparison = self._compare(rehearsal, sample, earlier, is_strict)
        if comparison.has_items_in_one_shard():
            findings, _ = self._compare(rehearsal, twice(sample.batch), findings, is_strict=False)
        return findings

    def _compare(
        self, rehearsal: Rehearsal, sample: Sample, earlier: Findings, is_strict: bool
    ) -> tuple[Findings, Comparison]:
        program, collectives = self.program, None
        for coin in _COINS:
            is_known = self._checks_gradients and (earlier.is_proven or not earlier.joins)
            trusted = earlier.checked_route if self.is_brief and is_strict else None
            expected = program.backward_joins(earlier) if is_known and not trusted else None
            # The more rows, the likelier it is that rounding flips a ReLU.
            tolerance = (3e-3 if is_strict else 3e-2) if self._checks_gradients else None
            comparison = Comparison(
                rehearsal, program, *sample, coin, expected, tolerance, self.with_ranks
            )
            if trusted and trusted == comparison.route:
                comparison.trust_gradients(program.backward_joins(earlier))
            if collectives not in (None, comparison.collectives):
                raise other_layers()
            collectives, self._seen = comparison.collectives, program.describe(comparison)
            self.saw_nan |= comparison.has_nan
            if comparison.whole.trace.draws_freely:
                raise UnsplittableError("the model or the loss draws more than dropout masks")
            check_state(comparison)
            findings = program.choose(comparison, self._seen, shares_model=self.devices > 1)
            comparison.require_any_item()
            # Among many rows, what one does to another is too small to show in a layer's norm.
            can_change = findings.can_change or (earlier.can_change and not is_strict)
            route = comparison.route if is_strict else earlier.checked_route
            if self.is_brief and route != earlier.checked_route:
                route = None  # It varies, and each try would cost a second run.
            findings = replace(
                findings,
                is_proven=True,
                can_change=can_change,
                checked_route=route,
                # A count may agree by accident, so a cause that has once shown stays.
                why_one_device=earlier.why_one_device or why_one_device(comparison),
                norms_of_weights=comparison.norms_of_weights,
                loss_remembers_rows=self.with_ranks and loss_remembers_rows(comparison),
            )
            earlier = _together(earlier, findings)
            if not (rehearsal.drew and is_strict):
                break
        return earlier, comparison


def _with_rules_of(earlier: Findings, now: Findings) -> Findings:
    """Whole passes are weighed as before, where this sample has shown no better."""
    if (known := earlier.loss) is None or (now.loss is None and known.is_blind):
        return now
    if now.loss is None:
        return replace(now, loss=known, way=earlier.way)
    loss = with_earlier_rules(now.loss, known)
    each = (zip(rules, loss.rules[form], strict=True) for form, rules in now.loss.rules.items())
    is_overruled = any(own.kind != kept.kind for pairs in each for own, kept in pairs)
    return replace(now, loss=loss, way=earlier.way if is_overruled else now.way)


def _together(earlier: Findings, now: Findings) -> Findings:
    """A loss may have other terms on other batches. What was once mixed stays so."""

    def merged(before: Join | None, join: Join) -> Join:
        if isinstance(before, ByTerms) and isinstance(join, ByTerms):
            return with_earlier_rules(join, before)
        return join

    if not earlier.is_proven:
        return now
    joins = {path: merged(earlier.joins.get(path), join) for path, join in now.joins.items()}
    now = _with_rules_of(earlier, now) if now.loss else now
    return replace(now, joins=joins, mixed=now.mixed | earlier.mixed)


def _raise_if_final(error: Exception) -> None:
    if is_fatal_to_card(error) or type(error) is TrainBridgeError:
        raise error
