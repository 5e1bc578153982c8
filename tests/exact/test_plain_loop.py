"""What a plain loop's own habits do in the trainer: they work, or are refused."""

import copy
from queue import Queue

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import trainbridge as tb
from oracle import assert_exact, batch, cpus, flat
from reference import train

X, Y = batch()


@pytest.mark.parametrize("wrap", [torch.tensor, np.float32, np.float64])
@pytest.mark.parametrize("devices", [1, 2])
def test_an_input_keeps_its_precision_unless_the_model_cannot_take_it(devices, wrap):
    class Timed(nn.Linear):
        def forward(self, x, t):
            seen.put(t.tolist())
            return super().forward(x + t.float().sin().to(x.dtype)[:, None])

    seen, times = Queue(), [997.0, 613.25, 301.0, 2.5]  # A list would keep the pass whole.
    with tb.Trainer(Timed(8, 4).bfloat16(), "cross_entropy", None, cpus(devices)) as trainer:
        train(trainer, (X[:4], wrap(times)), Y[:4])
    shards = list(seen.queue)[-devices:]  # Trials and the audit have come before.
    assert sorted(t for shard in shards for t in shard) == sorted(times)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_model_may_edit_its_input_in_place_and_the_data_stays_as_it_was(devices):
    class Masking(nn.Linear):
        def forward(self, x):
            x[x > 1] = 0
            return super().forward(x)

    x = X.clone()
    with tb.Trainer(Masking(8, 4), functional.cross_entropy, None, cpus(devices)) as trainer:
        trainer.fit([(x, Y)] * 3, progress=False)
    assert torch.equal(x, X)
    assert_exact(lambda: (Masking(8, 4), functional.cross_entropy), devices=devices)


def test_a_seed_repeats_under_bf16_when_a_layer_is_used_many_times():
    class Loop(nn.Linear):
        def forward(self, x):
            for _ in range(60):
                x = super().forward(x).tanh() + x
            return x

    def trained():
        torch.manual_seed(0)
        model = Loop(8, 8)
        with tb.Trainer(model, "l2", tb.SGD(1e-4), cpus(2), seed=1, precision="bf16") as trainer:
            trainer.fit([(X, X)] * 3, progress=False)
        return flat(model)

    assert torch.equal(trained(), trained())


def penalise(model):
    model.weight.square().sum().backward()


@pytest.mark.parametrize("edit", [lambda m: nn.utils.clip_grad_norm_(m.parameters(), 1), penalise])
def test_work_on_the_gradients_before_the_step_is_refused_and_the_step_is_still_there(edit):
    model = nn.Linear(8, 4)
    wanted = (
        model.weight - torch.autograd.grad(functional.cross_entropy(model(X), Y), model.weight)[0]
    )
    with tb.Trainer(model, "cross_entropy", tb.SGD(1.0), cpus(2)) as trainer:
        trainer.train_batch(X, Y)
        with pytest.raises(tb.TrainBridgeError, match="Pass clip_norm"):
            edit(model)
        trainer.step()
    torch.testing.assert_close(model.weight, wanted)
    assert model.weight.grad is None


def test_a_gradient_of_ones_own_is_refused_by_the_step():
    model = nn.Linear(8, 4)
    with tb.Trainer(model, "cross_entropy") as trainer:
        trainer.train_batch(X, Y)
        model.zero_grad()
        penalise(model)
        with pytest.raises(tb.TrainBridgeError, match="put a penalty in the loss"):
            trainer.step()
        assert train(trainer, X, Y).rows == 16


@pytest.mark.parametrize("drop", [nn.Module.zero_grad, lambda m: setattr(m.bias, "grad", None)])
def test_so_is_a_gradient_that_was_dropped(drop):
    model = nn.Linear(8, 4)
    with tb.Trainer(model, "cross_entropy") as trainer:
        trainer.train_batch(X, Y)
        drop(model)
        with pytest.raises(tb.TrainBridgeError, match="zeroed"):
            trainer.step()
        model.zero_grad()
        trainer.train_batch(X, Y)
        trainer.evaluate([(X, Y)])
        assert trainer.step().rows == 16


def test_an_optimizer_that_needs_a_closure_is_refused_by_name():
    with pytest.raises(tb.TrainBridgeError, match="LBFGS needs a closure"):
        tb.Trainer(nn.Linear(8, 4), "cross_entropy", torch.optim.LBFGS)


def test_the_callers_autocast_is_refused():
    with (
        tb.Trainer(nn.Linear(8, 4), "cross_entropy", devices="cpu:0") as trainer,
        torch.autocast("cpu"),
        pytest.raises(tb.TrainBridgeError, match='precision="bf16"'),
    ):
        trainer.train_batch(X, Y)


def measured(model, loss, x, y, metric="accuracy"):
    with tb.Trainer(model, loss, None, cpus(2), [metric]) as trainer:
        return trainer.evaluate([(x, y)])[metric]


