"""Captured graphs give what eager passes give."""

import copy
import functools
import os
import random
import textwrap
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import trainbridge as tb
from kits import TorchGpuKit, choose_reducer, normal, replicas_of
from reference import assert_close, rows, train
from trainbridge.engines.torch.device import graphs as graph_cache
from trainbridge.engines.torch.device.graphs import Captured


@pytest.fixture(params=[pytest.param("auto", marks=pytest.mark.gpu)])
def devices(request, monkeypatch):
    choose_reducer(monkeypatch, request.param)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return TorchGpuKit(monkeypatch).devices(2)


@pytest.fixture
def replays(monkeypatch):
    counted, replay = [], Captured.replay
    monkeypatch.setattr(Captured, "replay", lambda *a: counted.append(1) or replay(*a))
    return counted


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 3)
    )


def steps(trainer, count, size=8):
    return [train(trainer, *rows(size, seed)).loss for seed in range(count)]


def with_and_without(
    devices, script, model=None, loss="cross_entropy", optimizer=None, wanted=True, **options
):
    """Run ``script(trainer, model)`` both ways, compare, and return the warnings with graphs."""
    model, ends = model or network(), []
    options.setdefault("sync_batch_norm", False)  # Across devices, that cannot be captured.
    for graphs in (False, wanted):
        own = copy.deepcopy(model)
        chosen = optimizer or tb.SGD(0.1)
        with (
            warnings.catch_warnings(record=True) as said,
            tb.Trainer(own, loss, chosen, devices, graphs=graphs, seed=0, **options) as trainer,
        ):
            warnings.simplefilter("always")
            ends.append({"results": np.array(script(trainer, own), float)} | trainer.state_dict())
    assert_close(ends[1], ends[0], 2e-5)
    return [str(each.message) for each in said]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    "optimizer",
    [
        tb.SGD(lambda update: 0.3 / update, weight_decay=0.1),
        tb.SGD(lambda update: 0.1 * (update != 6), 0.9, weight_decay=0.1, clip=0.05),
        tb.SGD(lambda update: 0.3 / update, 0.9),
        tb.Adam(tb.schedules.cosine(0.05, 9), eps=1e-3, weight_decay=0.1),
        tb.AdamW(tb.schedules.linear(0.05, 9), eps=1e-3, weight_decay=0.3),
        lambda parameters: torch.optim.RMSprop(parameters, eps=1e-2),
    ],
)
def test_dropout_statistics_clipping_and_a_changing_rate_replay(devices, replays, optimizer, count):
    def script(trainer, _):
        return steps(trainer, 8)

    assert not with_and_without(devices[:count], script, optimizer=optimizer, clip_norm=0.5)
    assert len(replays) == 6 * count


def test_metrics_of_the_whole_data_set_and_a_causal_models_own_loss_replay(devices, replays):
    class Causal(nn.Embedding):
        def forward(self, ids, labels):
            logits = super().forward(ids)
            loss = functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
            return {"loss": loss, "logits": logits}

    def script(trainer, _):
        results = []
        for seed in range(8):
            ids = np.random.default_rng(seed).integers(5, size=(6, 7))
            labels = np.where(np.arange(7) > seed % 4, ids, -100)
            result = train(trainer, {"ids": ids, "labels": labels}, None)
            results.append([result.loss, *result.metrics.values()])
        return results

    metrics = ["accuracy", "f1", "auc", "top2", "perplexity"]
    assert not with_and_without(devices, script, Causal(5, 5), None, metrics=metrics)
    assert len(replays) >= 8


def test_padding_and_class_weights_are_inputs(devices, replays):
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]))

    def script(trainer, _):
        results = []
        for seed in range(8):
            loss.weight[0] = 1 + seed
            x, y = rows(8, seed)
            y[: seed % 6] = -100
            result = train(trainer, x, y)
            results.append([result.loss, result.metrics["accuracy"], result.gradient_norm])
        return results

    assert not with_and_without(devices, script, loss=loss, metrics=["accuracy"])
    assert replays


@pytest.mark.gpu
@pytest.mark.parametrize("devices", ["auto", "copy"], indirect=True)
def test_ragged_batches_accumulation_and_evaluation_between_them(devices, replays):
    def script(trainer, _):
        losses = []
        for seed in range(12):
            for size in [8, 5, 2][: 1 + seed % 3]:
                trainer.train_batch(*rows(size, seed))
            losses += trainer.evaluate([rows(6)])["loss"], trainer.step().loss
        return losses

    assert not with_and_without(devices, script)
    assert len(replays) == 2 * 10 + 2 * 6 + 2


