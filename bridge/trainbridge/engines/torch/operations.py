"""The table of operations on PyTorch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainbridge.engines.torch.randomness import replica_generator
from trainbridge.trees import Array

add, sub, mul, div, eq, gt = torch.add, torch.sub, torch.mul, torch.div, torch.eq, torch.gt
neg, abs, square, sqrt = torch.neg, torch.abs, torch.square, torch.sqrt
exp, log, relu, sigmoid, tanh = torch.exp, torch.log, torch.relu, torch.sigmoid, torch.tanh
softplus, linear = functional.softplus, functional.linear


def host_tensor(array: Array) -> Tensor:
    """View ``array`` as a tensor, and copy only what PyTorch cannot share."""
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.int64)
    if not (array.flags.writeable and array.flags.aligned) or any(s < 0 for s in array.strides):
        array = array.copy()
    return torch.from_numpy(array).contiguous()


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def from_numpy(array: Array, like: Tensor) -> Tensor:
    return host_tensor(array).to(like.device)


def as_real(array: Array, like: Tensor) -> Tensor:
    return host_tensor(array).to(like.device, like.dtype if like.is_floating_point() else None)


def as_label(array: Array, like: Tensor) -> Tensor:
    if array.dtype.kind == "f":
        return as_real(array, like)
    return from_numpy(array if array.dtype.kind == "b" else array.astype(np.int64), like)


def to_numpy(x: Tensor) -> Array:
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)


def read_scalars(scalars: Sequence[Tensor]) -> list[float]:
    # A user's function may have left its weight on the host.
    device = next((x.device for x in scalars if x.is_cuda), None)
    return torch.stack([x.to(device, torch.float64) for x in scalars]).tolist()


def detach(x: Tensor) -> Tensor:
    return x.detach()


def cast(x: Tensor, dtype: str) -> Tensor:
    return x.to(getattr(torch, dtype))


def sum(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    return x.sum(None if axes is None else tuple(axes))


def argmax(x: Tensor, axis: int) -> Tensor:
    return x.argmax(axis)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    return x.log_softmax(axis)


def pick(x: Tensor, index: Tensor, axis: int) -> Tensor:
    return x.gather(axis, index.unsqueeze(axis)).squeeze(axis)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.reshape(shape)


def normal(like: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    empty = like.new_empty(shape, dtype=getattr(torch, dtype))
    return empty.normal_(generator=replica_generator())


def uniform(like: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    empty = like.new_empty(shape, dtype=getattr(torch, dtype))
    return empty.uniform_(generator=replica_generator())
