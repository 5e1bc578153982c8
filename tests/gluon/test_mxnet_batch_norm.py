"""Gluon's BatchNorm on several devices, against a plain loop."""

import numpy as np
import pytest

import trainbridge as tb
from gluon_loop import assert_exact, batch, block, chain, cpus, cross_entropy, initialised, mx, nn

autograd = mx.autograd


def normalising(forward, norm=nn.BatchNorm):
    def make():
        base = chain(nn.Dense(8, in_units=6), norm(in_channels=8), nn.Activation("tanh"))
        return block(forward, base=base, head=nn.Dense(4, in_units=8)), cross_entropy

    return make


def in_turn(self, x):
    return self.head(self.base(x))


def under(scope):
    def forward(self, x):
        with scope():
            z = self.base(x)
        return self.head(z)

    return forward


@pytest.mark.parametrize(
    "forward",
    [
        under(autograd.pause),
        under(lambda: autograd.pause(train_mode=True)),
        lambda self, x: self.head(self.base(x).detach()),
        lambda self, x: self.head(mx.nd.stop_gradient(self.base(x))),
        lambda self, x: self.head(self.base(x) - 2 * self.base(x * x)),
    ],
    ids=["paused", "paused in training", "detached", "stopped", "called twice"],
)
def test_statistics_are_used_and_moved_just_when_a_plain_loop_does(forward):
    assert_exact(normalising(forward), 3)


def test_a_layer_that_backward_never_reaches_keeps_its_statistics():
    def make():
        base = chain(nn.BatchNorm(scale=False, center=False), nn.Dense(8), nn.BatchNorm())
        base.collect_params().setattr("grad_req", "null")
        model = chain(base, nn.Dense(4))
        model.hybridize()
        return model, cross_entropy

    assert_exact(make, 2)


def test_a_layer_that_predicts_while_it_is_recorded_runs_whole_since_its_backward_mixes_rows():
    with pytest.warns(tb.SplitWarning, match="gradients"):
        assert_exact(normalising(under(autograd.predict_mode)), 2)


def test_a_layer_that_trains_in_predict_gets_the_whole_batch():
    (model, _), (x, _) = initialised(*normalising(under(autograd.train_mode))()), batch(0)
    wanted = model(mx.nd.array(x)).asnumpy()
    with (
        tb.Trainer(model, cross_entropy, None, cpus(2)) as trainer,
        pytest.warns(tb.SplitWarning, match="mixes rows"),
    ):
        np.testing.assert_allclose(trainer.predict(x), wanted, atol=1e-6)


def test_a_subclass_keeps_its_own_forward():
    class Rectified(nn.BatchNorm):
        def hybrid_forward(self, operators, x, gamma, beta, running_mean, running_var):
            weights = gamma, beta, running_mean, running_var
            return operators.relu(super().hybrid_forward(operators, x, *weights))

    assert_exact(normalising(in_turn, Rectified), 2)


def test_a_subclass_that_calls_the_operator_itself_runs_whole():
    class Direct(nn.BatchNorm):
        def hybrid_forward(self, operators, x, gamma, beta, running_mean, running_var):
            return -operators.BatchNorm(x, gamma, beta, running_mean, running_var, **self._kwargs)

    with pytest.warns(tb.SplitWarning, match="mixes rows"):
        assert_exact(normalising(in_turn, Direct), 2)


@pytest.mark.parametrize("synchronises", [True, False])
def test_a_layer_in_a_gathered_loss_gets_its_whole_update(synchronises):
    def make():
        norm = nn.BatchNorm(in_channels=4)
        return nn.Dense(4), block(lambda self, p, y: cross_entropy(self.norm(p), y), norm=norm)

    assert_exact(make, 3, sync_batch_norm=synchronises)


def test_a_layer_of_the_model_that_only_the_loss_runs_gets_its_whole_update():
    def make():
        model = block(
            lambda self, x: self.head(x), head=nn.Dense(4), norm=nn.BatchNorm(in_channels=4)
        )
        return model, lambda p, y: cross_entropy(model.norm(p), y)

    assert_exact(make, 3)
