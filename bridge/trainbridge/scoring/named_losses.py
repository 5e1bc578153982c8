"""A loss that is a dict of terms, which are added up and each reported."""

import re
from collections.abc import Iterable, Mapping
from itertools import combinations
from numbers import Real
from typing import Any, NamedTuple

from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.contract.program import PassContext
from trainbridge.engines.contract.scores import Score
from trainbridge.errors import DataError
from trainbridge.values.outputs import named_part
from trainbridge.values.trees import Tree

_TOTAL = re.compile(r"(loss\W?_?)?total(\W?_?loss)?", re.IGNORECASE)


class Loss(NamedTuple):
    total: Tensor
    named: Mapping[str, Tensor] = {}  # What it is the sum of, in order.


def own_loss(context: PassContext, output: Tree) -> Loss:
    """Return the loss that a model has computed itself, as Hugging Face's and detectors do."""
    ops = context.ops
    first = output[0] if isinstance(output, (tuple, list)) and output else None
    for value in (output, None if ops.is_tensor(output) else named_part(output, "loss"), first):
        if ops.is_tensor(value) and ops.is_scalar(value):
            return Loss(value)
    # Beside other outputs, a scalar could be anything, such as a temperature.
    terms = list(output.values()) if isinstance(output, Mapping) else []
    if terms and all(ops.is_scalar(x) if ops.is_tensor(x) else isinstance(x, Real) for x in terms):
        return added_up(context, output)
    remedy = "Put the labels in the batch's dict, or give the trainer a loss."
    if isinstance(first, Mapping) and not context.plan.training:
        remedy = "If it has one only in training, pass validation_loss, a function of the output."
    elif any(getattr(x, "shape", None) == (1,) for x in (output, first)):
        remedy = "If the loss is its tensor of shape (1,), return loss.squeeze()."
    raise DataError(
        f"loss=None takes the model's own loss, but its {type(output).__name__} holds none: no "
        f'"loss", and not only scalars. {remedy}'
    )


def added_up(context: PassContext, named: Mapping[Any, Any]) -> Loss:
    if not named or not all(isinstance(name, str) for name in named):
        raise DataError(f"The loss's terms are called {list(named)}. Name each with a string.")
    if len(named) > 1 and (name := _a_total(context, named)):
        raise DataError(
            f'The loss\'s terms would be added up, but "{name}" may be their sum already. '
            "Leave the sum out, or if it is none, give that term another name."
        )
    total = context.call(lambda *terms: sum(terms[1:], terms[0]), *named.values(), with_terms=True)
    return Loss(total, {} if "loss" in named else dict(named))


def _a_total(context: PassContext, named: Mapping[str, Any]) -> str | None:
    """Name a term that says that it is the sum, or that shares a part with another."""
    if called := [name for name in named if name == "loss" or _TOTAL.fullmatch(name)]:
        return called[0]
    parts = {
        name: {id(term.core) for term in context.terms_of(x) if term.origin not in ("", "number")}
        for name, x in named.items()
        if context.ops.is_tensor(x)
    }
    sharing = (pair for pair in combinations(parts, 2) if parts[pair[0]] & parts[pair[1]])
    return max(next(sharing, ()), key=lambda name: len(parts[name]), default=None)


def joined_scores(parts: Iterable[Mapping[str, Score]]) -> dict[str, Score]:
    scores: dict[str, Score] = {}
    for part in parts:
        if both := scores.keys() & part.keys():
            raise DataError(
                f"A term of the loss and a metric are both called {min(both)}. Rename one of them."
            )
        scores |= part
    return scores
