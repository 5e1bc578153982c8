"""The types in which a Gluon block gets its inputs."""

import numpy as np
import pytest

import trainbridge as tb
from gluon_loop import (
    assert_exact,
    batch,
    block,
    cpus,
    cross_entropy,
    initialised,
    mx,
    nn,
    plain_step,
)


@pytest.fixture
def numpy_mode():
    mx.npx.set_np()
    yield
    mx.npx.reset_np()


@pytest.mark.usefixtures("numpy_mode")
@pytest.mark.parametrize("use", [lambda x, mask: x * ~mask, lambda x, mask: x * mask])
def test_a_mask_stays_a_mask_under_mx_np(use):
    def masked(seed):
        x, y = batch(seed)
        return (x, x > 0), y

    def make():
        model = block(lambda self, x, mask: use(self.dense(x), mask), dense=nn.Dense(6))
        return model, mx.gluon.loss.SoftmaxCrossEntropyLoss()

    assert_exact(make, 2, masked)


@pytest.mark.parametrize("devices", [1, 3])
def test_each_of_mxnets_own_arrays_keeps_its_type_unless_the_model_cannot_take_it(devices):
    def forward(self, x, times, ids):
        return self.dense(x + (times - 1.7e9).astype("float32") + (ids / 4).astype("float32"))

    def make():
        return initialised(block(forward, dense=nn.Dense(4)), cross_entropy)

    x, y = batch(0)
    inputs = np.float64(x), np.float64(x) + 1.7e9, np.int32(x * x)
    plain, own = make(), [mx.nd.array(each, dtype=each.dtype) for each in inputs]
    sgd = mx.gluon.Trainer(plain[0].collect_params(), "sgd")
    with tb.Trainer(*make(), None, cpus(devices)) as trainer:
        trainer.train_batch(tuple(own), y)
        assert trainer.step().loss == pytest.approx(plain_step(*plain, sgd, (x, *inputs[1:]), y))


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_ids_keep_their_values_beside_sixteen_bit_weights(dtype):
    (model,), ids = initialised(nn.Embedding(4100, 2, "float16")), np.array([4097, 4099], dtype)
    with tb.Trainer(model, "l2", None, cpus(1)) as trainer:
        np.testing.assert_array_equal(trainer.predict(ids), model(mx.nd.array(ids)).asnumpy())


def test_a_constant_of_whole_numbers_does_not_set_the_inputs_type():
    def make():
        order = mx.gluon.Constant("order", mx.nd.arange(5, -1, -1, dtype="int32"))
        model = block(lambda self, x: self.dense(x.take(order.data(), 1)), dense=nn.Dense(4))
        model.params.update({"order": order})
        return model, cross_entropy

    assert_exact(make, 1)