def test_a_replay_checks_its_labels_and_its_gradients(devices, replays):
    def script(trainer, _):
        losses, (x, y) = steps(trainer, 4), rows(8)
        with pytest.raises(tb.DataError, match="label 7 is out of range"):
            trainer.train_batch(x, y * 0 + 7)
        assert train(trainer, x * np.nan, y).skipped
        return losses + steps(trainer, 2)

    model = network()
    model[3].p = 0  # An eager pass has drawn its mask by the time that it meets a bad label.
    assert not with_and_without(devices, script, model, skip_non_finite=True)
    assert len(replays) >= 2 * 5


def test_a_load_keeps_the_graphs(devices, replays, tmp_path):
    def script(trainer, _):
        steps(trainer, 4)
        trainer.save(tmp_path / "state")
        first = steps(trainer, 3)
        trainer.load(tmp_path / "state")
        assert steps(trainer, 3) == pytest.approx(first, abs=1e-6)
        return first

    assert not with_and_without(devices, script, optimizer=tb.Adam(0.05, eps=1e-3))
    assert len(replays) == 2 * 8


def halve(weight):
    with torch.no_grad():
        weight.mul_(0.5)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: halve(model[0].weight),
        lambda model: setattr(model[4].weight, "data", model[4].weight.data * 2),
        lambda model: setattr(model[3], "p", 0.6),
        lambda model: model[1].eval(),
        lambda model: model[0].requires_grad_(False),
        lambda model: model[2].register_forward_hook(lambda _, __, output: 2 * output),
        lambda model: model[4].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01)),
    ],
)
def test_an_edit_to_the_model_reaches_its_graphs(devices, replays, edit):
    def script(trainer, model):
        losses = steps(trainer, 4)
        edit(model)
        replays.clear()
        return losses + steps(trainer, 4)

    assert not with_and_without(devices, script)
    assert replays


def test_an_edit_through_data_drops_one_step_and_is_followed_from_then_on(devices):
    def script(trainer, model):
        steps(trainer, 4)
        model[0].weight.data.mul_(2)
        with pytest.raises(tb.TrainBridgeError, match=r"dropped.*edited through \.data"):
            steps(trainer, 1)
        for _ in range(2):
            edited = model[0].weight.data.mul_(4).cpu().clone()
            steps(trainer, 1)
            first, second = (each.context.parameters[0].cpu() for each in replicas_of(trainer))
            assert torch.equal(first, second)
            assert (first - edited).norm() < 0.1 * edited.norm()
        return steps(trainer, 2)

    assert not with_and_without(devices, script)


def test_a_value_that_the_loss_closes_over_is_not_frozen_in(devices, replays):
    settings = {"weight": 1.0}

    def loss(prediction, label):
        return settings["weight"] * functional.cross_entropy(
            prediction, label, reduction="sum"
        ), len(label)

    def script(trainer, _):
        losses = []
        for settings["weight"] in (1.0, 0.25):
            losses += steps(trainer, 5)
        return losses

    assert not with_and_without(devices, script, loss=loss)
    assert replays


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.abs().sum().item() > 0 else -x)


class Flipping(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.coin = random.Random(0)

    def forward(self, x):
        return super().forward(x) * self.coin.choice([1, 2])


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


@pytest.mark.parametrize(
    ("model", "loss", "cause"),
    [
        (lambda: Branching(4, 3), "cross_entropy", "capture failed: the pass reads a value back"),
        (Flipping, "cross_entropy", "draws random numbers on the host"),
        (
            lambda: Counting(4, 3),
            "cross_entropy",
            "keeps changing, most recently in Counting.calls",
        ),
        (
            network,
            lambda p, y: functional.cross_entropy(p, y).sqrt(),
            "needs all the devices' rows",
        ),
    ],
)
def test_what_cannot_be_captured_runs_eagerly_with_one_warning(
    devices, replays, model, loss, cause
):
    (warning,) = with_and_without(devices, lambda trainer, _: steps(trainer, 15), model(), loss)
    assert cause in warning
    assert not replays


@pytest.mark.parametrize("penalty", [False, True])
def test_a_row_wise_loss_is_captured_unless_it_uses_the_first_devices_weights(
    devices, replays, penalty
):
    current = []

    @tb.RowWise
    def loss(prediction, label):
        value = functional.cross_entropy(prediction, label)
        return value + current[-1][0].weight.square().sum() if penalty else value

    def script(trainer, model):
        current.append(model)
        return steps(trainer, 6)

    said = with_and_without(devices, script, loss=loss)
    assert ["first device's weights" in message for message in said] == [True] * penalty
    assert len(replays) == (4 if penalty else 8)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return -gradient


class Calling(nn.Linear):
    scale = 1.0

    def __init__(self, function):
        super().__init__(4, 3)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x)) * self.scale


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("model", [network, lambda: Calling(lambda x: Reversed.apply(x))])
def test_by_default_an_ordinary_model_replays(devices, replays, model, count):
    script = lambda trainer, _: steps(trainer, 5)  # noqa: E731
    assert not with_and_without(devices[:count], script, model(), wanted=None)
    assert len(replays) == 3 * count


