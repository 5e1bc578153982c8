"""A batch that does not fit is trained in pieces if that gives the same update, or says why not."""

import resource
import warnings

import psutil
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import trainbridge as tb
from kits import MxnetKit
from oracle import batch, flat
from reference import OneDevice, assert_close, classifier, classify, rows, train

X, Y = batch(23)
PADDED = Y.masked_fill(torch.arange(23) % 5 < 2, -100)
IN_PIECES = pytest.mark.filterwarnings("ignore:A batch did not fit")


class Room:
    """How many rows fit on a device. The replicas share it."""

    def __init__(self, rows, in_backward=False):
        self.rows, self.in_backward = rows, in_backward

    def __deepcopy__(self, _):
        return self

    def take(self, x):
        if len(x) > self.rows:
            raise torch.OutOfMemoryError("A stand-in for a full card.")


def network(room=None, middle=nn.Tanh):
    def fill(_, __, output):
        if not room.in_backward:
            room.take(output)
        elif output.requires_grad:
            output.register_hook(room.take)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 6), middle(), nn.Linear(6, 4))
    if room:
        model[0].register_forward_hook(fill)
    return model


def masked(p, y):
    return (p[:, 0].square() * (y > 0)).sum() / (y > 0).sum()


LOSSES = {
    "stock": nn.CrossEntropyLoss(),
    "a function": lambda p, y: cross_entropy(p, y),
    "a sum": lambda p, y: cross_entropy(p, y, reduction="sum") / 20,
    "two terms": lambda p, y: {"fit": cross_entropy(p, y), "size": masked(p, y)},
}


def plain(loss, steps):
    model = network()
    for x, y in steps:
        model.zero_grad()
        value = loss(model(x), y)
        (value := sum(value.values()) if isinstance(value, dict) else value).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    return flat(model), value.item()


@pytest.mark.parametrize(("devices", "in_backward"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("name", LOSSES)
def test_pieces_give_the_plain_update_and_are_remembered_and_told_once(
    torch_kit, name, devices, in_backward
):
    model, data = network(Room(4, in_backward)), [(X, PADDED)] * 3
    metrics = {"rows": tb.RowWise(lambda p, y: (len(p), None))}
    made = model, LOSSES[name], tb.SGD(0.1), torch_kit.devices(devices), metrics
    with warnings.catch_warnings(record=True) as said, tb.Trainer(*made) as trainer:
        warnings.simplefilter("always")
        trainer.fit(data[:2], progress=False)
        sizes = []
        model.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))
        evaluated = trainer.evaluate(data[:1])["loss"]
        sizes.clear()
        result = train(trainer, *data[2])
    weights, loss = plain(LOSSES[name], data)
    torch.testing.assert_close(flat(model), weights, rtol=1e-5, atol=1e-6)
    assert (result.loss, result.rows, result.metrics["rows"]) == (pytest.approx(loss, 1e-5), 23, 23)
    assert evaluated == pytest.approx(loss, 1e-5)
    assert max(sizes) == 3
    assert ["pieces of at most 3 rows" in str(each.message) for each in said] == [True]


@IN_PIECES
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_later_batch_of_a_step_keeps_the_earlier_ones_and_its_own_shard_that_fitted(in_backward):
    model = network(Room(8, in_backward))
    with tb.Trainer(model, LOSSES["stock"], tb.SGD(0.1), "cpu:0,cpu:1") as trainer:
        trainer.train_batch(X[:6], PADDED[:6])
        assert train(trainer, X[6:], PADDED[6:]).rows == 23  # Shards of 9 and 8.
    wanted, _ = plain(LOSSES["stock"], [(X, PADDED)])
    torch.testing.assert_close(flat(model), wanted, rtol=1e-5, atol=1e-6)


@IN_PIECES
def test_a_step_that_a_failed_backward_has_spoilt_is_dropped_and_then_goes_through():
    model, loss = network(Room(8, in_backward=True)), LOSSES["a function"]

    def step():
        trainer.train_batch(X[:6], Y[:6])
        train(trainer, X[6:], Y[6:])

    with tb.Trainer(model, loss, tb.SGD(0.1), "cpu:0,cpu:1") as trainer:
        with pytest.raises(tb.DeviceError, match=r"step was dropped\. Train on them again"):
            step()
        step()
    torch.testing.assert_close(flat(model), plain(loss, [(X, Y)])[0], rtol=1e-5, atol=1e-6)


