"""The table of operations on MXNet. A scalar has shape ``(1,)``, and a truth value is a uint8.

Callers hold the ``enqueueing`` lock, except for the operations that wait for results.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import nd

from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.mxnet import layers
from trainbridge.engines.mxnet.interfaces import for_us
from trainbridge.engines.mxnet.runtime import enqueueing, host_copy
from trainbridge.values.sources import Source, source_of
from trainbridge.values.trees import Array

add, sub, mul, div = nd.add, nd.subtract, nd.multiply, nd.divide
neg, sqrt, maximum, minimum = nd.negative, nd.sqrt, nd.maximum, nd.minimum
exp, log, relu, sigmoid, tanh = nd.exp, nd.log, nd.relu, nd.sigmoid, nd.tanh
sign, floor, ceil = nd.sign, nd.floor, nd.ceil
sin, cos, tan, erf = nd.sin, nd.cos, nd.tan, nd.erf
asin, acos, atan, sinh, cosh = nd.arcsin, nd.arccos, nd.arctan, nd.sinh, nd.cosh
asinh, acosh, atanh = nd.arcsinh, nd.arccosh, nd.arctanh
erfinv, lgamma, inverse = nd.erfinv, nd.gammaln, nd.linalg.inverse
linear, deconvolution = layers.linear, layers.deconvolution
rnn_tanh, rnn_relu = partial(layers.rnn, nd.tanh), partial(layers.rnn, nd.relu)
convolution, pool, copy, differentiating = (
    layers.convolution,
    layers.pool,
    nd.identity,
    mx.autograd.record,
)
batch_norm, layer_norm, lstm, gru = layers.batch_norm, layers.layer_norm, layers.lstm, layers.gru
following_lineage = nullcontext

_STORED_AS = {
    "bool": "uint8",
    "int16": "int32",
    "uint16": "int32",
    "uint32": "int64",
    "uint64": "int64",
}
_LARGEST_EXACT_FLOAT32 = 1 << 24


def on_context(array: Array, context: mx.Context, dtype: Any = None) -> Tensor:
    dtype = dtype or _STORED_AS.get(array.dtype.name, array.dtype)
    if context.device_type == "cpu" and array.size:
        return host_copy(np.ascontiguousarray(array, dtype), context)
    return nd.array(np.atleast_1d(array), context, dtype)


def as_gluon_expects(array: Array, context: mx.Context, real: object) -> Tensor:
    """Gluon holds indices and masks as reals too. Only integers too large for that stay."""
    large = array.dtype.kind in "iu" and array.max() > _LARGEST_EXACT_FLOAT32
    return on_context(array, context, None if large else real)


def is_tensor(value: object) -> bool:
    return isinstance(value, nd.NDArray)


def from_numpy(array: Array, like: Tensor) -> Tensor:
    return on_context(array, like.context)


def is_scalar(x: Tensor) -> bool:
    return x.shape in ((), (1,))


def widened(x: Tensor) -> Tensor:
    return nd.cast(x, "float32") if x.dtype == np.float16 else x


def to_numpy(x: Tensor) -> Array:
    host: Array = x.asnumpy()
    return host


def to_source(x: Tensor) -> tuple[Source, str]:
    with enqueueing:
        classic = for_us(x)
        dense = classic if classic.stype == "default" else classic.tostype("default")
    kind = "np" if isinstance(x, mx.np.ndarray) else "nd"
    return source_of([dense], to_numpy)._replace(shape=x.shape), kind


def from_stored(array: Array, kind: str) -> Tensor:
    with enqueueing, mx.util.np_shape(kind == "np"):
        return getattr(mx, kind).array(array, ctx=mx.cpu(), dtype=array.dtype)


def read_scalars(scalars: Sequence[Tensor]) -> list[float]:
    context = scalars[0].context
    if context.device_type == "cpu":
        return [float(x.asscalar()) for x in scalars]
    with enqueueing:
        joined = nd.concat(*(x.as_in_context(context).astype("float64") for x in scalars), dim=0)
    numbers: list[float] = joined.asnumpy().tolist()
    return numbers


def read_arrays(tensors: Sequence[Tensor]) -> list[Array]:
    context = tensors[0].context
    with enqueueing:
        flat = [x.as_in_context(context).astype("float64").reshape(-1) for x in tensors]
        joined = nd.concat(*flat, dim=0)
    return np.split(joined.asnumpy(), np.cumsum([x.size for x in tensors[:-1]], dtype=int))


def detach(x: Tensor) -> Tensor:
    return nd.stop_gradient(x) if mx.autograd.is_recording() else x.detach()


def _compared(comparison: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """Unrecorded, since a backward pass through a comparison of one of its variables can crash."""
    with mx.autograd.pause():
        return comparison(x, y).astype("uint8")


def eq(x: Tensor, y: Tensor) -> Tensor:
    return _compared(nd.equal, x, y)


def gt(x: Tensor, y: Tensor) -> Tensor:
    return _compared(nd.greater, x, y)


def gte(x: Tensor, y: Tensor) -> Tensor:
    return _compared(nd.greater_equal, x, y)


def lt(x: Tensor, y: Tensor) -> Tensor:
    return _compared(nd.lesser, x, y)


def lte(x: Tensor, y: Tensor) -> Tensor:
    return _compared(nd.lesser_equal, x, y)


def neq(x: Tensor, y: Tensor) -> Tensor:
    return _compared(nd.not_equal, x, y)


def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    shape = np.broadcast_shapes(condition.shape, x.shape, y.shape)
    return nd.where(*(broadcast(operand, shape) for operand in (condition.detach(), x, y)))


def _is_integer(x: Tensor) -> bool:
    """MXNet's own abs, square, power and modulo take integers through reals, and lose digits."""
    return np.dtype(x.dtype).kind in "iu"


