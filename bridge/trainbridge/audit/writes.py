"""Whether what the shards have written makes up what the whole sample has."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from trainbridge.audit.joins import is_close, is_same
from trainbridge.engines.contract.audit import Trace, Written
from trainbridge.errors import UnsplittableError
from trainbridge.values.trees import Array

_MERGES: dict[str, Callable[..., Array]] = {
    "pooled": np.sum,
    "gradient": np.sum,
    "min": np.min,
    "max": np.max,
}


def require_writes_to_join(
    whole: Trace, parts: Sequence[Trace], rows: Sequence[int], tolerance: float, is_rough: bool
) -> None:
    def joins(name: str, wanted: Written) -> bool:
        values = [trace.written[name].values for trace in parts if name in trace.written]
        if len(values) < len(parts) or any(x.shape != wanted.values.shape for x in values):
            return False
        if wanted.join == "same":  # A slow average moves by little, so this gets little slack.
            return all(is_close(x, wanted.values, tolerance if is_rough else 1e-6) for x in values)
        # One with no name keeps no statistics that pooling could get wrong.
        may_repeat = wanted.join == "pooled" and wanted.layer in {"", *of_weights}
        if may_repeat and all(is_same(x, wanted.values) for x in values):
            return True
        merge = _MERGES.get(wanted.join, partial(np.average, weights=rows))
        return is_close(np.asarray(merge(values, 0)), wanted.values, tolerance)

    of_weights = norms_of_weights(whole, parts)
    for name in sorted({name for trace in (whole, *parts) for name in trace.written}):
        if (wanted := whole.written.get(name)) and joins(name, wanted):
            continue
        if wanted and wanted.join == "gradient":
            raise UnsplittableError(f"the model or its loss takes a mean's gradient through {name}")
        raise writes_from_rows(name)


def norms_of_weights(whole: Trace, parts: Sequence[Trace]) -> frozenset[str]:
    """The BatchNorms that get the same input on every shard. Pooled, it would count many times."""
    of_rows = {
        layer
        for trace in parts
        for name, (wanted, _, layer) in whole.written.items()
        if not ((own := trace.written.get(name)) and is_same(own.values, wanted))
    }
    return frozenset(x.layer for x in whole.written.values() if x.layer and parts) - of_rows


def has_written_since(before: Trace, after: Trace) -> bool:
    """Logs aside."""

    def extent(trace: Trace) -> object:
        return {*trace.written}, trace.has_state, sum(not is_a_log(x) for x in trace.outside)

    return after.wrote_shared or extent(after) != extent(before)


def is_a_log(holder: object) -> bool:
    return isinstance(holder, (list, set, deque))


def writes_from_rows(name: str) -> UnsplittableError:
    return UnsplittableError(f"forward writes {name} from its rows")