TEXT = (torch.arange(8) + torch.arange(6)[:, None]) % 10


def next_token():
    return nn.Embedding.from_pretrained(9 * torch.eye(10).roll(1, 1), freeze=False)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda p, y: functional.cross_entropy(p[:, :-1].flatten(0, 1), y[:, 1:].flatten()), 1),
        (lambda p, y: functional.cross_entropy(p[:, :-1].mT, y[:, 1:]), 1),
        (lambda p, y: functional.cross_entropy(p.mT, y), 0),
        (lambda p, y: -p.log_softmax(2).gather(2, y[..., None]).mean(), 0),
    ],
)
def test_a_metric_shifts_the_labels_if_the_loss_function_does(loss, expected):
    assert measured(next_token(), loss, TEXT, TEXT) == expected
    assert measured(next_token(), lambda p, y: loss(p, y.long()), TEXT, TEXT.float()) == expected


@pytest.mark.parametrize("metric", ["accuracy", "mae"])
@pytest.mark.parametrize("loss", [functional.binary_cross_entropy_with_logits, functional.l1_loss])
def test_a_forecast_of_each_next_value_is_refused(metric, loss):
    y = (X.flip(0) > 0).float()
    with pytest.raises(tb.DataError, match="rearranges its labels"):
        measured(nn.Linear(8, 8), lambda p, y: loss(p[:, :-1], y[:, 1:]), X, y, metric)
    assert measured(nn.Linear(8, 8), lambda p, y: loss(p[:, 1:], y[:, 1:]), X, y, "mae") > 0


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, y: -p[:, :-1].log_softmax(2).gather(2, y[:, 1:, None]).mean(),
        lambda p, y: functional.cross_entropy(p[:, :-2].mT, y[:, 2:]),
        lambda p, y: functional.cross_entropy(p.mT, (y + 1) % 10),
        lambda p, y: functional.cross_entropy(p.mT, y.roll(-1, 1)),
        lambda p, y: functional.cross_entropy(-p.mT, y),
    ],
)
def test_it_is_refused_if_that_cannot_be_told(loss):
    with pytest.raises(tb.DataError, match="rearranges its labels"):
        measured(next_token(), loss, TEXT, TEXT)


@pytest.mark.parametrize(
    ("last", "loss"),
    [
        (nn.Sigmoid(), lambda p, y: functional.binary_cross_entropy(p, y)),
        (nn.Sigmoid(), lambda p, y: -(y * p.log() + (1 - y) * (1 - p).log()).mean()),
        (nn.Sigmoid(), lambda p, y: functional.binary_cross_entropy(p * 0.99 + 0.005, y)),
        (nn.Sigmoid(), lambda p, y: functional.binary_cross_entropy_with_logits(p.logit(), y)),
        (nn.Sigmoid(), lambda p, y: (p - y).square().mean()),
        (
            nn.Sigmoid(),
            lambda p, y: functional.binary_cross_entropy(p, y) + 9 * (p - y).abs().mean(),
        ),
        (nn.Identity(), lambda p, y: functional.binary_cross_entropy(p.sigmoid(), y)),
        (nn.Identity(), lambda p, y: (functional.softplus(p) - p * y).mean()),
    ],
)
def test_a_metric_takes_probabilities_if_the_loss_function_does(last, loss):
    model = nn.Sequential(nn.Linear(8, 1), last)
    assert measured(model, loss, X, (model[0](X) > 0).float()) == 1


@pytest.mark.parametrize("metric", ["accuracy", "f1"])
def test_scores_that_may_be_probabilities_are_refused_however_small_the_shards(metric):
    def dice(p, y):
        return 1 - 2 * (p * y).sum() / (p.sum() + y.sum())

    model, data = nn.Sequential(nn.Linear(8, 1), nn.Sigmoid()), [(X[:8], X[:8, :1] > 0)] * 2
    with (
        tb.Trainer(model, dice, None, cpus(2), [metric]) as trainer,
        pytest.raises(tb.DataError, match="between 0 and 1"),
    ):
        trainer.evaluate(data)


def test_so_are_those_that_a_models_own_loss_draws_towards_0_and_1():
    class Regressor(nn.Linear):
        def forward(self, x, labels):
            scores = super().forward(x)
            return {"loss": functional.mse_loss(scores, labels), "logits": scores}

    with pytest.raises(tb.DataError, match="towards labels of 0 and 1"):
        measured(Regressor(8, 1), None, {"x": X, "labels": (X[:, :1] > 0).float()}, None)
    with pytest.raises(tb.DataError, match="towards labels of 0 and 1"):
        measured(nn.Linear(8, 1), lambda p, y: (p - y).abs().mean(), X, (X[:, :1] > 0).float())


