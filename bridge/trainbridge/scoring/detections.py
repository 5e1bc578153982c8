"""The program of a detector's ``predict``, whose output is a list with a dict for each image."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from trainbridge.engines.contract.program import PassContext
from trainbridge.scoring.forecast import Forecast
from trainbridge.values.trees import Array, Tree


class _EndToEnd(NamedTuple):
    values: dict[str, Any]  # Of all the images' objects.
    counts: dict[str, Array]  # For each image.


class Detections(Forecast):
    """It lays the images' objects end to end, so that they are audited and joined as arrays are."""

    audit_key = "detect"

    def model_output(self, context: PassContext, with_terms: bool) -> Tree:
        ops, found = context.ops, context.forward(with_terms)

        def form(row: object) -> object:
            if isinstance(row, Mapping) and all(ops.is_tensor(x) and x.ndim for x in row.values()):
                return tuple((name, *x.shape[1:]) for name, x in row.items())
            return None

        forms = set(map(form, found)) if isinstance(found, list) else set()
        if len(forms) != 1 or None in forms:  # A subclass may return anything.
            return found
        columns = {name: [row[name] for row in found] for name in found[0]}
        return _EndToEnd(
            {name: ops.concat(*each, axis=0) for name, each in columns.items()},
            {name: np.array([len(x) for x in each]) for name, each in columns.items()},
        )


def by_image(output: Tree) -> Any:
    if not isinstance(output, _EndToEnd):
        return output
    each = (np.split(x, output.counts[name].cumsum()[:-1]) for name, x in output.values.items())
    return [dict(zip(output.values, row, strict=True)) for row in zip(*each, strict=True)]
