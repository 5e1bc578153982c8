"""A loss function sees the whole batch, and optimizers do what they do in a plain loop."""

from time import perf_counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import trainbridge as tb
from oracle import assert_exact, assert_runs_whole, batch, cpus, flat
from reference import train

X, Y = batch()


def contrastive(p, _):
    similar = functional.normalize(p[:, :2]) @ functional.normalize(p[:, 2:]).T * 10
    return functional.cross_entropy(similar, torch.arange(len(p)))


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes = nn.Parameter(torch.randn(4, 4))

    def forward(self, p, y):
        return functional.cross_entropy(p @ self.classes, y)


def adversarial():
    critic = nn.Sequential(
        nn.utils.spectral_norm(nn.Linear(4, 8)), nn.BatchNorm1d(8), nn.Linear(8, 1)
    )
    return lambda fake, _: functional.softplus(-critic(fake)).mean()


LOSSES = {
    "contrastive": lambda: contrastive,
    "a root": lambda: lambda p, y: functional.mse_loss(p, functional.one_hot(y, 4) * 1.0).sqrt(),
    "class weights": lambda: (
        lambda p, y: functional.cross_entropy(p, y, torch.tensor([1.0, 1, 1, 10]))
    ),
    "a sum": lambda: lambda p, y: functional.cross_entropy(p, y, reduction="sum"),
    "parameters of its own": Head,
    "a discriminator": adversarial,
}


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_sees_the_whole_batch(name, devices):
    assert_exact(lambda: (nn.Linear(8, 4), LOSSES[name]()), devices=devices)


def test_padding_that_first_comes_in_a_later_batch():
    padded = Y.clone()
    padded[:6] = -100
    assert_exact(lambda: (nn.Linear(8, 4), functional.cross_entropy), [(X, Y), (X, padded)])


def rows_seen(loss, wrap=lambda function: function):
    seen = []
    with tb.Trainer(
        nn.Linear(8, 4), wrap(lambda p, y: seen.append(len(p)) or loss(p, y)), None, cpus(2)
    ) as trainer:
        trainer.fit([(X, Y)] * 2, progress=False)
    return seen


def test_only_what_is_known_to_split_stays_on_the_shards():
    def summed(p, y):
        return functional.cross_entropy(p, y, reduction="sum"), len(y)

    assert rows_seen(functional.cross_entropy) == [16, 16]
    assert rows_seen(summed) == [8] * 4
    assert rows_seen(functional.cross_entropy, tb.RowWise) == [8] * 4


@pytest.mark.parametrize("row_wise", [False, True])
@pytest.mark.parametrize("reducer", ["auto", "copy"])
def test_a_term_in_the_weights_counts_once(row_wise, reducer):
    def make():
        model = nn.Linear(8, 4)

        def loss(p, y):
            value = functional.cross_entropy(p, y) + model.weight.square().sum()
            return value if row_wise else (value, 1)

        return model, tb.RowWise(loss) if row_wise else loss

    assert_exact(make, devices=3, reducer=reducer)


def test_several_batches_weigh_their_whole_losses_by_rows():
    model = nn.Linear(8, 4)
    expected = (5 * contrastive(model(X[:5]), None) + 11 * contrastive(model(X[5:]), None)) / 16
    (gradient,) = torch.autograd.grad(expected, model.weight)
    wanted = model.weight.detach() - gradient
    with tb.Trainer(model, contrastive, tb.SGD(1.0), cpus(2)) as trainer:
        trainer.train_batch(X[:5], None)
        assert train(trainer, X[5:], None).loss == pytest.approx(expected.item())
    torch.testing.assert_close(model.weight.detach(), wanted)


def test_a_metric_sees_the_whole_batch_too():
    model = nn.Linear(8, 4)
    with tb.Trainer(
        model, "cross_entropy", None, cpus(3), {"top": lambda p, _: p.max()}
    ) as trainer:
        expected = model(X).max().item()
        assert trainer.evaluate([(X, Y)])["top"] == pytest.approx(expected)
        assert train(trainer, X, Y).metrics["top"] == pytest.approx(expected)


