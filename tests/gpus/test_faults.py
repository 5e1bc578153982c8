"""What goes wrong with cuDNN and with a card's generator. Each runs on CPU devices too."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import trainbridge as tb
from kits import normal
from reference import assert_identical, rows, steps, train
from trainbridge.engines.torch import engine
from trainbridge.engines.torch.ops import layers

SEQUENCES = normal(0, 16, 5, 4), rows(16)[1]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kind(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=[1, 2])
def devices(request, kind):
    return [f"cpu:{index}" if kind == "cpu" else "gpu:0" for index in range(request.param)]


class Recurrent(nn.Module):
    def __init__(self, flattens=False, **options):
        super().__init__()
        self.flattens = flattens
        self.lstm, self.head = nn.LSTM(4, 8, batch_first=True, **options), nn.Linear(8, 3)

    def forward(self, x):
        if self.flattens:
            self.lstm.flatten_parameters()
            for weight in self.lstm.parameters() if x.is_cpu else ():
                weight.data = weight.data.clone()  # What that call does on a GPU.
        return self.head(self.lstm(x)[0][:, -1])


class Attending(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout, batch_first=True)

    def forward(self, x):
        return self.layer(x).mean(1)


def convolutional():
    return nn.Sequential(
        nn.Unflatten(1, (1, 5)),
        nn.Conv2d(1, 8, 2),
        nn.Tanh(),
        nn.Conv2d(8, 8, 2, 2),
        nn.Flatten(),
        nn.Linear(16, 3),
    )


@pytest.mark.parametrize("make", [Recurrent, lambda: Recurrent(True), Attending, convolutional])
def test_a_network_trains_as_in_a_plain_loop_and_draws_no_warning(devices, make):
    model = make()
    plain, expected = copy.deepcopy(model), []
    sgd = torch.optim.SGD(plain.parameters(), 0.5)
    for _ in range(5):
        sgd.zero_grad()
        loss = functional.cross_entropy(
            plain(torch.tensor(SEQUENCES[0])), torch.tensor(SEQUENCES[1])
        )
        loss.backward()
        sgd.step()
        expected.append(loss.item())
    with (
        warnings.catch_warnings(),
        tb.Trainer(model, "cross_entropy", tb.SGD(0.5), devices) as trainer,
    ):
        warnings.simplefilter("error")
        assert steps(trainer, *SEQUENCES, 5) == pytest.approx(expected, rel=1e-3)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-3, rtol=0)


def test_an_lstm_in_a_python_block_is_saved_as_trained(devices):
    function = engine.native_function(Recurrent(flattens=True))
    first = [weight.tensor.detach().numpy().copy() for weight in function.weights()]
    model = engine.functional_model(lambda w, x: function(w, x[0], True), first, [False] * 6)
    with tb.Trainer(model, "cross_entropy", tb.SGD(0.5), devices) as trainer:
        losses = steps(trainer, *SEQUENCES, 5)
        saved = list(trainer.state_dict().values())
    plain = Recurrent()
    plain.load_state_dict(dict(zip(plain.state_dict(), map(torch.tensor, first), strict=True)))
    with tb.Trainer(plain, "cross_entropy", tb.SGD(0.5), "cpu:0") as trainer:
        assert steps(trainer, *SEQUENCES, 5) == pytest.approx(losses, rel=1e-3)
        for found, expected in zip(saved, trainer.state_dict().values(), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("biases", [0, 2])
def test_javas_lstm_gives_cudnn_its_weights_in_one_piece(kind, biases):
    weights = [torch.randn(shape) for shape in [(32, 4), (32, 8), (32,), (32,)][: 2 + biases]]
    arguments = torch.randn(5, 2, 4), torch.zeros(2, 8), torch.zeros(2, 8), *weights
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = layers.lstm(*(x.to(kind) for x in arguments))
    plain = nn.LSTM(4, 8, bias=bool(biases))
    plain.load_state_dict(dict(zip(plain.state_dict(), weights, strict=True)))
    torch.testing.assert_close(found[:-1].cpu(), plain(arguments[0])[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_under_bf16_an_rnn_gives_float32_and_its_summed_loss_does_not_overflow(devices, layer):
    class Outputs(layer):
        def forward(self, x):
            return super().forward(x)[0]

    model, x = Outputs(4, 8, batch_first=True), normal(0, 256, 64, 4)
    expected = functional.mse_loss(model(torch.tensor(x)), torch.ones(256, 64, 8)).item()
    with tb.Trainer(model, nn.MSELoss(), None, devices, precision="bf16") as trainer:
        assert trainer.predict(x[:8]).dtype == np.float32
        assert train(trainer, x, np.ones((256, 64, 8), "f")).loss == pytest.approx(expected, 1e-3)


def noisy_run(make, devices, between=lambda: None, **options):
    torch.manual_seed(0)
    with tb.Trainer(make(), "cross_entropy", tb.SGD(0.1), devices, **options) as trainer:
        steps(trainer, *SEQUENCES, 3)
        between()
        steps(trainer, *SEQUENCES, 3)
        return trainer.state_dict()


def dropping():
    return nn.Sequential(nn.Flatten(), nn.Linear(20, 64), nn.Dropout(0.5), nn.Linear(64, 3))


@pytest.mark.parametrize("make", [dropping, lambda: Attending(0.3)])
def test_manual_seed_alone_repeats_a_run_whenever_it_is_called(devices, make):
    def reseeded(seed):
        return noisy_run(
            make, devices, lambda: torch.manual_seed(seed), deterministic=devices[0] == "gpu:0"
        )

    first = reseeded(1)
    assert_identical(reseeded(1), first)
    assert not all(map(np.array_equal, reseeded(2).values(), first.values()))


def test_another_trainer_does_not_disturb_a_seeded_one(devices):
    def another():
        noisy_run(dropping, devices)

    assert_identical(
        noisy_run(dropping, devices, another, seed=1), noisy_run(dropping, devices, seed=1)
    )


def test_a_deterministic_run_with_convolutions_repeats(devices):
    assert_identical(*(noisy_run(convolutional, devices, seed=1, deterministic=True) for _ in "12"))


def test_an_lstm_with_dropout_resumes_exactly(devices, tmp_path):
    start, ends = Recurrent(num_layers=2, dropout=0.5), []
    for resumes in (False, True):
        with tb.Trainer(
            copy.deepcopy(start), "cross_entropy", tb.SGD(0.1), devices, seed=1
        ) as trainer:
            steps(trainer, *SEQUENCES, 0 if resumes else 2)
            (trainer.load if resumes else trainer.save)(tmp_path / "state")
            steps(trainer, *SEQUENCES, 2)
            ends.append(trainer.state_dict())
    assert_identical(*ends)
