"""A count that is kept from being small is still a count, and a constant is still a constant."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import trainbridge as tb
from exact.test_few_items import (
    Model,
    assert_one_large_batch,
    focal,
    hinge,
    looped,
    masked,
    picked,
    with_counts,
)
from oracle import assert_exact, assert_runs_whole, batch, compare, cpus

may_run_whole = pytest.mark.filterwarnings("ignore::trainbridge.SplitWarning")


def if_any(h, k):
    return h.sigmoid().sum() + picked(h, k) if k.any() else h.sigmoid().sum()


FLOORED = {
    "read": lambda h, k: masked(h, k) / max(k.sum().item(), 10),
    "compared": lambda h, k: focal(h, k) / max(k.sum(), 3),
    "listed": lambda h, k: focal(h, k) / max(sum(k.tolist()), 5),
    "hidden": lambda h, k: picked(h, k) / max(len(k.nonzero()), 10),
    "high": lambda h, k: masked(h, k) / max(k.sum().item(), 50),
    "fraction": lambda h, k: picked(h, k) / max((0.3 * k).sum().item(), 10),
    "small fraction": lambda h, k: focal(h, k) / max((0.3 * k).sum().item(), 1),
    "tiny fraction": lambda h, k: focal(h, k) / max((k / 32).sum().item(), 1) / 100,
    "no loss": lambda h, k: hinge(h, k) / max(k.sum().item(), 3),
    "fraction with no loss": lambda h, k: hinge(h, k) / max((0.3 * k).sum().item(), 10),
    "hidden beside a background": lambda h, k: focal(h, k) / max(len(k.nonzero()), 10),
    "past any crowd": lambda h, k: focal(h, k) / max(len(k.nonzero()), 1000),
    "a branch": lambda h, k: picked(h, k) / (n if (n := sum(k.tolist())) > 10 else 10),
    "inside the sum": lambda h, k: (h.square().sum(1) * k / max(k.sum().item(), 1000)).sum(),
    "rows": lambda h, k: picked(h, k) / max(len(k), 1),
    "loop beside a background": lambda h, k: (
        (h.sigmoid().sum() + looped(h, k)) / max(len(k.nonzero()), 3)
    ),
    "terms for any items": lambda h, k: if_any(h, k) / max((0.3 * k).sum().item(), 3),
    "those and a branch": lambda h, k: if_any(h, k) / (n if (n := len(k.nonzero())) > 3 else 3),
    "loop": lambda h, k: looped(h, k) / max(sum(k.tolist()), 10),
    "reciprocal": lambda h, k: masked(h, k) * (1 / max(k.sum().item(), 3)),
}


@may_run_whole
@pytest.mark.parametrize(
    ("name", "rows", "counts", "devices"),
    [
        ("read", 16, (2, 3, 1, 16, 12, 2), 1),
        ("read", 16, (2, 3, 1, 16, 12, 2), 2),
        ("read", 32, (32, 28, 30, 4, 0, 2), 2),
        ("compared", 8, (2, 0, 1, 8, 0, 5), 1),
        ("compared", 8, (8, 0, 1, 0, 1, 0), 2),
        ("listed", 8, (1, 8, 0, 2, 2, 0), 2),
        ("hidden", 8, (4, 8, 3, 1, 0, 2), 1),
        ("hidden beside a background", 32, (32, 32, 16, 16, 0, 4), 3),
        ("past any crowd", 512, (400, 500, 300, 20, 512, 10), 1),
        ("past any crowd", 512, (500, 0, 510), 2),
        ("a branch", 8, (4, 8, 3, 1, 0, 2), 1),
        ("a branch", 16, (2, 3, 1, 16, 12, 2), 2),
        ("inside the sum", 512, (400, 500, 300), 1),
        ("rows", 2, (0, 1, 2, 0, 0, 2), 3),
        ("loop beside a background", 16, (4, 8, 4, 0, 1, 4), 2),
        ("loop beside a background", 1, (1, 0, 0, 1, 1, 1), 1),
        ("terms for any items", 16, (4, 8, 3, 2, 0, 8), 2),
        ("those and a branch", 16, (4, 2, 16, 3, 3, 16), 3),
        ("high", 32, (20, 32, 9, 1, 2, 3), 2),
        ("fraction", 32, (32, 1, 1, 1, 3, 1), 1),
        ("small fraction", 64, (64, 1, 9), 1),
        ("tiny fraction", 64, (64, 0, 1), 2),
        ("no loss", 4, (4, 2, 1, 2, 3, 4), 1),
        ("fraction with no loss", 32, (4, 4, 3, 1, 2, 32), 3),
        ("loop", 4, (0, 2, 4, 4, 1, 1), 1),
        ("loop", 16, (16, 8, 2, 2, 16, 0), 1),
        ("loop", 16, (16, 0, 4, 16, 3, 4), 3),
        ("reciprocal", 8, (3, 0, 1, 4, 4, 2), 3),
    ],
)
def test_batches_on_both_sides_of_a_floor_add_up_to_one_large_batch(name, rows, counts, devices):
    assert_one_large_batch(FLOORED[name], with_counts(rows, *counts), cpus(devices))


@pytest.mark.gpu
@may_run_whole
def test_they_do_so_on_cards(gpus):
    assert_one_large_batch(FLOORED["read"], with_counts(16, 2, 3, 1, 16, 12, 2), gpus(2))


@pytest.mark.parametrize("name", ["read", "hidden", "reciprocal"])
def test_a_count_that_passes_its_floor_between_audits_is_not_taken_for_a_constant(name):
    data = [(each, None) for each in with_counts(32, 1, 2, 1, 2, 14, 32, 2)]
    assert compare(lambda: (Model(FLOORED[name]), None), data).error < 1e-4


@pytest.mark.parametrize("devices", [1, 2])
@may_run_whole
def test_one_item_in_each_single_row_is_not_taken_for_the_rows(devices):
    def loss(h, items):
        return h.sigmoid().sum() / max(sum(len(row["names"]) for row in items), 1)

    names = [["cat"], [], ["cat", "dog"]]
    batches = [(batch(1, seed)[0], [{"names": each}]) for seed, each in enumerate(names)]
    model = Model(loss)
    wanted = model(torch.cat([x for x, _ in batches]), [row for _, (row,) in batches]).item()
    with tb.Trainer(model, None, None, cpus(devices)) as trainer:
        found = trainer.evaluate([(each, None) for each in batches])["loss"]
    assert found == pytest.approx(wanted, 1e-5)


@pytest.mark.parametrize(("rows", "devices"), [(1, 1), (2, 2)])
@may_run_whole
def test_nor_is_one_that_every_row_has_had_so_far(rows, devices):
    def loss(h, items):
        return h.sigmoid().sum() / max(sum(row["name"] != "background" for row in items), 1)

    names = [["cat", "dog"]] * 5 + [["background", "cat"], ["dog", "dog"]]
    batches = [
        (batch(rows, at)[0], [{"name": x} for x in two[:rows]]) for at, two in enumerate(names)
    ]
    model = Model(loss)
    wanted = model(torch.cat([x for x, _ in batches]), [x for _, some in batches for x in some])
    with tb.Trainer(model, None, None, cpus(devices)) as trainer:
        found = trainer.evaluate([(each, None) for each in batches])["loss"]
    assert found == pytest.approx(wanted.item(), 1e-5)


def test_the_number_of_rows_stays_split_into_single_rows_though_it_has_a_floor():
    data = [(each, None) for each in with_counts(2, *[2] * 12)]
    assert_exact(lambda: (Model(lambda h, k: masked(h, k) / max(len(h), 1)), None), data)


def test_a_sum_stays_one_beside_other_uses_of_max():
    def loss(h, k):
        padded = nn.functional.pad(h, (max(2, 0), max(k.sum().item(), 3) * 0), value=1.0)
        return padded.square().sum() / max(h.shape[1], 2)

    assert_exact(lambda: (Model(loss), None), [(x, None) for x in with_counts(8, 2, 0, 5)])


def test_a_floor_under_a_root_keeps_the_pass_whole():
    def loss(h, k):
        return masked(h, k) / max(k.sum().item(), 1000) ** 0.5

    data = [(each, None) for each in with_counts(8, 2, 5)]
    assert_runs_whole("looked like a sum", lambda: (Model(loss), None), data)


@pytest.mark.parametrize(("floor", "by_max"), [(1, True), (30, True), (30, False), (150, True)])
def test_a_recount_picks_the_items_that_batch_norm_gave_the_pass(floor, by_max):
    def sum_and_count(h, k):
        kept = model.norm(h)[k]
        kept = kept[kept[:, 0] > 0]
        return kept.square().sum(), sum(kept[:, 0].gt(0).tolist())

    def loss(h, k):
        summed, items = sum_and_count(h, k)
        return summed / (max if by_max else np.maximum)(items, floor)

    torch.manual_seed(0)
    model, batches = Model(loss), with_counts(256, 256, 24, 20, 16, 12)
    model.norm = nn.BatchNorm1d(4, affine=False)
    nn.init.constant_(model.bias, -0.5)  # Fewer are positive without the batch's own mean.
    each = [sum_and_count(nn.Linear.forward(model, x), k) for x, k in batches]
    with tb.Trainer(model, None, tb.SGD(0.0), "cpu:0") as trainer:
        for inputs in batches:
            trainer.train_batch(inputs, None)
        wanted = sum(x.item() for x, _ in each) / max(sum(items for _, items in each), floor)
        assert trainer.step().loss == pytest.approx(wanted, 1e-5)


def picking(is_picked):
    def loss(h, k):
        kept = h[k & is_picked(model, h)]
        return kept.square().sum() / max(len(kept), 40)

    torch.manual_seed(0)
    model = Model(loss)
    model.register_buffer("threshold", torch.tensor(1.0))
    return model


def past_a_falling_threshold(model, h):
    return h[:, 0] > model.threshold.sub_(0.4)


@pytest.mark.parametrize(
    ("is_picked", "first"),
    [
        (lambda _, h: torch.rand(len(h)) < 0.5, 30),
        (lambda _, h: torch.rand(len(h)) < 0.5, 256),
        (lambda _, h: nn.functional.dropout(h[:, 0]) > 0, 30),
        (past_a_falling_threshold, 30),
    ],
)
def test_items_under_a_floor_that_cannot_be_picked_again_are_refused(is_picked, first):
    data = [(each, None) for each in with_counts(256, first, 32, 28)]
    with (
        tb.Trainer(picking(is_picked), None, tb.SGD(0.01), "cpu:0", seed=0) as trainer,
        pytest.raises(tb.TrainBridgeError, match="other items each time"),
    ):
        trainer.fit(data, accumulate=3, progress=False)


def with_tokens(rows, *counts):
    """Even one row of a full batch has many items."""
    draw = torch.Generator().manual_seed(0)
    marks = ((torch.randperm(rows * 24, generator=draw) < n).view(rows, 24) for n in counts)
    return [(torch.randn(rows, 24, 8, generator=draw), each) for each in marks]


def listed(k):
    return sum(k.flatten().tolist())


def drawing(count):
    def loss(h, k):
        kept = h[k := k & (torch.rand(k.shape) < 0.7)]
        return kept.square().sum() / count(k, kept)

    return Model(loss)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(
    "count",
    [
        lambda _, kept: len(kept) if len(kept) > 8 else 8,
        lambda k, _: 4 * np.maximum(k.sum().item(), 8),
        lambda k, _: n if (n := listed(k)) > 8 else 8,
    ],
)
def test_so_are_those_under_a_floor_that_no_audit_has_met(count, rows):
    for seed in range(4):
        data = [(each, None) for each in with_tokens(rows, 24 * rows, 3)]
        with (
            tb.Trainer(drawing(count), None, tb.SGD(0.01), "cpu:0", seed=seed) as trainer,
            pytest.raises(tb.TrainBridgeError, match=r"other items each time.*\(sum, count\)"),
        ):
            trainer.fit(data, accumulate=2, progress=False)


@pytest.mark.parametrize(
    ("count", "rows"),
    [
        (lambda _, kept: len(kept), 1),
        (lambda k, _: k.sum().item(), 1),
        (lambda k, _: listed(k), 1),
        (lambda _, kept: kept.shape.numel() / 4, 1),
        (lambda k, _: float(k.double().mean() * k.numel()), 8),
    ],
)
def test_few_drawn_items_with_no_floor_count_as_they_are(count, rows):
    def noted(k, kept):
        model.sums.append((kept.square().sum().item(), kept.numel() / 4))
        return count(k, kept)

    model = drawing(noted)
    model.sums = []
    with tb.Trainer(model, None, tb.SGD(0.01), "cpu:0", seed=0) as trainer:
        for inputs in with_tokens(rows, 24 * rows, 12, 9):
            trainer.train_batch(inputs, None)
        summed, items = np.sum(model.sums, 0)
        assert trainer.step().loss == pytest.approx(summed / items, 1e-5)


@may_run_whole
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(
    ("count", "few"),
    [(lambda k: k.sum().item() or k.numel(), 0), (lambda k: max(k.sum().item(), 2 * len(k)), 3)],
)
def test_a_stand_in_for_the_count_that_grows_with_the_rows_is_refused(count, few, devices):
    model, data = Model(lambda h, k: picked(h, k) / count(k)), with_tokens(4, 90, few)
    with (
        tb.Trainer(model, None, tb.SGD(0.01), cpus(devices)) as trainer,
        pytest.raises(tb.TrainBridgeError, match="grows with the rows"),
    ):
        trainer.fit([(each, None) for each in data], accumulate=2, progress=False)


def test_a_count_of_one_that_chance_may_have_raised_from_none_is_refused():
    def loss(h, k):
        k = k & (torch.rand(k.shape) < 0.3)
        return (h.sigmoid().sum() + picked(h, k)) / (k.sum() + (k.sum() == 0))

    data = [(each, None) for each in with_tokens(4, 90, 1)]
    with (
        tb.Trainer(Model(loss), None, tb.SGD(0.01), "cpu:0", seed=0) as trainer,
        pytest.raises(tb.TrainBridgeError, match="other items each time"),
    ):
        trainer.fit(data, accumulate=2, progress=False)


@may_run_whole
@pytest.mark.parametrize("devices", [1, 2])
def test_a_floor_is_not_taken_for_the_elements_of_a_tensor_whose_length_was_asked(devices):
    def loss(h, k):
        return h[k].square().sum() / np.maximum(len(h[k]), 8)

    counts = torch.tensor([[20, 12, 9, 8], [2, 0, 0, 0], [9, 9, 9, 9]])  # Two items have 8.
    data = [
        (x, torch.arange(24) < counts[i, :, None])
        for i, (x, _) in enumerate(with_tokens(4, 0, 0, 0))
    ]
    assert_one_large_batch(loss, data, cpus(devices))


def test_dropout_and_a_state_beside_a_count_of_labels_are_no_obstacle():
    def loss(h, k):
        summed = masked(nn.functional.dropout(h), k)
        model.total += summed.item()
        return summed / max(len(h[k]), 10)

    model = Model(loss)
    model.total = 0.0
    with tb.Trainer(model, None, tb.SGD(0.01), "cpu:0") as trainer:
        for inputs in with_counts(16, 2, 9, 4):
            trainer.train_batch(inputs, None)
        assert trainer.step().loss == pytest.approx(model.total / 15, 1e-5)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("divisor", [lambda: max(0, 4.0), lambda: max(len([]), 1)])
def test_a_setting_that_is_zero_is_no_count(divisor, devices):
    def loss(h, k):
        return masked(h, k) + h.abs().sum() / divisor() + 0 * k.sum().item()

    assert_one_large_batch(loss, with_counts(8, 0, 5, 3), cpus(devices))


@may_run_whole
@pytest.mark.parametrize("devices", [1, 2])
def test_a_sum_in_a_fixed_number_of_chunks_is_a_sum(devices):
    def loss(h, k):
        return sum(chunk.square().sum() for chunk in h.chunk(4)) / 4

    assert_one_large_batch(loss, with_counts(8, 1, 1, 1), cpus(devices))


def test_the_size_of_a_chunk_is_no_count_though_rounding_moves_the_sum():
    def loss(h, k):
        chunks = h.split(size := max(len(h) // 4, 1))
        return (torch.cat(chunks) * (1 + 1e-6 * (size % 2))).square().sum()

    assert_one_large_batch(loss, with_counts(4, 0, 0, 0), cpus(2))


@pytest.mark.parametrize("count", [lambda k: len(k[k]), lambda k: k.sum().item() + 1e-6])
def test_a_true_count_that_is_often_at_its_least_stays_split(count):
    choose, draw = random.Random(0), torch.Generator().manual_seed(0)

    def marks():
        return torch.arange(6) < torch.tensor([[choose.choice([2, 2, 3, 4])] for _ in range(2)])

    data = [((torch.randn(2, 6, 8, generator=draw), marks()), None) for _ in range(24)]
    assert_exact(lambda: (Model(lambda h, k: picked(h, k) / count(k)), None), data)


def over_a_padded_count(h, k):
    return 1e-6 * focal(h, k) / ((k.sum() + 1e-6) * 3)


@pytest.mark.parametrize("devices", [2, 3])
def test_the_shards_of_a_batch_with_no_items_add_one_epsilon(devices):
    data = [(each, None) for each in with_counts(6, 3, 4, 0, 2, 0)]
    assert_exact(lambda: (Model(over_a_padded_count), None), data, devices)


@pytest.mark.gpu
def test_and_so_do_cards(gpus):
    model, (some, none) = Model(over_a_padded_count), with_counts(6, 4, 0)
    wanted = model(*none).item()
    with tb.Trainer(model, None, tb.SGD(0.0), gpus(2)) as trainer:
        for each in some, none:
            trainer.train_batch(each, None)
            loss = trainer.step().loss
    assert loss == pytest.approx(wanted, 1e-4)


@pytest.mark.parametrize("rows", [2, 8])
@pytest.mark.parametrize("per_row", [False, True])
def test_a_divisor_that_follows_the_length_stays_split(rows, per_row):
    def loss(h, k):
        return h.square().sum() / (h.shape[1] * (len(h) if per_row else 1))

    draw = torch.Generator().manual_seed(0)
    lengths = 5, 9, 3, 3, 7, 2, 9, 4, 6, 1
    data = [
        ((torch.randn(rows, n, 8, generator=draw) / 4, torch.ones(rows)), None) for n in lengths
    ]
    assert_exact(lambda: (Model(loss), None), data)


def test_a_coefficient_that_is_annealed_stays_split_and_is_searched_once(capsys):
    def make():
        def loss(h, k):
            print(len(h))
            return model.beta * h.square().sum() / 8 + h.abs().sum() / model.scale

        model = Model(loss)
        model.beta, model.scale = 0.1, 40.0
        return model, None

    def anneal(model, step):
        model.beta, model.scale = 0.1 + 0.05 * (step + 1), 40.0 - 3 * step

    assert_exact(make, [(each, None) for each in with_counts(8, 4)] * 10, between=anneal)
    assert capsys.readouterr().out.split().count("130") == 1


def test_one_that_is_drawn_stays_split():
    model = Model(lambda h, k: random.random() * h.square().sum() / 8)
    with tb.Trainer(model, None, tb.SGD(0.01), cpus(2)) as trainer:
        for each in with_counts(8, *[4] * 12):
            trainer.train_batch(each, None)
            assert trainer.step().rows == 8
