"""BatchNorm takes the statistics of the whole batch."""

import random
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import trainbridge as tb
from oracle import assert_exact, assert_runs_whole, batch, cpus, flat
from reference import train
from trainbridge.step.batch_norm_cost import BatchNormCost


class Around(nn.Module):
    def __init__(self, function, **settings):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(8, 8), nn.Linear(8, 4), function
        self.norm, self.other = nn.BatchNorm1d(8, **settings), nn.BatchNorm1d(8)

    def forward(self, x):
        return self.last(self.function(self, self.first(x)).tanh())


def penalised(model, h):
    y = model.norm(h).tanh()
    return y + torch.autograd.grad(y.square().sum(), h, create_graph=True)[0]


def images(side):
    stem = nn.Unflatten(1, (2, 2, 2)), nn.Upsample(side), nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)
    return nn.Sequential(*stem, nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 4))


def plainly(model, h):
    return model.norm(h)


MODELS = {
    "no weights": lambda: Around(plainly, affine=False),
    "no running statistics": lambda: Around(plainly, track_running_stats=False),
    "a cumulative average": lambda: Around(plainly, momentum=None),
    "twice": lambda: Around(lambda m, h: m.norm(m.norm(h).tanh())),
    "a function": lambda: Around(lambda _, h: functional.batch_norm(h, None, None, training=True)),
    "a checkpoint": lambda: Around(lambda m, h: checkpoint(m.norm, h, use_reentrant=False)),
    "on the weights": lambda: Around(
        lambda m, h: h @ functional.batch_norm(m.first.weight, None, None, training=True)
    ),
    "a layer on the weights": lambda: Around(lambda m, h: m.other(h) @ m.norm(m.first.weight)),
    "far from zero": lambda: Around(lambda m, h: m.norm(h + 30)),
    "doubles": lambda: nn.Sequential(Around(plainly).double()),
    "small images": lambda: images(4),
    "large images": lambda: images(40),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_is_the_plain_loops_on_unequal_shards(name):
    batches = [batch(size, seed) for seed, size in enumerate([16, 7])]
    batches = [(x.double() if name == "doubles" else x, y) for x, y in batches]
    assert_exact(lambda: (MODELS[name](), nn.CrossEntropyLoss()), batches, devices=3)


def test_so_it_is_if_a_shard_gives_it_no_rows():
    class Choosing(Around):
        def forward(self, x, chosen):
            h = self.first(x)
            return self.last(h.index_put((chosen,), self.norm(h[chosen])))

    x, y = batch()
    batches = [((x, torch.arange(16) < count), y) for count in (16, 16, 6)]
    assert_exact(lambda: (Choosing(None), nn.CrossEntropyLoss()), batches)


def test_so_is_its_second_derivative():
    assert_exact(lambda: (Around(penalised), nn.CrossEntropyLoss()), devices=3)


def test_a_gradient_of_a_mean_that_forward_takes_through_it_keeps_the_pass_whole():
    def attacked(model, h):
        (slope,) = torch.autograd.grad(model.norm(h).tanh().square().mean(), h)
        return h + slope.sign()

    def make():
        return Around(attacked), nn.CrossEntropyLoss()

    assert_runs_whole("mean's gradient through the BatchNorm norm", make, [batch(7)] * 2)


def test_so_does_one_that_the_loss_takes():
    class Showing(Around):
        def forward(self, x):
            return super().forward(x := x.detach().requires_grad_()), x

    def loss(output, y):
        fit = functional.cross_entropy(output[0], y)
        (slope,) = torch.autograd.grad(fit, output[1], create_graph=True)
        return fit + functional.normalize(slope).abs().sum(1).mean()

    assert_runs_whole("mean's gradient", lambda: (Showing(plainly), loss), [batch(7)] * 2)


def test_so_does_a_layer_that_takes_both_the_rows_and_the_weights():
    def make():
        return Around(lambda m, h: m.norm(h) @ m.norm(m.first.weight)), nn.CrossEntropyLoss()

    assert_runs_whole("the statistics of the BatchNorm norm", make)


@pytest.mark.parametrize("row", [0, 4, 8])
def test_shards_that_reach_other_layers_run_whole_though_the_model_catches_errors(row):
    class Forgiving(Around):
        def forward(self, x):
            h = self.first(x)
            for norm in [self.other, self.norm] if x.max() > 20 else [self.norm]:
                with suppress(Exception):
                    h = norm(h)
            return self.last(h.tanh())

    batches = [batch(9, seed) for seed in range(3)]  # The third is not audited.
    batches[2][0][row, 0] = 21
    assert_exact(lambda: (Forgiving(None), nn.CrossEntropyLoss()), batches, devices=3)


def test_layers_that_run_by_chance_keep_the_pass_whole():
    def make():
        random.seed(0)
        model = Around(lambda m, h: m.norm(h) if random.random() < 0.5 else m.other(h))
        return model, nn.CrossEntropyLoss()

    assert_runs_whole("which BatchNorm layers run", make)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscripts_keeps_the_pass_whole_unless_each_device_is_to_have_its_own():
    def make():
        return torch.jit.script(nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4))), "cross_entropy"

    assert_runs_whole("Passes run whole", lambda: (make()[0], nn.CrossEntropyLoss()))
    with tb.Trainer(*make(), None, cpus(2), sync_batch_norm=False) as trainer:
        assert train(trainer, *batch()).rows == 16


def test_our_layout_costs_no_accuracy():
    def update(dtype, step):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), *images(4)[5:7])
        before = flat(model.to(dtype)[0])
        step(model, x.to(dtype))
        return flat(model[0]) - before

    def plain(model, x):
        functional.cross_entropy(model(x), y).backward()
        torch.optim.SGD(model.parameters(), 1.0).step()

    def ours(model, x):
        with tb.Trainer(model, "cross_entropy", tb.SGD(1.0), "cpu:0", threads=1) as trainer:
            train(trainer, x, y)

    coarse, y = batch(16, width=196)
    x = functional.interpolate(coarse.relu().view(16, 1, 14, 14), 224)
    truth = update(torch.float64, plain)
    theirs, found = ((update(torch.float32, step) - truth).norm() for step in (plain, ours))
    assert found < 3 * theirs


@pytest.mark.parametrize(("rows", "waits", "is_said"), [(64, 0.5, 1), (63, 0.5, 0), (64, 0.2, 0)])
def test_fit_is_told_once_if_it_costs_much_and_each_device_has_rows_enough(rows, waits, is_said):
    cost, said = BatchNormCost(devices=2), []
    for _ in range(120):
        cost.seconds += waits
        cost.note(rows, 1.0)
        said += filter(None, [cost.advice()])
    assert ["sync_batch_norm=False" in each for each in said] == [True] * is_said
