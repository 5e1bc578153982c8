"""The program of ``predict``: the model alone, with its outputs brought to the host."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainbridge.audit.comparison import Comparison
from trainbridge.audit.joins import along_rows, is_same, join_for
from trainbridge.engines.contract.audit import Findings, Join
from trainbridge.engines.contract.program import PassContext, ProgramTraits
from trainbridge.engines.contract.scores import Score
from trainbridge.engines.contract.terms import ByTerms
from trainbridge.errors import UnsplittableError
from trainbridge.scoring.audited import cause_of
from trainbridge.scoring.gathering import RAGGED, joinable_parts
from trainbridge.values.batch import Batch
from trainbridge.values.outputs import Path, map_tensors, parts_of, with_parts
from trainbridge.values.trees import Tree


class Forecast:
    """One pass."""

    audit_key, has_own_loss, has_left_state = "predict", False, False

    def __init__(self) -> None:
        self._outputs: dict[int, Tree] = {}  # By the shards' ids.

    @property
    def audited(self) -> "Forecast":
        return self

    def traits(self, findings: Findings) -> ProgramTraits:
        return ProgramTraits(None, needs_peers=has_scalars(findings))

    def run(self, context: PassContext) -> dict[str, Score]:
        has_shares = context.plan.is_split and context.plan.traits.needs_peers
        output = self.model_output(context, has_shares)
        output = with_parts(output, joinable_parts(context, output)) if has_shares else output
        ops = context.ops
        self._outputs[id(context.shard)] = map_tensors(ops.to_numpy, output, ops.is_tensor)
        return {}

    def model_output(self, context: PassContext, with_terms: bool) -> Tree:
        return context.forward(with_terms)

    def output(self, shards: Sequence[Batch], findings: Findings) -> Tree:
        return joined_outputs([self._outputs[id(shard)] for shard in shards], shards, findings)

    def other_parts(self, context: PassContext) -> Sequence[object]:
        return ()

    def forward(self, context: PassContext, rows: range) -> Tree:
        return self.model_output(context, with_terms=True)

    def loss(self, context: PassContext, output: Tree) -> Sequence[Any]:
        return ()

    def describe(self, comparison: Comparison) -> Findings:
        return Findings(joins=comparison.joins)

    def choose(self, comparison: Comparison, findings: Findings, shares_model: bool) -> Findings:
        if comparison.mixed:
            raise UnsplittableError(cause_of(findings, comparison.mixed))
        return findings

    def backward_joins(self, findings: Findings) -> Mapping[Path, Join]:
        return {}


def has_scalars(findings: Findings) -> bool:
    return any(isinstance(join, ByTerms) for join in findings.joins.values())


def joined_outputs(outputs: Sequence[Tree], shards: Sequence[Batch], findings: Findings) -> Tree:
    """Return what the model would have on the whole batch."""
    if len(outputs) == 1:
        return outputs[0]
    each = [parts_of(output, lambda value: isinstance(value, np.ndarray)) for output in outputs]
    if any(parts.keys() != each[0].keys() for parts in each):
        raise UnsplittableError(RAGGED)
    rows, joined = [shard.rows for shard in shards], {}
    for path in each[0]:
        values = [parts[path] for parts in each]
        are_arrays = all(isinstance(value, np.ndarray) for value in values)
        join = join_for(findings, path, [v.shape for v in values], rows) if are_arrays else "same"
        if join == "sum" or isinstance(join, ByTerms):
            joined[path] = np.asarray(sum(values))
        elif join == "mean":
            joined[path] = np.asarray(np.average(values, 0, rows), values[0].dtype)
        elif not isinstance(join, str):
            joined[path] = along_rows(values, join, rows)
        elif join == "never" or not all(is_same(value, values[0]) for value in values):
            raise UnsplittableError(RAGGED)
    return with_parts(outputs[0], joined)