def test_a_term_left_on_the_model_keeps_the_pass_whole():
    class Model(nn.Linear):
        def forward(self, x):
            self.penalty = (y := super().forward(x)).square().mean()
            return y

    def make():
        model = Model(8, 4)
        return model, lambda p, y: functional.cross_entropy(p, y) + model.penalty

    assert_exact(make, devices=1)
    assert_runs_whole("that forward left behind", make)


@pytest.mark.filterwarnings("ignore::trainbridge.SplitWarning")  # The rows share their count.
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("count", [len, lambda marks: marks.sum().clamp(min=1), lambda _: 2])
def test_rows_that_the_model_divides_and_the_loss_adds_up_keep_their_divisor(count, devices):
    class Dividing(nn.Linear):
        def forward(self, x, marks):
            return super().forward(x).square().sum(1) * marks / count(marks)

    marks = (torch.arange(16) + 5) % 16 < 7  # The first shard has all of its batch's.
    model, data = Dividing(8, 4), [((X[a:b], marks[a:b]), None) for a, b in [(0, 11), (11, 16)]]
    wanted = model(X, marks).sum().item() / 8
    with tb.Trainer(model, lambda p, _: p.sum() / 8, None, cpus(devices)) as trainer:
        assert trainer.evaluate(data)["loss"] == pytest.approx(wanted)
        (epoch,) = trainer.fit(data, accumulate=2, progress=False)
    assert epoch["train_loss"] == pytest.approx(wanted)


def test_so_does_a_mean_over_the_rows_that_the_loss_adds_up():
    class Averaging(nn.Linear):
        def forward(self, x):
            return super().forward(x).square().mean(0)

    with tb.Trainer(model := Averaging(8, 4), lambda p, _: p.sum(), None, cpus(2)) as trainer:
        found = trainer.evaluate([(X[:11], None), (X[11:], None)])["loss"]
    assert found == pytest.approx(model(X).sum().item())


