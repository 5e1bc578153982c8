"""The devices share one Gluon block, with all that it keeps in Python."""

from types import SimpleNamespace

import numpy as np
import pytest

import trainbridge as tb
from gluon_loop import (
    assert_accumulates,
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

nd = mx.nd


def normalising():
    return chain(nn.Dense(4, in_units=6), nn.BatchNorm(in_channels=4))


def keeps_a_skip(self, x):
    self.state = x[:, :4]
    return self.base(x) + self.state


def counts_after_its_batch_norm(self, x):
    y = self.base(x)
    self.state += 1
    return y / self.state


def counts_in_an_array(self, x):
    self.array = self.array.as_in_context(x.ctx) + 1
    return self.base(x) / self.array


@pytest.mark.parametrize("forward", [keeps_a_skip, counts_after_its_batch_norm, counts_in_an_array])
def test_each_device_sees_only_what_it_has_written_on_the_block(forward):
    def make():
        return block(forward, base=normalising(), state=0, array=nd.ones(1)), cross_entropy

    assert_exact(make, 2)


def counts_outside():
    calls = [0]

    def forward(self, x):
        calls[0] += 1
        return self.base(x) / calls[0]

    return block(forward, base=nn.Dense(4)), cross_entropy


def catches_in_a_hook():
    caught, base = {}, normalising()
    base[0].register_forward_hook(lambda _, __, output: caught.update(skip=output))
    return block(lambda self, x: self.base(x) + caught["skip"], base=base), cross_entropy


@pytest.mark.parametrize("make", [counts_outside, catches_in_a_hook])
def test_what_forward_writes_outside_and_reads_keeps_it_whole(make):
    with pytest.warns(tb.SplitWarning, match="outside the model"):
        assert_exact(make, 2)


def test_a_pass_that_is_taken_back_is_not_counted():
    def forward(self, x):
        self.calls += 1
        y = self.dense(x)
        return y.square().mean() + (y.abs().mean() if x.max() > 20 else 0)

    model, (x, _) = block(forward, dense=nn.Dense(4), calls=0), batch(0)
    with tb.Trainer(model, None, None, cpus(2)) as trainer:
        for rows in [x] * 5 + [x + 20]:  # No audit is due at the sixth.
            trainer.train_batch(rows, None)
            trainer.step()
    assert model.calls == 6


def test_experts_whose_batch_norms_only_some_shards_reach_run_whole():
    def forward(self, x):
        total, is_positive = 0, x[:, 0].asnumpy() > 0
        for expert, marks in (self.first, is_positive), (self.second, ~is_positive):
            if marks.any():
                rows = nd.array(np.flatnonzero(marks))
                total = total + nd.dot(nd.one_hot(rows, len(x)).T, expert(x.take(rows)))
        return total

    def sorted_later(seed):
        x, y = batch(seed)
        x[:, 0] = np.repeat([1, -1], 6) if seed else np.tile([1, -1], 6)
        return x, y

    def make():
        return block(forward, first=normalising(), second=normalising()), cross_entropy

    with pytest.warns(tb.SplitWarning, match="which BatchNorm layers"):
        assert_exact(make, 2, sorted_later)


def test_a_batch_norm_of_the_model_in_a_row_wise_loss_gets_the_whole_batch():
    def make():
        model = block(lambda self, x: self.base[0](x), base=normalising())
        return model, tb.RowWise(lambda p, y: cross_entropy(model.base[1](p), y))

    assert_exact(make, 2)


def test_an_audit_leaves_attributes_alone_that_are_named_like_dropouts():
    def forward(self, x):
        return self.dense(self._dropout(x) + self._rate * x.mean(0))

    def make():
        return block(forward, dense=nn.Dense(4), _dropout=nn.Dropout(0), _rate=0.5), cross_entropy

    with pytest.warns(tb.SplitWarning, match="mixes rows"):
        assert_exact(make, 2)


@pytest.mark.parametrize("edit", ["setting", "thaw"])
def test_an_edit_that_starts_to_mix_rows_is_audited_at_once(edit):
    def make():
        settings = SimpleNamespace(mixes=False)

        def forward(self, x):
            mean = self.first(x).mean(0)
            return self.second(x) + (mean if settings.mixes else mean - mean.detach())

        def change():
            settings.mixes = edit == "setting"
            model.first.weight.grad_req = "null" if settings.mixes else "write"

        (model,) = initialised(block(forward, first=nn.Dense(4), second=nn.Dense(4)))
        model.first.collect_params().setattr("grad_req", "null")
        return model, change

    (plain, change_plain), (own, change) = make(), make()
    sgd = mx.gluon.Trainer(parameters_of(plain), "sgd", {"learning_rate": 0.1})
    with tb.Trainer(own, lambda p, y: p * p.tanh(), tb.SGD(0.1), cpus(2)) as trainer:

        def step(seed):
            plain_step(plain, lambda p, y: p * p.tanh(), sgd, *batch(seed))
            trainer.train_batch(*batch(seed))
            trainer.step()

        step(0), step(1), change_plain(), change()
        with pytest.warns(tb.SplitWarning, match="mixes rows"):
            step(2)
    np.testing.assert_allclose(values_of(own), values_of(plain), atol=1e-6)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_backward_inside_forward_leaves_the_earlier_batches_gradients(devices):
    def forward(self, x, y):
        if mx.autograd.is_recording():
            self.body(x).backward()
        return (self.body(x) - y).square().mean()

    assert_accumulates(lambda: block(forward, body=nn.Dense(4)), devices)


def test_a_sparse_array_on_the_block_is_not_made_dense():
    table = nd.sparse.csr_matrix(([1.0], [0], [0] + [1] * 2**15), shape=(2**15, 2**15))

    def make():
        return block(lambda self, x: self.dense(x), dense=nn.Dense(4), table=table), cross_entropy

    assert_exact(make, 2)
