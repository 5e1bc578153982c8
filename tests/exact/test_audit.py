"""What the audit lets be split, what it keeps whole, and that it leaves no trace."""

import itertools
import queue
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import trainbridge as tb
from commands import run
from oracle import assert_exact, assert_runs_whole, batch, cpus, flat
from reference import train
from trainbridge.audit.comparison import Comparison, GradientsDifferError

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


def test_padding_that_first_turns_uneven_is_audited_under_a_stock_loss_too():
    class Trimming(nn.Linear):
        def forward(self, x, lengths):
            return super().forward(x[:, : lengths.max()]).mean(1)

    x, lengths = batch(width=24)[0].view(16, 3, 8), torch.full((16,), 3)
    batches = [((x, lengths), Y)] * 2 + [((x, lengths - torch.arange(16) // 8), Y)]
    assert_runs_whole("mixes rows", lambda: (Trimming(8, 4), nn.CrossEntropyLoss()), batches)


class Counts:
    calls = 0


@pytest.mark.parametrize("devices", [1, 2])
def test_an_audit_leaves_no_trace_in_what_the_loss_keeps(devices):
    confusion, history, Counts.calls = np.zeros((4, 4), int), [0.0] * 20_000, 0

    def loss(p, y):
        np.add.at(confusion, (y, p.argmax(1)), 1)
        history.append(len(p))
        Counts.calls += 1
        return functional.cross_entropy(p, y)

    with tb.Trainer(nn.Linear(8, 4), loss, None, cpus(devices)) as trainer:
        trainer.fit([(X, Y)] * 3, progress=False)
    assert (confusion.sum(), history[20_000:], Counts.calls) == (48, [16] * 3, 3)


def test_a_loss_that_reads_an_iterator_is_not_audited_and_runs_whole():
    def make():
        steps = itertools.count(1)
        return nn.Linear(8, 4), lambda p, y: functional.cross_entropy(p, y) / next(steps)

    assert_exact(make, devices=1)
    assert_runs_whole("uses an iterator", make)


@pytest.mark.parametrize("view", [torch.Tensor.numpy, np.asarray])
def test_a_write_through_numpy_is_taken_back_and_seen(view):
    def writing(name, value):
        def make():
            model = nn.Linear(8, 4)
            model.register_buffer("kept", torch.zeros(4))

            def write(module, _, output):
                view(getattr(module, name).detach())[:] += value(output.detach())

            model.register_forward_hook(write)
            return model, functional.cross_entropy

        return make

    assert_exact(writing("kept", lambda _: 1), devices=1)
    assert_exact(writing("bias", lambda _: 0.1))
    assert_runs_whole("writes kept", writing("kept", lambda output: output.mean(0).numpy()))


@pytest.mark.parametrize("is_scripted", [False, True])
def test_an_audit_takes_back_what_a_hook_writes_in_backward(is_scripted):
    script = torch.jit.CompilationUnit("def add(x, n: int):\n    return x.add_(n)\n")
    add = script.add if is_scripted else lambda x, n: x.add_(n)

    class Counting(nn.Linear):
        def forward(self, x):
            output = super().forward(x)
            if output.requires_grad:
                output.register_hook(self.count)
            return output

        def count(self, gradient):
            add(self.seen, len(gradient))

    model = Counting(8, 4)
    model.register_buffer("seen", torch.zeros(()), persistent=False)
    with tb.Trainer(model, lambda p, _: p.square().mean(), tb.SGD(0.1), "cpu:0,cpu:1") as trainer:
        train(trainer, X, Y)
    assert model.seen == len(X) // 2  # The first device's rows.


def test_rounding_that_flips_a_relu_in_two_audits_does_not_end_the_split(monkeypatch):
    check, checks = Comparison.check_gradients, itertools.count()

    def flipping(comparison, joins):
        if comparison.sample.rows < len(X) and next(checks) in (0, 2):
            raise GradientsDifferError("a flip")
        check(comparison, joins)

    monkeypatch.setattr(Comparison, "check_gradients", flipping)
    assert_exact(lambda: (nn.Linear(8, 4), nn.CrossEntropyLoss()), [(X, Y)] * 3)
    assert next(checks) == 4


def test_an_audit_leaves_no_trace_in_the_generators():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    def function(_, h, y):
        if len(h) != 8:  # Only audits see such a shard, or the whole.
            h = h + 0 * (random.random() + np.random.rand() + torch.rand(()))
        return functional.cross_entropy(h, y)

    with tb.Trainer(Own(function), None, None, cpus(2)) as trainer:
        before = states()
        train(trainer, (X, Y), None)
        assert states() == before


BESIDE_A_FROZEN_BASE = """
import resource, torch, trainbridge as tb
from torch import nn

def peak_after_a_step(base, width):
    model = nn.Sequential(base.requires_grad_(False), nn.Linear(width, 2))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with tb.Trainer(model, "l2", tb.SGD(0.1), "cpu:0,cpu:1") as trainer:
        trainer.fit([(torch.randn(8, width), torch.randn(8, 2))], progress=False)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024

peak_after_a_step(nn.Linear(512, 512), 512)
print(peak_after_a_step(nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(4))), 4096) / 256)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux counts the peak in KiB")
def test_an_audit_copies_no_frozen_base():
    assert float(run(sys.executable, "-c", BESIDE_A_FROZEN_BASE).stdout) < 0.1


def test_an_audit_keeps_no_gradient_until_the_end_of_backward():
    def watch(module, inputs, output):
        if output.requires_grad and len(output) == 5:
            output.register_hook(lambda _: seen.put([x.grad for x in model[2].parameters()]))

    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
    seen = queue.SimpleQueue()  # An audit puts lists back as they were.
    model[0].register_forward_hook(watch)
    with tb.Trainer(model, "cross_entropy", tb.SGD(0.1), cpus(2)) as trainer:
        train(trainer, X, Y)
    assert seen.get_nowait() == [None, None]


def test_it_follows_a_forward_that_a_decorator_has_turned_into_a_proxy():
    class Proxy:
        """It passes for the function, as those of the wrapt package do."""

        __class__ = property(lambda self: type(self.function))

        def __init__(self, function):
            self.function = function

        def __getattr__(self, name):
            return getattr(self.function, name)

        def __get__(self, model, owner):
            return self.function.__get__(model, owner)

    class Counting(nn.Linear):
        @Proxy
        def forward(self, x):
            calls.append(len(x))
            return nn.Linear.forward(self, x)

    calls = []
    with tb.Trainer(Counting(8, 4), "cross_entropy", None, cpus(2)) as trainer:
        trainer.evaluate([(X, Y)])
    assert calls == [len(X) // 2] * 2
