"""On a batch that cannot be cut, a sum stays a sum and a mean a mean, or the loss is refused."""

import operator
from functools import partial, reduce
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import trainbridge as tb
from exact.test_whole_batches import Network, graph
from kits import MxnetKit
from reference import classifier_weights, classify, rows
from trainbridge.engines.torch.ops import operations

GRAPHS = [((g.nodes, g.edges), g.y) for g in (graph(0), graph(1))]
SCRIPTED = torch.jit.CompilationUnit("def total(x):\n    return x.sum()\n")
ZERO, HALF = torch.tensor(0.0), torch.tensor(0.5)


def summed(p, y):
    return cross_entropy(p, y, reduction="sum")


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, y: 0.1 * summed(p, y),
        lambda p, y: (0.5 * p.square()).sum(),
        lambda p, y: (summed(p, y) / 100, None),
        lambda p, y: summed(p, y) / len(y),
        lambda p, y: cross_entropy(p, y) * 7,  # The second graph has so many nodes.
        lambda p, y: p.square().mean(1).sum() / len(y),
        lambda p, y: (p[:, 0] * (y > 0)).sum() / (y > 0).sum().clamp(min=1),
        lambda p, y: cross_entropy(p, y, reduction="none"),
        lambda p, y: sum(cross_entropy(p * scale, y) for scale in (1, 2, 3)),
        lambda p, y: sum(cross_entropy(p[i], y[i]) for i in range(len(y))) / len(y),
    ],
)
def test_two_graphs_give_what_their_nodes_would_together(loss):
    model = Network()
    wanted = loss(torch.cat([model(*x) for x, _ in GRAPHS]), torch.cat([y for _, y in GRAPHS]))
    wanted = wanted[0] if isinstance(wanted, tuple) else wanted.mean()
    with tb.Trainer(model, loss, None, "cpu:0") as trainer:
        assert trainer.evaluate(GRAPHS)["loss"] == pytest.approx(wanted.item(), 1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, y: summed(p, y) / 100,
        lambda p, y: summed(p, y) / torch.tensor(100.0),
        lambda p, y: summed(p, y) * (1 / len(y)),
        lambda p, y: p.square().mean(1).sum(),
        lambda p, y: cross_entropy(p, y) * len(y),
        lambda p, y: p[y > 0, 0].mean() * (y > 0).sum(),
        lambda p, y: p[:, 0] @ p[:, 0],
        lambda p, y: torch.einsum("ij,ij", p, p),
        lambda p, y: p.norm(1),
        lambda p, y: p.norm() ** 2,
        lambda p, y: torch.linalg.vector_norm(p).square() / 2,
        lambda p, y: torch.dist(p, p * 0).pow(2) + summed(p, y),
        lambda p, y: (p @ p.T).trace(),
        lambda p, y: torch.linalg.vecdot(p[:, 0], p[:, 1]),
        lambda p, y: torch.where(y.sum() > 0, summed(p, y), 0),
        lambda p, y: SCRIPTED.total(p),
        lambda p, y: SCRIPTED.total(p).type_as(p).clamp(max=HALF),
        lambda p, y: torch.tensor(0.5) * p.norm() ** 2,
        lambda p, y: summed(p, y) * float(np.float32(1 / len(y))),
        lambda p, y: p[:10, 0].square().sum() * (1 / len(p[:10])),
        lambda p, y: sum(cross_entropy(p[i], y[i]) for i in range(len(y))),
        lambda p, y: sum(row[0] ** 2 for row in p[:4]),
        lambda p, y: sum(x**2 for x in p[:, 0].repeat(65)[:65]),
    ],
)
def test_what_may_be_a_sum_or_a_mean_is_refused(loss):
    with (
        tb.Trainer(Network(), loss, None, "cpu:0") as trainer,
        pytest.raises(tb.TrainBridgeError, match=r"\(sum, count\) for a mean, or \(sum, None\)"),
    ):
        trainer.fit(GRAPHS, accumulate=2)


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, y: sum(p[:count].square().mean() for count in (2, 3, 5)),
        lambda p, y: sum((1e-4 * p[0].sum() for _ in range(80)), cross_entropy(p, y)),
        lambda p, y: sum(cross_entropy(p * head, y) for head in range(len(GRAPHS[1][1]))),
        lambda p, y: cross_entropy(p, y).sqrt(),
        lambda p, y: (p.square().sum() / len(y)).sqrt(),
        lambda p, y: p.norm() ** 2 / len(y),
        lambda p, y: (p - 1).norm() / p.detach().norm(),
        lambda p, y: p.abs().max(),
        lambda p, y: -p.log_softmax(1)[0, y[0]],
        lambda p, y: cross_entropy(p, y) + 0.1 * p.norm(),
        lambda p, y: cross_entropy(p, y).sqrt().type_as(p),
        lambda p, y: HALF * cross_entropy(p, y).sqrt().to(p),
        lambda p, y: cross_entropy(p, y).clamp(min=HALF),
        lambda p, y: torch.where(y.sum() > 0, cross_entropy(p, y), p.new_tensor(0.0)),
        lambda p, y: -p[0].log_softmax(0).gather(0, y[0]),
    ],
)
def test_a_loss_that_is_no_sum_and_no_plain_mean_is_weighed_by_its_labels(loss):
    model = Network()
    wanted = np.average([loss(model(*x), y).item() for x, y in GRAPHS], weights=[6, 7])
    with tb.Trainer(model, loss, None, "cpu:0") as trainer:
        assert trainer.evaluate(GRAPHS)["loss"] == pytest.approx(wanted, 1e-5)


