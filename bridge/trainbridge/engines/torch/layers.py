"""The layers in PyTorch's table of operations."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from trainbridge.engines.operations import Window
from trainbridge.engines.torch.layout import for_convolution
from trainbridge.engines.torch.randomness import drop


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, window: Window) -> Tensor:
    convolve = functional.conv1d if x.ndim == 3 else functional.conv2d
    groups = x.shape[1] // weight.shape[1]
    return convolve(
        for_convolution(x),
        weight,
        bias,
        window["stride"],
        window["padding"],
        window["dilation"],
        groups,
    )


def pool(x: Tensor, window: Window, average: bool, sizes: Sequence[int]) -> Tensor:
    sliding = window["kernel"], window["stride"], window["padding"]
    if average:
        mean = functional.avg_pool1d if len(sizes) == 1 else functional.avg_pool2d
        return mean(x, *sliding, window["ceil"], window["count_padding"])
    greatest = torch.max_pool1d if len(sizes) == 1 else torch.max_pool2d
    return greatest(x, *sliding, 1, window["ceil"])


def batch_norm(
    x: Tensor, *weights: Tensor, momentum: float, epsilon: float, training: bool
) -> Tensor:
    gamma, beta, mean, variance = weights
    if not training:
        return torch.batch_norm(x, gamma, beta, mean, variance, False, 0.0, epsilon, True)
    # With a momentum of 1 these receive the batch's own mean and unbiased variance.
    batch_mean, unbiased = torch.zeros_like(mean), torch.zeros_like(variance)
    output = torch.batch_norm(x, gamma, beta, batch_mean, unbiased, True, 1.0, epsilon, True)
    count = x.numel() // x.shape[1]
    mean.lerp_(batch_mean, 1 - momentum)
    biased = unbiased * ((count - 1) / count) if count > 1 else torch.zeros_like(variance)
    variance.lerp_(biased, 1 - momentum)
    return output


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    return functional.layer_norm(x, gamma.shape, gamma, beta, epsilon)


def dropout(x: Tensor, rate: float) -> Tensor:
    return drop(x, rate, x.shape)


def lstm(x: Tensor, hidden: Tensor, cell: Tensor, *weights: Tensor) -> Tensor:
    states = _as_state(hidden), _as_state(cell)
    outputs, _, last_cell = torch.lstm(x, states, weights, *_one_layer(weights))
    return torch.cat([outputs, last_cell])


def gru(x: Tensor, hidden: Tensor, *weights: Tensor) -> Tensor:
    return torch.gru(x, _as_state(hidden), weights, *_one_layer(weights))[0]


def _as_state(x: Tensor) -> Tensor:
    """cuDNN and the exporter both refuse a state that is broadcast."""
    return x.contiguous()[None]


def _one_layer(weights: Sequence[Tensor]) -> tuple[bool, int, float, bool, bool, bool]:
    """Give has_biases, layers, dropout, train, bidirectional and batch_first."""
    return len(weights) > 2, 1, 0.0, torch.is_grad_enabled(), False, False
