"""What is particular to PyTorch, held against plain PyTorch on one device."""

import copy
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import trainbridge as tb
from kits import normal
from reference import assert_close, assert_identical, rows, train
from trainbridge.engines.torch.modes import layout

DEVICES = ["cpu:0", "cpu:1", "cpu:2"]
CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.0, 0.5])
PADDED = np.array([-100, -100, -100, 0, 1, 2, 2])
SHARES = torch.tensor(normal(3, 7, 4)).softmax(1).numpy()


class Smoothed(nn.CrossEntropyLoss):
    def forward(self, prediction, label):
        return super().forward(prediction / 2, label)


LOSS_MODULES = {
    "padding": (nn.CrossEntropyLoss(), PADDED),
    "class weights": (nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1), PADDED),
    "ignored class": (nn.NLLLoss(CLASS_WEIGHTS, ignore_index=2), PADDED.clip(0)),
    "sum": (nn.CrossEntropyLoss(reduction="sum"), PADDED),
    "none": (nn.CrossEntropyLoss(reduction="none"), PADDED),
    "probabilities": (nn.CrossEntropyLoss(CLASS_WEIGHTS), SHARES),
    "subclass": (Smoothed(CLASS_WEIGHTS), PADDED),
    "summing subclass": (Smoothed(reduction="sum"), PADDED),
    "margin": (nn.MultiMarginLoss(weight=CLASS_WEIGHTS), PADDED.clip(0)),
    "squares": (nn.MSELoss(), SHARES),
    "summed squares": (nn.MSELoss(reduction="sum"), SHARES),
    "huber": (nn.HuberLoss(delta=0.3), SHARES),
    "logits": (nn.BCEWithLogitsLoss(pos_weight=CLASS_WEIGHTS), SHARES),
    "batchmean": (nn.KLDivLoss(reduction="batchmean"), SHARES),
    "multi-label": (nn.MultiLabelSoftMarginLoss(), SHARES.round()),
}


def plain_steps(model, loss, x, y, steps=2):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        value = loss(model, model(torch.as_tensor(x)), torch.as_tensor(y)).mean()
        value.backward()
        optimizer.step()
    return value.item(), {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def assert_trains_as_plain_pytorch(model, loss, x, y, tolerance=1e-5):
    value, expected = plain_steps(model, lambda _, p, label: loss(p, label), x, y)
    with tb.Trainer(model, loss, tb.SGD(0.1), DEVICES) as trainer:
        train(trainer, x, y)
        assert train(trainer, x, y).loss == pytest.approx(value, rel=1e-5)
        assert_close(trainer.state_dict(), expected, tolerance)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("case", LOSS_MODULES)
def test_loss_modules_give_what_they_give_on_one_device(case):
    loss, labels = LOSS_MODULES[case]
    assert_trains_as_plain_pytorch(nn.Linear(4, 4), loss, normal(1, 7, 4), labels)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 6)
        self.recurrent = nn.LSTM(6, 6, batch_first=True)
        self.head = nn.Linear(6, 5)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.recurrent(self.embedding(tokens))[0]).transpose(1, 2)


def test_a_tied_language_model_with_padding_trains_as_on_one_device():
    tokens = np.random.default_rng(0).integers(5, size=(3, 20))
    labels = np.roll(tokens, 1)
    labels[0, 2:] = -100
    model = LanguageModel()
    assert_trains_as_plain_pytorch(model, nn.CrossEntropyLoss(), tokens, labels)
    assert model.head.weight is model.embedding.weight
    with tb.Trainer(model, nn.CrossEntropyLoss(), None, DEVICES, ["accuracy"]) as trainer:
        right = trainer.predict(tokens).argmax(1) == labels
        assert trainer.evaluate([(tokens, labels)])["accuracy"] == right.sum() / 42


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
def test_a_model_with_a_computed_weight_can_be_copied():
    model = nn.utils.weight_norm(nn.Linear(4, 3))
    before = model.weight_v.detach().clone()
    with tb.Trainer(model, "cross_entropy", devices=DEVICES) as trainer:
        train(trainer, *rows(6))
    assert not torch.equal(model.weight_v, before)


