"""A count that is kept from being small is still a count, and a constant is still a constant."""

import random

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
from oracle import assert_exact, batch, compare, cpus

may_run_whole = pytest.mark.filterwarnings("ignore::trainbridge.SplitWarning")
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
        ("high", 32, (20, 32, 9, 1, 2, 3), 2),
        ("fraction", 32, (32, 1, 1, 1, 3, 1), 1),
        ("small fraction", 64, (64, 1, 9), 1),
        ("tiny fraction", 64, (64, 0, 1), 2),
        ("no loss", 4, (4, 2, 1, 2, 3, 4), 1),
        ("fraction with no loss", 32, (4, 4, 3, 1, 2, 32), 3),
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


def test_a_recount_that_picks_other_items_than_the_pass_is_not_believed():
    def sum_and_count(h, k):
        kept = model.norm(h)[k]
        kept = kept[kept[:, 0] > 0]
        return kept.square().sum(), sum(kept[:, 0].gt(0).tolist())

    def loss(h, k):
        summed, items = sum_and_count(h, k)
        return summed / max(items, 1)

    torch.manual_seed(0)
    model, batches = Model(loss), with_counts(256, 256, 24, 20, 16, 12)
    model.norm = nn.BatchNorm1d(4, affine=False)
    nn.init.constant_(model.bias, -0.5)  # Fewer are positive without the batch's own mean.
    each = [sum_and_count(nn.Linear.forward(model, x), k) for x, k in batches]
    with tb.Trainer(model, None, tb.SGD(0.0), "cpu:0") as trainer:
        for inputs in batches:
            trainer.train_batch(inputs, None)
        wanted = sum(summed.item() for summed, _ in each) / sum(items for _, items in each)
        assert trainer.step().loss == pytest.approx(wanted, 1e-5)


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
