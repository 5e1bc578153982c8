"""A rank that has no rows of a batch keeps up with the others. These run as cases of ``job``."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import trainbridge as tb
from oracle import batch
from reference import assert_close

X, Y = batch(17)  # In batches of 8, the last has rows for one rank.


class MeanTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(8, 4), nn.Linear(8, 4).requires_grad_(False)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        if self.training:
            self.teacher.weight.lerp_(self.student.weight.detach(), 0.3)
        return self.student(x) + self.teacher(x) / self.calls


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


class OwnStatistics(nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
        self.register_buffer("mean", torch.zeros(2))
        self.register_buffer("variance", torch.ones(2), persistent=False)

    def forward(self, x):
        x = functional.batch_norm(x.view(-1, 2, 4), *self.buffers(), training=self.training)
        return super().forward(x.flatten(1))


def with_instance_norm():
    norm = nn.InstanceNorm1d(2, track_running_stats=True)
    return nn.Sequential(nn.Unflatten(1, (2, 4)), norm, nn.Flatten(), nn.Linear(8, 4))


def with_spectral_norm():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(8, 4))


def what_forward_keeps_reaches_a_rank_that_has_no_rows(_, rank):
    for make in MeanTeacher, OwnStatistics, with_instance_norm, with_spectral_norm:
        for accumulate in 1, 3:
            torch.manual_seed(0)
            plain, made = deepcopy(model := make()), ("cross_entropy", tb.SGD(0.1))
            with (
                tb.Trainer(model, *made, "cpu:0,cpu:1" if rank else "cpu:0") as ours,
                tb.Trainer(plain, *made, "cpu:0", distributed=False) as alone,
            ):
                for trainer in ours, alone:
                    data = tb.ArrayDataset(X, Y, 8)
                    trainer.fit(data, data, 2, accumulate=accumulate, progress=False)
                assert_close(ours.state_dict(), alone.state_dict())
            assert getattr(model, "calls", 0) == getattr(plain, "calls", 0)
            torch.testing.assert_close([*model.buffers()], [*plain.buffers()])


def a_rank_that_may_have_skipped_any_batch_is_refused_if_that_matters(_, rank):
    def accumulate(trainer, calls):
        for _ in range(calls):
            trainer.train_batch(X, Y)
        return trainer.step()

    for shards in False, True:
        options = {"devices": "cpu:0", "shard_weights": shards}
        with tb.Trainer(model := Counting(8, 4), "cross_entropy", **options) as trainer:
            accumulate(trainer, 2 * rank)
            trainer.fit([(X, Y)] * (1 + rank), accumulate=2, progress=False)
            assert model.calls == 4
            with pytest.raises(tb.TrainBridgeError, match=r"only some.*use fit"):
                accumulate(trainer, 1 + rank)
        with tb.Trainer(nn.Linear(8, 4), "cross_entropy", **options) as trainer:
            assert accumulate(trainer, 1 + rank).rows == 3 * len(X)


def a_counter_that_only_training_moves_does_so_too(kit, _):
    def forward(w, x):
        model.calls += kit.mx.autograd.is_training()
        return x * w["gain"]

    model = kit.model(forward, {"gain": np.ones(8, np.float32)})
    model.calls = 0
    with tb.Trainer(model, "l2", tb.SGD(0.1), "cpu:0") as trainer:
        trainer.fit(tb.ArrayDataset(X.numpy(), -X.numpy(), 8), progress=False)
    assert model.calls == 3


class Annealed:
    def __init__(self):
        self.calls, self.last = 0, None

    def __call__(self, scores, labels):
        self.calls += 1
        loss = functional.cross_entropy(scores / self.calls, labels)
        self.last = loss.item()
        return loss


def so_does_a_count_that_the_loss_keeps_beside_a_log(*_):
    torch.manual_seed(0)
    plain, data = deepcopy(model := nn.Linear(8, 4)), tb.ArrayDataset(X, Y, 8)
    with (
        tb.Trainer(model, Annealed(), tb.SGD(0.1), "cpu:0,cpu:1") as ours,
        tb.Trainer(plain, Annealed(), tb.SGD(0.1), "cpu:0", distributed=False) as alone,
    ):
        for trainer in ours, alone:
            trainer.fit(data, data, 3, progress=False)
        assert_close(ours.state_dict(), alone.state_dict())


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, scores, labels):
        self.centre = self.centre.lerp(scores.detach().mean(0), 0.1)
        return functional.cross_entropy(scores - self.centre, labels)


def what_a_loss_keeps_of_the_rows_cannot_and_is_refused(*_):
    with tb.Trainer(nn.Linear(8, 4), Centred(), tb.SGD(0.1), "cpu:0") as trainer:
        trainer.fit(tb.ArrayDataset(X[:16], Y[:16], 8), progress=False)
        with pytest.raises(tb.TrainBridgeError, match=r"no rows.*cut the data.*split="):
            trainer.fit(tb.ArrayDataset(X, Y, 8), progress=False)