def test_sparse_doubles_and_channels_last_train_as_on_one_device():
    sparse = nn.Sequential(nn.Embedding(3, 3, sparse=True))
    assert_trains_as_plain_pytorch(sparse, nn.CrossEntropyLoss(), rows(7)[1], rows(7, 1)[1])
    x, y = rows(7)
    doubles = nn.Linear(4, 3).double()
    assert_trains_as_plain_pytorch(doubles, nn.CrossEntropyLoss(), x.astype(float), y, 1e-12)
    convolution = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten()).to(
        memory_format=torch.channels_last
    )
    assert_trains_as_plain_pytorch(convolution, nn.CrossEntropyLoss(), normal(1, 7, 2, 2, 2), y)


def test_a_penalty_that_closes_over_the_model_is_trained_on():
    def penalised(model, prediction, label):
        return nn.functional.cross_entropy(prediction, label) + model.weight.square().sum()

    model = nn.Linear(4, 3)
    _, expected = plain_steps(model, penalised, *rows(7))
    model(torch.ones(4)).sum().backward()  # Left over from the user's own work.
    with tb.Trainer(model, lambda p, y: penalised(model, p, y), tb.SGD(0.1), DEVICES) as trainer:
        trainer.fit([rows(7)], epochs=2)
        assert_close(trainer.state_dict(), expected)


def test_a_data_loader_feeds_named_and_positional_inputs():
    x, y = map(torch.tensor, rows(10))
    model = nn.Bilinear(4, 4, 3)
    states = []
    for inputs in (lambda row: (row, -row), lambda row: {"input2": -row, "input1": row}):
        loader = DataLoader([(inputs(row), label) for row, label in TensorDataset(x, y)], 4)
        with tb.Trainer(copy.deepcopy(model), "cross_entropy", devices=DEVICES) as trainer:
            trainer.fit(loader)
            assert trainer.steps == 3
            states.append(trainer.state_dict())
    assert_identical(*states)


class Functional(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.5, self.training))


@pytest.mark.parametrize(("devices", "deterministic"), [(DEVICES, True), (DEVICES[:1], False)])
def test_functional_dropout_repeats_and_leaves_the_users_generator_alone(devices, deterministic):
    model, states = Functional(4, 3), []
    for _ in range(2):
        torch.rand(1)
        users_state = torch.get_rng_state()
        options = {"seed": 1, "deterministic": deterministic}
        with tb.Trainer(copy.deepcopy(model), "cross_entropy", None, devices, **options) as trainer:
            trainer.fit([rows(30)], epochs=10)
            states.append(trainer.state_dict())
        assert torch.equal(torch.get_rng_state(), users_state)
    assert_identical(*states)


class Recomputing(nn.Sequential):
    recompute = True

    def forward(self, x):
        plain = super().forward
        return checkpoint(plain, x, use_reentrant=False) if self.recompute else plain(x)


@pytest.mark.parametrize("deterministic", [False, True])
def test_recomputed_dropout_repeats_its_mask(deterministic):
    model, states = Recomputing(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 3)), []
    for model.recompute in (True, False):
        options = {"devices": DEVICES, "seed": 0, "deterministic": deterministic}
        with tb.Trainer(copy.deepcopy(model), "cross_entropy", **options) as trainer:
            train(trainer, *rows(9))
            states.append(trainer.state_dict())
    assert_identical(*states)


def test_a_layer_left_in_eval_mode_stays_so_but_a_whole_model_trains():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4))
    model[0].eval()
    with tb.Trainer(model, "cross_entropy", devices=DEVICES) as trainer:
        train(trainer, *rows(9))
        assert [layer.running_mean.any() for layer in model] == [False, True]
        model.eval()
        train(trainer, *rows(9))
        assert model[0].running_mean.any()
        assert not model.training


