"""A hybridized block runs its own graph, though its loss shows terms and its BatchNorm meets."""

import numpy as np
import pytest

import trainbridge as tb
from gluon_loop import (
    assert_accumulates,
    assert_exact,
    batch,
    chain,
    cpus,
    cross_entropy,
    hybridized,
    initialised,
    mx,
    nn,
)


def normalising(width=8):
    return chain(nn.Dense(width), nn.BatchNorm(), nn.Activation("tanh"))


def masked_mean(errors, marks):
    return (errors.square() * marks).sum() / marks.sum()


@pytest.mark.parametrize("devices", [1, 2])
def test_a_model_with_its_own_loss_is_traced_and_never_run_unhybridized(devices, tmp_path):
    seen = set()

    def forward(self, operators, x, y):
        seen.add(operators)
        return cross_entropy(self.body(x), y).mean()

    (model,) = initialised(hybridized(forward, body=normalising(4)))
    with tb.Trainer(model, None, None, cpus(devices)) as trainer:
        trainer.fit([(batch(seed), None) for seed in range(3)], progress=False)
    assert seen == {mx.sym}
    model.export(str(tmp_path / "model"))


def of_a_shared_mask(self, operators, x, y):
    marks = operators.broadcast_like(x.sum(axis=1, keepdims=True) > 6, y)
    return masked_mean(self.body(operators.concat(x, marks)) - y, marks + (y > 0))


def of_a_frozen_teacher(self, _, x, y):
    return masked_mean(self.body(x) - y, self.teacher(x).sigmoid() * (y > 0))


def of_a_first_state(self, operators, x, y):
    outputs, _ = self.cell.unroll(2, x.reshape((0, 2, 3)))
    return masked_mean(self.body(outputs[0] * outputs[1]) - y, y > operators.zeros_like(y))


def of_a_sum_that_only_a_graph_scales(self, operators, x, y):
    errors = (self.body(x) - y).square()
    return (errors * 0.5 if operators is mx.sym else errors / (errors * 0 + 2)).sum()


@pytest.mark.filterwarnings("ignore:Parameter .* is not used")
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(
    ("forward", "more"),
    [
        (of_a_shared_mask, {}),
        (of_a_frozen_teacher, {"teacher": lambda: frozen(nn.Dense(4))}),
        (of_a_first_state, {"cell": lambda: mx.gluon.rnn.GRUCell(3)}),
        (of_a_sum_that_only_a_graph_scales, {}),
    ],
)
def test_a_graphs_own_loss_is_one_large_batchs(forward, more, devices):
    def make():
        return hybridized(forward, body=nn.Dense(4), **{name: x() for name, x in more.items()})

    assert_accumulates(make, devices)


def frozen(layer):
    layer.collect_params().setattr("grad_req", "null")
    return layer


@pytest.mark.filterwarnings("ignore:Cannot decide type")
def test_a_symbol_blocks_own_loss_is_one_large_batchs():
    def make():
        x, y = mx.sym.var("x"), mx.sym.var("y")
        errors = mx.sym.FullyConnected(x, num_hidden=4, name="body") - y
        return mx.gluon.SymbolBlock(masked_mean(errors, y > 0), [x, y])

    assert_accumulates(make, 2)


def scales(self, _, x, factor):
    self.squares = x * x
    return x * factor


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, _, x: self.scale(self.base(x), 0.5) + self.scale.squares,
        lambda self, _, x: self.scale(self.base(x) - 2 * self.base(x * x), 1),
    ],
    ids=["a child that could not be hybridized alone", "called twice"],
)
def test_batch_norm_meets_inside_a_graph(forward):
    def make():
        return hybridized(forward, base=normalising(4), scale=hybridized(scales)), cross_entropy

    assert_exact(make, 2)


def test_a_graph_that_was_traced_in_training_is_the_one_that_is_audited_for_predict():
    def forward(self, operators, x):
        centred = operators.broadcast_sub(x, x.mean(axis=0, keepdims=True))
        return self.body(centred if mx.autograd.is_training() else x)

    (model,), (x, _) = initialised(hybridized(forward, body=nn.Dense(4))), batch(0)
    with mx.autograd.train_mode():
        wanted = model(mx.nd.array(x)).asnumpy()
    with (
        tb.Trainer(model, cross_entropy, None, cpus(2)) as trainer,
        pytest.warns(tb.SplitWarning, match="mixes rows"),
    ):
        np.testing.assert_allclose(trainer.predict(x), wanted, atol=1e-6)
