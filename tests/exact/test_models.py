"""Whatever a PyTorch model does, the devices give the plain loop's update, split or whole."""

import copy
import io
import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao.quantization import MinMaxObserver, PerChannelMinMaxObserver
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import trainbridge as tb
from oracle import assert_exact, assert_runs_whole, batch, compare, cpus
from reference import train

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def jit(name):
    return getattr(torch.jit, name, None) or pytest.skip("This PyTorch has dropped TorchScript")


everywhere = pytest.mark.parametrize(
    ("devices", "reducer"), [(1, "auto"), (2, "auto"), (3, "copy")]
)
GLOBAL = {}


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))


def classifying(make):
    return lambda: (make(), nn.CrossEntropyLoss())


class Doing(nn.Linear):
    """A layer whose forward pass is ``function(self, x)``, with some state of every kind."""

    def __init__(self, function):
        super().__init__(8, 4)
        self.function = function
        self.register_buffer("heat", torch.tensor(1.0))
        self.register_buffer("mask", torch.ones(8), persistent=False)
        self.shift, self.calls = torch.zeros(8), 0
        self.config = {"scales": [1.0]}

    def plain(self, x):
        x = (x + self.shift) * self.mask / self.heat / self.config["scales"][-1]
        return super().forward(x)

    def forward(self, x):
        return self.function(self, x)


def rebinding(self, x):
    self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.5)
    return self.plain(x)


def shrinking(self, x):
    self.weight.data.mul_(0.9)
    return self.plain(x)


def cooling(self, x):
    self.calls += 1
    self.heat *= 0.9
    return self.plain(x) / self.calls


def differentiating(self, x):
    x = x.detach().requires_grad_()
    y = self.plain(x).tanh()
    return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0][:, :4]


def clipping_its_gradient(self, x):
    y = self.plain(x)
    y.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
    return y


def with_lambdas():
    model = Doing(lambda self, x: self.stored(x) + self.bound(x) + self.by_default(x))
    model.stored = lambda x: model.plain(x)
    model.bound = partial(Doing.plain, model)
    model.by_default = lambda x, layer=model: layer.plain(x)
    return model


def through_a_global():
    GLOBAL["model"] = Doing(lambda self, x: self.plain(x) + GLOBAL["model"].plain(x.tanh()))
    return GLOBAL["model"]


def with_parameter_hooks():
    model = mlp()
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model[2].bias.register_post_accumulate_grad_hook(lambda p: p.grad.sign_() is None or None)
    return model


MODELS = {
    "rebound weights": lambda: Doing(rebinding),
    "written weights": lambda: Doing(shrinking),
    "a count and a written buffer": lambda: Doing(cooling),
    "a derivative by the input": lambda: Doing(differentiating),
    "a hook on an activation": lambda: Doing(clipping_its_gradient),
    "checkpointing": lambda: Doing(lambda self, x: checkpoint(self.plain, x, use_reentrant=False)),
    "stored lambdas": with_lambdas,
    "itself through a global": through_a_global,
    "hooks on parameters": with_parameter_hooks,
    "script": lambda: jit("script")(mlp()),
    "a traced part": lambda: nn.Sequential(jit("trace")(mlp(), torch.ones(2, 8)), nn.Linear(4, 4)),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(8, 4)),
    "weight norm": lambda: nn.utils.weight_norm(nn.Linear(8, 4)),
    "a parametrization": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 4)),
    "BatchNorm": lambda: nn.Sequential(mlp(), nn.BatchNorm1d(4), nn.Linear(4, 4)),
    "synchronised BatchNorm": lambda: nn.Sequential(mlp(), nn.SyncBatchNorm(4), nn.Linear(4, 4)),
}


@everywhere
@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_as_in_the_plain_loop(name, devices, reducer):
    batches = [batch(size, seed) for seed, size in enumerate([16, 7, 2, 16])]
    assert_exact(classifying(MODELS[name]), batches, devices, reducer=reducer)


def hook_for_a_while(model, step):
    if step == 0:
        model.handle = [model.register_forward_hook(lambda _, __, y: 3 * y).remove]
    elif step == 2:
        model.handle.pop()()


