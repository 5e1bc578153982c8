"""What is particular to MXNet."""

import threading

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
    with classifier(kit, forward=forward, split="always") as trainer:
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


def dense(kit, *more):
    kit.mx.random.seed(0)
    net = kit.mx.gluon.nn.HybridSequential()
    net.add(
        kit.mx.gluon.nn.Dense(8, "tanh", in_units=4), *more, kit.mx.gluon.nn.Dense(3, in_units=8)
    )
    net.initialize(kit.mx.init.Xavier())
    net.hybridize()
    return net


def weights_of(*blocks):
    parameters = [p for block in blocks for p in block.collect_params().values()]
    return {index: p.data().asnumpy() for index, p in enumerate(parameters)}


def assert_trains_as_gluon(
    kit, make, trained=lambda net: net, between=lambda net: None, ours=True, devices=3, name="sgd"
):
    """``make()`` returns a block and a loss."""
    settings, (plain, loss) = {"learning_rate": 0.1, "wd": 0.1}, make()
    parameters = trained(plain).collect_params()
    parameters.update(getattr(loss, "collect_params", dict)())
    sgd = kit.mx.gluon.Trainer(parameters, name, settings)
    batches = [rows(count, count) for count in (9, 4, 7)]
    for x, y in batches:
        with kit.mx.autograd.record():
            value = loss(plain(kit.math.array(x)), kit.math.array(y)).mean()
        value.backward()
        sgd.step(1)
        between(plain)
    net, own_loss = make()
    optimizer = (
        tb.SGD(0.1, weight_decay=0.1)
        if ours
        else kit.mx.gluon.Trainer(trained(net).collect_params(), name, settings)
    )
    with tb.Trainer(net, own_loss, optimizer, kit.devices(devices)) as trainer:
        for x, y in batches:
            train(trainer, x, y)
            between(net)
    blocks = (
        [(net, own_loss), (plain, loss)] if hasattr(loss, "collect_params") else [[net], [plain]]
    )
    assert_close(*(weights_of(*each) for each in blocks))


@pytest.fixture
def softmax(kit):
    return kit.mx.gluon.loss.SoftmaxCrossEntropyLoss()


@pytest.mark.parametrize("multiplier", ["lr_mult", "wd_mult"])
def test_gluons_multipliers_are_heeded(kit, softmax, multiplier):
    def make():
        net = dense(kit)
        net[0].collect_params().setattr(multiplier, 0.25)
        return net, softmax

    assert_trains_as_gluon(kit, make)


def test_a_gluon_trainer_over_some_weights_leaves_the_others(kit, softmax):
    assert_trains_as_gluon(kit, lambda: (dense(kit), softmax), lambda net: net[1], ours=False)
    with pytest.raises(tb.TrainBridgeError, match="none of this model's parameters"):
        tb.Trainer(dense(kit), softmax, kit.mx.gluon.Trainer(dense(kit).collect_params(), "sgd"))


@pytest.mark.parametrize(("devices", "reducer"), [(1, "auto"), (3, "auto"), (2, "copy")])
@pytest.mark.parametrize(("name", "more"), [("sgd", {"momentum": 0.9}), ("adam", {})])
def test_a_sparse_gradient_moves_only_the_rows_that_the_batch_touched(
    kit, name, more, devices, reducer
):
    def make():
        start = kit.mx.init.Constant(kit.math.array(np.linspace(-1, 1, 27).reshape(9, 3)))
        net = kit.mx.gluon.nn.Embedding(9, 3, weight_initializer=start, sparse_grad=True)
        net.initialize()
        settings = {"learning_rate": 0.1, "wd": 0.1, **more}
        return net, kit.mx.gluon.Trainer(net.collect_params(), name, settings)

    def loss(p, y):  # A label of 0 leaves its row touched, with no gradient.
        return (p * p).sum(1) * y

    (plain, optimizer), (net, own) = make(), make()
    with tb.Trainer(net, loss, own, kit.devices(devices), reducer=reducer) as trainer:
        for ids in np.float32([[1, 2, 3, 4, 5, 1], [0, 2, 6, 3, 2, 1], [7, 7, 4, 4, 2, 0]]):
            with kit.mx.autograd.record():
                value = loss(plain(kit.math.array(ids)), kit.math.array(ids % 3)).mean()
            value.backward()
            optimizer.step(1)
            trainer.train_batch(ids[:3], ids[:3] % 3)
            train(trainer, ids[3:], ids[3:] % 3)
    assert_close(weights_of(net), weights_of(plain))


def test_an_optimizer_whose_state_spans_the_parameters_meets_them_in_gluons_order(kit, softmax):
    assert_trains_as_gluon(kit, lambda: (dense(kit), softmax), ours=False, name="nadam")


