"""BatchNorm in training, over the rows of all the replicas, with one collective each way.

``norm_on_card`` and ``norm_on_host`` each have these parts, for a device that has rows:

- ``moments``: how many values a channel has, and each one's mean and biased variance;
- ``statistics``, from those of the whole batch;
- ``output``;
- ``gradient_sums``: the weight's and the bias's gradients;
- ``input_gradient``, from those of the whole batch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainbridge.engines.contract.program import Peers
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.device.exchange import combined, pooled
from trainbridge.engines.torch.ops import norm_on_card, norm_on_host
from trainbridge.engines.torch.ops.norm_statistics import MOMENTS, SUMS

# It is told a channel's count, unless that is on a card, the means, and both kinds of variance.
Track = Callable[[float | None, Tensor, Tensor, Tensor], None]


def normalise(
    x: Tensor,
    weight: Any,
    bias: Any,
    epsilon: float,
    track: Track,
    peers: Peers | None,
    name: str = "",
) -> Tensor:
    with compat.without_function_modes():  # Autocast has no rule for any of the kernels.
        given = x if x.is_cuda or x.element_size() >= 4 else x.float()
        given = given if norm_on_host.has_channels_last(given) else given.contiguous()
        topic = f"the BatchNorm {name} of {x.shape[1]} channels"
        output = compat.apply(_Normalise, given, weight, bias, (epsilon, track, peers, topic))
        return output if output.dtype == x.dtype else output.to(x.dtype)


def follow(running: Sequence[Tensor], values: Sequence[Tensor], momentum: float) -> None:
    pairs = zip(running, values, strict=True)
    alike = [new if new.dtype == old.dtype else new.to(old.dtype) for old, new in pairs]
    compat.foreach_lerp_(list(running), alike, momentum)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        x, weight, bias, (epsilon, track, peers, topic) = arguments
        parts = norm_on_card if x.is_cuda else norm_on_host
        own = parts.moments(x, epsilon) if x.numel() else (0, *_no_sums(x))
        whole = pooled(peers, topic, own, MOMENTS, partial(parts.statistics, epsilon))
        context.save_for_backward(x, weight)
        context.settings = whole, peers, topic
        output = parts.output(x, weight, bias, whole) if x.numel() else torch.clone(x)
        if (count := None if x.is_cuda else whole.values) != 0:
            track(count, whole.mean, whole.variance, whole.unbiased)
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Any, ...]:
        saved = context.saved_tensors  # With the modes on, since it may run a forward pass again.
        with compat.without_function_modes():
            go_back = _differentiably if torch.is_grad_enabled() else _backward
            needs_x, needs_weight, needs_bias, _ = context.needs_input_grad
            of_x, of_weight, of_bias = go_back(gradients[0], needs_x, *saved, *context.settings)
            return of_x, of_weight if needs_weight else None, of_bias if needs_bias else None, None


def _backward(gradient: Tensor, reaches_input: bool, *saved: Any) -> tuple[Any, Tensor, Tensor]:
    x, weight, whole, peers, topic = saved
    parts = norm_on_card if x.is_cuda else norm_on_host
    is_last = x.ndim == 4 and not x.is_contiguous()
    layout = torch.channels_last if is_last else torch.contiguous_format
    given = gradient.contiguous(memory_format=layout), x, weight, whole
    of_weight, of_bias = sums = parts.gradient_sums(*given) if x.numel() else _no_sums(x)
    if not reaches_input:
        return None, of_weight, of_bias
    sums = pooled(peers, f"the gradient of {topic}", sums, SUMS, lambda *rows: rows)
    return parts.input_gradient(*given, *sums) if x.numel() else gradient, of_weight, of_bias


def _differentiably(gradient: Tensor, _: bool, *saved: Any) -> tuple[Tensor, Tensor, Tensor]:
    """For a second derivative, as in a gradient penalty."""
    x, weight, whole, peers, topic = saved
    axes = [0, *range(2, x.ndim)]

    def mean_of(values: Tensor, what: str) -> Tensor:
        own = values.sum(axes, dtype=torch.float64)
        total = _AllSum.apply(own, peers, f"the {what} of {topic}") if peers else own  # type: ignore[no-untyped-call]
        return _by_channel(total / whole.values, x).to(x.dtype)

    centred = x - mean_of(x, "mean")
    scale = (mean_of(centred.square(), "variance") + whole.epsilon).rsqrt()
    unit, gain = centred * scale, scale if weight is None else scale * _by_channel(weight, x)
    rest = gradient - mean_of(gradient, "gradient") - unit * mean_of(gradient * unit, "slope")
    return rest * gain, (gradient * unit).sum(axes), gradient.sum(axes)


class _AllSum(torch.autograd.Function):
    """Every replica uses the sum, so each part's gradient is the sum of all their gradients."""

    @staticmethod
    def forward(context: Any, x: Tensor, peers: Peers, topic: str) -> Tensor:
        context.peers, context.topic = peers, topic
        return combined(peers, topic, x.detach()).clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        topic = f"the gradient of {context.topic}"
        return _AllSum.apply(gradients[0], context.peers, topic), None, None  # type: ignore[no-untyped-call]


def _no_sums(x: Tensor) -> list[Tensor]:
    wide = torch.promote_types(x.dtype, torch.float32)
    return [x.new_zeros(x.shape[1], dtype=wide) for _ in range(2)]


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))