EDITS = {
    "a buffer in place": lambda m: m.heat.fill_(0.2),
    "a buffer through data": lambda m: m.heat.data.fill_(0.2),
    "a new buffer": lambda m: setattr(m, "heat", torch.tensor(0.2)),
    "a mask": lambda m: m.mask[:4].zero_(),
    "a tensor attribute": lambda m: m.shift.add_(1),
    "a list in a dict": lambda m: m.config["scales"].append(0.2),
    "a new dict": lambda m: setattr(m, "config", {"scales": [0.2]}),
    "a function": lambda m: setattr(m, "function", lambda self, x: 3 * self.plain(x)),
    "weights through data": lambda m: m.weight.data.clamp_(-0.05, 0.05),
    "weights' memory": lambda m: setattr(m.weight, "data", m.weight.data.flip(0)),
    "freezing": lambda m: m.bias.requires_grad_(False),
    "a hook on a parameter": lambda m: m.weight.register_hook(torch.sign),
    "a hook on backward": lambda m: m.register_full_backward_pre_hook(lambda _, g: (g[0].sign(),)),
}


@everywhere
@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_between_steps_reaches_every_device(name, devices, reducer):
    def between(model, step):
        return step == 1 and EDITS[name](model)

    assert_exact(classifying(lambda: Doing(Doing.plain)), None, devices, between, reducer=reducer)


class Gain:
    def __init__(self, value: float):
        self.value = value


class Scriptable(nn.Module):
    def __init__(self, remembers=False):
        super().__init__()
        self.recurrent, self.dropout = nn.LSTM(8, 4, batch_first=True), nn.Dropout(1.0)
        self.heat, self.scales, self.shift, self.remembers = 1.0, [1.0], torch.zeros(8), remembers
        self.gain = jit("script")(Gain)(1.0)
        self.register_buffer("mask", torch.ones(8))

    def forward(self, x):
        y = self.recurrent(((x + self.shift) * self.mask)[:, None])[0][:, 0]
        if self.remembers:
            self.shift = x.mean(0)
        return (y + self.dropout(y)) * self.gain.value / self.heat / self.scales[-1]


def reloaded(script):
    return jit("load")(io.BytesIO(script.save_to_buffer()))


SCRIPT_EDITS = {
    "a number": lambda m: setattr(m, "heat", 0.2),
    "a list": lambda m: setattr(m, "scales", [1.0, 0.2]),
    "an object": lambda m: setattr(m, "gain", Gain(3.0)),
    "a tensor in place": lambda m: m.shift.add_(1),
    "a new tensor": lambda m: setattr(m, "shift", torch.ones(8)),
    "a new buffer": lambda m: setattr(m, "mask", torch.arange(8.0)),
    "a layer's mode": lambda m: m.dropout.eval(),
}


@pytest.mark.parametrize("place", [lambda m: m, reloaded, lambda m: nn.Sequential(m)])
@pytest.mark.parametrize("name", SCRIPT_EDITS)
def test_an_edit_inside_torchscript_reaches_every_device(name, place):
    def between(model, step):
        return step == 1 and SCRIPT_EDITS[name](model[0] if type(model) is nn.Sequential else model)

    make = classifying(lambda: place(jit("script")(Scriptable())))
    assert_exact(make, None, 2, between)
    assert_exact(make, None, 3, between, reducer="copy")


def test_torchscript_predicts_without_dropout_on_every_device():
    model, (x, y) = jit("script")(Scriptable()), batch()
    with tb.Trainer(model, "cross_entropy", None, cpus(2)) as trainer:
        train(trainer, x, y)
        found = trainer.predict(x)
    np.testing.assert_allclose(found, model.eval()(x).detach(), atol=1e-6)


def test_a_state_that_torchscript_carries_keeps_the_pass_whole():
    assert_runs_whole("writes shift", classifying(lambda: jit("script")(Scriptable(True))))


@everywhere
def test_a_hook_comes_and_goes(devices, reducer):
    assert_exact(classifying(mlp), None, devices, hook_for_a_while, reducer=reducer)


@pytest.mark.parametrize("devices", [1, 3])
def test_a_hook_sees_each_row_once_and_fills_the_users_own_list(devices):
    class Recorder:
        def __init__(self):
            self.rows = []

        def hear(self, _layer, inputs, _output):
            self.rows.append(len(inputs[0]))

    model, recorder, seen = mlp(), Recorder(), []
    model[0].register_forward_hook(recorder.hear)
    model[2].register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    with tb.Trainer(model, "cross_entropy", None, cpus(devices)) as trainer:
        trainer.fit([batch()], epochs=2, progress=False)
    assert sum(recorder.rows) == sum(seen) == 32


