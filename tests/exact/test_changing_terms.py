"""A loss may have other terms on other batches, and is still weighed in one unit on them all."""

from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import trainbridge as tb
from oracle import assert_exact, batch, compare, cpus

pytestmark = pytest.mark.filterwarnings("ignore::trainbridge.SplitWarning")
ROWS = 12, 10, 8
ZERO = torch.zeros(())


class Model(nn.Linear):
    def __init__(self, loss):
        super().__init__(8, 4)
        self.loss = loss

    def forward(self, x, marks=None):
        x, marks = (x.x, x.marks) if marks is None else (x, marks)
        return self.loss(super().forward(x), marks)


def marked(rows, marks, seed=0):
    return batch(rows, seed)[0], torch.isin(torch.arange(rows), torch.tensor(marks, dtype=int))


def assert_weighed(loss, counts, weights, devices, has_rows=True):
    """The batches have these ``counts`` of marked rows."""
    inputs = [marked(rows, [*range(count)], rows) for rows, count in zip(ROWS, counts, strict=True)]
    data = [(x if has_rows else SimpleNamespace(x=x[0], marks=x[1]), None) for x in inputs]
    model = Model(loss)
    wanted = sum(weight * model(*x) for weight, x in zip(weights, inputs, strict=True))
    stepped = model.weight.detach() - torch.autograd.grad(wanted, model.weight)[0]
    with tb.Trainer(model, None, tb.SGD(1.0), devices) as trainer:
        assert trainer.evaluate(data)["loss"] == pytest.approx(wanted.item(), 1e-5)
        (epoch,) = trainer.fit(data, accumulate=3, progress=False)
    assert epoch["train_loss"] == pytest.approx(wanted.item(), 1e-5)
    torch.testing.assert_close(model.weight.detach().cpu(), stepped, rtol=1e-4, atol=1e-5)


def or_else(nothing, reduction="mean"):
    return lambda h, k: mse_loss(h[k], h[k] * 0, reduction=reduction) if k.any() else nothing(h)


WHERE = pytest.mark.parametrize(
    ("devices", "has_rows"),
    [(cpus(1), True), (cpus(2), True), (cpus(2), False)],
)


@WHERE
@pytest.mark.parametrize(
    ("loss", "counts", "weights"),
    [
        (or_else(lambda h: h.sum() * 0), (3, 0, 5), (3 / 8, 0, 5 / 8)),
        (or_else(lambda h: h[:0].sum()), (0, 3, 5), (0, 3 / 8, 5 / 8)),
        (or_else(lambda h: h.new_zeros(())), (3, 0, 5), (3 / 8, 0, 5 / 8)),
        (or_else(lambda h: h.new_tensor(0.0)), (3, 0, 5), (3 / 8, 0, 5 / 8)),
        (or_else(lambda h: h.norm() * 0), (3, 0, 5), (3 / 8, 0, 5 / 8)),
        (or_else(lambda h: h.mean() * 0), (3, 0, 5), (3 / 8, 0, 5 / 8)),
        (lambda h, k: h[k].square().mean() if k.any() else 0 * h.mean(), (3, 0, 3), (0.5, 0, 0.5)),
        (or_else(lambda _: ZERO), (3, 0, 5), (3 / 8, 0, 5 / 8)),
        (or_else(lambda h: h.new_zeros(()), "sum"), (0, 3, 5), (1, 1, 1)),
    ],
)
def test_a_zero_in_place_of_the_loss_counts_as_padding(loss, counts, weights, devices, has_rows):
    assert_weighed(loss, counts, weights, devices, has_rows)


def masked(h, k):
    return (h.square().sum(1) * k).sum()


@pytest.mark.parametrize("devices", [cpus(1), cpus(2)])
@pytest.mark.parametrize("counts", [(3, 0, 5), (0, 1, 5), (1, 4, 0)])
@pytest.mark.parametrize(
    "loss",
    [
        lambda h, k: masked(h, k) / max(k.sum().item(), 1),
        lambda h, k: masked(h, k) / max(int(k.sum()), 1),
        lambda h, k: masked(h, k) / max(k.sum(), 1),
        lambda h, k: masked(h, k) / max(1.0, k.float().sum()),
        lambda h, k: mse_loss(h[k], h[k] * 0, reduction="sum") / max(len(h[k]), 1),
    ],
)
def test_a_count_of_nothing_that_python_has_raised_to_one_is_nothing(loss, counts, devices):
    assert_weighed(loss, counts, np.divide(counts, sum(counts)), devices)


