"""Having Gluon's BatchNorm layers meet their peers, while a trainer has them."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import mxnet as mx
from mxnet import autograd, nd
from mxnet.gluon.contrib.nn import SyncBatchNorm
from mxnet.gluon.nn.basic_layers import _BatchNorm

from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.mxnet import sync_norm
from trainbridge.engines.mxnet.interfaces import blocks_of, for_us, for_user

_taken = WeakKeyDictionary[Any, str]()
_this_thread = threading.local()


class SyncLayers:
    """Gluon's own ``SyncBatchNorm`` would wait for a fixed number of contexts, idle or not."""

    def __init__(self, model: Any, every_layer: bool) -> None:
        self._kind = _BatchNorm if every_layer else SyncBatchNorm
        self.layers: dict[Any, str] = {}  # Their names are the same on every rank.
        self.add(model)

    def add(self, model: Any) -> None:
        for layer in (block for block in blocks_of(model) if isinstance(block, self._kind)):
            self.layers.setdefault(layer, f"BatchNorm {len(self.layers) + 1}")

    def take_over(self) -> None:
        _taken.update(self.layers)

    def give_back(self) -> None:
        for layer in self.layers:
            _taken.pop(layer, None)


@contextmanager
def meetings_set_aside(instead: Callable[[str], None] | None) -> Iterator[None]:
    """Use the running statistics just where a pass would meet, so an audit sees any other norm."""
    _this_thread.instead = instead
    try:
        yield
    finally:
        _this_thread.instead = None


def norms_to_show(block: Any) -> dict[Any, str]:
    """Name, by their running means, the layers that must not run inside a compiled graph."""
    meets = sync_norm.this_thread.peers or getattr(_this_thread, "instead", None)
    kind = _BatchNorm if meets else SyncBatchNorm
    layers = blocks_of(block) if _taken else ()
    return {x.running_mean: _taken[x] for x in layers if isinstance(x, kind) and x in _taken}


def normalise(
    name: str, given: Mapping[str, Any], rectifies: bool, x: Tensor, *weights: Tensor
) -> Tensor:
    settings = {k: v for k, v in given.items() if k not in ("ndev", "key")}
    takes_batch = autograd.is_training() and not settings.get("use_global_stats")
    if takes_batch and sync_norm.this_thread.peers:
        by_cudnn = x.context.device_type == "gpu" and "ndev" not in given
        output = for_user(_over_peers(name, settings, by_cudnn, *map(for_us, (x, *weights))))
    else:
        if takes_batch and (instead := getattr(_this_thread, "instead", None)):
            settings["use_global_stats"] = True
            instead(name)
        plain = nd.npx.batch_norm if mx.npx.is_np_array() else nd.BatchNorm
        output = plain(x, *weights, **settings)
    return nd.relu(output) if rectifies else output


def _unless_taken(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(original)
    def forward(
        layer: Any,
        operators: Any,
        x: Tensor,
        gamma: Tensor,
        beta: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
    ) -> Tensor:
        arrays = x, gamma, beta, running_mean, running_var
        if operators is not nd or layer not in _taken:
            return original(layer, operators, *arrays)
        rectifies = layer.fuse_relu and not mx.npx.is_np_array()
        return normalise(_taken[layer], layer._kwargs, rectifies, *arrays)

    return forward


def _over_peers(
    name: str,
    settings: dict[str, Any],
    by_cudnn: bool,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *running: Any,
) -> Tensor:
    """MXNet's own operator moves the running statistics, from two rows that have all the rows'.

    So they move when a plain loop's do: in cuDNN's forward, and else only if backward comes.
    """
    axis, by_cudnn = settings.get("axis", 1), by_cudnn and not settings.get("cudnn_off")
    mean, variance, count = moments = sync_norm.moments_of(x, axis, gamma.dtype, name)
    with autograd.pause():
        if by_cudnn:  # It keeps the unbiased variance, which for two rows is twice the other.
            variance = variance * nd.cast(count / nd.maximum(count - 1, 1) / 2, variance.dtype)
        deviation = nd.sqrt(variance)
    pair = nd.stack(mean - deviation, mean + deviation)
    own = settings | {"axis": 1, "cudnn_off": not by_cudnn}
    # Backward still runs through what is stopped, with zeros.
    stopped = nd.stop_gradient(nd.BatchNorm(pair, gamma, beta, *running, **own))
    beta = beta + nd.sum(stopped, axis=0) * 0
    gamma = nd.ones_like(gamma) if settings.get("fix_gamma", True) else gamma
    return sync_norm.normalised(x, axis, moments, gamma, beta, settings.get("eps", 1e-3))


# In the classes, where a subclass's own forward comes by way of super().
for _kind in _BatchNorm, SyncBatchNorm:
    _kind.hybrid_forward = _unless_taken(_kind.hybrid_forward)
