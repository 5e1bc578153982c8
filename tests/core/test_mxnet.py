"""What is particular to MXNet."""

import numpy as np
import pytest

import trainbridge as tb
from kits import MxnetKit
from reference import OneDevice, assert_close, classifier, classify, rows, train


@pytest.fixture
def kit(monkeypatch):
    return MxnetKit(monkeypatch)


def test_gluons_loss_gives_the_one_device_update_and_its_labels_are_checked(kit):
    reference = OneDevice(kit)
    reference.step(*rows(7))
    with classifier(kit, 3, loss=kit.mx.gluon.loss.SoftmaxCrossEntropyLoss()) as trainer:
        with pytest.raises(tb.DataError, match="label 3 is out of range"):
            trainer.train_batch(rows(2)[0], [0, 3])
        train(trainer, *map(kit.math.array, rows(7)))
        assert_close(trainer.state_dict(), reference.weights)


def test_an_asynchronous_error_is_raised_by_its_own_worker_and_only_once(kit):
    def forward(w, x):
        if x.shape[0] == 3:  # Fails only when the operator runs.
            x = x + kit.math.random.normal(0, -1, x.shape)
        return classify(kit)(w, x)

    reference = OneDevice(kit)
    reference.step(*rows(8))
    with classifier(kit, forward=forward) as trainer:
        with pytest.raises(tb.WorkerError, match=r"cpu:1.*MXNetError"):
            trainer.train_batch(*rows(7))
        train(trainer, *rows(8))
        assert_close(trainer.state_dict(), reference.weights)


def test_an_uninitialised_block_with_named_inputs_trains_and_goes_back_to_its_context(kit):
    class Difference(kit.mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.dense = kit.mx.gluon.nn.Dense(3)

        def hybrid_forward(self, _, left, right):
            return self.dense(left - right)

    block, (x, y) = Difference(), rows(9)
    block.hybridize()
    with tb.Trainer(block, "cross_entropy", devices=kit.devices(3)) as trainer:
        train(trainer, {"right": 0 * x, "left": x}, y)
        with pytest.raises(tb.DataError, match="left"):
            trainer.predict({"a": x, "b": x})
        state, outputs = trainer.state_dict(), trainer.predict((x, 0 * x))
    assert list(state) == ["dense.weight", "dense.bias"]
    assert block.dense.weight.list_ctx() == [kit.mx.cpu()]
    assert np.array_equal(block.dense.weight.data().asnumpy(), state["dense.weight"])
    np.testing.assert_allclose(
        block(*map(kit.math.array, (x, 0 * x))).asnumpy(), outputs, atol=1e-6
    )
