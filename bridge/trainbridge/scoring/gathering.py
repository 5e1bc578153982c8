"""Running functions once, on the outputs of all the shards, and handing the gradients back."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from trainbridge.audit.joins import along_rows, is_same, join_for
from trainbridge.engines.contract.audit import Join
from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.contract.program import Head, PassContext, Peers
from trainbridge.engines.contract.scores import Score
from trainbridge.engines.contract.terms import ByTerms, Factor
from trainbridge.errors import UnsplittableError, is_fatal_to_card
from trainbridge.scoring.functions import Function
from trainbridge.scoring.named_losses import joined_scores
from trainbridge.scoring.weighing import share_of
from trainbridge.values.batch import Batch, RowList, is_array
from trainbridge.values.outputs import Path, parts_of, with_parts
from trainbridge.values.trees import Tree, leaves, map_leaves

RAGGED = "the shards' outputs or labels cannot be joined, as when their lengths differ"
LEFT_BEHIND = "a loss or metric uses a value that forward left behind, on the model or elsewhere"
WITHHELD = object()  # Stands for an output that the shards cannot give.


class _Shard(NamedTuple):
    rows: int
    parts: Mapping[Path, Any]  # Another rank's tensors are NumPy's arrays.


class _Answer(NamedTuple):
    scores: dict[str, Score]  # Only one replica of one rank reports them.
    gradients: dict[Path, Tensor]


def joinable_parts(context: PassContext, output: Tree) -> dict[Path, Any]:
    """Return a shard's outputs, with each scalar as its share of the whole batch's."""
    findings, parts = context.plan.findings, parts_of(output, context.ops.is_tensor)
    for path, x in parts.items():
        if path in findings.mixed:
            parts[path] = None
        elif isinstance(join := findings.joins.get(path), ByTerms) and context.ops.is_tensor(x):
            parts[path] = share_of(context, join, x, path)
    return parts


def score_gathered(
    context: PassContext, peers: Peers, output: Tree, functions: Mapping[str, Function]
) -> dict[str, Score] | None:
    """Score the whole batch, and train if the loss is among the functions.

    None means that this cannot be done, and that the user has asked for a split in any case.
    """

    def run_head(local: list[_Shard]) -> Sequence[_Answer | None]:
        try:
            return _run_head(context, peers, output, functions, local)
        except UnsplittableError:
            if context.plan.findings.is_proven:
                raise
            return [None] * len(local)

    parts = joinable_parts(context, output)
    if (answer := peers.gather("the loss", _Shard(context.shard.rows, parts), run_head)) is None:
        return None
    if context.plan.training and "loss" in functions:
        outputs = [parts[path] for path in answer.gradients]
        context.backward_from(outputs, [*answer.gradients.values()])
    return answer.scores


def _run_head(
    context: PassContext,
    peers: Peers,
    output: Tree,
    functions: Mapping[str, Function],
    local: list[_Shard],
) -> list[_Answer]:
    findings, first = context.plan.findings, local[0].parts
    paths = [path for path, part in first.items() if context.ops.is_tensor(part)]
    with context.head() as head:
        shards, start, batch = _gather(context, peers, local, paths)
        rows = [shard.rows for shard in shards]
        # A shard of nothing but padding may have a constant where the others have a loss.
        like = {path: max((s.parts[path] for s in local), key=_needs_gradient) for path in paths}
        taken = [{path: head.take(s.parts[path], like[path]) for path in paths} for s in shards]
        own_parts = parts_of(output, context.ops.is_tensor)
        joined = dict.fromkeys(findings.mixed & first.keys(), WITHHELD)
        for path in paths:
            join = join_for(findings, path, [shard.parts[path].shape for shard in shards], rows)
            joined[path] = _joined(context, [each[path] for each in taken], join, rows)
            if factors := context.factors_of(own_parts[path]):
                growth = sum(rows) / context.shard.rows if join == "mean" else 1
                context.set_factors(joined[path], _with_more_rows(factors, growth))
        whole = with_parts(output, joined)
        try:
            scores = joined_scores(f.scores(n, context, whole, batch) for n, f in functions.items())
        except Exception as error:
            is_final = isinstance(error, UnsplittableError) or is_fatal_to_card(error)
            if is_final or not any(x is WITHHELD for x in joined.values()):
                raise
            raise UnsplittableError(RAGGED) from error
        gradients: list[dict[Path, Tensor]] = [{} for _ in local]
        if context.plan.training and "loss" in scores:
            if head.uses_a_shard(scores["loss"].sum):
                raise UnsplittableError(LEFT_BEHIND)
            own = taken[start : start + len(local)]
            gradients = _backward(head, scores["loss"], own, leads=not start)
    return [_Answer({} if start or i else scores, each) for i, each in enumerate(gradients)]


def _with_more_rows(factors: Sequence[Factor], growth: float) -> list[Factor]:
    """The last mean's count is taken for that of the rows."""
    last = max((i for i, factor in enumerate(factors) if factor.is_exact), default=None)
    return [f._replace(value=f.value * growth) if i == last else f for i, f in enumerate(factors)]


