"""Having Gluon's BatchNorm layers meet their peers, while a trainer has them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any
from weakref import WeakSet

import mxnet as mx
from mxnet import autograd, nd
from mxnet.gluon.contrib.nn import SyncBatchNorm
from mxnet.gluon.nn.basic_layers import _BatchNorm

from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.mxnet import sync_norm
from trainbridge.engines.mxnet.interfaces import blocks_of, for_us, for_user

_taken: WeakSet[Any] = WeakSet()
_this_thread = threading.local()


class SyncLayers:
    """Gluon's own ``SyncBatchNorm`` would wait for a fixed number of contexts, idle or not."""

    def __init__(self, model: Any, every_layer: bool) -> None:
        self._kind = _BatchNorm if every_layer else SyncBatchNorm
        self.layers: set[Any] = set()
        self._above: dict[Any, bool] = {}  # A compiled graph cannot stop for a meeting.
        self.add(model)

    def add(self, model: Any) -> None:
        self.layers.update(block for block in blocks_of(model) if isinstance(block, self._kind))
        for block in blocks_of(model):
            if isinstance(block, mx.gluon.HybridBlock) and self.layers & set(blocks_of(block)):
                self._above.setdefault(block, block._active)

    def take_over(self) -> None:
        for block in self._above:
            block._active = False
        _taken.update(self.layers)

    def give_back(self) -> None:
        for block, was_active in self._above.items():
            block._active = was_active
        _taken.difference_update(self.layers)


@contextmanager
def meetings_set_aside(training: bool) -> Iterator[None]:
    """Use the running statistics just where a pass would meet, so an audit sees any other norm."""
    _this_thread.sets_aside = training
    try:
        yield
    finally:
        _this_thread.sets_aside = False


def _unless_taken(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(original)
    def forward(layer: Any, *arguments: Any, **weights: Tensor) -> Tensor:
        return (_forward if layer in _taken else original)(layer, *arguments, **weights)

    return forward


def _forward(
    layer: Any,
    operators: Any,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
) -> Tensor:
    settings = {k: v for k, v in layer._kwargs.items() if k not in ("ndev", "key")}
    weights = gamma, beta, running_mean, running_var
    takes_batch = operators is nd and autograd.is_training() and not settings["use_global_stats"]
    if takes_batch and sync_norm.this_thread.peers:
        by_cudnn = x.context.device_type == "gpu" and not isinstance(layer, SyncBatchNorm)
        output = for_user(_over_peers(settings, by_cudnn, *map(for_us, (x, *weights))))
    else:
        settings["use_global_stats"] |= takes_batch and getattr(_this_thread, "sets_aside", False)
        plain = operators.npx.batch_norm if mx.npx.is_np_array() else operators.BatchNorm
        output = plain(x, *weights, name="fwd", **settings)
    return operators.relu(output) if layer.fuse_relu and not mx.npx.is_np_array() else output


def _over_peers(
    settings: dict[str, Any], by_cudnn: bool, x: Tensor, gamma: Tensor, beta: Tensor, *running: Any
) -> Tensor:
    """MXNet's own operator moves the running statistics, from two rows that have all the rows'.

    So they move when a plain loop's do: in cuDNN's forward, and else only if backward comes.
    """
    axis, by_cudnn = settings.get("axis", 1), by_cudnn and not settings.get("cudnn_off")
    mean, variance, count = moments = sync_norm.moments_of(x, axis, gamma.dtype)
    with autograd.pause():
        if by_cudnn:  # It keeps the unbiased variance, which for two rows is twice the other.
            variance = variance * nd.cast(count / nd.maximum(count - 1, 1) / 2, variance.dtype)
        deviation = nd.sqrt(variance)
    pair = nd.stack(mean - deviation, mean + deviation)
    own = settings | {"axis": 1, "cudnn_off": not by_cudnn}
    # Backward still runs through what is stopped, with zeros.
    stopped = nd.stop_gradient(nd.BatchNorm(pair, gamma, beta, *running, **own))
    beta = beta + nd.sum(stopped, axis=0) * 0
    gamma = nd.ones_like(gamma) if settings["fix_gamma"] else gamma
    return sync_norm.normalised(x, axis, moments, gamma, beta, settings["eps"])


# In the classes, where a subclass's own forward comes by way of super().
for _kind in _BatchNorm, SyncBatchNorm:
    _kind.hybrid_forward = _unless_taken(_kind.hybrid_forward)