def test_a_train_method_that_freezes_a_layer_is_called():
    class Freezing(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[0].eval()
            return self

    model = Freezing(*(nn.BatchNorm1d(4) for _ in range(3)))
    model[1].eval()
    with tb.Trainer(model, "cross_entropy", devices=DEVICES) as trainer:
        trainer.fit([rows(9)], [rows(9)], 2, progress=False)
    assert [layer.running_mean.any() for layer in model] == [False, False, True]


def test_a_layer_in_eval_mode_is_put_back_by_its_own_method():
    class Thawing(nn.Linear):
        def train(self, mode=True):
            return super().train(mode).requires_grad_(mode)

    model = nn.Sequential(Thawing(4, 4), Thawing(4, 4))
    model[0].eval()
    with tb.Trainer(model, "cross_entropy", devices=DEVICES) as trainer:
        trainer.fit([rows(9)], [rows(9)], progress=False)
    assert [layer.weight.requires_grad for layer in model] == [False, True]


def test_changed_attributes_and_loaded_state_reach_every_replica():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.LeakyReLU(0.1))
    fresh = copy.deepcopy(model.state_dict())
    with tb.Trainer(model, "cross_entropy", devices=DEVICES) as trainer:
        train(trainer, *rows(9))
        model.load_state_dict(fresh)
        model[1].negative_slope = 0.5
        np.testing.assert_allclose(trainer.predict(-np.ones((3, 4))), -0.5, atol=1e-5)
        train(trainer, *rows(9))
        model.load_state_dict(fresh)
        assert_identical(trainer.state_dict(), {name: t.numpy() for name, t in fresh.items()})
        model[1] = nn.ReLU()
        with pytest.raises(tb.TrainBridgeError, match="make a new one"):
            trainer.train_batch(*rows(9))


def test_a_model_that_cannot_be_copied_says_why():
    model = nn.Linear(4, 3)
    model.lock = threading.Lock()
    with (
        tb.Trainer(model, "cross_entropy", devices=DEVICES) as trainer,
        pytest.raises(tb.TrainBridgeError, match=r"cannot be copied.*lock"),
    ):
        trainer.train_batch(*rows(3))


def test_workers_set_their_own_thread_state_and_leave_the_callers():
    seen, before = [], torch.get_num_threads()

    @tb.RowWise
    def loss(prediction, label):
        seen.append((torch.get_num_threads(), prediction.dtype, prediction.requires_grad))
        return prediction.sum()

    with (
        torch.no_grad(),
        tb.Trainer(nn.Linear(4, 3), loss, devices=DEVICES, threads=3) as three,
        tb.Trainer(nn.Linear(4, 3), loss, devices=DEVICES, threads=1) as one,
    ):
        train(three, *rows(3))
        train(one, *rows(3))
    assert seen == [(3, torch.float32, True)] * 3 + [(1, torch.float32, True)] * 3
    assert torch.get_num_threads() == before


class Convolutional(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(2, 3, 2), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Linear(12, 3)
        self.flatten = flatten

    def forward(self, x):
        return self.head(self.flatten(self.features(x)))


def test_images_run_channels_last_and_train_as_on_one_device():
    layouts = []

    def flatten(x):
        layouts.append(x.is_contiguous())
        return x.flatten(1)

    model = Convolutional(flatten)
    assert_trains_as_plain_pytorch(model, nn.CrossEntropyLoss(), normal(0, 7, 2, 5, 5), rows(7)[1])
    assert layouts == [True] * 2 + [False] * 6
    assert model.features[0].weight.is_contiguous()


def test_images_keep_their_layout_where_the_filters_outweigh_them():
    last = torch.ones(2, 8, 4, 4).to(memory_format=torch.channels_last)
    assert layout.laid_out_for(torch.ones(8, 8, 3, 3), last).is_contiguous()
    assert layout.laid_out_for(torch.ones(2, 8, 3, 3), last) is last
    assert layout.laid_out_for(torch.ones(64, 8, 1, 1), last) is last  # These need no copy.


def test_a_model_that_views_its_images_gets_the_usual_layout_and_no_trace_of_the_attempt():
    def trained(flatten):
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm2d(2), nn.Dropout(0.5), Convolutional(flatten))
        with tb.Trainer(model, "cross_entropy", tb.SGD(0.1), DEVICES, seed=0) as trainer:
            trainer.fit([(normal(0, 7, 2, 5, 5), rows(7)[1])], epochs=2)
            return trainer.state_dict() | {"output": trainer.predict(normal(1, 3, 2, 5, 5))}

    assert_close(trained(lambda x: x.view(len(x), -1)), trained(lambda x: x.flatten(1)))
