"""The program of a Python trainer: the user's model, with a loss and metrics in any form."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any, cast

from trainbridge.engines.contract.audit import Findings
from trainbridge.engines.contract.engine import Engine
from trainbridge.engines.contract.program import PassContext, ProgramTraits
from trainbridge.engines.contract.scores import Convention, Score, ScoreContext, Scorer
from trainbridge.errors import TrainBridgeError, UnsplittableError
from trainbridge.scoring.audited import AuditedObjective
from trainbridge.scoring.functions import Function, RowWise
from trainbridge.scoring.gathering import score_gathered
from trainbridge.scoring.labels import are_whole_numbers, labels_of, single_prediction
from trainbridge.scoring.losses import LOSSES
from trainbridge.scoring.metrics import NAMES, StockMetric, named_metric
from trainbridge.scoring.named_losses import joined_scores, own_loss
from trainbridge.scoring.weighing import weigh_shard, weigh_whole
from trainbridge.values.outputs import map_tensors
from trainbridge.values.trees import Tree

Metric = str | Callable[..., Any]
Metrics = Metric | Sequence[Metric] | Mapping[str, Metric]
_PASSES_FOLLOWED = 16  # Following all of a lineage can slow a small model by half.


class Objective:
    has_left_state = False

    def __init__(self, engine: Engine, loss: object, metrics: Metrics) -> None:
        self._engine = engine
        self._loss = None if loss is None else self._read_loss(loss)
        given = _by_name(metrics)
        self._metrics = {name: self._read_metric(name, each) for name, each in given.items()}
        self._functions = {n: f for n, f in self._metrics.items() if isinstance(f, Function)}
        self.names = ["loss", *self._metrics]
        # What the replicas must watch and, where it has parameters, train.
        self.callables = [unwrapped(each) for each in (loss, *given.values())]
        self.audit_key, self.has_own_loss = object(), not isinstance(self._loss, Scorer)
        self.audited = self._audited(may_gather=True)
        self._in_pieces: Objective | None = None

    def in_pieces(self, with_ranks: bool) -> "Objective":
        """A function then runs on each piece if it adds up, unless other ranks wait to gather."""
        if whole := [name for name, each in self._functions.items() if not each.is_row_wise]:
            raise UnsplittableError(
                f"the metric {whole[0]} sees the whole batch, unless it is wrapped in RowWise"
            )
        if self._in_pieces is None:
            twin = self._in_pieces = copy(self)
            twin.audit_key, twin.audited = object(), self._audited(may_gather=with_ranks)
        return self._in_pieces

    def traits(self, findings: Findings) -> ProgramTraits:
        by_terms = findings.is_proven and findings.loss and findings.loss_on_shards
        meets = bool(by_terms and findings.loss and findings.loss.needs_peers)
        return ProgramTraits(graph_key=self, needs_peers=meets or bool(self._gathered(findings)))

    def run(self, context: PassContext) -> dict[str, Score]:
        if not (self.has_own_loss and context.plan.batch.is_rowless):
            return self._scores(context)
        history = context.plan.loss_history
        history.plain_passes += 1
        with context.ops.following_lineage(history.plain_passes > _PASSES_FOLLOWED):
            return self._scores(context)

    def _scores(self, context: PassContext) -> dict[str, Score]:
        plan, peers, scores = context.plan, context.peers, dict[str, Score]()
        gathered = self._gathered(plan.findings) if plan.is_split and peers else {}
        output = context.forward(with_terms=self.audited.needs_terms(plan.findings))
        if gathered and peers:
            found = score_gathered(context, peers, output, gathered)
            scores, gathered = (scores, {}) if found is None else (found, gathered)
        if "loss" not in gathered:
            of_loss = self._loss_of(context, output)
            scores = joined_scores((of_loss, scores)) if scores else of_loss
            if plan.training and plan.waits_for_all and peers:
                peers.gather("the end of forward", None, lambda each: each)
            if plan.adds_gradients:
                context.backward(scores["loss"])
        rest = {name: each for name, each in self._metrics.items() if name not in gathered}
        if rest and not plan.is_idle:
            output = map_tensors(context.ops.detach, output, context.ops.is_tensor)
            measured = {name: self._measure(each, context, output) for name, each in rest.items()}
            scores = joined_scores((scores, measured))
        return {name: scores[name] for name in self.names if name in scores} | scores

    def _audited(self, may_gather: bool) -> AuditedObjective:
        has_stock_metrics = len(self._functions) < len(self._metrics)
        functions = [*self._functions.values()]
        return AuditedObjective(self._loss, functions, has_stock_metrics, may_gather)

    def _gathered(self, findings: Findings) -> dict[str, Function]:
        """Return the functions that are to see the whole batch."""
        whole = {n: f for n, f in self._functions.items() if not f.is_row_wise}
        if isinstance(self._loss, Function) and not findings.loss_on_shards:
            return {"loss": self._loss, **whole}
        return whole

    def _loss_of(self, context: PassContext, output: Tree) -> dict[str, Score]:
        if isinstance(self._loss, Scorer):
            return {"loss": self._loss.score(context, output)}
        if self._loss is not None:
            return self._loss.scores("loss", context, output, None)
        loss = own_loss(context, output)
        if context.plan.is_split:
            return weigh_shard(context, loss)
        return weigh_whole(context, loss, context.shard.rows)

    def _measure(
        self, metric: StockMetric | Scorer | Function, context: PassContext, output: Tree
    ) -> Score:
        if isinstance(metric, Scorer):
            return metric.score(context, output)
        if isinstance(metric, Function):
            return metric.scores("", context, output, None)[""]
        stock = self._loss.convention if isinstance(self._loss, Scorer) else None
        convention = stock or context.plan.findings.convention
        prediction = context.ops.widened(single_prediction(context.ops, output))
        if convention is None:  # No audit could run, and only sequences are ever shifted.
            labels = labels_of(context.shard)
            is_sequence = len(prediction.shape) > labels.ndim > 1 and are_whole_numbers(labels)
            convention = Convention(shifts=None if is_sequence else False)
        return metric(context, prediction, convention)

    def _read_loss(self, given: object) -> Scorer | Function:
        if isinstance(given, str) and given in LOSSES:
            is_binary = given in ("binary_cross_entropy", "hinge")
            axis = -1 if given == "cross_entropy" else None
            convention = Convention(axis, is_binary=is_binary, regresses=not (is_binary or axis))
            return Scorer(partial(_score_named, LOSSES[given]), convention)
        return self._read_callable("loss", given, ", ".join(LOSSES))

    def _read_metric(self, name: str, given: object) -> StockMetric | Scorer | Function:
        if isinstance(given, str) and (metric := named_metric(given)):
            return metric
        if _is_of_torchmetrics(given, "Metric"):
            adapter = importlib.import_module("trainbridge.engines.torch.ops.torchmetric")
            return cast(StockMetric, adapter.TorchMetric(name, given).score)
        return self._read_callable("metric", given, NAMES)

    def _read_callable(self, role: str, given: object, names: str) -> Scorer | Function:
        function = unwrapped(given)
        if isinstance(function, type):
            raise TrainBridgeError(
                f"The {role} is a class. Give an instance: {function.__name__}()."
            )
        if not callable(function):
            raise TrainBridgeError(
                f"{given!r} is not a {role}. Give one of {names}, or a function of "
                "(prediction, label)."
            )
        stock = self._engine.read_loss(function)
        return stock or Function(function, isinstance(given, RowWise), is_loss=role == "loss")


def unwrapped(given: object) -> object:
    return given.function if isinstance(given, RowWise) else given


def _is_of_torchmetrics(value: object, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("torchmetrics"), kind, ()))


def _score_named(score: Callable[..., Score], context: ScoreContext, output: Tree) -> Score:
    return score(context, context.ops.widened(single_prediction(context.ops, output)))


def _by_name(metrics: Metrics) -> dict[str, Metric]:
    if isinstance(metrics, Mapping) or _is_of_torchmetrics(metrics, "MetricCollection"):
        pairs = list(cast(Mapping[str, Metric], metrics).items())
    else:
        listed = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics or ()
        pairs = [(_name_of(metric), metric) for metric in listed]
    names = ["loss", *(name for name, _ in pairs)]
    if len(set(names)) < len(names):
        raise TrainBridgeError(
            f"The results would be called {names}, which repeats a name. Pass the metrics as a "
            "dict with distinct names."
        )
    return dict(pairs)


def _name_of(metric: Metric) -> str:
    if isinstance(metric, str):
        return metric
    return getattr(unwrapped(metric), "__name__", type(unwrapped(metric)).__name__)
