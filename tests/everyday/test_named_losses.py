"""A loss of named terms trains as their sum, and reports each."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import trainbridge as tb
from kits import MxnetKit
from oracle import batch, cpus, flat
from reference import classifier, rows, train

X, Y = batch(11)


def masked(p, y):
    return (p[:, 0].square() * (y > 0)).sum() / (y > 0).sum()


TERMS = {
    "means with unlike counts": lambda p, y: {
        "fit": functional.cross_entropy(p, y),
        "size": 0.1 * masked(p, y) + p.abs().mean(),
    },
    "one mean and a zero": lambda p, y: {"off": 0, "size": masked(p, y)},
    "sums": lambda p, y: {"a": p.square().sum() / 50, "b": p.abs().sum() / 9},
    "loops over the rows": lambda p, y: {
        "a": sum(row.square().sum() for row in p) / len(p),
        "b": sum(row.abs().sum() for row in p) / len(p),
    },
}


class Model(nn.Linear):
    def __init__(self, terms=None):
        torch.manual_seed(0)
        super().__init__(8, 4)
        self.terms = terms

    def forward(self, x, y=None):
        return super().forward(x) if y is None else self.terms(super().forward(x), y)


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("where", ["model", "function", "row-wise"])
@pytest.mark.parametrize("name", TERMS)
def test_the_update_and_each_term_are_the_plain_loops(name, where, devices):
    terms = TERMS[name]
    plain, model = Model(), Model(terms)
    wanted = terms(plain(X), Y)
    sum(wanted.values()).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    wanted = {f"train_{n}": x for n, x in wanted.items()}
    wanted |= {f"validate_{n}": x for n, x in terms(plain(X), Y).items()}
    for stage in "train", "validate":
        wanted[f"{stage}_loss"] = sum(x for n, x in wanted.items() if n.startswith(stage))

    loss = {"model": None, "function": terms, "row-wise": tb.RowWise(terms)}[where]
    data = [((X, Y), None) if loss is None else (X, Y)]
    with tb.Trainer(model, loss, tb.SGD(0.1), cpus(devices)) as trainer:
        (found,) = trainer.fit(data, data, progress=False)
    assert found == pytest.approx({n: torch.as_tensor(x).item() for n, x in wanted.items()}, 1e-5)
    torch.testing.assert_close(flat(model), flat(plain), rtol=1e-5, atol=1e-6)


def test_over_several_batches_the_terms_still_add_up_to_the_loss():
    with tb.Trainer(Model(), TERMS["means with unlike counts"], None, cpus(2)) as trainer:
        found = trainer.evaluate([(X[:3], Y[:3]), (X[3:], Y[3:])])
    assert found["fit"] == pytest.approx(functional.cross_entropy(Model()(X), Y).item())
    assert found["fit"] + found["size"] == pytest.approx(found["loss"])


def test_on_mxnet_a_term_may_have_a_value_for_each_row():
    def terms(p, _):
        return {"square": p.square().sum(axis=1), "size": p.abs().mean()}

    x, y = rows(7)
    with classifier(MxnetKit(None), 2, loss=terms) as trainer:
        p = trainer.predict(x)
        wanted = {"square": (p**2).sum(1).mean(), "size": np.abs(p).mean()}
        assert train(trainer, x, y).metrics == pytest.approx(wanted, 1e-5)


@pytest.mark.parametrize(
    ("words", "terms"),
    [
        ("may be their sum already", lambda p, _: {"loss": p.mean(), "part": p.mean()}),
        ("both called accuracy", lambda p, _: {"accuracy": p.mean()}),
        ("Name each with a string", lambda p, _: {0: p.mean()}),
        ("returned a str", lambda p, _: {"part": "none"}),
    ],
)
def test_a_dict_that_could_be_misread_is_refused(words, terms):
    with (
        tb.Trainer(Model(), terms, None, cpus(2), ["accuracy"]) as trainer,
        pytest.raises(tb.TrainBridgeError, match=words),
    ):
        trainer.train_batch(X, Y)


def detector():
    from torchvision.models.detection import FCOS
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    torch.manual_seed(0)
    backbone = nn.Conv2d(3, 32, 8, 8)
    backbone.out_channels = 32
    anchors = AnchorGenerator(((8,),), ((1.0,),))
    return FCOS(backbone, 3, 32, 64, anchor_generator=anchors, score_thresh=0.05)


def photographs(widths):
    """As the usual collate function, tuple(zip(*rows)), gives them."""
    boxes = torch.tensor([[2.0, 2, 20, 24], [10, 8, 30, 30]])
    images = tuple(torch.rand(3, 32, width) for width in widths)
    counts = (1 + index % 2 for index in range(len(widths)))
    return images, tuple({"boxes": boxes[:n], "labels": torch.arange(n)} for n in counts)


@pytest.mark.parametrize("widths", [(32, 32, 32), (32, 64, 40)], ids=["alike", "padded"])
def test_a_torchvision_detector_trains_and_predicts_as_it_is(widths, recwarn):
    plain, model, (images, targets) = detector(), detector(), photographs(widths)
    wanted = plain(images, targets)
    sum(wanted.values()).backward()
    torch.optim.SGD(plain.parameters(), 0.01).step()
    with tb.Trainer(model, None, tb.SGD(0.01), cpus(2)) as trainer:
        (found,) = trainer.fit([(images, targets)], progress=False)
        assert ["pads each image" in str(w.message) for w in recwarn] == [True] * (widths[1] > 32)
        torch.testing.assert_close(flat(model), flat(plain), rtol=1e-4, atol=1e-6)
        for name, term in wanted.items():
            assert found[f"train_{name}"] == pytest.approx(term.item(), 1e-5)

        wanted = [{n: x.detach() for n, x in row.items()} for row in deepcopy(model).eval()(images)]
        assert len(wanted[0]["boxes"])
        for given, times in (list(images), 1), ([(images, targets)] * 2, 2):
            found = [{n: torch.tensor(x) for n, x in row.items()} for row in trainer.predict(given)]
            torch.testing.assert_close(found, wanted * times)
    said = [str(each.message) for each in recwarn if each.category is tb.SplitWarning]
    assert len(said) == (widths[1] > 32)
    assert all('split="always"' in message for message in said)


@pytest.mark.parametrize(("widths", "split"), [((32,) * 4, "auto"), ((32, 64, 64, 40), "always")])
def test_a_detector_predicts_on_every_device(widths, split):
    model, images, seen = detector(), list(photographs(widths)[0]), []
    wanted = [{n: x.detach() for n, x in row.items()} for row in deepcopy(model).eval()(images)]
    model.register_forward_hook(lambda _, given, found: seen.append(len(found)))
    with tb.Trainer(model, None, None, cpus(2), split=split) as trainer:
        found = [{n: torch.tensor(x) for n, x in row.items()} for row in trainer.predict(images)]
    torch.testing.assert_close(found, wanted)
    assert seen[-2:] == [2, 2]


def test_a_detector_says_what_it_needs_to_be_validated_before_it_trains():
    data = [photographs((32, 32))]
    with tb.Trainer(detector(), None, None, cpus(1)) as trainer:
        with pytest.raises(tb.TrainBridgeError, match="a validation_loss"):
            trainer.fit(data, data)
        assert trainer.steps == 0

    def objects(detections, targets):
        assert all("scores" in each for each in detections)
        return sum(len(each["boxes"]) for each in targets), len(detections)

    with tb.Trainer(detector(), None, None, cpus(1), validation_loss=objects) as trainer:
        assert trainer.fit(data, data, progress=False)[0]["validate_loss"] == 1.5


def test_a_detector_whose_own_forward_gives_a_loss_in_evaluation_is_validated():
    model = detector()

    class Always(type(model)):
        def forward(self, pictures, truth):
            was, self.training = self.training, True
            losses, self.training = super().forward(pictures, truth), was
            return sum(losses.values())

    model.__class__, data = Always, [photographs((32, 32))]
    with tb.Trainer(model, None, None, cpus(1)) as trainer:
        assert trainer.evaluate(data)["loss"] == pytest.approx(model(*data[0]).item())


@pytest.mark.parametrize("name", ["total_loss", "objective"])
def test_a_sum_beside_its_own_terms_is_refused(name):
    def loss(out, y):
        near, small = (out - y).square().mean(), out.abs().mean()
        return {"near": near, name: near + 0.1 * small, "small": small}

    with (
        tb.Trainer(nn.Linear(3, 1), loss, devices="cpu:0") as trainer,
        pytest.raises(tb.DataError, match=f'"{name}" may be their sum'),
    ):
        trainer.train_batch(torch.randn(4, 3), torch.randn(4, 1))
