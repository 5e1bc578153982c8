"""What ``functional.batch_norm`` does in training on one thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from trainbridge.engines.torch import compat
from trainbridge.engines.torch.ops.norm_on_host import rounds_badly
from trainbridge.engines.torch.ops.normalisation import Track, follow, normalise

# It takes a tensor of the layer's, and then ``normalise``'s first five. None is the usual way.
Normaliser = Callable[[Any, Tensor, Any, Any, float, Track], Tensor | None]


class _ThreadState(threading.local):
    normaliser: Normaliser | None = None
    is_in_sync_layer = False


this_thread = _ThreadState()


def batch_norm(
    function: Callable[..., Tensor],
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """After ``function``, which it stands in for, it has that one's names for the arguments."""

    def track(count: float | None, mean: Tensor, _: Tensor, unbiased: Tensor) -> None:
        if count == 1:
            raise ValueError("BatchNorm needs more than one value for each channel in training")
        if running_mean is not None and running_var is not None:
            follow((running_mean, running_var), (mean, unbiased), momentum)

    if training and this_thread.normaliser:
        mark = weight if running_mean is None else running_mean
        if (output := this_thread.normaliser(mark, input, weight, bias, eps, track)) is not None:
            return output
    if training and rounds_badly(input):
        return normalise(input, weight, bias, eps, track, None)
    return function(input, running_mean, running_var, weight, bias, training, momentum, eps)


@contextmanager
def normalising(normaliser: Normaliser) -> Iterator[None]:
    before, this_thread.normaliser = this_thread.normaliser, normaliser
    try:
        yield
    finally:
        this_thread.normaliser = before


def as_plain_layer(layer: Any, input: Tensor) -> Tensor:
    """A ``forward`` that keeps ``nn.SyncBatchNorm`` from its collectives."""
    this_thread.is_in_sync_layer = True
    try:
        return compat.BatchNorm.forward(layer, input)
    finally:
        this_thread.is_in_sync_layer = False
