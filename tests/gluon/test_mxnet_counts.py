"""On MXNet too, batches and shards of one mean are divided by the count of all their items."""

import numpy as np
import pytest

import trainbridge as tb
from gluon_loop import cpus, mx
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
