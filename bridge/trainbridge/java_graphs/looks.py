"""Finding what a Python block gives for a batch, on a trainer's devices, before Java goes on."""

from collections.abc import Sequence
from dataclasses import replace

from trainbridge.java_graphs import replicated_batch
from trainbridge.java_graphs.block_outputs import Output, Returned, for_java, joined
from trainbridge.java_graphs.program import GraphProgram, Prepared
from trainbridge.java_graphs.python_block import Call
from trainbridge.java_graphs.rules import WHOLE
from trainbridge.step.core import Core
from trainbridge.values.trees import Array


def look(
    core: Core, prepared: Prepared, scalars: list[float], arrays: list[Array], with_ranks: bool
) -> Array:
    """``with_ranks`` says that every rank looks at this batch now, so each needs only its rows."""
    own = replicated_batch.own_rows(core.world, prepared) if with_ranks else None
    found = _on_shards(core, prepared, scalars, arrays, own)
    if own is not None:
        every = core.world.exchange("a Python block's outputs", found)
        is_agreed = all(other and other[0] == every[0][0] for other in every)
        found = (every[0][0], all(other[1] for other in every)) if is_agreed else None
    if found is None:
        whole = Prepared(prepared.graph, replace(prepared.setting, is_split=False))
        found = _on_shards(core, whole, scalars, arrays, None)
    assert found is not None
    return for_java(*found)


def _on_shards(
    core: Core, prepared: Prepared, scalars: list[float], arrays: list[Array], own: slice | None
) -> tuple[Sequence[Output], bool] | None:
    """Return the whole batch's outputs and whether they repeat, unless the shards cannot tell."""
    graph, rows = prepared.graph, prepared.split.rows
    (position,) = graph.looked
    program, batch = GraphProgram(prepared, scalars), prepared.batch(scalars, arrays)
    core.look(batch if own is None else batch.take(own), program, prepared.is_training)
    firsts = sorted(program.results.shards)
    shards: list[Returned] = [program.results.shards[first][position] for first in firsts]
    repeats = all(shard.repeats for shard in shards)
    if prepared.split.layouts[position] is WHOLE or (own is None and len(shards) == 1):
        return shards[0].outputs(), repeats
    count = len(shards[0].tensors)
    kind = Call.of(graph.nodes[position].attributes).kind(count)
    known = prepared.setting.blocks[graph.block_of(position)].row_axes
    ends = [*firsts[1:], rows if own is None else own.stop]
    parts = [(end - first, x.outputs()) for first, end, x in zip(firsts, ends, shards, strict=True)]
    outputs = joined(parts, [known.get((kind, index)) for index in range(count)], rows)
    return None if outputs is None else (outputs, repeats)
