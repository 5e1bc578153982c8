"""How a model with its loss and metrics is audited, and which way of splitting that allows."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from trainbridge.audit.comparison import LOSS, LOSS_VALUE, Comparison, FewItemsError, NoItemsError
from trainbridge.audit.joins import is_close
from trainbridge.audit.samples import kind_of
from trainbridge.audit.term_rules import Scalar
from trainbridge.engines.contract.audit import Findings, Join
from trainbridge.engines.contract.program import PassContext
from trainbridge.engines.contract.scores import Convention, Scorer
from trainbridge.engines.contract.terms import ByTerms
from trainbridge.errors import TrainBridgeError, UnsplittableError, is_fatal_to_card
from trainbridge.scoring.conventions import find_convention
from trainbridge.scoring.functions import Function
from trainbridge.scoring.gathering import LEFT_BEHIND, RAGGED, WITHHELD
from trainbridge.scoring.named_losses import own_loss
from trainbridge.scoring.rowless import surveyed_without_rows
from trainbridge.scoring.ways import pass_weight, way_of
from trainbridge.values.batch import is_array
from trainbridge.values.outputs import Path, parts_of, with_parts
from trainbridge.values.trees import Tree, leaves

MIXES_ROWS = (
    "the model's output for a row depends on the other rows: it mixes rows, or its first axis is "
    "time"
)
_WEIGHT, _CONSTANT = (LOSS, 1), (LOSS, 2)


class AuditedObjective:
    def __init__(
        self,
        loss: Scorer | Function | None,
        metrics: Sequence[Function],
        has_stock_metrics: bool,
        may_gather: bool = True,
    ) -> None:
        self._may_gather = may_gather
        self._loss, self._metrics, self._has_stock_metrics = loss, metrics, has_stock_metrics
        self._functions = [*([loss] if isinstance(loss, Function) else ()), *metrics]
        self._conventions: dict[Hashable, Convention | None] = {}
        self._scales_outputs = False  # As by a count, of which a function's sum then makes a mean.

    def needs_terms(self, findings: Findings) -> bool:
        """Following a forward pass's scalars slows it a little."""
        if self._loss is None or not self._functions:
            return self._loss is None
        return self._scales_outputs or not findings.joins or _has_scalars(findings.joins)

    def other_parts(self, context: PassContext) -> Sequence[object]:
        return ()

    def forward(self, context: PassContext, rows: range) -> Tree:
        output = context.forward(with_terms=self._loss is None or bool(self._functions))
        parts = parts_of(output, context.ops.is_tensor).values()
        self._scales_outputs |= any(map(context.factors_of, parts))
        return output

    def loss(self, context: PassContext, output: Tree) -> Sequence[Any]:
        if not isinstance(self._loss, Function):
            return () if self._loss else (own_loss(context, output).total,)
        (value, _), *weight = self._loss.values(context, output, None)
        if not weight or weight[0] is None:
            return value, *weight
        (count,) = weight
        number = np.ravel(context.ops.to_numpy(count) if context.ops.is_tensor(count) else count)
        # A plain 1 may stand beside a mean. A tensor that is 1 on a few rows may be an accuracy.
        return value, number, *([True] if isinstance(count, Integral) else ())

    def describe(self, comparison: Comparison) -> Findings:
        joins = {path: join for path, join in comparison.joins.items() if path[:1] != (LOSS,)}
        findings = Findings(
            joins=joins,
            is_stateless=comparison.is_stateless(),
            reports_in_order=comparison.reports_in_order(),
            has_statistics=comparison.has_statistics(),
            averages_statistics=comparison.averages_statistics(),
            loss_has_state=comparison.whole.loss_has_state,
            can_change=_can_change(comparison),
        )
        if isinstance(self._loss, Scorer):
            return findings
        join, whole = comparison.joins.get(LOSS_VALUE), comparison.whole.parts.get(LOSS_VALUE)
        if _WEIGHT in comparison.joins:
            _require_sum_and_weight(comparison)
        elif comparison.sample.is_rowless and isinstance(whole, Scalar):
            findings = surveyed_without_rows(whole.terms, comparison.sample, findings)
        elif isinstance(join, ByTerms) and isinstance(whole, Scalar):
            rows, ruled = comparison.sample.rows, whole.matched_to(join) or ()
            per_row = (pass_weight(ruled, rows) or rows) / rows
            # If the shards had other terms and do not add up, they have shown nothing of them.
            shows_nothing = None in join.rules and LOSS_VALUE in comparison.mixed
            loss = None if shows_nothing and not join.straddles_a_floor else join
            findings = replace(findings, loss=loss, way=way_of(ruled), weight_per_row=per_row)
        return replace(
            findings,
            loss_on_shards=self._prefers_shards(comparison, findings),
            convention=self._convention(comparison),
        )

    def choose(self, comparison: Comparison, findings: Findings, shares_model: bool) -> Findings:
        mixed = frozenset(comparison.mixed & findings.joins.keys())
        findings = replace(findings, mixed=mixed)
        if self._has_stock_metrics or isinstance(self._loss, Scorer):
            path: Path = ("logits",) if ("logits",) in findings.joins else ()
            if path in findings.joins and (path in mixed or findings.joins[path] != 0):
                raise UnsplittableError(cause_of(findings, [path]))
        if self._metrics and (mixed or _leaves_values(comparison)):
            self._require_same(comparison, self._metrics, findings)
        if isinstance(self._loss, Scorer):
            comparison.check_gradients(self.backward_joins(findings))
            return findings
        refusals = []
        for on_shards in (findings.loss_on_shards, not findings.loss_on_shards):
            try:
                self._require_way(comparison, findings, on_shards, shares_model)
                chosen = replace(findings, loss_on_shards=on_shards)
                comparison.check_gradients(self.backward_joins(chosen))
                return replace(chosen, can_change=True) if on_shards else chosen
            except UnsplittableError as refusal:
                refusals.append(refusal)
                if self._loss is None or not self._may_gather:
                    break
        raise refusals[-1 if findings.loss_on_shards else 0]

    def backward_joins(self, findings: Findings) -> Mapping[Path, Join]:
        if isinstance(self._loss, Scorer) and not findings.joins:
            return {(): 0}  # Most likely. If so, the first audit need not run its sample again.
        if not findings.loss_on_shards:
            return {path: x for path, x in findings.joins.items() if path not in findings.mixed}
        return {LOSS_VALUE: findings.loss or "sum"}

    def _prefers_shards(self, comparison: Comparison, findings: Findings) -> bool:
        """A function sees the whole batch unless it has said that it need not, or gains nothing."""
        if not isinstance(self._loss, Function) or self._loss.is_row_wise or not self._may_gather:
            return True
        gains = _WEIGHT in comparison.joins or _has_scalars(findings.joins)
        return gains and _adds_up(comparison)

    def _require_way(
        self, comparison: Comparison, findings: Findings, on_shards: bool, shares_model: bool
    ) -> None:
        function = [self._loss] if isinstance(self._loss, Function) else []
        if not on_shards:
            self._require_same(comparison, function, findings)
        elif comparison.loss_writes or not _adds_up(comparison):
            raise _why_not_on_shards(comparison, findings)
        elif function and shares_model and _leaves_values(comparison):
            self._require_same(comparison, function, None)

    def _require_same(
        self,
        comparison: Comparison,
        functions: Sequence[Function],
        gathered: Findings | None,
    ) -> None:
        """Compare functions' values with those that they would have in a split pass."""
        is_loss = functions[0] is self._loss
        wanted = _loss_values(comparison) if is_loss else self._values(comparison, functions)
        trials: list[tuple[Findings | None, range | None, str]] = []
        if gathered:
            trials.append((gathered, None, cause_of(gathered, gathered.mixed)))
        if _leaves_values(comparison):  # One shard may hold the whole batch's peak, but not both.
            trials += ((None, comparison.shards[end], LEFT_BEHIND) for end in (0, -1))
        for findings, other_rows, cause in trials:
            try:
                found = self._values(comparison, functions, findings, other_rows)
            except Exception as error:
                if is_fatal_to_card(error):
                    raise
                raise UnsplittableError(cause) from error
            tolerance = comparison.tolerance / 300
            if not all(is_close(*pair, tolerance) for pair in zip(found, wanted, strict=False)):
                raise UnsplittableError(cause)

    def _values(
        self,
        comparison: Comparison,
        functions: Sequence[Function],
        gathered: Findings | None = None,
        other_rows: range | None = None,
    ) -> list[Any]:
        """The model is left with what ``other_rows``, and other draws, leave in it."""
        rehearsal, rows = comparison.rehearsal, comparison.all_rows
        try:
            with comparison.running(rows) as (context, output):
                output = _as_gathered(context, output, gathered) if gathered else output
            if other_rows:
                rehearsal.restore()
                with comparison.running(other_rows, 1 - comparison.coin):
                    pass
            with rehearsal.running(comparison.sample, rows, comparison.coin) as context:
                ops = context.ops
                values = (each.values(context, output, None)[0].total for each in functions)
                return [np.ravel(ops.to_numpy(x) if ops.is_tensor(x) else x) for x in values]
        finally:
            rehearsal.restore()

    def _convention(self, comparison: Comparison) -> Convention | None:
        kind = kind_of(comparison.sample)
        if self._has_stock_metrics and self._conventions.get(kind) is None:
            self._conventions[kind] = find_convention(comparison, self, bool(self._loss))
        return self._conventions.get(kind)


