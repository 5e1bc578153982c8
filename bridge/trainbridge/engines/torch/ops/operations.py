"""The table of operations on PyTorch."""

import builtins
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainbridge.engines.torch import compat
from trainbridge.engines.torch.modes import lineage
from trainbridge.engines.torch.modes.randomness import replica_generator
from trainbridge.engines.torch.ops import layers, onednn
from trainbridge.engines.torch.ops.fused import add_in_place, attention, relu_in_place
from trainbridge.values.sources import Source, source_of
from trainbridge.values.trees import Array

add, sub, mul, div, eq, gt = torch.add, torch.sub, torch.mul, torch.div, torch.eq, torch.gt
neg, abs, square, sqrt = torch.neg, torch.abs, torch.square, torch.sqrt
exp, log, relu, sigmoid, tanh = torch.exp, torch.log, torch.relu, torch.sigmoid, torch.tanh
gte, lt, lte, neq, pow, mod = torch.ge, torch.lt, torch.le, torch.ne, torch.pow, torch.remainder
sign, floor, ceil, where, matmul = torch.sign, torch.floor, torch.ceil, torch.where, torch.matmul
maximum, minimum = torch.maximum, torch.minimum
sin, cos, tan, erf = torch.sin, torch.cos, torch.tan, torch.erf
asin, acos, atan, sinh, cosh = torch.asin, torch.acos, torch.atan, torch.sinh, torch.cosh
asinh, acosh, atanh = torch.asinh, torch.acosh, torch.atanh
erfinv, lgamma, inverse = torch.erfinv, torch.lgamma, torch.inverse
convolution, deconvolution, pool = layers.convolution, layers.deconvolution, layers.pool
rnn_tanh, rnn_relu = partial(layers.rnn, torch.rnn_tanh), partial(layers.rnn, torch.rnn_relu)
copy, differentiating, backward = torch.clone, torch.enable_grad, torch.autograd.backward
batch_norm, layer_norm, lstm, gru = layers.batch_norm, layers.layer_norm, layers.lstm, layers.gru
NARROW = (torch.bfloat16, torch.float16)
softplus, linear = functional.softplus, onednn.linear_in_graphs
following_lineage = lineage.following_lineage


# Nearly every call into PyTorch hands the GIL to another device's thread, and then has to wait for
# it. So these functions skip the calls that would change nothing.


def host_tensor(array: Array) -> Tensor:
    """View ``array`` as a tensor, and copy only what PyTorch cannot share."""
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.int64)
    if not array.flags.carray or builtins.min(array.strides, default=0) < 0:
        array = array.copy()
    return torch.from_numpy(array)


def as_tensor(x: Array | Tensor) -> Tensor:
    return x if isinstance(x, Tensor) else host_tensor(np.asarray(x))


def widened(x: Tensor) -> Tensor:
    """Sixteen bits are too few for a sum, a loss or a probability."""
    return x.float() if isinstance(x, Tensor) and x.dtype in NARROW else x


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def is_scalar(x: Tensor) -> bool:
    return x.ndim == 0


def from_numpy(array: Array, like: Tensor) -> Tensor:
    return host_tensor(array).to(like.device)


def to_numpy(x: Tensor) -> Array:
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)


def to_source(x: Tensor) -> tuple[Source, str]:
    dense = x.detach().to_dense()
    # An observer resizes such a buffer on first use, which fails once NumPy has seen it.
    dense = dense.clone() if dense.numel() <= 1 else dense
    return source_of([dense], to_numpy), str(x.dtype).removeprefix("torch.")


def from_stored(array: Array, kind: str) -> Tensor:
    return torch.tensor(array, dtype=getattr(torch, kind), device="cpu")


def read_scalars(scalars: Sequence[Tensor]) -> list[float]:
    # A user's function may have left its weight on the host.
    on_cards = [x for x in scalars if x.is_cuda]
    if not on_cards:
        return list(map(float, map(Tensor.tolist, scalars)))  # type: ignore[arg-type]
    device = on_cards[0].device
    return torch.stack([x.to(device, torch.float64, non_blocking=True) for x in scalars]).tolist()


def read_arrays(tensors: Sequence[Tensor]) -> list[Array]:
    device = next((x.device for x in tensors if x.is_cuda), tensors[0].device)
    flat = torch.cat([x.reshape(-1).to(device, torch.float64, non_blocking=True) for x in tensors])
    return np.split(flat.numpy(force=True), np.cumsum([x.numel() for x in tensors[:-1]], dtype=int))


def detach(x: Tensor) -> Tensor:
    return x.data


def cast(x: Tensor, dtype: str) -> Tensor:
    return x.to(getattr(torch, dtype))


def sum(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    return widened(x).sum(None if axes is None else tuple(axes))


def argmax(x: Tensor, axis: int) -> Tensor:
    return x.argmax(axis)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    return widened(x).log_softmax(axis)


def pick(x: Tensor, index: Tensor, axis: int) -> Tensor:
    return x.gather(axis, index.unsqueeze(axis)).squeeze(axis)


def cross_entropy(logits: Tensor, classes: Tensor, axis: int) -> Tensor:
    if axis > 1:
        logits, classes = logits.flatten(0, -2), classes.flatten()
    return functional.cross_entropy(widened(logits), classes, reduction="sum")


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.reshape(shape)


def normal(like: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    empty = like.new_empty(shape, dtype=getattr(torch, dtype))
    return empty.normal_(generator=replica_generator())


def uniform(like: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    empty = like.new_empty(shape, dtype=getattr(torch, dtype))
    return empty.uniform_(generator=replica_generator())


def max(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.amax(tuple(axes))


def min(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.amin(tuple(axes))


def prod(x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis)
    return x


def cumsum(x: Tensor, axis: int) -> Tensor:
    return widened(x).cumsum(axis)


def softmax(x: Tensor, axis: int) -> Tensor:
    return widened(x).softmax(axis)


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.permute(*axes)


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.expand(*shape)


def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


def narrow(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    return x.narrow(axis, start, stop - start)


def take(x: Tensor, index: Tensor, axis: int) -> Tensor:
    return x.index_select(axis, index)


def flip(x: Tensor, axis: int) -> Tensor:
    return x.flip(axis)


def argsort(x: Tensor, axis: int, ascending: bool) -> Tensor:
    return x.argsort(dim=axis, descending=not ascending, stable=True)


def gather(x: Tensor, index: Tensor, axis: int) -> Tensor:
    return x.gather(axis, index)


def dropout_mask(like: Tensor, rate: float) -> Tensor:
    mask = like.new_empty(like.shape).bernoulli_(1 - rate, generator=replica_generator())
    return mask.div_(1 - rate)


def copy_into(buffer: Tensor | None, x: Tensor) -> Tensor:
    return x.detach().clone() if buffer is None else buffer.copy_(x.detach())


def trace(function: Callable[..., Any], examples: Sequence[Tensor]) -> Callable[..., Any] | None:
    """Cards have CUDA's graphs for this."""
    is_plain = examples and all(x.is_cpu for x in examples) and not torch.is_autocast_enabled("cpu")
    return compat.traced(function, examples) if is_plain else None


def watch(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()


def gradient_of(watched: Tensor) -> Tensor:
    return torch.zeros_like(watched) if watched.grad is None else watched.grad


fused: dict[str, Callable[..., Tensor]] = {
    "linear_relu": partial(onednn.linear_in_graphs, then_relu=True),
    "cross_entropy": cross_entropy,
    "attention": attention,
    "add_in_place": add_in_place,
    "relu_in_place": relu_in_place,
}