class Settings:
    scale = 1.0

    @classmethod
    def now(cls):
        return cls.scale


class Inherited(Settings):
    pass


@pytest.mark.parametrize(
    ("owner", "model"),
    [
        (Calling, lambda: Calling(torch.tanh)),
        (
            Settings,
            lambda: Calling(functools.partial(lambda x, held: x * held.scale, held=Settings)),
        ),
        (Settings, lambda: Calling(lambda x: x * Settings.now())),
        (Settings, lambda: Calling(lambda x: x * Inherited.scale)),
    ],
)
def test_by_default_a_setting_on_a_class_is_not_frozen_in(
    devices, replays, monkeypatch, owner, model
):
    def script(trainer, _):
        losses = []
        for scale in 1.0, 3.0:
            monkeypatch.setattr(owner, "scale", scale)
            losses += steps(trainer, 4)
        return losses

    assert not with_and_without(devices[:1], script, model(), wanted=None)
    assert replays


def test_by_default_a_generator_of_the_models_own_is_not_frozen_in(devices):
    def script(trainer, _):
        generator.manual_seed(0)
        return steps(trainer, 5)

    generator = torch.Generator()
    model = Calling(lambda x: x * torch.rand((), generator=generator))
    assert not with_and_without(devices[:1], script, model, wanted=None)


def test_by_default_graphs_that_never_pay_for_their_capture_are_given_up(devices, replays):
    model = Calling(torch.tanh)
    with tb.Trainer(model, "cross_entropy", tb.SGD(0.1), devices[:1]) as trainer:
        for model.scale in range(1, 16):
            replays.clear()
            steps(trainer, 4)
            assert bool(replays) == (model.scale < 12)


@pytest.mark.parametrize(
    "weight",
    [
        lambda held: lambda: held["trainer"].steps,
        lambda held: lambda: float(held["array"][0]),
        lambda held: lambda: held["foreign"].length,
        lambda _: lambda: float(os.environ["WEIGHT_OF_A_TEST"]),
        lambda held: lambda: held["on the host"],
    ],
)
def test_by_default_a_value_that_cannot_be_watched_is_not_frozen_in(devices, monkeypatch, weight):
    array, foreign, held = np.ones(1), textwrap.TextWrapper(), {}
    on_the_host = torch.ones(())
    scale = weight(held)

    def script(trainer, _):
        every = {"trainer": trainer, "array": array, "foreign": foreign, "on the host": on_the_host}
        held.update({name: x for name, x in every.items() if name in scale.__code__.co_consts})
        losses = []
        for step in range(6):
            array[0] = foreign.length = step
            on_the_host.data.fill_(step)
            monkeypatch.setenv("WEIGHT_OF_A_TEST", str(step))
            losses += steps(trainer, 1)
        return losses

    assert not with_and_without(
        devices[:1], script, Calling(lambda x: x * (1 + scale())), wanted=None
    )


@pytest.mark.parametrize("is_printed", [False, True])
def test_by_default_a_hook_runs_in_every_step(devices, capsys, is_printed):
    seen, model, counts = [], network(), []
    printing, recording = (lambda *_: print("a pass")), (lambda *_: seen.append(1))
    model[0].register_forward_hook(printing if is_printed else recording)
    with tb.Trainer(model, "cross_entropy", tb.SGD(0.1), devices[:1]) as trainer:
        for _ in range(6):
            steps(trainer, 1)
            counts.append(len(seen) + capsys.readouterr().out.count("a pass"))
            seen.clear()
    assert counts[1:] == [1] * 5


def test_by_default_a_card_that_is_short_of_room_runs_eagerly(devices, replays, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1, 1))
    assert not with_and_without(devices, lambda trainer, _: steps(trainer, 4), wanted=None)
    assert not replays


def test_the_cache_is_bounded(devices, replays, monkeypatch):
    monkeypatch.setattr(graph_cache, "MOST_GRAPHS", 2)

    def script(trainer, _):
        return [steps(trainer, 4, size) for size in (4, 6, 8)]

    (warning,) = with_and_without(devices, script)
    assert "over 2 shapes" in warning
    assert len(replays) == 2 * 2 * 2


def test_convolutions_and_recurrence_replay(devices, replays):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.filters, self.gru = nn.Conv2d(2, 3, 2), nn.GRU(4, 3, batch_first=True)

        def forward(self, x):
            return self.gru(self.filters(x).view(len(x), 3, 4))[0][:, -1]

    def script(trainer, _):
        return [
            train(trainer, normal(seed, 6, 2, 3, 3), rows(6, seed)[1]).loss for seed in range(5)
        ]

    assert not with_and_without(devices, script, Model())
    assert len(replays) == 2 * 3


def test_cpu_devices_accept_the_option_and_run_as_usual(replays):
    assert not with_and_without(["cpu:0", "cpu:1"], lambda trainer, _: steps(trainer, 4))
    assert not replays