def cause_of(findings: Findings, paths: Any) -> str:
    joins = [findings.joins[path] for path in paths]
    if not joins:
        return "the loss differentiates through the model, and is no mean or sum over rows"
    if any(isinstance(join, int) for join in joins):
        return MIXES_ROWS
    if "never" in joins:
        return f"{RAGGED}, or the model mixes rows"
    return "one of the model's outputs is no sum or mean over independent rows"


def _has_scalars(joins: Mapping[Path, Join]) -> bool:
    return any(isinstance(join, ByTerms) for join in joins.values())


def _leaves_values(comparison: Comparison) -> bool:
    return bool(comparison.whole.trace.has_state or comparison.whole.trace.outside)


def _can_change(comparison: Comparison) -> bool:
    """A batch may bring a setting, such as the epoch, that forward branches on."""
    has_settings = not all(map(is_array, leaves(comparison.sample.inputs)))
    return (
        has_settings or _leaves_values(comparison) or not comparison.keeps_rows_apart_throughout()
    )


def _loss_values(comparison: Comparison) -> list[Any]:
    value = comparison.whole.parts[LOSS_VALUE]
    return [np.ravel(value.value if isinstance(value, Scalar) else value)]


def _kinds(join: Join | None) -> set[str]:
    return join.kinds if isinstance(join, ByTerms) else set()