@pytest.mark.parametrize("devices", [cpus(1), cpus(2)])
@pytest.mark.parametrize(
    "loss",
    [
        lambda h, k: masked(h, k) / (k.sum() or 1),
        lambda h, k: masked(h, k) / (1 if k.sum() == 0 else k.sum()),
        lambda h, k: masked(h, k) / max(k.sum().item(), 1) / 1,
        lambda h, k: masked(h, k) * (1 / max(k.sum().item(), 1)),
        lambda h, k: masked(h, k) / k.sum().clamp(min=1).item(),
        lambda h, k: masked(h, k) / k.count_nonzero().clamp_(min=1).float(),
        lambda h, k: masked(h, k) / torch.maximum(k.sum(), torch.tensor(1)),
        lambda h, k: masked(h, k) / (4 * k.sum().clamp(min=1)),
    ],
)
def test_so_it_is_however_it_was_raised(loss, devices):
    assert_weighed(loss, (0, 1, 5), (0, 1 / 6, 5 / 6), devices)


@pytest.mark.parametrize(
    "loss",
    [
        lambda h, k: masked(h, k) / (4 * k.sum().clamp(min=1)),
        lambda h, k: masked(h, k) / (4 * max(k.sum().item(), 1)),
        lambda h, k: h.square().sum() / (4 * k.sum().clamp(min=1)),
    ],
)
def test_an_empty_shard_that_no_audit_saw_adds_nothing_to_a_scaled_count(loss):
    data = [(marked(8, marks), None) for marks in ([*range(8)], [*range(8)], [0, 1])]
    data = [((x, k * 1.0), None) for (x, k), _ in data]  # Such a mask asks for no audit.
    assert compare(lambda: (Model(loss), None), data).error < 1e-4


def hidden(h, k):
    return masked(h, k) / max(k.nonzero().numel(), 1)


def by_items(h, k):
    """Each row has a mean of its own, over all of its columns or none."""
    each = zip(h, k[:, None].expand_as(h), strict=True)
    return sum((row.square() * own).sum() / max(own.sum().item(), 1) for row, own in each)


@pytest.mark.parametrize("devices", [cpus(1), cpus(2)])
@pytest.mark.parametrize(
    ("loss", "counts", "weights"),
    [
        (lambda h, k: h[k].square().sum() / 1, (3, 0, 5), (1, 1, 1)),
        (lambda h, k: h[k].square().sum() / 1, (0, 3, 5), (1, 1, 1)),
        (lambda h, k: h[k].square().sum() / 4, (5, 1, 3), (1, 1, 1)),
        (lambda h, k: h[k].square().sum() / 4, (1, 0, 5), (1, 1, 1)),
        (lambda h, k: h[k].square().sum() / 4, (0, 1, 5), (1, 1, 1)),
        (hidden, (5, 0, 1), (5 / 6, 0, 1 / 6)),
        (lambda h, k: masked(h, k) / (k.sum() if k.any() else 1), (3, 0, 5), (3 / 8, 0, 5 / 8)),
        (
            lambda h, k: masked(h, k) / (4 * max(k.sum().item(), 1)),
            (8, 1, 3),
            (8 / 12, 1 / 12, 0.25),
        ),
        (lambda h, k: h[k].square().sum() / 1 / len(h), (0, 3, 5), np.divide(ROWS, 30)),
        (lambda h, k: by_items(h, k) / len(h), (9, 0, 5), np.divide(ROWS, 30)),
        (by_items, (9, 0, 5), (1, 1, 1)),
    ],
)
def test_a_batch_with_few_items_confuses_no_constant_with_a_count(loss, counts, weights, devices):
    assert_weighed(loss, counts, weights, devices)