def test_a_coefficient_stays_one_on_a_batch_whose_size_is_its_reciprocal():
    model, size = Network(), len(GRAPHS[1][1])
    wanted = sum(summed(model(*x), y) for x, y in GRAPHS) / size
    with tb.Trainer(model, lambda p, y: summed(p, y) * (1 / size), None, "cpu:0") as trainer:
        assert trainer.evaluate(GRAPHS)["loss"] == pytest.approx(wanted.item(), 1e-5)


def test_a_constant_coefficient_is_one_though_every_batch_has_its_reciprocal_as_size():
    model, data = Network(), [((g.nodes, g.edges), g.y) for g in (graph(0, 100), graph(1, 100))]
    wanted = 0.01 * sum(summed(model(*x), y) for x, y in data)
    with tb.Trainer(model, lambda p, y: 0.01 * summed(p, y), None, "cpu:0") as trainer:
        assert trainer.evaluate(data)["loss"] == pytest.approx(wanted.item(), 1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, y: cross_entropy(p, y) / 1,
        lambda p, y: sum([cross_entropy(p, y)]) / 1,
        lambda p, y: torch.stack([cross_entropy(p, y)]).mean(),
    ],
)
def test_a_mean_over_one_may_be_a_loops_only_item_and_is_refused_once_that_matters(loss):
    model = Network()
    *alike, other = [((g.nodes, g.edges), g.y) for g in (graph(0, 5), graph(1, 5), graph(2, 40))]
    wanted = sum(summed(model(*x), y) for x, y in alike) / 10
    with tb.Trainer(model, loss, None, "cpu:0") as trainer:
        assert trainer.evaluate(alike)["loss"] == pytest.approx(wanted.item(), 1e-5)
        with pytest.raises(tb.TrainBridgeError, match="a constant or a loop's length"):
            trainer.evaluate([*alike, other])


