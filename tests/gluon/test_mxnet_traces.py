"""The trainer's own runs of a Gluon block and its loss leave no trace."""

import itertools
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import trainbridge as tb
from gluon_loop import assert_exact, batch, block, chain, cpus, cross_entropy, mx, nn

nd, autograd = mx.nd, mx.autograd


def counts_its_calls(self, x):
    self.state = (self.state or 0) + 1
    return self.dense(x) / self.state


def starts_from_its_first_batch(self, x):
    if self.state is None:
        with autograd.pause():
            self.state, deviation = True, self.dense(x).square().mean().sqrt().asscalar()
            self.dense.weight.set_data(self.dense.weight.data(x.ctx) / deviation)
    return self.dense(x)


def carries_its_rows(self, x):
    y = self.dense(x) + (0 if self.state is None else self.state)
    self.state = y.detach().tanh()
    return y


@pytest.mark.parametrize(
    "forward", [counts_its_calls, starts_from_its_first_batch, carries_its_rows]
)
def test_deferred_weights_get_their_shapes_with_no_trace(forward):
    assert_exact(lambda: (block(forward, dense=nn.Dense(4), state=None), cross_entropy), 1)


def test_a_deferred_model_may_take_no_other_number_of_rows():
    def make():
        return block(carries_its_rows, dense=nn.Dense(4), state=nd.ones((12, 4))), cross_entropy

    assert_exact(make, 1)


def test_a_deferred_model_that_cannot_be_put_back_is_not_run_beforehand():
    def forward(self, x):
        return self.dense(x) / next(self.calls)

    def make():
        return block(forward, dense=nn.Dense(4), calls=itertools.count(1)), cross_entropy

    with pytest.warns(tb.SplitWarning, match="iterator"):
        assert_exact(make, 2, reducer="copy")


def test_deferred_models_do_not_all_get_the_same_draws_from_numpy():
    def first_weights():
        model = nn.Dense(4, weight_initializer=mx.init.Orthogonal())
        with tb.Trainer(model, cross_entropy, None, cpus(1)) as trainer:
            trainer.predict(batch(0)[0])
        return model.weight.data().asnumpy()

    assert not np.allclose(first_weights(), first_weights())


@pytest.mark.parametrize("devices", [1, 3])
def test_metrics_in_the_model_and_in_the_loss_count_every_row_once(devices):
    in_model, in_loss = mx.metric.Accuracy(), mx.metric.CompositeEvalMetric(["accuracy"])

    def forward(self, x, y):
        in_model.update(y, scores := self.dense(x))
        return scores

    def loss(scores, y):
        in_loss.update(y, scores)
        return cross_entropy(scores, y)

    # Some metrics, such as RMSE, are of each call's rows, so none may be given shards.
    is_whole = pytest.warns(tb.SplitWarning, match="sum_metric") if devices > 1 else nullcontext()
    model = block(forward, dense=nn.Dense(4))
    with tb.Trainer(model, loss, None, cpus(devices)) as trainer, is_whole:
        trainer.fit([(each, each[1]) for each in map(batch, range(3))], progress=False)
    assert in_model.num_inst == in_loss.metrics[0].num_inst == 36


def centred(centre, scores, y):
    with autograd.pause():
        centre[:] = 0.5 * (centre + scores.mean(0))
    return cross_entropy(scores - centre.copy(), y)


def in_a_closure():
    centre = nd.zeros(4)
    return lambda scores, y: centred(centre, scores, y)


def in_a_parameter():
    centre = mx.gluon.Parameter("centre", "null", (4,), init="zeros")
    centre.initialize()
    return lambda scores, y: centred(centre.data(), scores, y)


def on_a_block():
    return block(lambda self, *given: centred(self.centre, *given), centre=nd.zeros(4))


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize(
    "loss", [in_a_closure, in_a_parameter, on_a_block, lambda: partial(centred, nd.zeros(4))]
)
def test_a_loss_may_write_an_array_in_place(loss, devices):
    assert_exact(lambda: (nn.Dense(4, in_units=6), loss()), devices)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_deferred_batch_norm_in_the_loss_gets_nothing_from_the_audit(devices):
    def make():
        head = chain(nn.BatchNorm(), nn.Dense(4))
        return nn.Dense(4), block(lambda self, p, y: cross_entropy(self.head(p), y), head=head)

    assert_exact(make, devices, reducer="copy")
