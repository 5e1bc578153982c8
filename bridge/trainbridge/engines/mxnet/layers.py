"""The layers in MXNet's table of operations."""

from collections.abc import Callable, Sequence

from mxnet import autograd, nd

from trainbridge.engines.contract.operations import Tensor, Window
from trainbridge.engines.mxnet import sync_norm
from trainbridge.errors import TrainBridgeError


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, window: Window) -> Tensor:
    return nd.Convolution(
        x,
        weight,
        bias,
        kernel=tuple(window["kernel"]),
        stride=tuple(window["stride"]),
        pad=tuple(window["padding"]),
        dilate=tuple(window["dilation"]),
        num_filter=weight.shape[0],
        num_group=x.shape[1] // weight.shape[1],
        no_bias=bias is None,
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
    return nd.Deconvolution(
        x,
        weight,
        bias,
        kernel=tuple(window["kernel"]),
        stride=tuple(window["stride"]),
        pad=tuple(window["padding"]),
        dilate=tuple(window["dilation"]),
        adj=tuple(extra),
        num_filter=weight.shape[1] * groups,
        num_group=groups,
        no_bias=bias is None,
    )


def pool(x: Tensor, window: Window, average: bool, sizes: Sequence[int]) -> Tensor:
    pooled = nd.Pooling(
        x,
        kernel=tuple(window["kernel"]),
        stride=tuple(window["stride"]),
        pad=tuple(window["padding"]),
        pool_type="avg" if average else "max",
        pooling_convention="full" if window["ceil"] else "valid",
        count_include_pad=window["count_padding"],
    )
    if pooled.shape[2:] == tuple(sizes):
        return pooled
    # Rounding up, MXNet keeps a last window that lies wholly in the padding.
    return nd.slice(pooled, (0,) * x.ndim, (*x.shape[:2], *sizes))


def batch_norm(
    x: Tensor,
    *weights: Tensor,
    momentum: float,
    epsilon: float,
    training: bool,
    unbiased_over: int,
    peers: object = None,
) -> Tensor:
    if unbiased_over:
        raise TrainBridgeError(
            "A BatchNorm that was recorded for PyTorch cannot train on MXNet. Set the property "
            "trainbridge.engine before you make any manager or model."
        )
    if training and peers is not None:
        return sync_norm.batch_norm(x, *weights, momentum=momentum, epsilon=epsilon)
    gamma, beta, *running = weights
    settings = {"eps": epsilon, "fix_gamma": False}
    if not training:
        return nd.BatchNorm(x, *weights, use_global_stats=True, **settings)
    # MXNet would move the statistics in backward, which may never come, so it is given spares.
    with autograd.pause():
        spares = [statistic.copy() for statistic in running]
    with autograd.train_mode():
        output, mean, inverse_deviation = nd.BatchNorm(
            x, gamma, beta, *spares, output_mean_var=True, **settings
        )
    with autograd.pause():
        variance = nd.relu(inverse_deviation**-2 - epsilon)
        for statistic, new in zip(running, (mean, variance), strict=True):
            (statistic * momentum + new * (1 - momentum)).copyto(statistic)
    return output


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    return nd.LayerNorm(x, gamma, beta, eps=epsilon)


def lstm(x: Tensor, hidden: Tensor, cell: Tensor, *weights: Tensor) -> Tensor:
    outputs = []
    for from_input in _input_terms(x, weights):
        keep_in, keep, new, show = nd.split(from_input + _state_term(hidden, weights), 4, 1)
        cell = keep.sigmoid() * cell + keep_in.sigmoid() * new.tanh()
        hidden = show.sigmoid() * cell.tanh()
        outputs.append(hidden)
    return nd.stack(*outputs, cell)


def gru(x: Tensor, hidden: Tensor, *weights: Tensor) -> Tensor:
    outputs = []
    for from_input in _input_terms(x, weights):
        given, carried = nd.split(from_input, 3, 1), nd.split(_state_term(hidden, weights), 3, 1)
        reset, keep = ((given[gate] + carried[gate]).sigmoid() for gate in (0, 1))
        hidden = (1 - keep) * (given[2] + reset * carried[2]).tanh() + keep * hidden
        outputs.append(hidden)
    return nd.stack(*outputs)


def rnn(squash: Callable[[Tensor], Tensor], x: Tensor, hidden: Tensor, *weights: Tensor) -> Tensor:
    outputs = []
    for from_input in _input_terms(x, weights):
        hidden = squash(from_input + _state_term(hidden, weights))
        outputs.append(hidden)
    return nd.stack(*outputs)


def _input_terms(x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """Apply the input weights to all time steps at once."""
    steps = nd.split(linear(x, *weights[0::2]), x.shape[0], 0, squeeze_axis=True)
    return steps if isinstance(steps, list) else [steps]


def _state_term(hidden: Tensor, weights: Sequence[Tensor]) -> Tensor:
    return linear(hidden, *weights[1::2])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    units = weight.shape[0]
    return nd.FullyConnected(x, weight, bias, num_hidden=units, no_bias=bias is None, flatten=False)
