"""Ranks divide a loss by the true count of all their items. These run as cases of ``job``."""

import copy
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import trainbridge as tb
from exact.test_changing_terms import Model, marked, masked, optional, or_else
from exact.test_few_items import as_one
from exact.test_floors import listed, with_tokens
from reference import assert_close, train


def whole_batches_whose_losses_are_weighed_in_other_ways_are_refused(_, rank):
    def data(*marks):
        x, marks = marked(6, [*marks], rank)
        return SimpleNamespace(x=x, marks=marks), None

    with tb.Trainer(Model(or_else(lambda h: h.sum() * 0)), None, None, "cpu:0") as trainer:
        own = data(*range(3 * rank))
        wanted = trainer.evaluate([own])["loss"]
        assert train(trainer, *own).loss == pytest.approx(wanted)
    with tb.Trainer(model := Model(optional), None, None, "cpu:0") as trainer:
        each = trainer._core.world.exchange("losses", model(own[0]).item())
        assert trainer.evaluate([own])["loss"] == pytest.approx(np.mean(each))
        with pytest.raises(tb.TrainBridgeError, match="terms are of different kinds"):
            train(trainer, *own)


def a_count_that_may_have_been_raised_is_refused_only_beside_other_batches(_, rank):
    def loss(h, k):
        return h.square().sum() / max(k.sum().item(), 1)

    full, empty = marked(6, [0, 1, 2, 4], rank), marked(6, [], rank)
    with tb.Trainer(torch.nn.Linear(8, 4), loss, None, "cpu:0") as trainer:
        train(trainer, *full)
        assert not train(trainer, *empty).skipped
        trainer.train_batch(*full)
        with pytest.raises(tb.TrainBridgeError, match=r"count it again.*\(sum, count\)"):
            trainer.train_batch(*empty)
    with tb.Trainer(model := Model(lambda h, k: h[k].sum() / len(h)), None, None, "cpu:0") as t:
        data = [empty, marked(6, [3] * rank, rank), empty, full]
        found = t.evaluate([(each, None) for each in data])["loss"]
        each = t._core.world.exchange("losses", [model(*each).item() for each in data])
        assert found == pytest.approx(np.mean(each), 1e-5)


def one_ranks_audit_of_few_items_keeps_the_way_that_both_have_found(_, rank):
    model = Model(lambda h, k: masked(h, k) / max(k.sum().item(), 1))
    with tb.Trainer(model, None, tb.SGD(0.0), "cpu:0") as trainer:
        train(trainer, marked(8, [*range(6)]), None)
        x, marks = marked(8, [*range(6)] if rank else [0, 3], rank)
        sums = trainer._core.world.exchange("sums", (model(x, marks) * marks.sum()).item())
        assert train(trainer, (x, marks), None).loss == pytest.approx(sum(sums) / 8, 1e-5)


def ranks_add_one_epsilon_and_take_no_constant_for_a_floor(_, rank):
    model = Model(lambda h, k: 1e-6 * h.square().sum() / (k.sum() + 1e-6))
    with tb.Trainer(model, None, tb.SGD(0.0), "cpu:0") as trainer:
        train(trainer, marked(8, [0, 1, 5], rank), None)
        empty = marked(8, [], rank)
        each = trainer._core.world.exchange("sums", model(*empty).item())
        assert train(trainer, empty, None).loss == pytest.approx(sum(each), 1e-4)
    model = Model(lambda h, k: h.square().sum() / scale)
    with tb.Trainer(model, None, tb.SGD(0.0), "cpu:0") as trainer:
        for step in range(7):
            scale, own = 20 + step * (-1) ** step, marked(8, [0], rank)
            each = trainer._core.world.exchange("sums", model(*own).item())
            assert train(trainer, own, None).loss == pytest.approx(sum(each), 1e-5)


def a_count_under_its_floor_is_not_added_up_as_a_constant(_, rank):
    model = Model(lambda h, k: masked(h, k) / max(k.sum().item(), 10))
    with (
        tb.Trainer(model, None, tb.SGD(0.0), "cpu:0") as trainer,
        pytest.raises(tb.TrainBridgeError, match='split="always"'),
    ):
        train(trainer, marked(8, [*range(7)], rank), None)


def low_counts_are_confirmed_and_raised_ones_refused(_, rank):
    def beside_a_mean(h, k):
        return h[k].square().sum() / np.maximum(listed(k), floor) + h.abs().mean()

    def alone(h, k):
        return h[k].square().sum() / (4 * np.maximum(k.sum().item(), floor))

    counts = [(44, 44), (44, 44), (7, 5), (44, 44), (9, 44), (44, 2)]  # No audit sees few.
    for loss, floor, shards in product([alone, beside_a_mean], [1, 5], [False, True]):
        torch.manual_seed(0)
        plain = copy.deepcopy(model := Model(loss))
        with (
            tb.Trainer(model, None, tb.SGD(0.1), "cpu:0", shard_weights=shards) as ours,
            tb.Trainer(plain, None, tb.SGD(0.1), "cpu:0", distributed=False) as one_device,
        ):
            for pair in counts:
                both = with_tokens(2, *pair)
                if min(pair) < floor:
                    with pytest.raises(tb.TrainBridgeError, match=r'clamped.*split="always"'):
                        train(ours, both[rank], None)
                else:
                    wanted = train(one_device, tuple(as_one(both)), None).loss
                    assert train(ours, both[rank], None).loss == pytest.approx(wanted, 1e-5)
            assert_close(ours.state_dict(), one_device.state_dict())
            data = [(each, None) for each in with_tokens(2, 44, 44, 6)]  # One rank has no batch.
            assert ours.evaluate(data * rank) == pytest.approx(one_device.evaluate(data), 1e-5)
