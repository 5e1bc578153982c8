"""What the audit lets be split, and what it keeps whole."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import trainbridge as tb
from oracle import assert_exact, assert_runs_whole, batch, compare, cpus, flat
from reference import train

X, Y = batch()
SHARED = {}


class Own(nn.Module):
    """A model whose own loss is ``function(self, hidden, y)``."""

    def __init__(self, function):
        super().__init__()
        self.body, self.function, self.beta = nn.Linear(8, 4), function, 0.0
        self.log_variance = nn.Parameter(torch.zeros(()))

    def forward(self, x, y):
        return self.function(self, self.body(x), y)


def own(function):
    return lambda: (Own(function), None)


def with_labels(*batches):
    return [((x, y), None) for x, y in batches]


def padded(seed, rows):
    x, y = batch(seed=seed)
    y[rows] = -100
    return x, y


def detection(_, h, y):
    """As FCOS and DETR: sums over a count of objects, which is never below 1."""
    objects = max(1, (y > 1).sum().item())
    background = functional.cross_entropy(h, y.clamp(min=0), torch.tensor([0.1, 1, 1, 1]))
    return background + (h[y > 1].abs().sum() + h.sigmoid().square().sum()) / objects


def added_in_place(_, h, y):
    loss = functional.cross_entropy(h, y)
    loss += 0.1 * h[y != 0].square().mean()
    loss /= 2
    return loss


def row_by_row(_, h, y):
    return sum(
        row.square().mean() / (1 + label.abs()) for row, label in zip(h, y, strict=True)
    ) / len(h)


def rare(h, y, guarded):
    """The first audits see none."""
    return h.abs().mean() + (h.square().sum(1) * (y < 0)).sum() / guarded((y < 0).sum())


SPLIT = {
    "a masked mean": lambda _, h, y: (h.square().sum(1) * (y >= 0)).sum() / (y >= 0).sum(),
    "a mean of chosen rows": lambda _, h, y: h[y >= 0].square().mean(),
    "weights that are divided first": lambda _, h, y: (
        h.square().T * (y != 1) / (y != 1).sum()
    ).sum(),
    "a reciprocal": lambda _, h, y: (h.square().sum(1) * (y >= 0)).sum() * (1 / (y >= 0).sum()),
    "a sum": lambda _, h, y: functional.cross_entropy(h, y, reduction="sum") / 16,
    "a mean times its rows": lambda _, h, y: h.square().mean() * len(h) / 16,
    "a VAE": lambda _, h, y: h.square().sum() / 50 + (h.exp() - h).mean(0).sum() / 10,
    "a decay term": lambda m, h, y: functional.cross_entropy(h, y) + m.body.weight.square().sum(),
    "a learnt weight": lambda m, h, y: (
        functional.cross_entropy(h, y) * (-m.log_variance).exp() + m.log_variance + h.abs().mean()
    ),
    "a learnt variance": lambda m, h, y: (
        functional.cross_entropy(h, y) / (2 * m.log_variance.exp())
        + 0.5 * (-m.log_variance).exp() * h.abs().mean()
    ),
    "detection": detection,
    "terms that are added in place": added_in_place,
    "a loop over the rows": row_by_row,
    "a loop that skips rows": lambda _, h, y: (
        sum(row.square().sum() for row in h[y != 1]) / int((y != 1).sum())
    ),
    "a stack of means": lambda _, h, y: torch.stack(
        [functional.cross_entropy(k * h, y).nan_to_num() for k in (1, 2)]
    ).mean(),
    "a mean of what is no NaN": lambda _, h, y: h[:, 0].square().where(y >= 0, torch.nan).nanmean(),
    "weights that add up to 1": lambda _, h, y: (
        h[:, 0].square() * (y.abs() / y.abs().sum())
    ).sum(),
    "a rare class, with an epsilon": lambda _, h, y: rare(h, y, lambda count: count + 1e-6),
    "a rare class, with a clamp": lambda _, h, y: rare(h, y, lambda count: count.clamp(min=1)),
}
# No padding at first. Then a shard has nothing but padding, and then no objects.
BATCHES = with_labels(
    batch(), batch(seed=1), padded(2, slice(3)), batch(seed=3), padded(4, slice(6))
)


@pytest.mark.parametrize("name", SPLIT)
def test_a_models_own_loss_is_split_exactly(name):
    rows = []

    def function(model, h, y):
        rows.append(len(h))
        return SPLIT[name](model, h, y)

    assert_exact(own(function), BATCHES, devices=3)
    assert rows[len(BATCHES) :][:3] in ([6, 5, 5], [5, 6, 5], [5, 5, 6])


@pytest.mark.parametrize("name", SPLIT)
def test_it_is_evaluated_exactly_with_frozen_weights(name):
    model, (x, y) = Own(SPLIT[name]).requires_grad_(False), padded(0, slice(3))
    with tb.Trainer(model, None, None, cpus(3)) as trainer:
        found = trainer.evaluate(with_labels((x, y)))["loss"], trainer.predict((x, y))
    assert found == pytest.approx((model(x, y).item(),) * 2, 1e-5)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(
    "name", ["a masked mean", "a sum", "a mean times its rows", "a decay term"]
)
def test_accumulated_batches_with_one_divisor_are_one_large_batch(name, devices):
    def trained(*parts):
        torch.manual_seed(0)
        with tb.Trainer(model := Own(SPLIT[name]), None, tb.SGD(0.1), cpus(devices)) as trainer:
            data = with_labels(*((x[part], y[part]) for part in parts))
            loss = trainer.evaluate(data)["loss"]
            trainer.fit(data, accumulate=len(parts), progress=False)
        return loss, flat(model)

    x, y = padded(0, slice(3))
    torch.testing.assert_close(
        trained(slice(6), slice(6, 16)), trained(slice(16)), rtol=1e-5, atol=1e-6
    )


def dice(_, h, y):
    p, target = h.sigmoid(), functional.one_hot(y, 4)
    return 1 - 2 * (p * target).sum() / (p.sum() + target.sum())


def mixup(_, h, y):
    order = torch.randperm(len(h)) * 0 + torch.arange(len(h)).flip(0)
    return functional.cross_entropy(0.7 * h + 0.3 * h[order], y)


def through_a_shared_dict(_, h, y):
    SHARED["hidden"] = h.tanh()
    return functional.cross_entropy(h.sin() + SHARED["hidden"], y)


def counting_rows(model, h, y):
    model.beta += (h.argmax(1) == y).sum().item()
    return functional.cross_entropy(h, y)


WHOLE = {
    "in-batch negatives": lambda _, h, y: functional.cross_entropy(h @ h.T, torch.arange(len(h))),
    "a root": lambda _, h, y: h.square().mean().sqrt(),
    "a small balance": lambda _, h, y: h.abs().mean() + 1e-4 * h.softmax(1).mean(0).square().sum(),
    "a term that is still off": lambda m, h, y: h.abs().mean() + m.beta * h.var(0).sum(),
    "a count plus one": lambda _, h, y: h[y > 0].square().sum() / ((y > 0).sum() + 1),
    "only on many rows": lambda _, h, y: (h - h.mean(0) * (len(h) > 8)).square().mean(),
    "only on heads": lambda _, h, y: (
        (h - h.mean(0) * 1e-9 ** (random.random() < 0.9)).square().mean()
    ),
    "a mean with a floor": lambda _, h, y: h.square().mean().clamp(min=0.01),
    "behind a mask of what to drop": lambda _, h, y: (
        (lambda kept: kept - kept.mean(0))(h * (1 - torch.empty_like(h).bernoulli_(1e-9)))
        .square()
        .mean()
    ),
    "over a count that is learnt": lambda _, h, y: (
        (h.sigmoid() * h.square()).sum() * (1 / h.sigmoid().sum())
    ),
    "dice": dice,
    "mixup": mixup,
    "a shared dict": through_a_shared_dict,
    "a metric of its own": counting_rows,
}


@pytest.mark.parametrize("name", WHOLE)
def test_what_no_split_can_give_runs_whole(name):
    def make():
        random.seed(0)
        return Own(WHOLE[name]), None

    assert_runs_whole("Passes run whole", make, with_labels(batch(), batch(seed=1)))


@pytest.mark.parametrize("option", [{"scale_grad_by_freq": True}, {"max_norm": 0.5}])
def test_an_embedding_that_depends_on_the_batchs_ids_runs_whole(option):
    ids = torch.tensor([1, 2, 1, 1, 3, 2, 1, 4])
    make = lambda: (nn.Embedding(5, 4, **option), nn.CrossEntropyLoss())  # noqa: E731
    assert_runs_whole("Passes run whole", make, [(ids, ids % 4)])


def test_a_metric_inside_the_model_counts_every_row():
    torchmetrics = pytest.importorskip("torchmetrics")
    model = Own(lambda m, h, y: m.metric.update(h, y) or functional.cross_entropy(h, y))
    model.metric = torchmetrics.ConfusionMatrix("multiclass", num_classes=4)
    with tb.Trainer(model, None, None, cpus(2)) as trainer, pytest.warns(tb.SplitWarning):
        trainer.fit(with_labels((X, Y)), epochs=3, progress=False)
    assert model.metric.compute().sum() == 48


def diffusion(_, h, y):
    level = torch.randint(1, 1000, (len(h), 1)) / 1000
    noise = torch.randn_like(h)
    return functional.mse_loss(h * level + noise * (1 - level), noise)


def masked_at_random(_, h, y):
    """As SpecAugment, whose masks NumPy draws row by row."""
    mask = torch.tensor(np.array([np.random.choice(4, 2, replace=False) for _ in h]))
    return h.gather(1, mask).square().mean()


@pytest.mark.parametrize(
    "function",
    [
        diffusion,
        masked_at_random,
        lambda _, h, y: h[torch.bernoulli(torch.full_like(h, 0.5)).bool()].square().mean(),
        lambda _, h, y: functional.gumbel_softmax(h)[:, 0].mean(),
        lambda _, h, y: h.gather(1, torch.multinomial(h.softmax(1), 1)).mean(),
        lambda _, h, y: (h if random.random() < 0.5 else h.tanh()).square().mean(),
    ],
)
def test_a_model_that_draws_is_split_and_its_mean_stays_a_mean(function):
    model, (x, y) = Own(function), batch(4096)
    expected = np.mean([model(x, y).item() for _ in range(8)])
    with tb.Trainer(model, None, tb.SGD(1e-6), cpus(2)) as trainer:
        found = np.mean([train(trainer, (x, y), None).loss for _ in range(8)])
    assert found == pytest.approx(expected, abs=0.08)


def test_a_coin_that_the_loss_reads_keeps_the_pass_whole():
    class Pretext(nn.Linear):
        def forward(self, x):
            self.turn = random.randrange(3)
            return super().forward(x.roll(self.turn, 1))

    def make():
        random.seed(0)
        model = Pretext(8, 4)
        return model, lambda p, y: functional.cross_entropy(p, torch.full_like(y, model.turn))

    assert_runs_whole("left behind", make)


def clipping(_, h, y):
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient.clamp(-0.03, 0.03))
    return functional.cross_entropy(h, y)


def test_a_backward_that_clips_runs_whole_where_a_shard_cannot_know_its_scale():
    assert_runs_whole("backward clips or normalises", own(clipping), BATCHES)


@pytest.mark.parametrize("gain", [1, 1000])  # With the second, a scale of 1,024 overflows float16.
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_so_does_one_with_16_bit_weights_and_only_such_a_one(dtype, gain):
    def outcome(function):
        def make():
            return Own(lambda m, h, y: function(m, (h - h.detach()) * gain + h, y)).to(dtype), None

        return compare(make, [((X.to(dtype), Y), None)])

    error, (said,) = outcome(clipping)
    assert "backward clips or normalises" in said
    assert error == 0
    assert not outcome(lambda _, h, y: functional.cross_entropy(h, y)).warnings


def test_an_audit_that_cannot_run_means_whole():
    def function(_, h, y):
        assert len(h) == 16, "planted"
        return functional.cross_entropy(h, y)

    assert_runs_whole("could not run (AssertionError: planted", own(function), BATCHES[:2])


def test_a_batch_that_does_not_fit_one_device_is_audited_on_a_shards_rows():
    def function(_, h, y):
        if len(h) > 8:
            raise torch.OutOfMemoryError("A stand-in for a full card.")
        return functional.cross_entropy(h, y)

    with tb.Trainer(model := Own(function), None, None, cpus(2)) as trainer:
        expected = functional.cross_entropy(model.body(X), Y).item()
        assert train(trainer, (X, Y), None).loss == pytest.approx(expected)
