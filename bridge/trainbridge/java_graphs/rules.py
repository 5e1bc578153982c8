"""How each operation carries a batch's rows from its operands to its result.

A rule lists the ways in which an operation can run on a shard. An operation without one runs on
the whole batch, so a missing rule costs speed and never correctness.
"""

import math
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from trainbridge.java_graphs.nodes import Node


class Spread(Enum):
    WHOLE = "every device has all of it"
    PARTIAL = "it is the sum of the devices' values"
    HEAD = "only the first device has it, once the shards have met"


# A number is the axis of rows. Its size is a multiple of their count, and each row's part is one
# run of it.
Layout = int | Spread
WHOLE, PARTIAL, HEAD = Spread


class Way(NamedTuple):
    operands: Sequence[Layout]
    result: Layout


_ELEMENTWISE = (
    *("add", "sub", "mul", "div", "pow", "mod", "eq", "neq", "gt", "gte", "lt", "lte", "where"),
    *("sign", "floor", "ceil", "sin", "cos", "tan", "erf", "neg", "abs", "square", "sqrt", "exp"),
    *("log", "relu", "sigmoid", "tanh", "softplus", "cast", "copy", "detach", "dropout_mask"),
    *("asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "erfinv", "lgamma"),
    *("maximum", "minimum"),
)
_ALONG = ("narrow", "flip", "cumsum", "softmax", "log_softmax", "argsort", "gather", "concat")
_REDUCING = ("sum", "max", "min", "prod", "argmax")
_PER_ROW = ("convolution", "deconvolution", "pool", "batch_norm", "layer_norm")
LINEAR_LAYERS = ("linear", "linear_relu")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_LINEAR = ("neg", "copy", "detach", "reshape", "transpose", "broadcast", "narrow", "sum")


def ways(node: Node, operands: Sequence[Node], rows: int) -> Iterator[Way]:
    yield from _on_rows(node, [operand.shape for operand in operands], rows)
    yield from _on_partial_sums(node, operands)


def _on_rows(node: Node, shapes: Sequence[list[int]], rows: int) -> Iterator[Way]:
    operation, attributes, rank = node.operation, node.attributes, len(node.shape)
    weights = [WHOLE] * (len(shapes) - 1)
    if operation in _ELEMENTWISE or operation == "broadcast":
        for axis in range(rank):
            yield Way([_aligned(shape, node.shape, axis) for shape in shapes], axis)
    elif operation in _ALONG:
        yield from (Way([a] * len(shapes), a) for a in range(rank) if a != attributes["axis"])
    elif operation in _REDUCING:
        dropped = attributes["axes"] if "axes" in attributes else [attributes["axis"]]
        for axis in range(len(shapes[0])):
            if axis not in dropped:
                yield Way([axis], axis - sum(other < axis for other in dropped))
            elif operation == "sum":
                yield Way([axis], PARTIAL)
    elif operation in ("pick", "cross_entropy"):
        for axis in range(len(shapes[1])):
            own = axis + (axis >= attributes["axis"])
            yield Way([own, axis], axis if operation == "pick" else PARTIAL)
    elif operation == "take":
        yield Way([WHOLE, 0], attributes["axis"])
        yield from (Way([a, WHOLE], a) for a in range(rank) if a != attributes["axis"])
    elif operation == "reshape":
        yield from _reshaped(shapes[0], node.shape, rows)
    elif operation == "transpose":
        yield from (Way([source], axis) for axis, source in enumerate(attributes["axes"]))
    elif operation == "attention":
        yield from (Way([axis, axis, axis, WHOLE], axis) for axis in (0, 1))
    elif operation in LINEAR_LAYERS:
        yield from (Way([axis, *weights], axis) for axis in range(rank - 1))
    elif operation == "matmul":
        yield from [Way([0, 0], 0)] if rank == 3 else [Way([0, WHOLE], 0), Way([WHOLE, 1], 1)]
    elif operation == "inverse":
        yield from (Way([axis], axis) for axis in range(rank - 2))
    elif operation in _PER_ROW:
        yield Way([0, *weights], 0)
    elif operation in RECURRENT:
        states = [0, 0] if operation == "lstm" else [0]
        yield Way([1, *states, *weights[len(states) :]], 1)


def _on_partial_sums(node: Node, operands: Sequence[Node]) -> Iterator[Way]:
    """Only what is linear can be done before the parts are summed."""
    operation = node.operation
    widens = operation == "cast" and node.dtype.startswith("float")
    if operation in _LINEAR or widens:
        yield Way([PARTIAL], PARTIAL)
    elif operation in ("add", "sub"):
        yield Way([PARTIAL, PARTIAL], PARTIAL)
    elif operation in ("mul", "div"):
        yield Way([PARTIAL, WHOLE], PARTIAL)
        if operation == "mul" and operands[1].operation != "scalar":
            yield Way([WHOLE, PARTIAL], PARTIAL)


def _aligned(shape: Sequence[int], result: Sequence[int], axis: int) -> Layout:
    own = axis - (len(result) - len(shape))
    return own if own >= 0 and shape[own] == result[axis] else WHOLE


def _reshaped(before: Sequence[int], after: Sequence[int], rows: int) -> Iterator[Way]:
    for source in range(len(before)):
        for axis in range(len(after)):
            if math.prod(before[:source]) == math.prod(after[:axis]) and after[axis] % rows == 0:
                yield Way([source], axis)
