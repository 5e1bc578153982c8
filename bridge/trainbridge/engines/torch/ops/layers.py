"""The layers in PyTorch's table of operations."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainbridge.engines.contract.operations import Window
from trainbridge.engines.torch.modes.layout import laid_out_for
from trainbridge.engines.torch.ops import onnx_recurrence
from trainbridge.engines.torch.ops.norm_on_host import rounds_badly
from trainbridge.engines.torch.ops.normalisation import follow, normalise


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, window: Window) -> Tensor:
    convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[x.ndim - 3]
    groups = x.shape[1] // weight.shape[1]
    return convolve(
        x if torch.compiler.is_compiling() else laid_out_for(weight, x),
        weight,
        bias,
        window["stride"],
        window["padding"],
        window["dilation"],
        groups,
    )


def deconvolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    window: Window,
    extra: Sequence[int],
    groups: int,
) -> Tensor:
    spread = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)[x.ndim - 3]
    stride, padding, dilation = window["stride"], window["padding"], window["dilation"]
    return spread(x, weight, bias, stride, padding, extra, groups, dilation)


def pool(x: Tensor, window: Window, average: bool, sizes: Sequence[int]) -> Tensor:
    sliding = window["kernel"], window["stride"], window["padding"]
    if average:
        mean = (functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d)[x.ndim - 3]
        return mean(x, *sliding, window["ceil"], window["count_padding"])
    greatest = (torch.max_pool1d, torch.max_pool2d, torch.max_pool3d)[x.ndim - 3]
    return greatest(x, *sliding, 1, window["ceil"])


def batch_norm(
    x: Tensor,
    *weights: Tensor,
    momentum: float,
    epsilon: float,
    training: bool,
    unbiased_over: int,
    peers: Any = None,
) -> Tensor:
    if training and x.ndim == 3 and x.stride(1) == 1 and x.numel():
        # DJL's transformer turns its tokens for this layer, and back. As rows they need no copy.
        tokens = x.mT
        rows = batch_norm(
            tokens.flatten(0, 1),
            *weights,
            momentum=momentum,
            epsilon=epsilon,
            training=training,
            unbiased_over=unbiased_over,
            peers=peers,
        )
        return rows.view(tokens.shape).mT
    gamma, beta, mean, variance = weights
    if not training:
        return torch.batch_norm(x, gamma, beta, mean, variance, False, 0.0, epsilon, True)

    count = x.numel() // x.shape[1]
    pooled = count if peers is None else unbiased_over
    correction = pooled / max(pooled - 1, 1) if unbiased_over else 1

    def track(_: float | None, batch_mean: Tensor, biased: Tensor, __: Tensor) -> None:
        spread = biased * correction if unbiased_over else biased
        follow((mean, variance), (batch_mean, spread), 1 - momentum)

    if peers is not None or rounds_badly(x):
        return normalise(x, gamma, beta, epsilon, track, peers)
    # With a momentum of 1 these receive the batch's own mean and unbiased variance.
    batch_mean, spread = torch.zeros_like(mean), torch.zeros_like(variance)
    output = torch.batch_norm(x, gamma, beta, batch_mean, spread, True, 1.0, epsilon, True)
    if count <= 1:
        spread = torch.zeros_like(variance)
    elif not unbiased_over:
        spread = spread * ((count - 1) / count)
    mean.lerp_(batch_mean, 1 - momentum)
    variance.lerp_(spread, 1 - momentum)
    return output


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    return functional.layer_norm(x, gamma.shape, gamma, beta, epsilon)


def lstm(x: Tensor, hidden: Tensor, cell: Tensor, *weights: Tensor) -> Tensor:
    states = [_as_state(hidden), _as_state(cell)]
    if onnx_recurrence.has_free_length(x):
        return onnx_recurrence.run("LSTM", x, states, weights)
    with _in_float32(x):
        x, *states = _widened(x, *states)
        outputs, _, last = torch.lstm(x, states, _flat(weights), *_one_layer(weights))
    return torch.cat([outputs, last])


def gru(x: Tensor, hidden: Tensor, *weights: Tensor) -> Tensor:
    if onnx_recurrence.has_free_length(x):
        return onnx_recurrence.run("GRU", x, [_as_state(hidden)], weights)
    return rnn(torch.gru, x, hidden, *weights)


def rnn(
    cell: Callable[..., Sequence[Tensor]], x: Tensor, hidden: Tensor, *weights: Tensor
) -> Tensor:
    with _in_float32(x):
        x, hidden = _widened(x, _as_state(hidden))
        return cell(x, hidden, _flat(weights), *_one_layer(weights))[0]


def _in_float32(x: Tensor) -> AbstractContextManager[object]:
    """Autocast gives cuDNN's RNNs float16 whatever it was asked for, and oneDNN's may fail."""
    kind = x.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def _widened(*tensors: Tensor) -> list[Tensor]:
    return [x.float() if x.itemsize < 4 else x for x in tensors]


def _flat(weights: Sequence[Tensor]) -> list[Tensor]:
    """cuDNN wants one buffer, with room for biases, and else warns at every call."""
    if not weights[0].is_cuda:
        return list(weights)
    room = [] if len(weights) > 2 else [weights[0].new_zeros(2 * len(weights[0]))]
    parts = [weight.reshape(-1) for weight in weights] + room
    pieces = torch.cat(parts).split([len(part) for part in parts])
    return [piece.view_as(weight) for piece, weight in zip(pieces, weights, strict=False)]


def _as_state(x: Tensor) -> Tensor:
    """cuDNN and the exporter both refuse a state that is broadcast."""
    return x.contiguous()[None]


def _one_layer(weights: Sequence[Tensor]) -> tuple[bool, int, float, bool, bool, bool]:
    """Give has_biases, layers, dropout, train, bidirectional and batch_first."""
    return len(weights) > 2, 1, 0.0, torch.is_grad_enabled(), False, False