@pytest.mark.filterwarnings("error::trainbridge.SplitWarning")
@pytest.mark.parametrize("loss", [lambda h, k: h[k].square().sum() / 4, by_items])
def test_a_sum_stays_a_split_sum_though_five_rows_have_hardly_any_of_it(loss):
    model = Model(loss)
    data = [(marked(16, marks), None) for marks in ([], [1, 2, 9], [*range(16)], [3, 12])]
    with tb.Trainer(model, None, tb.SGD(1.0), cpus(2)) as trainer:
        found = trainer.evaluate(data)["loss"]
    assert found == pytest.approx(sum(model(*x) for x, _ in data).item(), 1e-5)


@pytest.mark.parametrize("devices", [cpus(1), cpus(4)])
@pytest.mark.parametrize(
    ("loss", "counts"),
    [
        (hidden, (4, 4, 1, 2)),
        (hidden, (1, 2, 0, 1)),
        (hidden, (0, 1, 3, 2)),
        (lambda h, k: h[k].square().sum() / 1, (1, 2, 4, 1)),
        (lambda h, k: masked(h, k) / (4 * max(k.sum().item(), 1)), (1, 3, 1, 4)),
        (lambda h, k: (h.square().sum(1) * k).mean() / (k.float().mean() + 1e-8), (2, 2, 1, 4)),
        (by_items, (1, 4, 1, 2)),
    ],
)
def test_batches_of_hardly_any_items_add_up_to_one_large_batch(loss, counts, devices):
    model = Model(loss)
    each = [marked(4, [0, 2, 1, 3][:count], seed) for seed, count in enumerate(counts)]
    with tb.Trainer(model, None, tb.SGD(1.0), devices) as trainer:
        found = trainer.evaluate([(x, None) for x in each])["loss"]
    assert found == pytest.approx(model(*map(torch.cat, zip(*each, strict=True))).item(), 1e-5)


def test_a_count_that_an_edit_has_made_a_constant_counts_no_more():
    model, data = Model(lambda h, k: masked(h, k) / (model.fixed or len(h))), padded_data(8)
    with tb.Trainer(model, None, tb.SGD(1.0), cpus(2)) as trainer:
        for model.fixed in (0, 5):
            assert trainer.evaluate(data)["loss"] == pytest.approx(model(*data[0][0]).item(), 1e-5)


@pytest.mark.parametrize("devices", [cpus(1), cpus(2)])
def test_a_fit_may_begin_with_a_batch_that_has_no_items(devices):
    model = Model(lambda h, k: masked(h, k) / max(k.sum().item(), 1))
    data = padded_data(0, 3)
    _, stepped = by_rows(model, data[1:])
    with tb.Trainer(model, None, tb.SGD(1.0), devices) as trainer:
        trainer.fit(data, progress=False)
    torch.testing.assert_close(model.weight.detach(), stepped)


@pytest.mark.parametrize("devices", [cpus(1), cpus(2)])
def test_a_smoothed_mean_that_only_one_shard_has_is_no_sum(devices):
    assert_weighed(
        lambda h, k: masked(h, k) / (k.sum() + 1), (2, 3, 2), np.divide(ROWS, 30), devices
    )


@pytest.mark.parametrize("devices", [cpus(1), cpus(2)])
def test_one_item_with_no_loss_is_still_one(devices):
    def loss(h, k):
        return masked(h, k > 1) / max((k > 0).sum().item(), 1)

    model, x = Model(loss), batch(8)[0]
    marks = torch.tensor([[2, 0, 0, 2, 0, 2, 0, 0], [0, 0, 0, 0, 0, 1, 0, 0]])
    with tb.Trainer(model, None, tb.SGD(1.0), devices) as trainer:
        found = trainer.evaluate([((x, k), None) for k in marks])["loss"]
    assert found == pytest.approx(model(x, marks[0]).item() * 3 / 4, 1e-5)


