"""What backward sees on MXNet, and what a used ``gluon.Trainer`` makes of it."""

import numpy as np
import pytest

import trainbridge as tb
from gluon_loop import (
    assert_exact,
    batch,
    block,
    chain,
    cpus,
    cross_entropy,
    initialised,
    mx,
    nn,
    parameters_of,
    plain_step,
    values_of,
)


class Clip(mx.autograd.Function):
    def forward(self, x):
        return x * 1

    def backward(self, gradient):
        return gradient.clip(-0.01, 0.01)


def clipping():
    def forward(self, x):
        return self.second(Clip()(self.first(x)))

    return block(forward, first=nn.Dense(5, in_units=6), second=nn.Dense(4, in_units=5))


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize(
    "loss",
    [
        lambda p, y: cross_entropy(p, y).mean(),
        lambda p, y: cross_entropy(p, y).sum(),
    ],
    ids=["mean", "sum"],
)
def test_a_backward_that_clips_sees_the_plain_loops_gradient(loss, devices):
    assert_exact(lambda: (clipping(), loss), devices)


@pytest.mark.parametrize("devices", [1, 3])
def test_a_backward_that_clips_sees_a_sum_over_its_weight(devices):
    def pair(p, y):
        return (cross_entropy(p, y) * y).sum(), y.sum()

    (plain, own), (x, y) = initialised(clipping(), clipping()), batch(0)
    sgd = mx.gluon.Trainer(plain.collect_params(), "sgd", {"learning_rate": 0.1})
    plain_step(plain, lambda p, y: mx.nd.divide(*pair(p, y)), sgd, x, y)
    with tb.Trainer(own, pair, tb.SGD(0.1), cpus(devices)) as trainer:
        trainer.train_batch(x, y)
        trainer.step()
    np.testing.assert_allclose(values_of(own), values_of(plain), atol=1e-6)


def step_by_rows(model, optimizer, x, y):
    with mx.autograd.record():
        losses = cross_entropy(model(mx.nd.array(x)), mx.nd.array(y))
    losses.backward()
    optimizer.step(len(x))


@pytest.mark.parametrize("devices", [1, 3])
def test_under_a_stock_loss_it_sees_that_of_gluons_loop(devices):
    plain, own = initialised(clipping(), clipping())
    sgd = mx.gluon.Trainer(plain.collect_params(), "sgd", {"learning_rate": 0.1})
    step_by_rows(plain, sgd, *batch(0))
    with tb.Trainer(own, cross_entropy, tb.SGD(0.1), cpus(devices)) as trainer:
        trainer.train_batch(*batch(0))
        trainer.step()
    np.testing.assert_allclose(values_of(own), values_of(plain), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "more"), [("sgd", {}), ("sgd", {"momentum": 0.9}), ("adam", {}), ("nadam", {})]
)
def test_a_gluon_trainer_may_step_before_and_after_ours(name, more):
    def make():
        (model,) = initialised(chain(nn.Dense(5, "tanh", in_units=6), nn.Dense(4, in_units=5)))
        model[1].bias.lr_mult = 0.5
        # In an order of its own, and without one of them.
        return model, mx.gluon.Trainer(parameters_of(model)[:0:-1], name, {"wd": 0.1, **more})

    plain, own = make(), make()
    for seed in range(4):
        step_by_rows(*plain, *batch(seed))
    step_by_rows(*own, *batch(0))
    for seed in 1, 2:
        with tb.Trainer(own[0], cross_entropy, own[1], cpus(seed)) as trainer:
            trainer.train_batch(*batch(seed))
            trainer.step()
    step_by_rows(*own, *batch(3))
    np.testing.assert_allclose(values_of(own[0]), values_of(plain[0]), atol=1e-6)


def test_a_gluon_trainer_whose_state_is_in_its_kvstore_is_refused():
    model, contexts = nn.Dense(4, in_units=6), [mx.cpu(0), mx.cpu(1)]
    model.initialize(ctx=contexts)
    adam = mx.gluon.Trainer(model.collect_params(), "adam", update_on_kvstore=True)
    with mx.autograd.record():
        sums = [model(mx.nd.ones((2, 6), context)).sum() for context in contexts]
    mx.autograd.backward(sums)
    adam.step(4)
    mx.nd.waitall()
    with pytest.raises(tb.TrainBridgeError, match="update_on_kvstore=False"):
        tb.Trainer(model, cross_entropy, adam, cpus(2))