def test_an_edit_to_one_contexts_array_reaches_the_others(kit, softmax):
    def prune(net):
        net[0].weight.data()[:2] = 0

    assert_trains_as_gluon(kit, lambda: (dense(kit), softmax), between=prune)


def test_a_loss_with_parameters_of_its_own_trains_them(kit, softmax):
    class Head(kit.mx.gluon.Block):
        def __init__(self):
            super().__init__()
            self.dense = kit.mx.gluon.nn.Dense(3, in_units=3)
            self.initialize(kit.mx.init.Xavier())

        def forward(self, prediction, label):
            return softmax(self.dense(prediction), label).mean().sqrt()

    assert_trains_as_gluon(kit, lambda: (dense(kit), Head()))


def test_a_block_that_counts_its_calls_counts_each_batch_once(kit, softmax):
    class Cooling(kit.mx.gluon.Block):
        def __init__(self):
            super().__init__()
            self.net, self.calls = dense(kit), 0

        def forward(self, x):
            self.calls += 1
            return self.net(x) / self.calls

    assert_trains_as_gluon(kit, lambda: (Cooling(), softmax))


def test_what_a_whole_pass_writes_reaches_the_devices_that_sat_it_out(kit):
    def forward(w, x):
        if kit.mx.autograd.is_training():
            with kit.mx.autograd.pause():
                w["centre"][:] = 0.5 * (w["centre"] + x.mean(axis=0))
        return (x - w["centre"]) * w["gain"]

    weights = {"centre": np.zeros(4, np.float32), "gain": np.ones(4, np.float32)}
    x = np.arange(32, dtype=np.float32).reshape(8, 4) / 8
    with tb.Trainer(kit.model(forward, weights, ["centre"]), "l2", None, kit.devices(2)) as trainer:
        with pytest.warns(tb.SplitWarning, match="forward writes"):
            trainer.fit([(x, x)] * 3, progress=False)
        state = trainer.state_dict()
        assert state["centre"].all()
        np.testing.assert_allclose(trainer.predict(x), (x - state["centre"]) * state["gain"], 1e-5)


@pytest.mark.parametrize("keep", [lambda y: y, lambda y: y.detach()], ids=["recorded", "detached"])
def test_a_term_left_on_the_block_is_said(kit, softmax, keep):
    class Keeping(kit.mx.gluon.nn.Sequential):
        def forward(self, x):
            self.kept = keep(y := super().forward(x))
            return y * 1

    net = Keeping()
    net.add(dense(kit))
    with (
        tb.Trainer(
            net, lambda p, y: softmax(p, y).mean() + net.kept.norm(), None, kit.devices(2)
        ) as trainer,
        pytest.warns(tb.SplitWarning, match="left behind"),
    ):
        train(trainer, *rows(8))


def test_a_sum_over_a_count_that_is_far_under_its_floor_is_divided_by_that(kit):
    class Floored(kit.mx.gluon.nn.Sequential):
        def forward(self, x):
            return super().forward(x).square().sum() / max(len(x), 1000)

    net = Floored()
    net.add(dense(kit))
    with tb.Trainer(net, None, None, kit.devices(2)) as trainer:
        trainer.train_batch(x := rows(8)[0], None)
        wanted = net(kit.mx.nd.array(x)).asscalar()
        assert trainer.step().loss == pytest.approx(wanted)


@pytest.mark.parametrize("devices", [1, 3])
def test_gluons_own_sync_batch_norm_waits_for_no_idle_device(kit, softmax, devices):
    layers = iter(
        [kit.mx.gluon.nn.BatchNorm(in_channels=8), kit.mx.gluon.contrib.nn.SyncBatchNorm(8, 3)]
    )
    assert_trains_as_gluon(kit, lambda: (dense(kit, next(layers)), softmax), devices=devices)


def test_later_trainers_reuse_the_threads_since_mxnet_frees_nothing_of_one_that_ends(kit):
    threads = set()

    def forward(w, x):
        threads.add(threading.current_thread())
        return classify(kit)(w, x)

    for _ in range(4):
        with classifier(kit, 2, forward=forward) as trainer:
            train(trainer, *rows(4))
    assert len(threads) == 2


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_one_row_through_batch_norm_warns_unless_its_statistics_are_fixed(kit):
    with tb.Trainer(kit.layers("linear", "norm"), "cross_entropy", None, kit.devices(3)) as trainer:
        train(trainer, *rows(3))
        trainer.evaluate([rows(1)])
        with pytest.warns(RuntimeWarning, match="one row went through BatchNorm"):
            trainer.train_batch(*rows(1))
    with tb.Trainer(kit.mx.gluon.nn.BatchNorm(use_global_stats=True), "cross_entropy") as trainer:
        train(trainer, *rows(1))