def abs(x: Tensor) -> Tensor:
    return x * nd.sign(x) if _is_integer(x) else nd.abs(x)


def square(x: Tensor) -> Tensor:
    return x * x if _is_integer(x) else nd.square(x)


def pow(x: Tensor, y: Tensor) -> Tensor:
    if not _is_integer(x):
        return nd.power(x, y)
    exponent = nd.cast(y, "float64") if is_tensor(y) else y
    return nd.cast(nd.cast(nd.power(nd.cast(x, "float64"), exponent), "int64"), x.dtype)


def mod(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype != np.int64:
        return nd.modulo(x, y)
    y = y if is_tensor(y) else nd.full((1,), y, x.context, "int64")
    # Dividing by 0 or -1 can end the process. Like 1, they leave a remainder of 0.
    y = y + (y == 0) + (y == -1) * 2
    rest = x - x / y * y
    return rest + y * (nd.sign(rest) == -nd.sign(y))


def softplus(x: Tensor) -> Tensor:
    return nd.Activation(x, act_type="softrelu")


def cast(x: Tensor, dtype: str) -> Tensor:
    if np.dtype(dtype).kind == "f":
        return nd.cast(x, dtype)
    # MXNet would pass a gradient back through integers, cut to whole numbers.
    with mx.autograd.pause():
        return nd.cast(x != 0, "uint8") if dtype == "bool" else nd.cast(x, dtype)


def sum(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    return nd.sum(x) if axes is None else nd.sum(x, tuple(axes))


def argmax(x: Tensor, axis: int) -> Tensor:
    return nd.cast(nd.argmax(x.detach(), axis), "int64")


def log_softmax(x: Tensor, axis: int) -> Tensor:
    return nd.log_softmax(x, axis)


def pick(x: Tensor, index: Tensor, axis: int) -> Tensor:
    return nd.pick(x, index.detach(), axis)


def trace(function: object, examples: Sequence[Tensor]) -> None:
    """Its operations only join a queue, so there is little to gain."""


def cross_entropy(logits: Tensor, classes: Tensor, axis: int) -> Tensor:
    return nd.negative(nd.sum(pick(nd.log_softmax(logits, axis), classes, axis)))


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return nd.reshape(x, tuple(shape) or (1,))


def normal(like: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    return nd.random.normal(shape=tuple(shape) or (1,), dtype=dtype, ctx=like.context)


def uniform(like: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    return nd.random.uniform(shape=tuple(shape) or (1,), dtype=dtype, ctx=like.context)


def max(x: Tensor, axes: Sequence[int]) -> Tensor:
    return nd.max(x, tuple(axes))


def min(x: Tensor, axes: Sequence[int]) -> Tensor:
    return nd.min(x, tuple(axes))


def prod(x: Tensor, axes: Sequence[int]) -> Tensor:
    return nd.prod(x, tuple(axes))


def cumsum(x: Tensor, axis: int) -> Tensor:
    return nd.cumsum(x, axis)


def softmax(x: Tensor, axis: int) -> Tensor:
    return nd.softmax(x, axis=axis)


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    return nd.transpose(x, tuple(axes))


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.shape == tuple(shape):
        return x
    return nd.broadcast_to(reshape(x, (1,) * (len(shape) - x.ndim) + x.shape), tuple(shape))


def concat(*parts: Tensor, axis: int) -> Tensor:
    return nd.concat(*parts, dim=axis)


def narrow(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    return nd.slice_axis(x, axis, start, stop)


def take(x: Tensor, index: Tensor, axis: int) -> Tensor:
    return nd.take(x, index.detach(), axis)


def matmul(x: Tensor, y: Tensor) -> Tensor:
    # On the CPU, FullyConnected is several times as fast as dot.
    return linear(x, nd.transpose(y)) if x.ndim == 2 else nd.batch_dot(x, y)


def flip(x: Tensor, axis: int) -> Tensor:
    return nd.reverse(x, axis)


def argsort(x: Tensor, axis: int, ascending: bool) -> Tensor:
    return nd.argsort(x.detach(), axis, is_ascend=ascending, dtype="int64")


def gather(x: Tensor, index: Tensor, axis: int) -> Tensor:
    inner = math.prod(x.shape[axis + 1 :])
    firsts = np.arange(x.size).reshape(x.shape).take([0], axis)
    positions = nd.broadcast_add(index.detach() * inner, on_context(firsts, x.context))
    return nd.take(nd.reshape(x, (-1,)), positions)


def dropout_mask(like: Tensor, rate: float) -> Tensor:
    with mx.autograd.pause():
        # cuDNN's ignores the seed.
        return nd.Dropout(nd.ones_like(like), p=rate, mode="always", cudnn_off=True)


def copy_into(buffer: Tensor | None, x: Tensor) -> Tensor:
    with enqueueing, mx.autograd.pause():
        return x.copy() if buffer is None else x.copyto(buffer)


def watch(x: Tensor) -> Tensor:
    x.attach_grad()
    return x


def gradient_of(watched: Tensor) -> Tensor:
    return watched.grad


def backward(x: Tensor) -> None:
    x.backward()


fused: dict[str, Callable[..., Tensor]] = {}
