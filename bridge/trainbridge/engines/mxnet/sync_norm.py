"""BatchNorm over the rows of all the replicas."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from mxnet import autograd, nd

from trainbridge.engines.common.collectives import all_sum
from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.contract.program import Peers


class _ThreadState(threading.local):
    # For this thread's forward pass, and for MXNet's own thread, on which backward calls back.
    peers: tuple[Peers, Peers] | None = None


this_thread = _ThreadState()


@contextmanager
def meeting(in_forward: Peers, in_backward: Peers) -> Iterator[None]:
    this_thread.peers = in_forward, in_backward
    try:
        yield
    finally:
        this_thread.peers = None


class _AllSum(autograd.Function):
    """Every replica uses the sum, so each part's gradient is the sum of all their gradients."""

    def __init__(self, peers: tuple[Peers, Peers], topic: str) -> None:
        super().__init__()
        self._peers, self._topic = peers, topic

    def forward(self, x: Tensor) -> Tensor:
        return nd.array(all_sum(self._peers[0], self._topic, x.asnumpy()), x.context, x.dtype)

    def backward(self, gradient: Tensor) -> Tensor:
        total = all_sum(self._peers[1], f"the gradient of {self._topic}", gradient.asnumpy())
        return nd.array(total, gradient.context, gradient.dtype)


class Moments(NamedTuple):
    """By channel, over all the replicas' rows."""

    mean: Tensor
    variance: Tensor
    count: Tensor


def batch_norm(x: Tensor, *weights: Tensor, momentum: float, epsilon: float) -> Tensor:
    """Train as ``layers.batch_norm`` would on all the rows."""
    gamma, beta, *running = weights
    moments = moments_of(x, 1, gamma.dtype)
    with autograd.pause():
        for statistic, new in zip(running, (moments.mean, moments.variance), strict=True):
            (statistic * momentum + new * (1 - momentum)).copyto(statistic)
    return normalised(x, 1, moments, gamma, beta, epsilon)


def moments_of(x: Tensor, axis: int, dtype: Any, name: str = "a BatchNorm") -> Moments:
    """The calling thread must have peers."""
    assert this_thread.peers is not None
    axis, channels = axis % x.ndim, x.shape[axis]
    # In doubles, the mean square loses nothing that float32 would notice.
    wide = nd.cast(x, "float64")
    sums = [nd.sum(values, axis=axis, exclude=True) for values in (wide, nd.square(wide))]
    counts = nd.full(channels, x.size // channels, x.context, np.float64)
    topic = f"{name} of {channels} channels"
    total = _AllSum(this_thread.peers, topic)(nd.stack(counts, *sums))
    counts, *sums = nd.split(total, 3, axis=0, squeeze_axis=True)
    mean = sums[0] / counts
    variance = nd.relu(sums[1] / counts - nd.square(mean))
    return Moments(nd.cast(mean, dtype), nd.cast(variance, dtype), counts)


def normalised(
    x: Tensor, axis: int, moments: Moments, gamma: Tensor, beta: Tensor, epsilon: float
) -> Tensor:
    by_channel = tuple(gamma.size if each == axis % x.ndim else 1 for each in range(x.ndim))
    factor = gamma * nd.rsqrt(moments.variance + epsilon)
    centred = nd.cast(x, gamma.dtype) - moments.mean.reshape(by_channel)
    return nd.cast(centred * factor.reshape(by_channel) + beta.reshape(by_channel), x.dtype)