def _needs_gradient(x: Tensor) -> bool:
    return bool(getattr(x, "requires_grad", False))


def _backward(
    head: Head, loss: Score, taken: Sequence[Mapping[Path, Tensor]], leads: bool
) -> list[dict[Path, Tensor]]:
    """Every rank runs the head, so only the leading one may count the gradients of its weights."""
    found = iter(head.backward(loss, [x for each in taken for x in each.values()], trains=leads))
    return [{p: g for p, g in zip(each, found, strict=False) if g is not None} for each in taken]


def _gather(
    context: PassContext, peers: Peers, local: list[_Shard], paths: Sequence[Path]
) -> tuple[list[_Shard], int, Batch]:
    """Return the shards of all the ranks, where ours start, and the labels of them all."""
    batch, first = context.plan.batch, local[0].parts
    alike = all(
        shard.parts.keys() == first.keys()
        and all(is_same(shard.parts[path], first[path]) for path in first.keys() - {*paths})
        for shard in local
    )
    if peers.world.size == 1:
        if not alike:
            raise UnsplittableError(RAGGED)
        return local, 0, batch
    labels = leaves(batch.labels)
    alike = alike and not any(isinstance(leaf, RowList) for leaf in labels)
    form = [paths, [leaf.shape[1:] if is_array(leaf) else leaf for leaf in labels]]
    sizes = np.array([shard.rows for shard in local])
    arrays = [np.array(zlib.crc32(repr(form).encode()) if alike else -1), sizes]
    if alike:
        arrays += filter(is_array, labels)
        arrays += (context.ops.to_numpy(shard.parts[path]) for shard in local for path in paths)
    ranks, place = peers.world.across("the loss", arrays)
    if not alike or any(rank[0] != arrays[0] for rank in ranks):
        raise UnsplittableError(RAGGED)
    streams = [iter(rank[2:]) for rank in ranks]

    def all_rows(leaf: Any) -> Any:
        return np.concatenate([next(stream) for stream in streams]) if is_array(leaf) else leaf

    all_labels = map_leaves(all_rows, batch.labels)
    by_rank = [
        [_Shard(int(rows), {p: next(stream) for p in paths}) for rows in rank[1]]
        for rank, stream in zip(ranks, streams, strict=True)
    ]
    by_rank[place] = local
    shards = [shard for rank in by_rank for shard in rank]
    whole = replace(batch, labels=all_labels, rows=sum(shard.rows for shard in shards))
    return shards, sum(map(len, by_rank[:place])), whole


def _joined(context: PassContext, parts: Sequence[Tensor], join: Join, rows: Sequence[int]) -> Any:
    ops = context.ops
    if join == "never":
        raise UnsplittableError(RAGGED)
    if join == "same":
        return parts[0]
    if join == "mean":
        shares = (count / sum(rows) for count in rows)
        return reduce(ops.add, map(ops.mul, parts, shares))
    if join == "sum" or isinstance(join, ByTerms):
        return reduce(ops.add, parts)
    return along_rows(parts, join, rows, ops.concat, ops.reshape)
