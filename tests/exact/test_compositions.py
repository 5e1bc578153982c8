"""Random models, losses and batches from awkward ingredients. Each gives the plain update."""

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import trainbridge as tb
from oracle import batch, compare


class Layer(nn.Linear):
    def __init__(self, function):
        super().__init__(8, 8)
        self.function, self.scales = function, {"out": 1.0}
        self.register_buffer("mask", torch.ones(8))

    def forward(self, x):
        return self.function(self, super().forward(x) * self.mask * self.scales["out"])


class WithOwnLoss(nn.Module):
    def __init__(self, body, loss):
        super().__init__()
        self.body, self.loss = body, loss

    def forward(self, x, y):
        return self.loss(self.body(x), y)


def rebind(self, y):
    self.bias.data = self.bias.data.clone()
    return y


def track(self, y):
    self.mask = 0.9 * self.mask + 0.1 * y.detach().abs().mean(0)
    return y


def noisy(_, y):
    """The draws cancel, since a device's are other ones than the plain loop's."""
    noise, gain = torch.randn_like(y), torch.rand(len(y), 1) + 1
    return ((y + noise) * gain - noise * gain) / gain


def hooked():
    layer = Layer(lambda _, y: y)
    layer.weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
    layer.register_forward_hook(lambda _, __, y: y.tanh())
    return layer


def masked(p, y):
    return (p.square().sum(1) * (y >= 0)).sum() / (y >= 0).sum().clamp(min=1)


SPLIT = {
    "plain": lambda: Layer(lambda _, y: y.tanh()),
    "hooks": hooked,
    "checkpoint": lambda: Layer(lambda _, y: checkpoint(torch.sin, y, use_reentrant=False)),
    "rebind": lambda: Layer(rebind),
    "squeeze": lambda: Layer(lambda _, y: y[..., None].squeeze().softmax(1)),
    "spectral": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "norm": lambda: nn.BatchNorm1d(8, eps=0.1),
    "frozen": lambda: nn.Linear(8, 8).requires_grad_(False),
    "noise": lambda: Layer(noisy),
}
WHOLE = {"centre": lambda: Layer(lambda _, y: y - y.mean(0) / 2), "track": lambda: Layer(track)}
BY_ROW = {
    "mean": functional.cross_entropy,
    "sum": lambda p, y: functional.cross_entropy(p, y, reduction="sum") / 8,
    "masked": masked,
    "terms": lambda p, y: functional.cross_entropy(p, y) + masked(p, y) / 4 + p.abs().mean(),
}
OF_ALL_ROWS = {
    "root": lambda p, y: functional.cross_entropy(p, y).sqrt(),
    "pairs": lambda p, y: functional.cross_entropy(p @ p.T, torch.arange(len(y))),
}
LOSSES = {
    "stock": nn.CrossEntropyLoss(torch.arange(1.0, 5)),
    "sums": lambda p, y: ((p.square().sum(1) * (y + 1).clamp(min=0)).sum(), (y >= 0).sum()),
    "row-wise": tb.RowWise(functional.cross_entropy),
}
EDITS = {
    "nothing": lambda _: None,
    "mask": lambda layer: layer.mask[::2].zero_(),
    "dict": lambda layer: layer.scales.update(out=0.5),
    "data": lambda layer: layer.weight.data.mul_(0.5),
    "freeze": lambda layer: layer.weight.requires_grad_(False),
    "mixing": lambda layer: setattr(layer, "function", lambda _, y: y - y.mean(0) / 2),
}


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(
    layers=st.lists(st.sampled_from([*SPLIT, *WHOLE]), min_size=1, max_size=3),
    loss=st.sampled_from([*BY_ROW, *OF_ALL_ROWS, *LOSSES]),
    is_own=st.booleans(),
    edit=st.sampled_from(list(EDITS)),
    sizes=st.lists(st.integers(2, 11), min_size=2, max_size=4),
    padded_from=st.integers(0, 4),
    devices=st.integers(1, 4),
    reducer=st.sampled_from(["auto", "copy"]),
)
@example(["plain"], "sums", False, "mixing", [2, 2], 0, 2, "auto")  # One shard has every label.
def test_any_composition_gives_the_one_device_update(
    layers, loss, is_own, edit, sizes, padded_from, devices, reducer
):
    is_own &= loss not in LOSSES

    def make():
        middle = ((SPLIT | WHOLE)[name]() for name in layers)
        body = nn.Sequential(SPLIT["plain"](), *middle, nn.Linear(8, 4))
        function = (BY_ROW | OF_ALL_ROWS | LOSSES)[loss]
        return (WithOwnLoss(body, function), None) if is_own else (body, function)

    def between(model, step):
        return step == 0 and EDITS[edit](model.body[0] if is_own else model[0])

    batches = [batch(size, seed) for seed, size in enumerate(sizes)]
    for _, y in batches[padded_from:]:
        y[: len(y) // 2] = -100
    batches = [((x, y), None) for x, y in batches] if is_own else batches
    error, said = compare(make, batches, devices, between, reducer=reducer)
    assert error < 1e-3
    mixes = WHOLE.keys() & layers or edit == "mixing" or (is_own and loss in OF_ALL_ROWS)
    assert (devices > 1 and mixes) or not said