@pytest.mark.parametrize("devices", [cpus(1), cpus(2)])
def test_a_first_step_of_plain_zeros_leaves_the_later_ones_their_counts(devices):
    model, data = Model(or_else(lambda h: h.mean() * 0)), padded_data(0, 0, 2, 6)
    wanted = (2 * model(*data[2][0]) + 6 * model(*data[3][0])) / 8
    stepped = model.weight.detach() - torch.autograd.grad(wanted, model.weight)[0]
    with tb.Trainer(model, None, tb.SGD(1.0), devices) as trainer:
        (epoch,) = trainer.fit(data, accumulate=2, progress=False)
    assert epoch["train_loss"] == pytest.approx(wanted.item(), 1e-5)
    torch.testing.assert_close(model.weight.detach(), stepped, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
def test_so_it_does_where_a_card_decides_the_step(gpus):
    assert_weighed(or_else(lambda h: h.sum() * 0), (0, 3, 5), (0, 3 / 8, 5 / 8), gpus(1))
    assert_weighed(or_else(lambda h: h.new_zeros(()), "sum"), (0, 3, 5), (1, 1, 1), gpus(1))


def optional(h, k):
    return h.square().mean() + (h[k].abs().mean() if k.any() else 0)


def two_tasks(h, k):
    return mse_loss(h, h * 0) if k.any() else cross_entropy(h, k.long())


@WHERE
@pytest.mark.parametrize(
    ("loss", "counts"), [(optional, (3, 0, 5)), (optional, (0, 3, 5)), (two_tasks, (0, 3, 5))]
)
def test_batches_whose_means_differ_count_by_rows(loss, counts, devices, has_rows):
    weights = np.array(ROWS if has_rows else (1, 1, 1))
    assert_weighed(loss, counts, weights / weights.sum(), devices, has_rows)


def padded(h, k):
    """A mean over the marked rows, and a second term if the rows are long."""
    return h[k].square().mean() + (h.abs().mean() if h.ndim > 2 else 0)


def padded_data(*counts):
    """A batch with seven marks has long rows."""
    each = (marked(8, [*range(count)], seed) for seed, count in enumerate(counts))
    return [((x[:, None] if marks.sum() == 7 else x, marks), None) for x, marks in each]


def by_rows(model, data):
    """Return the plain loop's loss over batches of one size, and its weights after one step."""
    loss = sum(model(*x) for x, _ in data) / len(data)
    return loss.item(), model.weight.detach() - torch.autograd.grad(loss, model.weight)[0]


@pytest.mark.parametrize("devices", [cpus(1), cpus(2)])
@pytest.mark.parametrize("counts", [(3, 7, 2), (3, 3, 7), (7, 2, 3)])
def test_batches_of_one_padding_before_the_first_other_one_count_by_rows_too(counts, devices):
    model, data = Model(padded), padded_data(*counts)
    loss, stepped = by_rows(model, data)
    with tb.Trainer(model, None, tb.SGD(1.0), devices) as trainer:
        (epoch,) = trainer.fit(data, accumulate=3, progress=False)
    assert epoch["train_loss"] == pytest.approx(loss, 1e-5)
    torch.testing.assert_close(model.weight.detach(), stepped, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
def test_counts_that_stay_on_a_card_are_checked_too(gpus):
    def loss(h, k):
        return cross_entropy(h, k.long() * 100 - 100) + (h.abs().mean() if len(h) < 8 else 0)

    last = (marked(6, [0]), None)
    with tb.Trainer(model := Model(loss), None, tb.SGD(0.0), gpus(1)) as trainer:
        data = [*padded_data(8, 8), last]
        each = [model(*(x.to(model.weight.device) for x in xs)).item() for xs, _ in data]
        (epoch,) = trainer.fit(data, accumulate=3, progress=False)
    assert epoch["train_loss"] == pytest.approx(np.average(each, weights=(8, 8, 6)), 1e-5)
    with (
        tb.Trainer(Model(loss), None, tb.SGD(0.0), gpus(1)) as trainer,
        pytest.raises(tb.TrainBridgeError, match="made unequal"),
    ):
        trainer.fit([*padded_data(8, 3), last], accumulate=3, progress=False)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 2])
def test_so_are_those_of_a_replayed_graph(gpus, count):
    def loss(h, k):
        return cross_entropy(h, k.long() * 100 - 100) + (h.abs().mean() if len(h) < 4 else 0)

    def fit(graphs, *counts):
        torch.manual_seed(0)
        data = [*padded_data(*[8] * 12, *counts), (marked(3, [0, 1, 2]), None)]
        with tb.Trainer(model := Model(loss), None, tb.SGD(0.1), gpus(count), graphs=graphs) as t:
            t.fit(data, accumulate=3, progress=False)
        return model.weight.detach()

    torch.testing.assert_close(fit(True, 8, 8), fit(False, 8, 8))
    with pytest.raises(tb.TrainBridgeError, match="made unequal"):
        fit(True, 5, 8)