@pytest.mark.parametrize("earlier", [0, 20_000])
@pytest.mark.parametrize(
    "run",
    [
        lambda trainer, batches: [trainer.predict(x) for x, _ in batches],
        lambda trainer, batches: trainer.fit(batches, accumulate=4, progress=False),
    ],
    ids=["predict", "accumulate"],
)
def test_a_hook_collects_the_rows_in_their_order(run, earlier):
    model, batches, seen = mlp(), [batch(seed=seed) for seed in range(8)], [None] * earlier
    model[0].register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].clone()))
    with tb.Trainer(model, "cross_entropy", None, cpus(3)) as trainer:
        with pytest.warns(tb.SplitWarning, match="from its rows in a list, outside the model"):
            run(trainer, batches)
        assert [x.tolist() for x in seen[earlier:]] == [x.tolist() for x, _ in batches]


def test_a_layer_added_later_trains_and_the_others_keep_their_state():
    def trained(devices):
        torch.manual_seed(0)
        model = mlp()
        with tb.Trainer(model, "cross_entropy", tb.Adam(0.01), cpus(devices)) as trainer:
            train(trainer, *batch())
            model.append(nn.Linear(4, 4))
            added = model[3].weight.detach().clone()
            train(trainer, *batch(seed=1))
            assert (model[3].weight - added).abs().max().item() == pytest.approx(0.01, 1e-3)
            assert trainer._core.group.store.optimizer_state().settings["0.weight"] == 2
        return model.state_dict()

    torch.testing.assert_close(trained(3), trained(1))


@everywhere
def test_sparse_adam_moves_exactly_the_rows_that_the_batch_touched(devices, reducer):
    ids = [torch.tensor([1, 2, 3, 4, 5, 1]), torch.tensor([0, 2, 6, 7, 2, 1])]
    batches = [(ids[0], ids[0] % 4), (ids[1], torch.tensor([0, -100, 1, 2, -100, 3]))]
    make = classifying(lambda: nn.Embedding(9, 4, sparse=True))
    assert_exact(
        make, batches, devices, optimizer=partial(torch.optim.SparseAdam, lr=0.1), reducer=reducer
    )


@dataclass(frozen=True)
class Outputs:
    logits: torch.Tensor
    penalty: torch.Tensor
    name: str = "outputs"


def with_a_penalty(self, x):
    return Outputs(y := self.plain(x), y.square().mean())


@everywhere
def test_a_dataclass_with_a_mean_in_it_reaches_the_loss_whole(devices, reducer):
    def loss(out, y):
        return functional.cross_entropy(out.logits, y) + out.penalty.sqrt()

    assert_exact(lambda: (Doing(with_a_penalty), loss), [batch(7)], devices, reducer=reducer)


def test_predict_returns_the_models_own_class_and_the_whole_batchs_values():
    model, x = Doing(with_a_penalty), batch(7)[0]
    with tb.Trainer(model, "l2", None, cpus(3)) as trainer:
        found = trainer.predict(x)
    assert isinstance(found, Outputs)
    assert found.penalty == pytest.approx(model(x).penalty.item())
    np.testing.assert_allclose(found.logits, model(x).logits.detach(), atol=1e-6)


def remembering(self, x):
    y = self.plain(x + self.shift.tanh())
    self.shift = x.mean(0)
    return y


def tracking(self, x):
    self.heat.lerp_(x.abs().max(), 0.1)
    return nn.Linear.forward(self, x)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda self, x: self.plain(x - x.mean(0)), "mixes rows"),
        (lambda self, x: self.plain(x.cumsum(0)), "mixes rows"),
        (lambda self, x: self.plain(x) * torch.arange(len(x))[:, None], "mixes rows"),
        (lambda self, x: self.plain(x.roll(1, 0) * torch.rand_like(x).ceil()), "mixes rows"),
        (remembering, "forward writes shift"),
        (tracking, "forward writes heat"),
    ],
)
def test_what_no_split_can_give_runs_whole(function, cause):
    assert_runs_whole(cause, classifying(lambda: Doing(function)))
    assert_exact(classifying(lambda: Doing(function)), devices=1)


def test_mixing_behind_a_gate_that_starts_shut_is_seen():
    def make():
        model = Doing(lambda self, x: self.plain(x + self.gate * x.mean(0)))
        model.gate = nn.Parameter(torch.zeros(8))
        return model

    assert_runs_whole("mixes rows", classifying(make), [batch()])