def test_accuracy_refuses_classes_that_the_loss_function_numbers_from_one():
    def loss(p, y):
        return -p.log_softmax(1).gather(1, y[:, None] - 1).mean()

    with pytest.raises(tb.DataError, match="label 4 is out of range"):
        measured(nn.Linear(8, 4), loss, X, torch.arange(len(X)) % 4 + 1)


def test_a_metric_leaves_out_the_padding_that_the_loss_function_masks():
    def loss(p, y):
        each = functional.cross_entropy(p[:, :-1].mT, y[:, 1:], reduction="none")
        return each[y[:, 1:] != 0].mean()

    text = torch.arange(1, 9).repeat(6, 1) * (torch.arange(8) < torch.arange(2, 8)[:, None])
    assert measured(next_token(), loss, text, text) == 1


def test_or_that_it_cuts_off_by_length():
    def loss(p, y):
        is_real = torch.arange(8) < (y != 0).sum(1, keepdim=True)
        return functional.cross_entropy(p[is_real], y[is_real])

    text = torch.arange(8).repeat(6, 1)
    labels = (text + 1) * (text < torch.arange(2, 8)[:, None])
    assert measured(next_token(), loss, text, labels) == 1


@pytest.mark.parametrize("padding", [0, 9])
def test_that_may_be_on_the_left(padding):
    def loss(p, y):
        return functional.cross_entropy(p.mT, y.masked_fill(y == padding, -100))

    text = torch.arange(7).repeat(6, 1)
    labels = (text + 1).masked_fill(text < torch.arange(1, 7)[:, None], padding)
    assert measured(next_token(), loss, text, labels) == 1


@pytest.mark.parametrize("axis", [1, 2])
def test_the_classes_are_on_the_loss_functions_axis_though_two_would_fit(axis):
    def loss(p, y):
        return -p.log_softmax(axis).gather(axis, y.unsqueeze(axis)).mean()

    model, x = nn.Linear(2, 4), X.view(-1, 4, 2)
    assert measured(model, loss, x, model(x).argmax(axis)) == 1


def test_perplexity_takes_probabilities_on_the_second_axis():
    model, x = nn.Sequential(nn.Conv1d(2, 3, 1), nn.Softmax(1)), X.view(-1, 2, 4)
    y = Y[:, None].expand(-1, 4) % 3
    found = measured(model, lambda p, y: functional.nll_loss(p.log(), y), x, y, "perplexity")
    assert found == pytest.approx(functional.nll_loss(model(x).log(), y).exp().item())


def test_perplexity_takes_probabilities_too():
    model = nn.Sequential(nn.Linear(8, 4), nn.Softmax(1))
    found = measured(model, lambda p, y: functional.nll_loss(p.log(), y), X, Y, "perplexity")
    assert found == pytest.approx(functional.cross_entropy(model[0](X), Y).exp().item())


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_a_scripted_model_trains_under_a_scripted_loss():
    def make():
        return torch.jit.script(nn.Linear(8, 4)), torch.jit.script(nn.CrossEntropyLoss())

    assert_exact(make, devices=1)


class BehindAFrozenEncoder(nn.Module):
    """Its convolution, dropout and wide layer each bring a function mode."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1).requires_grad_(False)
        self.unused = nn.ModuleList([nn.Conv2d(1, 1, 1), nn.Dropout(), nn.Linear(256, 256)])
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        padding = torch.arange(5).expand(len(x), 5) > 2
        return self.head(self.encoder(x, src_key_padding_mask=padding).mean(1))


class Vmapping(nn.Conv2d):
    def forward(self, x):
        return torch.vmap(super().forward)(torch.stack([x, 2 * x])).sum(0).mean((2, 3))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("devices", ["cpu:0", "cpu:0,cpu:1"])
@pytest.mark.parametrize("is_encoder", [True, False])
def test_function_modes_change_no_path_and_bear_with_torch_func(devices, is_encoder):
    torch.manual_seed(0)
    model = BehindAFrozenEncoder() if is_encoder else Vmapping(5, 1, 1)
    x, y = torch.randn(6, 5, 8) if is_encoder else torch.randn(6, 5, 4, 4), torch.randn(6, 1)
    if is_encoder:
        model.encoder.eval()
    plain = copy.deepcopy(model)
    nn.MSELoss()(plain(x), y).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    with tb.Trainer(model, nn.MSELoss(), tb.SGD(0.1), devices) as trainer:
        trainer.train_batch(x, y)
        trainer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_layer_that_a_teacher_shares_stays_in_training_mode():
    class Switched(nn.Linear):
        def train(self, mode=True):
            return super().train(mode)

    stem = nn.BatchNorm1d(8)
    teacher = nn.Sequential(stem, nn.Tanh()).eval()
    model = nn.Sequential(nn.Sequential(stem, Switched(8, 8)).train(), teacher)
    with tb.Trainer(model, "cross_entropy", None, cpus(1)) as trainer:
        trainer.predict(X)
    assert stem.training
    assert not teacher.training