@pytest.mark.parametrize("devices", [cpus(1), cpus(2)])
def test_a_step_that_has_pooled_unequal_counts_is_refused_and_exact_when_made_again(devices):
    model, data = Model(padded), padded_data(2, 5, 7)
    loss, stepped = by_rows(model, data)
    with tb.Trainer(model, None, tb.SGD(1.0), devices) as trainer:
        for order in permutations(data):
            assert trainer.evaluate([*order])["loss"] == pytest.approx(loss, 1e-5)
        with pytest.raises(tb.TrainBridgeError, match=r"made unequal.*\(loss \* n, n\)"):
            trainer.fit(data, accumulate=3, progress=False)
        trainer.fit(data, accumulate=3, progress=False)
    torch.testing.assert_close(model.weight.detach(), stepped, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("devices", [cpus(1), cpus(2)])
def test_an_epochs_loss_goes_by_rows_if_its_steps_differ(devices):
    model, data = Model(padded), padded_data(2, 5, 7, 1)
    wanted, _ = by_rows(model, data)
    with tb.Trainer(model, None, tb.SGD(0.0), devices) as trainer:
        (epoch,) = trainer.fit(data, progress=False)
    assert epoch["train_loss"] == pytest.approx(wanted, 1e-5)


def test_a_sum_that_gains_a_mean_is_refused_where_a_step_has_several_batches():
    def fit(accumulate):
        model = Model(lambda h, k: h.square().sum() + (h[k].mean() if k.any() else 0))
        with tb.Trainer(model, None, tb.SGD(0.0), "cpu:0") as trainer:
            (epoch,) = trainer.fit(data, accumulate=accumulate, progress=False)
        return epoch["train_loss"] / np.mean([model(*x).item() for x, _ in data])

    data = padded_data(0, 0, 3, 0)
    assert fit(1) == pytest.approx(1)
    with pytest.raises(tb.TrainBridgeError, match="was a sum"):
        fit(2)


def test_a_resumed_run_weighs_its_batches_as_it_did(tmp_path):
    def fit(**more):
        torch.manual_seed(0)
        with tb.Trainer(model := Model(padded), None, tb.SGD(0.1), "cpu:0") as trainer:
            trainer.fit(data, accumulate=2, progress=False, **more)
        return model.weight.detach()

    data = padded_data(2, 7, 1, 5, 4, 2)
    fit(max_steps=1, checkpoint_dir=tmp_path)
    torch.testing.assert_close(fit(epochs=1, checkpoint_dir=tmp_path), fit())


@pytest.mark.parametrize("devices", [cpus(1), cpus(2)])
def test_sums_over_one_count_are_one_mean(devices):
    def by_steps(h, k):
        return sum((h[:, step].square() * k).sum() for step in range(4)) / k.sum()

    assert_weighed(by_steps, (9, 2, 5), np.array([9, 2, 5]) / 16, devices)


@pytest.mark.parametrize("loss", [or_else(lambda h: h.sum() * 0), lambda h, k: h[k].norm()])
def test_what_only_one_shard_had_in_the_audit_is_not_taken_for_a_sum(loss):
    data = [(marked(8, marks), None) for marks in ([0], [0], [0, 7])]
    assert compare(lambda: (Model(loss), None), data).error < 1e-4


def test_nor_is_an_output_that_only_one_shard_had():
    def make():
        model = Model(lambda h, k: (h * k[:, None]).square().amax(0))
        return model, lambda peaks, _: peaks.square().sum()

    data = [(marked(8, marks), None) for marks in ([0], [0], [0, 7])]
    assert compare(make, data).error < 1e-4


def test_a_sum_that_only_one_shard_has_is_still_split():
    data = [(marked(8, marks), None) for marks in ([0], [0], [0, 7])]
    assert_exact(lambda: (Model(lambda h, k: h[k].square().sum()), None), data)