class Leaving(nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
        self.spread, self.size, self.notes, self.calls = 1.0, 1.0, {"peak": 1.0}, 0

    def forward(self, x):
        y = super().forward(x)
        self.spread, self.size = y.detach().std(), x.abs().max().item()
        self.notes["peak"], self.calls = y.detach().max(), self.calls + 1
        return y

    def scale(self):
        return self.deviation + 1

    @property
    def deviation(self):
        return self.spread


def caught_by_a_hook(model, keep=torch.Tensor.detach):
    caught = {"spread": 1.0}
    model.register_forward_hook(lambda _, __, y: caught.update(spread=keep(y.std())))
    return lambda: caught["spread"]


def scaled_by(reader, wrap=lambda loss: loss):
    def make():
        read = reader(model := Leaving())
        return model, wrap(lambda p, y: functional.cross_entropy(p * read(), y))

    return make


LEFT_BEHIND = {
    "a tensor": lambda model: lambda: model.spread,
    "a number": lambda model: lambda: model.size,
    "in a dict": lambda model: lambda: sum(model.notes.values()),
    "through a method": lambda model: lambda: model.scale(),
    "through an alias": lambda model: lambda *, notes=model.notes: notes["peak"],
    "through a hook": caught_by_a_hook,
    "by getattr": lambda model: lambda: getattr(model, "SPREAD".lower()),
    "a number through a hook": lambda model: caught_by_a_hook(model, torch.Tensor.item),
}


@pytest.mark.parametrize("name", LEFT_BEHIND)
def test_a_detached_value_that_forward_leaves_for_the_loss_keeps_the_pass_whole(name):
    assert_exact(scaled_by(LEFT_BEHIND[name]), devices=1)
    assert_runs_whole("that forward left behind", scaled_by(LEFT_BEHIND[name]))
    assert_runs_whole("that forward left behind", scaled_by(LEFT_BEHIND[name], tb.RowWise))


def beside_a_hook(model):
    caught_by_a_hook(model)
    return lambda: model.weight.norm() / model.calls / model.weight.size(0)


@pytest.mark.parametrize(
    "reader",
    [beside_a_hook, lambda _: lambda: X.numpy().size / 100],
    ids=["weights", "a like name"],
)
def test_a_summary_that_the_loss_does_not_read_is_the_whole_batchs_too(reader):
    assert_runs_whole("forward writes spread from its rows", scaled_by(reader))


@pytest.mark.parametrize("summary", [lambda x: x.mean().item(), lambda x: int((x > 0).sum())])
def test_a_summary_that_is_a_plain_number_is_the_whole_batchs(summary):
    class Keeping(nn.Linear):
        def forward(self, x):
            self.last = summary(x)
            return super().forward(x)

    with tb.Trainer(model := Keeping(8, 4), "cross_entropy", None, cpus(2)) as trainer:
        with pytest.warns(tb.SplitWarning, match="writes last from its rows"):
            trainer.predict(X)
        assert model.last == summary(X)
        trainer.predict(many := X.repeat(200, 1))
        assert model.last == summary(many[-1600:])  # It is still run in pieces.


@pytest.mark.parametrize("blank", [0, 0.5])
def test_rows_over_a_count_of_items_that_one_row_has_at_first_run_whole(blank):
    class Rare(nn.Linear):
        def forward(self, x, mask):
            return (super().forward(x) * mask).sum(1) * (1 / mask.sum().clamp(min=1)) + blank

    masks = torch.zeros(3, 16, 4)
    masks[:, 0, :3], masks[2, 12] = 1, 1
    batches = [((X, mask), X[:, 0]) for mask in masks]
    assert_runs_whole("mixes rows", lambda: (Rare(8, 4), nn.MSELoss()), batches)


def test_times_and_sizes_that_a_hook_logs_are_no_alarm():
    def make():
        model, log = nn.Linear(8, 4), []
        model.register_forward_hook(lambda _, __, y: log.extend([perf_counter(), y.numel() / 8]))
        return model, functional.cross_entropy

    assert_exact(make)


def test_rows_and_sizes_that_forward_leaves_are_no_alarm():
    class Keeping(nn.Linear):
        def forward(self, x):
            self.last, self.rows, self.norm = x, len(x), self.weight.norm().item()
            return super().forward(x)

    assert_exact(lambda: (Keeping(8, 4), functional.cross_entropy))


def test_a_value_that_numpy_cannot_hold_does_not_stop_the_audit():
    def make():
        model, kept = nn.Linear(8, 4), {}
        model.register_forward_hook(lambda _, __, y: kept.update(y=y.to("meta")) or y - y.mean(0))
        return model, nn.CrossEntropyLoss()

    assert_runs_whole("mixes rows", make)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_weight_that_is_only_added_to_the_loss_spoils_no_later_step(devices):
    def trained(factor):
        torch.manual_seed(0)
        model = nn.Linear(8, 4)
        model.term = nn.Parameter(torch.zeros(1))

        def loss(p, y):
            term = model.term.squeeze()  # Its gradient is a view of what backward starts from.
            summed = functional.cross_entropy(p, y, reduction="sum")
            return summed + (term if factor is None else term * factor), len(y)

        with tb.Trainer(model, loss, tb.SGD(0.1, momentum=0.9), cpus(devices)) as trainer:
            for _ in range(3):
                train(trainer, X, Y)
        return flat(model)

    torch.testing.assert_close(trained(None), trained(1))


def test_a_losss_parameters_are_in_its_checkpoints_and_not_in_the_models_state(tmp_path):
    first, second = Head(), Head()
    with tb.Trainer(nn.Linear(8, 4), first, None, cpus(2)) as trainer:
        train(trainer, X, Y)
        trainer.save(tmp_path / "state")
        train(trainer, X, Y)
        assert list(trainer.state_dict()) == ["weight", "bias"]
    with tb.Trainer(nn.Linear(8, 4), second, None, cpus(2)) as trainer:
        trainer.load(tmp_path / "state")
        train(trainer, X, Y)
    assert torch.equal(first.classes, second.classes)


def test_a_teacher_that_a_loss_keeps_in_eval_mode_is_not_trained():
    loss = Head()
    loss.teacher = nn.Linear(4, 4).eval()
    loss.register_forward_pre_hook(lambda _, given: (given[0] - loss.teacher(given[0]), given[1]))
    before = flat(loss.teacher), loss.classes.detach().clone()
    with tb.Trainer(nn.Linear(8, 4), loss, tb.SGD(0.1), cpus(2)) as trainer:
        train(trainer, X, Y)
    assert torch.equal(flat(loss.teacher), before[0])
    assert not torch.equal(loss.classes, before[1])


@pytest.mark.parametrize("devices", [1, 2])
def test_a_loss_with_its_accuracy_is_not_taken_for_a_sum_and_a_weight(devices):
    def loss(p, y):
        return functional.cross_entropy(p, y), (p.argmax(1) == y).float().mean()

    with (
        tb.Trainer(nn.Linear(8, 4), loss, None, cpus(devices)) as trainer,
        pytest.raises(tb.TrainBridgeError, match="the first is a mean"),
    ):
        trainer.train_batch(X, Y)


def test_labels_keep_their_precision():
    seen = []
    with tb.Trainer(nn.Linear(8, 1).bfloat16(), lambda p, y: seen.append(y) or p.mean()) as trainer:
        trainer.train_batch(X[:1], np.array([1e9 + 0.5]))
    assert seen[0].item() == 1e9 + 0.5
    model = nn.Linear(8, 1, bias=False).bfloat16()
    nn.init.zeros_(model.weight)
    with tb.Trainer(model, nn.L1Loss()) as trainer:
        assert trainer.evaluate([(X[:1], [257.0])])["loss"] == 257


@pytest.mark.parametrize(
    "loss", [functional.mse_loss, lambda p, y: functional.binary_cross_entropy(p.sigmoid(), y)]
)
def test_numpys_doubles_still_serve_a_function_that_cannot_mix_types(loss):
    model, y = nn.Linear(8, 1), np.full((16, 1), 0.3)
    expected = loss(model(X), torch.tensor(y).float()).item()
    with tb.Trainer(model, loss, None, cpus(2)) as trainer:
        assert train(trainer, X, y).loss == pytest.approx(expected)


def test_momentum_moves_bf16_weights():
    model = nn.Linear(64, 32).bfloat16()
    before = model.weight.detach().clone()
    with tb.Trainer(model, "l2", tb.SGD(0.5, 0.9), cpus(1)) as trainer:
        trainer.fit([(torch.randn(16, 64), torch.randn(16, 32))] * 5, progress=False)
    assert (model.weight != before).float().mean() > 0.9


def test_clip_norm_counts_only_what_the_optimizer_trains():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4))
    before = flat(model[0]), flat(model[1])
    sgd = torch.optim.SGD(model[1].parameters(), 1.0)
    with tb.Trainer(model, "cross_entropy", sgd, cpus(2), clip_norm=0.01) as trainer:
        train(trainer, X, Y)
    assert torch.equal(flat(model[0]), before[0])
    assert (flat(model[1]) - before[1]).norm().item() == pytest.approx(0.01, 1e-3)


