"""When audits run again, and what they see that the first could not."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

import trainbridge as tb
from exact.test_audit import Own, X, Y, own, with_labels
from oracle import assert_exact, assert_runs_whole, batch, cpus, flat
from reference import train
from trainbridge.audit.comparison import Comparison, GradientsDifferError


def test_mixing_that_an_edit_switches_on_is_seen_at_once():
    def function(model, h, y):
        return functional.cross_entropy(h - h.mean(0) if model.beta else h, y)

    batches = with_labels(*(batch(seed=seed) for seed in range(7)))
    between = lambda model, step: step == 4 and setattr(model, "beta", 1.0)  # noqa: E731
    assert_runs_whole("no sum or mean", own(function), batches, 2, between)


class Gated(nn.Linear):
    def __init__(self, gate):
        super().__init__(8, 4)
        self.gate = gate

    def forward(self, x, *settings):
        return super().forward(self.gate(x, *settings))


@pytest.mark.parametrize(
    ("gate", "has_setting"),
    [
        (lambda x: x / x.norm().div(50).clamp(min=1), False),
        (lambda x: x - (x.abs().mean(0) - 5).relu() / 9, False),
        (lambda x: x + (x[:, :1] - 5).relu() * x.softmax(0), False),
        (lambda x: x + (x - 5).relu() @ x.T @ x / 9999, False),
        (lambda x: x + (x @ x.T > 500).float() @ x / 99, False),
        (lambda x: x - x[0] if abs(x.tolist()[0][0]) > 5 else x, False),
        (lambda x: x - x[0] if abs(x.numpy()[0, 0]) > 5 else x, False),
        (lambda x, epoch: x - x[0] if epoch else x, True),
    ],
)
def test_mixing_that_values_switch_on_is_seen_at_the_next_power_of_two(gate, has_setting):
    data = [batch(seed=seed) for seed in range(8)]
    data[7][0].abs_().add_(10)
    data = [((x, step // 7) if has_setting else x, y) for step, (x, y) in enumerate(data)]
    assert_runs_whole("mixes rows", lambda: (Gated(gate), nn.CrossEntropyLoss()), data)


@pytest.mark.parametrize(
    "aside",
    [
        lambda x: torch.cat([x, x], 1).to("meta").sum(),
        lambda x: torch.cat([x.to(torch.float8_e4m3fn)] * 2, 1),
        lambda x: x[:, :0].split([], 1),
    ],
)
def test_a_result_that_has_no_norm_does_not_end_the_split(aside):
    assert_exact(lambda: (Gated(lambda x: (aside(x), x)[1]), nn.CrossEntropyLoss()))


class Centring(torch.autograd.Function):
    @staticmethod
    def forward(context, h, is_on):
        context.is_on = is_on
        return h.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient - gradient.mean(0) * context.is_on, None


def hooked(h, is_on):
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient - gradient.mean(0) * is_on)
    return h


HIDDEN_FROM_OUTPUTS = {
    "a function": Centring.apply,
    "a hook": hooked,
    "a detached copy": lambda h, is_on: h + (h - h.detach()).mean(0) * torch.tensor(is_on),
    "a list": lambda h, is_on: h + (h - torch.tensor(h.tolist())).mean(0) * torch.tensor(is_on),
    "a variable": lambda h, is_on: (
        h + (h - torch.autograd.Variable(h)).mean(0) * torch.tensor(is_on)
    ),
    "its data": lambda h, is_on: h + (h - h.data).mean(0) * torch.tensor(is_on),
}


@pytest.mark.parametrize("name", [*HIDDEN_FROM_OUTPUTS, "a shut gate"])
def test_so_is_mixing_that_only_gradients_show(name):
    class Switched(nn.Linear):
        def forward(self, x):
            h, is_on = super().forward(x), bool(x.min() > 0)
            if name == "a shut gate":
                return h + self.gate * h.mean(0) if is_on else h + self.gate * h
            return HIDDEN_FROM_OUTPUTS[name](h, is_on)

    model, (x, y) = Switched(8, 4), batch()
    model.gate = nn.Parameter(torch.zeros(()))
    with tb.Trainer(model, "cross_entropy", tb.SGD(0.0), cpus(2)) as trainer:
        for _ in range(7):
            train(trainer, -x.abs(), y)
        with pytest.warns(tb.SplitWarning, match="gradients of"):
            train(trainer, x.abs(), y)


def test_a_loss_whose_gradients_do_not_add_up_stays_gathered():
    def loss(output, y):
        centred = output - output.mean(0)  # That is nothing yet, since the weights are zero.
        return nn.functional.cross_entropy(centred, y, reduction="sum"), len(y)

    model, (x, y) = Gated(lambda x: x if x.isfinite().all() else 0), batch()
    for weight in model.parameters():
        nn.init.zeros_(weight)
    with tb.Trainer(model, loss, tb.SGD(0.0), cpus(2)) as trainer:
        norms = [train(trainer, x, y).gradient_norm for _ in range(9)]
    assert norms == pytest.approx([norms[0]] * 9)


def test_a_model_with_nothing_to_switch_mixing_on_is_audited_more_rarely(capsys):
    def pooled(x):
        print("forward")
        return x.view(-1, 1, 8).mean(1).tanh()

    audited = []
    with tb.Trainer(Gated(pooled), "cross_entropy", tb.SGD(0.1), cpus(2)) as trainer:
        for step in range(1, 65):
            trainer.train_batch(X, Y)
            trainer.step()
            audited += [step] if capsys.readouterr().out.count("forward") > 2 else []
    assert audited == [1, 2, 64]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_term_that_no_audit_has_seen_takes_the_pass_back(accumulate):
    def function(model, h, y):
        loss = functional.cross_entropy(model.norm(h), y)
        outliers = h[h.norm(dim=1) > 10]
        return loss + outliers.abs().mean() / 10 if len(outliers) else loss

    def trained(devices):
        torch.manual_seed(0)
        model = Own(function)
        model.norm, batches = nn.BatchNorm1d(4), [batch(seed=seed) for seed in range(6)]
        batches[5][0][0] *= 30
        with tb.Trainer(model, None, tb.SGD(0.1), cpus(devices)) as trainer:
            trainer.fit(with_labels(*batches), accumulate=accumulate, progress=False)
        return flat(model)

    torch.testing.assert_close(trained(2), trained(1), rtol=1e-4, atol=1e-5)


def test_padding_that_first_turns_uneven_is_audited_under_a_stock_loss_too():
    class Trimming(nn.Linear):
        def forward(self, x, lengths):
            return super().forward(x[:, : lengths.max()]).mean(1)

    x, lengths = batch(width=24)[0].view(16, 3, 8), torch.full((16,), 3)
    batches = [((x, lengths), Y)] * 2 + [((x, lengths - torch.arange(16) // 8), Y)]
    assert_runs_whole("mixes rows", lambda: (Trimming(8, 4), nn.CrossEntropyLoss()), batches)


def test_rounding_that_flips_a_relu_in_two_audits_does_not_end_the_split(monkeypatch):
    check, checks = Comparison.check_gradients, itertools.count()

    def flipping(comparison, joins):
        if comparison.sample.rows < len(X) and next(checks) in (0, 2):
            raise GradientsDifferError("a flip")
        check(comparison, joins)

    monkeypatch.setattr(Comparison, "check_gradients", flipping)
    assert_exact(lambda: (nn.Linear(8, 4), nn.CrossEntropyLoss()), [(X, Y)] * 3)
    assert next(checks) == 4