def test_similarities_between_rows_are_predicted_whole():
    model, x = Doing(lambda self, x: self.plain(x) @ self.plain(x).T), batch(8)[0]
    with tb.Trainer(model, "l2", None, cpus(2)) as trainer, pytest.warns(tb.SplitWarning):
        np.testing.assert_allclose(trainer.predict(x), model(x).detach(), atol=1e-5)


@pytest.mark.parametrize("count", [8, 7])
def test_two_views_laid_end_to_end_are_joined_in_order(count):
    def make():
        return Doing(lambda self, x: self.plain(torch.cat([x, x.flip(1)])))

    def loss(p, _):
        first, second = p.chunk(2)
        return functional.cross_entropy(first @ second.T, torch.arange(len(first)))

    assert_exact(lambda: (make(), loss), [batch(count)], devices=3)
    model, x = make(), batch(count)[0]
    with tb.Trainer(model, "l2", None, cpus(3)) as trainer:
        np.testing.assert_allclose(trainer.predict(x), model(x).detach(), atol=1e-6)


def test_a_summed_loss_of_a_model_that_samples_is_still_a_sum():
    def sampling(self, x):
        return (self.plain(x) + 1e-5 * torch.randn(len(x), 4)).square().sum() / 100

    assert_exact(lambda: (Doing(sampling), lambda out, _: out), devices=3)


def test_a_derivative_of_one_output_by_another_runs_on_the_shards():
    def make(wrap=lambda function: function):
        def loss(out, _):
            (slope,) = torch.autograd.grad(out[0].sum(), out[1], create_graph=True)
            return (slope - 1).square().mean()

        return Doing(lambda self, x: (self.plain(x := x.clone().requires_grad_()).tanh(), x)), wrap(
            loss
        )

    assert_exact(make)
    assert_exact(lambda: make(tb.RowWise))


def test_a_pass_whose_write_no_audit_had_seen_is_taken_back_and_run_whole():
    def later(self, x):
        self.calls += 1
        return tracking(self, x) if self.calls == 7 else self.plain(x)

    assert_exact(classifying(lambda: Doing(later)), [batch(seed=seed) for seed in range(7)])


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_time_on_the_first_axis_is_trained_and_predicted_whole(dropout):
    x = torch.randn(10, 4, 8)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout).eval()
    make = lambda: (copy.deepcopy(layer), nn.MSELoss())  # noqa: E731
    error, (message,) = compare(make, [(x, x)])
    assert "first axis is time" in message
    assert dropout or error < 1e-4
    with tb.Trainer(layer, "l2", None, cpus(2)) as trainer, pytest.warns(tb.SplitWarning):
        np.testing.assert_allclose(trainer.predict(x), layer(x).detach(), atol=1e-5)


def test_an_input_that_carries_a_graph_is_refused():
    x, y = batch()
    with (
        tb.Trainer(mlp(), "cross_entropy") as trainer,
        pytest.raises(tb.TrainBridgeError, match="carries a graph"),
    ):
        trainer.train_batch(nn.Linear(8, 8)(x), y)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_stock_networks_get_no_false_alarm(precision):
    model = nn.Sequential(
        *(
            nn.Unflatten(1, (2, 2, 2)),
            nn.Conv2d(2, 4, 1),
            nn.BatchNorm2d(4),
            nn.Dropout2d(),
            nn.Flatten(2),
        ),
        *(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.RReLU(), nn.InstanceNorm1d(4)),
        *(nn.Flatten(), nn.AlphaDropout(), nn.Linear(16, 4)),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", tb.SplitWarning)
        with tb.Trainer(model, "cross_entropy", None, cpus(2), precision=precision) as trainer:
            (results,) = trainer.fit([batch()], [batch()], progress=False)
    assert np.isfinite(results["validate_loss"])


@pytest.mark.parametrize("values", [[-8.0, -6.0, 2.0, 10.0], [3.0]])
@pytest.mark.parametrize("observer", [MinMaxObserver, partial(PerChannelMinMaxObserver, 1)])
def test_an_observers_range_is_that_of_all_rows(values, observer):
    model = nn.Sequential(observer(), nn.Linear(1, 1))
    with tb.Trainer(model, "l2", tb.SGD(0.01), cpus(2)) as trainer:
        train(trainer, torch.tensor(values)[:, None], torch.ones(len(values)))
        assert (model[0].min_val.item(), model[0].max_val.item()) == (min(values), max(values))
        trainer.predict(torch.tensor([[0.0], [20.0]]))
        assert model[0].max_val.item() == 20


def test_the_model_itself_holds_the_averaged_statistics_after_each_step():
    model, (x, y) = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4)), batch()
    with tb.Trainer(model, "cross_entropy", None, cpus(3), sync_batch_norm=False) as trainer:
        train(trainer, x, y)
        train(trainer, x[:3], y[:3])  # Two devices are idle.
        torch.testing.assert_close(model[0].running_mean, 0.09 * x.mean(0) + 0.1 * x[:3].mean(0))