def test_an_optimizer_over_another_models_weights_is_refused():
    stale = torch.optim.SGD(nn.Linear(8, 4).parameters(), 0.1)
    with pytest.raises(tb.TrainBridgeError, match="none of this model's parameters"):
        tb.Trainer(nn.Linear(8, 4), "cross_entropy", lambda _: stale, cpus(2))


def test_a_step_of_nothing_but_padding_is_skipped_and_moves_nothing():
    padding = torch.full((16,), -100)
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4))
    with tb.Trainer(model, nn.CrossEntropyLoss(), tb.AdamW(0.01), cpus(2)) as trainer:
        with pytest.raises(tb.GradientError, match="padding"):
            train(trainer, X, padding)
        trainer.fit([(X, padding), (X, Y)], progress=False)
        before = flat(model)
        assert train(trainer, X, padding).skipped
        assert torch.equal(flat(model), before)
        assert (trainer.steps, trainer.skipped_steps) == (1, 2)


class Remembering:
    """It returns a sum and a count, as a loss that is to run on each shard does."""

    def __init__(self, adjust):
        self.adjust, self.calls, self.centre = adjust, 0, 0.0

    def __call__(self, scores, labels):
        self.calls += 1
        summed = functional.cross_entropy(self.adjust(self, scores), labels, reduction="sum")
        self.centre = scores.detach().mean(0)
        return summed, len(labels)


@pytest.mark.parametrize(
    "adjust",
    [lambda m, x: x / m.calls, lambda m, x: x / (1 + (m.calls > 2)), lambda m, x: x - m.centre],
)
def test_a_loss_that_keeps_a_state_runs_once_for_each_batch(adjust):
    assert_exact(lambda: (nn.Linear(8, 4), Remembering(adjust)))
