"""On MXNet too, batches and shards of one mean are divided by the count of all their items."""

import numpy as np
import pytest

import trainbridge as tb
from gluon_loop import assert_accumulates, block, cpus, hybridized, mx, nn
from kits import normal

DIVISORS = {
    "count": lambda m, n: n + 1e-6,
    "clamp": lambda m, n: m.maximum(n, 1),
    "scaled floor": lambda m, n: m.maximum(n, 4) * 3,
    "max": lambda m, n: max(n, 1),
    "number": lambda m, n: max(n.asnumpy().item(), 4),
    "constant": lambda m, n: 8,
}


def batch(seed, marked):
    marks = np.random.default_rng(seed).permutation(24).reshape(6, 4) < marked
    return normal(seed, 6, 5), normal(seed + 9, 6, 4) + seed, np.float32(marks)


BATCHES = [batch(seed, marked) for seed, marked in enumerate([20, 0, 3, 9])]


def with_own(loss):
    class Own(mx.gluon.HybridBlock):
        def hybrid_forward(self, _, x, *labels):
            return loss(self.body(x), labels)

    model = Own()
    model.body = mx.gluon.nn.Dense(4, in_units=5)
    model.initialize(mx.init.Constant(0.1))
    return model


def assert_as_one_batch(loss, devices, is_own, batches=BATCHES, hybridizes=False):
    array = mx.np.array if mx.npx.is_np_array() else mx.nd.array
    plain, model = with_own(loss), with_own(loss)
    with mx.autograd.record():
        wanted = plain(*(array(np.concatenate(each)) for each in zip(*batches, strict=True)))
    wanted.backward()
    model.hybridize(hybridizes)
    data = [((x, *labels), None) if is_own else (x, tuple(labels)) for x, *labels in batches]
    made = (model, None) if is_own else (model.body, loss)
    with tb.Trainer(*made, tb.SGD(1.0), cpus(devices)) as trainer:
        assert trainer.evaluate(data)["loss"] == pytest.approx(wanted.asnumpy().item(), 1e-4)
        trainer.fit(data, accumulate=len(data), progress=False)
    update = -model.body.bias.data().asnumpy()
    np.testing.assert_allclose(update, plain.body.bias.grad().asnumpy(), 1e-4)


@pytest.mark.filterwarnings("ignore::trainbridge.SplitWarning")  # A shard may be under a floor.
@pytest.mark.parametrize("divisor", DIVISORS)
@pytest.mark.parametrize(("devices", "is_own"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("is_numpy", [False, True])
def test_a_masked_mean_is_one_large_batchs(divisor, devices, is_own, is_numpy):
    def loss(scores, labels):
        y, marks = labels
        count = DIVISORS[divisor](mx.np if is_numpy else mx.nd, marks.sum())
        return ((scores - y) ** 2 * marks).sum() / count

    with mx.util.np_shape(is_numpy), mx.util.np_array(is_numpy):
        assert_as_one_batch(loss, devices, is_own)


def test_a_hybridized_models_own_mean_is_split():
    def loss(scores, labels):
        y, marks = labels
        return ((scores - y).square() * marks).sum() / marks.sum()

    assert_as_one_batch(loss, 2, True, [batch(0, 23), batch(1, 15)], hybridizes=True)


def test_weights_that_are_normalised_before_the_sum_are_a_count():
    def loss(scores, labels):
        y, marks = labels
        return ((scores - y).square() * (marks / marks.sum())).sum()

    assert_as_one_batch(loss, 1, False, [batch(0, 20), batch(1, 3)])


def test_a_divisor_that_has_a_gradient_is_no_count():
    def loss(scores, labels):
        weights = scores.exp().reshape_like(scores)
        return ((scores - labels[0]).square() * weights).sum() / weights.sum()

    with pytest.warns(tb.SplitWarning, match="no sum or mean"):
        assert_as_one_batch(loss, 2, True, BATCHES[:1])


def among_many_scaled_arrays(errors, marks):
    shares = errors * marks / marks.sum()
    return (shares, *(errors * 0.5 for _ in range(20)))[0].sum()


def in_two_arrays(errors, marks):
    count = marks.sum()
    return (errors * marks / count + 2 * (errors * marks).tanh() / count).sum()


def by_add_n(errors, marks):
    count = marks.sum()
    return mx.nd.add_n((errors * marks).sum() / count, (errors * marks).tanh().sum() / count)


@pytest.mark.parametrize(
    "mean",
    [
        lambda errors, marks: (errors * marks / marks.sum()).reshape(-1).sum(),
        among_many_scaled_arrays,
        in_two_arrays,
        by_add_n,
    ],
)
def test_a_count_is_followed(mean):
    def forward(self, x, y):
        return mean((self.body(x) - y).square(), y > 0)

    assert_accumulates(lambda: block(forward, body=nn.Dense(4)), 1)


def test_a_sum_that_gains_another_is_still_a_sum():
    def loss(scores, labels):
        errors = scores - labels[0]
        return errors.square().sum() + (errors.abs().sum() if labels[1].sum() else 0)

    model, optional = with_own(loss), [BATCHES[1], BATCHES[0]]
    wanted = sum(model(*map(mx.nd.array, each)).asscalar() for each in optional)
    with tb.Trainer(model, None, None, cpus(1)) as trainer:
        found = trainer.evaluate([(each, None) for each in optional])["loss"]
    assert found == pytest.approx(wanted)


def with_noise(self, operators, x, y):
    return ((self.body(x) - y).square() + operators.random.uniform_like(y)).sum()


@pytest.mark.parametrize("is_hybridized", [False, True])
def test_a_sum_that_has_random_draws_is_a_sum_and_runs_whole(is_hybridized):
    def make():
        model = hybridized(with_noise, body=nn.Dense(4))
        model.hybridize(is_hybridized)
        return model

    assert_accumulates(make, 1, noise=0.1)
    with pytest.warns(tb.SplitWarning, match="draws more than dropout"):
        assert_accumulates(make, 2, noise=0.1)


def test_a_coin_that_seldom_mixes_rows_keeps_the_pass_whole():
    def forward(self, x, y):
        mixes = mx.nd.random.uniform() < 0
        return (self.body(x - x.mean(0) if mixes else x) - y).square().mean()

    with pytest.warns(tb.SplitWarning, match="draws more than dropout"):
        assert_accumulates(lambda: block(forward, body=nn.Dense(4)), 2)


def test_a_sum_is_a_sum_though_a_carried_state_lets_no_audit_cut_the_batch():
    def forward(self, x, y):
        return (self.body(x) + self.state.reshape_like(y) - y).square().sum()

    model, data = block(forward, body=nn.Dense(4), state=mx.nd.ones(24)), BATCHES[:2]
    model.initialize()
    wanted = sum(model(mx.nd.array(x), mx.nd.array(y)).asscalar() for x, y, _ in data)
    with tb.Trainer(model, None, None, cpus(1)) as trainer:
        found = trainer.evaluate([((x, y), None) for x, y, _ in data])["loss"]
    assert found == pytest.approx(wanted)