class OwnLoss(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.body, self.heads = nn.Linear(3, 3), nn.ModuleList(nn.Linear(3, 3) for _ in range(4))
        self.loss = loss

    def forward(self, batch):
        return self.loss(self, batch.items)

    def error(self, x):
        return (self.body(x) - x).square()

    def penalty(self):
        return 0.1 * sum(w.square().mean() for _ in range(9) for w in self.parameters())


def items(*counts):
    """Each has four rows. There are no labels."""
    return [(SimpleNamespace(items=list(torch.randn(n, 4, 3))), None) for n in counts]


def in_place(model, xs):
    loss = torch.zeros(())
    for x in xs:
        loss += mse_loss(model.body(x), x)
    return loss


def by_masks(model, xs, numbers=range):
    errors, owner = model.error(torch.cat(xs)).mean(1), torch.arange(4 * len(xs)) // 4
    return sum((errors * (owner == i)).sum() / (owner == i).sum() for i in numbers(len(xs)))


def by_columns(model, xs):
    errors = model.error(torch.stack(xs, 1))
    return sum(errors[:, i].mean() for i in range(len(xs)))


def slope(model, x):
    x = x.clone().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(model.body(x).tanh().sum(), x, create_graph=True)[0]


LOOPS = {
    "means": lambda m, xs: sum(m.error(x).mean() for x in xs),
    "in place": in_place,
    "own counts": lambda m, xs: sum(m.error(x).sum() / len(x) for x in xs),
    "one forward": lambda m, xs: sum(each.mean() for each in m.error(torch.stack(xs))),
    "stacked": lambda m, xs: torch.stack([m.error(x).mean() for x in xs]).sum(),
    "masks": by_masks,
    "masks by a tensor": lambda m, xs: by_masks(m, xs, torch.arange),
    "derivatives": lambda m, xs: sum(r.mean() for x in xs for r in (slope(m, x), m.error(x))),
    "roots": lambda m, xs: sum(m.error(x).mean().sqrt() for x in xs),
    "two for each": lambda m, xs: sum(m.error(x).mean() + m.body(x).abs().mean() for x in xs),
    "a penalty": lambda m, xs: sum(m.error(x).mean() for x in xs) + m.penalty(),
    "over a constant": lambda m, xs: sum(m.error(x).mean() for x in xs) / 10,
}


@pytest.mark.parametrize(
    ("loss", "counts"),
    [
        *((loss, (4, 4)) for loss in LOOPS.values()),
        (LOOPS["means"], (1, 2)),
        (LOOPS["roots"], (1,) * 20 + (2,)),
        (by_columns, (2, 3)),
    ],
    ids=[*LOOPS, "one item at first", "one item for long", "columns"],
)
def test_a_loop_that_adds_up_its_items_means_is_refused(loss, counts):
    with (
        tb.Trainer(OwnLoss(loss), None, None, "cpu:0") as trainer,
        pytest.raises(tb.TrainBridgeError, match=r"\(sum, count\) for a mean, or \(sum, None\)"),
    ):
        trainer.evaluate(items(*counts))


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, xs: sum(m.error(x).mean() for x in xs) / len(xs),
        lambda m, xs: sum(m.error(x).mean() / len(xs) for x in xs),
        lambda m, xs: sum(m.error(x).sum() / len(x) for x in xs) / len(xs),
        lambda m, xs: torch.stack([m.error(x).mean() for x in xs]).mean() + m.penalty(),
        lambda m, xs: sum(m.error(x).sum() for x in xs) / (torch.cat(xs) > -1).sum(),
        lambda m, xs: sum((m.error(x).sum() for x in xs), torch.tensor(0.0)),
        lambda m, xs: by_masks(m, xs) / len(xs),
    ],
)
@pytest.mark.parametrize("counts", [(1, 4, 70), (1,) * 20 + (2, 3)])
def test_a_loop_that_is_a_mean_or_a_sum_accumulates_as_one_large_batch(loss, counts):
    model, data = OwnLoss(loss), items(*counts)
    whole = loss(model, [x for batch, _ in data for x in batch.items])
    wanted = model.body.weight.detach() - torch.autograd.grad(whole, model.body.weight)[0]
    with tb.Trainer(model, None, tb.SGD(1.0), "cpu:0,cpu:1") as trainer:
        trainer.fit(data, accumulate=len(data), progress=False)
    torch.testing.assert_close(model.body.weight.detach(), wanted, rtol=1e-4, atol=1e-4)


def never_adding_to_zero(model, xs):
    return reduce(operator.add, (model.error(x).mean() for x in xs)) / len(xs)


def ragged(*batches):
    """Each batch is the numbers of its items' rows."""
    return [(SimpleNamespace(items=[torch.randn(n, 3) for n in each]), None) for each in batches]


@pytest.mark.parametrize(
    "loss", [never_adding_to_zero, lambda m, xs: LOOPS["roots"](m, xs) / len(xs)]
)
def test_once_a_loop_has_shown_itself_an_only_item_of_any_size_counts_as_one(loss):
    model, data = OwnLoss(loss), ragged([5], [2, 9], [30], [7])
    wanted = loss(model, [x for batch, _ in data for x in batch.items])
    with tb.Trainer(model, None, None, "cpu:0") as trainer:
        assert trainer.evaluate(data)["loss"] == pytest.approx(wanted.item(), 1e-5)


@pytest.mark.parametrize(
    ("loss", "counts"),
    [
        (lambda m, xs: by_columns(m, xs) / len(xs), (2, 3)),
        (lambda m, xs: LOOPS["means"](m, xs) / torch.ones(len(xs)).sum(), (1, 3)),
    ],
)
def test_a_loop_that_earlier_batches_hid_is_refused(loss, counts):
    with (
        tb.Trainer(OwnLoss(loss), None, None, "cpu:0") as trainer,
        pytest.raises(tb.TrainBridgeError, match="earlier batches did not show"),
    ):
        trainer.evaluate(items(*counts))


def test_a_plain_loss_is_soon_followed_no_more_and_still_knows_its_penalty(monkeypatch):
    def loss(model, xs):
        return model.error(torch.cat(xs)).mean() + model.penalty()

    model, data, followed = OwnLoss(loss), items(*range(1, 25)), []
    follow = operations.following_lineage
    monkeypatch.setattr(
        operations,
        "following_lineage",
        lambda only: followed.append(not only) or follow(only),
    )
    wanted = loss(model, [x for batch, _ in data for x in batch.items])
    with tb.Trainer(model, None, None, "cpu:0") as trainer:
        assert trainer.evaluate(data)["loss"] == pytest.approx(wanted.item(), 1e-5)
    assert followed[0]
    assert not any(followed[-5:])