@pytest.mark.parametrize("count", [6, 5, 2])
def test_a_grus_state_has_its_rows_on_the_second_axis(count):
    model, x = nn.GRU(3, 5, num_layers=2, batch_first=True), torch.randn(count, 4, 3)
    with tb.Trainer(model, "l2", devices=cpus(2)) as trainer:
        np.testing.assert_allclose(trainer.predict(x)[1], model(x)[1].detach(), atol=1e-6)

    def loss(out, y):
        return functional.cross_entropy(out[1][-1], y)

    assert_exact(lambda: (copy.deepcopy(model), loss), [(x, torch.arange(count) % 5)])


@pytest.mark.parametrize("count", [3, 2])
def test_a_bare_squeeze_never_gets_a_shard_of_one_row(count):
    def make():
        return Doing(lambda self, x: self.plain(x[:, :, None].squeeze()))

    assert_exact(classifying(make), [batch(count)])
    model, x = make(), batch(count)[0]
    with tb.Trainer(model, "l2", devices=cpus(2)) as trainer:
        np.testing.assert_allclose(trainer.predict(x), model(x).detach(), atol=1e-6)


def test_outputs_of_unequal_length_are_predicted_whole_and_trained_whole():
    def make():
        return Doing(lambda self, x: self.plain(x)[:, : int(x[:, 0].max())])

    model, x = make(), torch.arange(1.0, 5)[:, None].repeat(1, 8)
    with tb.Trainer(model, "l2", devices=cpus(2)) as trainer, pytest.warns(tb.SplitWarning):
        np.testing.assert_allclose(trainer.predict(x), model(x).detach(), atol=1e-6)
    assert_runs_whole(
        "cannot be joined", lambda: (make(), lambda p, _: p.square().mean()), [(x, None)]
    )


def test_a_model_that_differentiates_its_input_is_evaluated_too():
    model, (x, y) = Doing(differentiating), batch()
    with tb.Trainer(model, "cross_entropy", devices=cpus(2)) as trainer:
        expected = functional.cross_entropy(model(x), y).item()
        assert trainer.evaluate([(x, y)])["loss"] == pytest.approx(expected)


def scripted_view(images):
    return images.view(images.size(0), -1)


def edit_through_a_view(y):
    y.flatten(1)[:, ::2].mul_(2)
    return y.flatten(1)


def edit_under_a_view(y):
    part = y[:, :2].view(len(y), -1)
    y.relu_()
    return part


@pytest.mark.parametrize(
    "use",
    [
        edit_through_a_view,
        edit_under_a_view,
        scripted_view,
        lambda y: (y + torch.randn_like(y)).flatten(1),
    ],
)
def test_no_model_can_tell_that_its_images_have_their_channels_last(use):
    use = jit("script")(use) if use is scripted_view else use
    calls = []

    class Model(nn.Conv2d):
        def forward(self, x):
            calls.append(1)
            return use(super().forward(x.view(-1, 2, 2, 2)))[:, :4]

    assert_exact(classifying(lambda: Model(2, 3, 1)), devices=1)
    assert len(calls) == 2 * 4


def test_checkpointing_repeats_a_functional_mask():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.ones(2000))

        def forward(self, x):
            return checkpoint(lambda x: functional.dropout(x * self.w), x, use_reentrant=False)

    model = Model()
    with tb.Trainer(model, lambda p, _: p.sum(1), tb.SGD(1.0), cpus(2)) as trainer:
        for _ in range(10):
            nn.init.ones_(model.w)
            loss = train(trainer, torch.randn(64, 2000), None).loss
            assert (1 - model.w).sum().item() == pytest.approx(loss, abs=1e-2)  # It is linear in w.


def test_one_unseeded_device_draws_the_plain_loops_masks():
    def make():
        return nn.Sequential(
            nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 1), nn.Dropout(), nn.Flatten()
        )

    assert compare(classifying(make), devices=1).error < 1e-4