class Centring(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def at_random(p, y):
    weights = torch.rand(len(y))
    return cross_entropy(p, y) + (p[:, 0] * weights).sum() / weights.sum()


@pytest.mark.parametrize(
    ("words", "middle", "loss", "options"),
    [
        ("BatchNorm takes statistics", lambda: nn.BatchNorm1d(6), "cross_entropy", {}),
        (
            "BatchNorm takes statistics",
            lambda: nn.BatchNorm1d(6, track_running_stats=False),
            "cross_entropy",
            {"sync_batch_norm": False},
        ),
        ("mixes rows", Centring, "cross_entropy", {"split": "always"}),
        ("no sum or mean", nn.Tanh, lambda p, y: cross_entropy(p, y).sqrt(), {}),
        ("keeps a state", lambda: nn.utils.spectral_norm(nn.Linear(6, 6)), "cross_entropy", {}),
        ("counts are random", nn.Tanh, at_random, {}),
        (
            "top sees the whole",
            nn.Tanh,
            "cross_entropy",
            {"metrics": {"top": lambda p, _: p.max()}},
        ),
    ],
)
def test_where_pieces_would_change_the_result_the_error_says_why(words, middle, loss, options):
    model = network(Room(12), middle)
    before = flat(*model[::2])
    with tb.Trainer(model, loss, None, "cpu:0", **options) as trainer:
        with pytest.raises(
            tb.DeviceError, match=f"cpu:0.*memory.*{words}.*another result.*stand-in"
        ):
            train(trainer, X, Y)
        assert torch.equal(flat(*model[::2]), before)
        assert train(trainer, X[:12], Y[:12]).rows == 12


@pytest.mark.parametrize("devices", ["cpu:0", "cpu:0,cpu:1"])
def test_a_loss_that_looks_like_a_mean_only_on_the_rows_that_fit_is_refused(devices):
    def hardest(p, y):
        return cross_entropy(p, y, reduction="none").topk(min(14, len(y))).values.mean()

    with (
        tb.Trainer(network(Room(8, in_backward=True)), hardest, None, devices) as trainer,
        pytest.raises(tb.DeviceError, match="no sum or mean"),
    ):
        train(trainer, X, Y)


class Capacity(nn.Module):
    """In training, an expert takes only so many rows."""

    def forward(self, x):
        taken = torch.zeros(len(x), 1)
        taken[x[:, 0].topk(min(14, len(x)) if self.training else len(x)).indices] = 1
        return x + taken * x.tanh()


@pytest.mark.parametrize("devices", ["cpu:0", "cpu:0,cpu:1"])
def test_mixing_that_needs_more_rows_than_fit_with_gradients_is_refused(devices):
    model = network(Room(12, in_backward=True), Capacity)
    with (
        tb.Trainer(model, "cross_entropy", None, devices) as trainer,
        pytest.raises(tb.DeviceError, match="mixes rows"),
    ):
        train(trainer, X, Y)


@IN_PIECES
def test_a_frozen_batch_norm_is_no_obstacle():
    model = network(Room(12), lambda: nn.BatchNorm1d(6).eval())
    wanted = cross_entropy(network(None, lambda: nn.BatchNorm1d(6).eval())(X), Y).item()
    with tb.Trainer(model, "cross_entropy", None, "cpu:0") as trainer:
        assert train(trainer, X, Y).loss == pytest.approx(wanted)


@IN_PIECES
def test_mxnets_own_error_is_understood():
    kit = MxnetKit(None)

    def forward(w, x):
        return classify(kit)(w, x + kit.petabyte_beside(x) if x.shape[0] > 5 else x)

    reference = OneDevice(kit)
    with classifier(kit, 1, forward=forward) as trainer:
        assert train(trainer, *rows(8)).loss == pytest.approx(reference.step(*rows(8)))
        assert_close(trainer.state_dict(), reference.weights)


def test_a_batch_goes_through_under_a_cap_on_memory():
    def wide():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(2, 1 << 16), nn.ReLU(), nn.Linear(1 << 16, 1))

    x, reference = torch.randn(1024, 2), wide()  # Each activation would take 256 MiB.
    for part in x.chunk(16):
        (mse_loss(reference(part), part[:, :1]) / 16).backward()
    torch.optim.SGD(reference.parameters(), 1e-4).step()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    with tb.Trainer(model := wide(), nn.MSELoss(), tb.SGD(1e-4), "cpu:0") as trainer:
        trainer.evaluate([(x[:64], x[:64, :1])])  # Its threads start.
        cap = psutil.Process().memory_info().vms + (250 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (cap, limits[1]))
        try:
            with pytest.warns(RuntimeWarning, match="trained in pieces"):
                train(trainer, x, x[:, :1])
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
    torch.testing.assert_close(flat(model), flat(reference), rtol=0, atol=1e-7)