def physics(model, xs):
    return slope(model, xs[0]).square().mean() + sum(model.error(edge).mean() for edge in xs[1:])


def residuals(model, xs):
    each = slope(model, xs[0]), model.body(xs[1]), model.body(xs[2]) - 1
    return sum(residual.square().mean() for residual in each)


def rollout(model, xs):
    state, loss = xs[0], 0
    for x in xs[1:]:
        state = model.body(state)
        loss = loss + mse_loss(state, x)
    return loss


SEVERAL_TERMS = {
    "physics": physics,
    "residuals in a loop": residuals,
    "written out": lambda m, xs: m.error(xs[0]).mean() + m.error(xs[1]).mean(),
    "heads": lambda m, xs: sum(mse_loss(h(xs[0]), y) for h, y in zip(m.heads, xs, strict=False)),
    "columns": lambda m, xs: sum(mse_loss(m.body(xs[0])[:, k], xs[k][:, 0]) for k in range(3)),
    "masked columns": lambda m, xs: sum(
        m.error(xs[0])[xs[k][:, 0] < 9, k].mean() for k in range(3)
    ),
    "masked heads": lambda m, xs: sum(
        (h(xs[0]) * (mask := xs[1].sign().abs().long() + k == k + 1)).sum() / mask.sum()
        for k, h in enumerate(m.heads)
    ),
    "classes": lambda m, xs: sum(
        (m.error(xs[0]) * ((xs[1] > 0).long() == k)).mean() for k in range(2)
    ),
    "a rollout": rollout,
}


@pytest.mark.parametrize("loss", SEVERAL_TERMS.values(), ids=SEVERAL_TERMS)
def test_several_means_that_are_not_of_items_are_averaged_over_batches(loss):
    model, data = OwnLoss(loss), items(4, 4, 3 if loss is not rollout else 4)
    wanted = np.mean([model(batch).item() for batch, _ in data])
    with tb.Trainer(model, None, None, "cpu:0") as trainer:
        assert trainer.evaluate(data)["loss"] == pytest.approx(wanted, 1e-5)


@pytest.mark.long
def test_a_compiled_model_has_its_heads_borne_and_its_loop_refused():
    def evaluated(loss):
        model = torch.compile(OwnLoss(loss), backend="eager")
        with tb.Trainer(model, None, None, "cpu:0") as trainer:
            return trainer.evaluate(items(4, 4))["loss"]

    assert evaluated(SEVERAL_TERMS["heads"]) > 0
    with pytest.raises(tb.TrainBridgeError, match="one value for each item"):
        evaluated(LOOPS["means"])


def test_under_compile_a_loop_keeps_its_value_and_is_known_from_one_item_on(monkeypatch):
    def evaluated(model, data):
        torch.compiler.reset()
        with tb.Trainer(model, None, None, "cpu:0", compile=True) as trainer:
            return trainer.evaluate(data)["loss"]

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    model, data = OwnLoss(lambda m, xs: LOOPS["means"](m, xs) / len(xs)), items(3, 2)
    wanted = model.loss(model, [x for batch, _ in data for x in batch.items])
    assert evaluated(model, data) == pytest.approx(wanted.item(), 1e-5)
    model.loss = SEVERAL_TERMS["heads"]
    assert evaluated(model, data[:1]) == pytest.approx(model(data[0][0]).item(), 1e-5)
    with pytest.raises(tb.TrainBridgeError, match="one value for each item"):
        evaluated(OwnLoss(LOOPS["means"]), items(1, 2))


def test_on_mxnet_one_number_is_a_sum_if_rows_show_it_and_else_must_say():
    kit, (x, y), edges = MxnetKit(None), rows(12), np.zeros((2, 3))

    def evaluated(loss, *others):
        model = kit.model(lambda w, x, *_: classify(kit)(w, x), classifier_weights())
        with tb.Trainer(model, loss, None, "cpu:0") as trainer:
            data = [((x[part], *others), y[part]) for part in (slice(5), slice(5, 12))]
            return trainer.evaluate(data)["loss"] / np.square(trainer.predict(x)).sum()

    assert evaluated(lambda p, _: p.square().sum()) == pytest.approx(1)
    assert evaluated(lambda p, _: (p.square().sum(), None), edges) == pytest.approx(1)
    assert evaluated(lambda p, _: p.square().sum(axis=1), edges) == pytest.approx(1 / 12)
    with pytest.raises(tb.TrainBridgeError, match="MXNet does not show"):
        evaluated(lambda p, _: p.square().sum(), edges)
