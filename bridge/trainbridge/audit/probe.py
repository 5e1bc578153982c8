"""A fixed linear function of a pass's outputs, whose shards' values should add up to the whole's.

Its gradient shows mixing that the outputs hide, as behind a gate that is still shut. Each output
and each term of a loss has about the size 1 in it, so a small coefficient hides nothing either.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from trainbridge.audit.joins import Sketch, axis_of, weights
from trainbridge.audit.term_rules import Scalar, matched, numerator_of
from trainbridge.engines.contract.audit import Interleaved, Join
from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.contract.program import PassContext
from trainbridge.engines.contract.terms import ByTerms
from trainbridge.values.outputs import Path
from trainbridge.values.trees import Array


class Portion(NamedTuple):
    rows: range
    of: int

    @property
    def share(self) -> float:
        return len(self.rows) / self.of


class Probe:
    """It must see the whole sample first, and then its shards in order."""

    def __init__(self, joins: Mapping[Path, Join]) -> None:
        self._joins = joins
        self._whole: Mapping[Path, Any] = {}
        self._passed = Counter[Path]()  # How much of each output's axis the earlier shards had.

    def scalar(
        self,
        context: PassContext,
        tensors: Mapping[Path, Any],
        read: Mapping[Path, Any],
        portion: Portion,
    ) -> Tensor | None:
        self._whole = self._whole or read
        addends = []
        for number, (path, join) in enumerate(self._joins.items()):
            x, whole = tensors.get(path), self._whole.get(path)
            # MXNet's arrays do not say.
            is_real = context.ops.is_tensor(x) and "float" in str(getattr(x, "dtype", ""))
            if x is None or not getattr(x, "requires_grad", is_real):
                continue
            if isinstance(join, ByTerms) and isinstance(whole, Scalar):
                addends += _of_terms(context, x, join, whole, portion)
            elif isinstance(whole, Scalar):  # A plain sum.
                addends.append(x / (abs(whole.value) or 1.0))
            elif isinstance(whole, Sketch) and len(whole.shape) == len(x.shape):
                addends.append(self._of_array(context, x, path, whole, portion, 1 + number % 3))
        return sum(addends[1:], addends[0]) if addends else None

    def _of_array(
        self,
        context: PassContext,
        x: Tensor,
        path: Path,
        whole: Sketch,
        portion: Portion,
        gain: int,
    ) -> Tensor:
        ops, join = context.ops, self._joins[path]
        each = [weights(size, axis) for axis, size in enumerate(whole.shape)]
        if isinstance(join, (int, Interleaved)) and (at := axis_of(join)) < len(each):
            each[at] = self._own_part(each[at], join, path, x.shape[at], portion)
        if [len(vector) for vector in each] != list(x.shape):  # The joins were only expected.
            return 0.0
        x = ops.widened(x.real if "complex" in str(x.dtype) else x)
        for vector in reversed(each):
            x = ops.sum(x * context.put(lambda _, v=vector: v, x.dtype), [len(x.shape) - 1])  # type: ignore[misc]
        share = portion.share if join in ("mean", "same") else 1.0
        return x * (gain * share / (float(np.linalg.norm(whole.along[0])) or 1.0))

    def _own_part(
        self, vector: Array, join: Join, path: Path, size: int, portion: Portion
    ) -> Array:
        if portion.share == 1:
            return vector
        if isinstance(join, Interleaved) and len(vector) % portion.of == 0:
            return vector.reshape(-1, portion.of)[:, portion.rows.start : portion.rows.stop].ravel()
        self._passed[path] += size
        return vector[self._passed[path] - size : self._passed[path]]


def _of_terms(
    context: PassContext, x: Tensor, join: ByTerms, whole: Scalar, portion: Portion
) -> list[Tensor]:
    ops, addends = context.ops, []
    own, wanted = matched(join, context.terms_of(x)) or (), whole.matched_to(join) or ()
    for (term, rule), (of_whole, _) in zip(own, wanted, strict=False):
        # Only a mean's coefficients are known to be the same on every shard.
        is_mean = rule.kind == "mean"
        size = abs(numerator_of(ops, of_whole, rule, scaled=not is_mean))
        scaled = not is_mean and size > 0
        size = size or abs(numerator_of(ops, of_whole, rule, scaled=False)) or 1.0
        share = 1.0 if is_mean or rule.kind == "sum" else portion.share
        addends.append(numerator_of(ops, term, rule, scaled) * (share / size))
    return addends