def _why_not_on_shards(comparison: Comparison, findings: Findings) -> UnsplittableError:
    if any(isinstance(findings.joins[path], int) for path in findings.mixed):
        return UnsplittableError(MIXES_ROWS)
    if comparison.loss_writes:
        return UnsplittableError("the loss keeps a state, which each shard would change")
    cause = "the loss is no sum or mean over independent rows"
    join = comparison.joins.get(LOSS_VALUE)
    if not isinstance(join, ByTerms):
        return UnsplittableError(cause)
    if join.kinds - {"same"} == {"zero"} and not comparison.mixed:
        return NoItemsError("the loss had no items on the rows that were audited")
    return FewItemsError(cause) if join.is_blind else UnsplittableError(cause)


def _adds_up(comparison: Comparison) -> bool:
    join = comparison.joins.get(LOSS_VALUE)
    if {LOSS_VALUE, _WEIGHT} & comparison.mixed or not isinstance(join, ByTerms):
        return False
    if _WEIGHT not in comparison.joins:  # One that is the same for all rows has shown nothing.
        return bool(join.kinds & {"mean", "sum"})
    is_unweighed = comparison.whole.parts[_WEIGHT] is None
    weights_add = is_unweighed or comparison.joins[_WEIGHT] == "sum"
    return weights_add and join.kinds == {"sum"}


def _require_sum_and_weight(comparison: Comparison) -> None:
    value, weight = comparison.joins[LOSS_VALUE], comparison.joins[_WEIGHT]
    may_count = weight in ("sum", "same") or comparison.is_in_one_shard(_WEIGHT)
    is_mean = "mean" in _kinds(value) or ("rows" in _kinds(value) and not may_count)
    is_constant = weight == "same" and _CONSTANT in comparison.whole.parts
    if is_mean and comparison.whole.parts[_WEIGHT] is not None and not is_constant:
        raise TrainBridgeError(
            "The loss returned two values, which are taken for (sum, weight), but the first is a "
            "mean. Return the loss alone, and pass anything else as a metric."
        )


def _as_gathered(context: PassContext, output: Tree, findings: Findings) -> Tree:
    """Cut the outputs off from the model's graph, and withhold those that cannot be joined."""
    ops, parts = context.ops, parts_of(output, context.ops.is_tensor)
    live = {p: x for p, x in parts.items() if getattr(x, "requires_grad", False)}
    cut = {path: ops.copy(ops.watch(ops.detach(x))) for path, x in live.items()}
    return with_parts(output, cut | dict.fromkeys(findings.mixed & parts.keys(), WITHHELD))
