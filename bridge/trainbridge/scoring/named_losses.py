"""A loss that is a dict of terms, which are added up and each reported."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.contract.program import PassContext
from trainbridge.engines.contract.scores import Score
from trainbridge.errors import DataError
from trainbridge.values.outputs import named_part
from trainbridge.values.trees import Tree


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
    raise DataError(
        f"loss=None takes the model's own loss, but its {type(output).__name__} holds none: no "
        f'"loss", and not only scalars. {remedy}'
    )


def added_up(context: PassContext, named: Mapping[Any, Any]) -> Loss:
    if "loss" in named and len(named) > 1:
        raise DataError(
            'The loss\'s terms would be added up, but one is called "loss", and may be their sum '
            "already. Leave the sum out, or give that term another name."
        )
    if not named or not all(isinstance(name, str) for name in named):
        raise DataError(f"The loss's terms are called {list(named)}. Name each with a string.")
    total = context.call(lambda *terms: sum(terms[1:], terms[0]), *named.values(), with_terms=True)
    return Loss(total, {} if "loss" in named else dict(named))


def joined_scores(parts: Iterable[Mapping[str, Score]]) -> dict[str, Score]:
    scores: dict[str, Score] = {}
    for part in parts:
        if both := scores.keys() & part.keys():
            raise DataError(
                f"A term of the loss and a metric are both called {min(both)}. Rename one of them."
            )
        scores |= part
    return scores
