"""On a batch that cannot be cut, a sum stays a sum and a mean a mean, or the loss is refused."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import trainbridge as tb
from exact.test_whole_batches import Network, graph
from kits import MxnetKit
from reference import classifier_weights, classify, rows

GRAPHS = [((g.nodes, g.edges), g.y) for g in (graph(0), graph(1))]


def summed(p, y):
    return cross_entropy(p, y, reduction="sum")


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, y: 0.1 * summed(p, y),
        lambda p, y: (0.5 * p.square()).sum(),
        lambda p, y: (summed(p, y) / 100, None),
        lambda p, y: summed(p, y) / len(y),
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
        lambda p, y: p[:, 0] @ p[:, 0],
        lambda p, y: torch.einsum("ij,ij", p, p),
        lambda p, y: p.norm(1),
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
    ],
    ids=["several means", "a long penalty", "as many heads as a later batch has nodes"],
)
def test_a_loss_of_several_terms_is_weighed_by_its_labels(loss):
    model = Network()
    wanted = np.average([loss(model(*x), y).item() for x, y in GRAPHS], weights=[6, 7])
    with tb.Trainer(model, loss, None, "cpu:0") as trainer:
        assert trainer.evaluate(GRAPHS)["loss"] == pytest.approx(wanted, 1e-5)


def test_a_coefficient_stays_one_on_a_batch_whose_size_is_its_reciprocal():
    model, size = Network(), len(GRAPHS[1][1])
    wanted = sum(summed(model(*x), y) for x, y in GRAPHS) / size
    with tb.Trainer(model, lambda p, y: summed(p, y) * (1 / size), None, "cpu:0") as trainer:
        assert trainer.evaluate(GRAPHS)["loss"] == pytest.approx(wanted.item(), 1e-5)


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
