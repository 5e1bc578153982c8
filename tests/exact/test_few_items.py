"""However few items its batches have, one mean or one sum over them is one large batch's."""

import random

import pytest
import torch
from torch import nn

import trainbridge as tb
from oracle import batch, compare, cpus, flat

pytestmark = pytest.mark.filterwarnings("ignore::trainbridge.SplitWarning")
ZEROS = torch.zeros(64, 4)


class Model(nn.Linear):
    def __init__(self, loss):
        super().__init__(8, 4)
        self.loss = loss

    def forward(self, x, marks):
        return self.loss(super().forward(x), marks)


def masked(h, k):
    return (h.square().sum(1) * k).sum()


def picked(h, k):
    return h[k].square().sum()


def with_background(h, k):
    return h.sigmoid().sum() + h[k].square().sum()


def focal(h, k):
    """The background is in the same sum."""
    return (h.sigmoid().sum(1) * (1 + k)).sum()


def hinge(h, k):
    """Half of the items have no loss."""
    return (h[:, 0].relu() * k).sum()


def looped(h, k):
    return sum((row.square().sum() for row, mark in zip(h, k, strict=True) if mark), 0 * h.sum())


SUMS = [masked, picked, with_background, focal, hinge, looped]
COUNTS = {
    "constant": lambda k: 4,
    "one": lambda k: 1,
    "rows": len,
    "clamped": lambda k: k.sum().clamp(min=1),
    "clamped fraction": lambda k: (0.3 * k).sum().clamp(min=1),
    "read": lambda k: max(k.sum().item(), 1),
    "compared": lambda k: max(k.sum(), 1),
    "compared fraction": lambda k: max((0.3 * k).sum(), 1),
    "listed": lambda k: max(sum(k.tolist()), 1),
    "scaled": lambda k: 4 * max(k.sum().item(), 1),
    "hidden": lambda k: max(len(k.nonzero()), 1),
    "hidden and scaled": lambda k: 4 * max(len(k.nonzero()), 1),
}


def two_terms(h, k):
    count = k.sum().clamp(min=1)
    return focal(h, k) / count + 2 * picked(h, k) / count


def or_else(nothing):
    return lambda h, k: h[k].square().mean() if k.any() else nothing(h)


LOSSES = {
    f"{summed.__name__} over {name}": lambda h, k, s=summed, c=count: s(h, k) / c(k)
    for summed in SUMS
    for name, count in COUNTS.items()
} | {
    "two over a clamped count": two_terms,
    "focal over a padded count": lambda h, k: focal(h, k) / (k.sum() + 1e-6),
    "two sums beside a zero": lambda h, k: (
        k.sum().item() * 0 + h.square().sum() / 3 + picked(h, k) / 10
    ),
    "weighted": lambda h, k: masked(h, 0.37 * k) / max((0.37 * k).sum(), 1),
    "a ratio": lambda h, k: (h.square().sum(1) * k).mean() / (k.float().mean() + 1e-6),
    "a read count or a zero": lambda h, k: masked(h, k) / n if (n := int(k.sum())) else 0 * h.sum(),
    "a loop's mean or a zero": lambda h, k: (
        torch.stack([row.square().sum() for row in h[k]]).mean() if k.any() else 0 * h.sum()
    ),
    "or a zero sum": or_else(lambda h: 0 * h.sum()),
    "or a zero mean": or_else(lambda h: 0 * h.mean()),
    "or a constant": or_else(lambda h: h.new_zeros(())),
}

NEED_A_FIRST_ITEM = [
    f"{summed} over {count}"
    for summed in ("with_background", "focal")
    for count in ("scaled", "hidden and scaled")
]


def drawn_batches(choose):
    rows = choose.choice([1, 2, 4, 8])
    counts = [min(rows, choose.choice([0, 0, 1, 1, 2, rows // 2, rows])) for _ in range(6)]
    if not all(sum(counts[start : start + 3]) for start in (0, 3)):
        return drawn_batches(choose)
    marks = (torch.tensor(choose.sample(range(rows), rows)) < count for count in counts)
    return [(batch(rows, choose.randrange(1000))[0], each) for each in marks]


def as_one(batches):
    return map(torch.cat, zip(*batches, strict=True))


def assert_one_large_batch(loss, batches, devices):
    """Each step takes three of the batches."""
    torch.manual_seed(0)
    model, plain, data = Model(loss), Model(loss), [(each, None) for each in batches]
    plain.load_state_dict(model.state_dict())
    wanted, optimizer = plain(*as_one(batches)).item(), torch.optim.SGD(plain.parameters(), 0.01)
    for start in range(0, len(batches), 3):
        optimizer.zero_grad()
        plain(*as_one(batches[start : start + 3])).backward()
        optimizer.step()
    with tb.Trainer(model, None, tb.SGD(0.01), devices) as trainer:
        assert trainer.evaluate(data)["loss"] == pytest.approx(wanted, 1e-4)
        if wanted:
            trainer.fit(data, accumulate=3, progress=False)
    torch.testing.assert_close(model.weight.cpu(), plain.weight, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", LOSSES)
def test_random_batches_add_up_to_one_large_batch(name):
    choose = random.Random(name)
    for devices in (1, choose.choice([2, 3])):
        batches = drawn_batches(choose)
        while name in NEED_A_FIRST_ITEM and not batches[0][1].any():
            batches = drawn_batches(choose)
        assert_one_large_batch(LOSSES[name], batches, cpus(devices))


def with_counts(rows, *counts):
    return [(batch(rows, seed)[0], torch.arange(rows) < count) for seed, count in enumerate(counts)]


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(
    ("name", "rows", "counts"),
    [
        ("focal over read", 1, (1, 0, 1)),
        ("focal over hidden", 4, (0, 1, 3)),
        ("focal over clamped", 4, (0, 0, 0, 2, 0, 1)),
        ("focal over clamped", 2, (2, 2, 2, 2, 0, 1)),
        ("with_background over compared", 4, (4, 4, 0)),
        ("with_background over constant", 4, (0, 2, 0)),
        ("with_background over scaled", 8, (8, 8, 0, 8, 1, 4)),
        ("with_background over constant", 8, (1, 0, 1)),
        ("two over a clamped count", 4, (3, 0, 1)),
        ("focal over a padded count", 4, (3, 0, 2)),
        ("masked over hidden", 2, (1, 2, 2)),
        ("picked over constant", 1, (0, 1, 0, 1, 1, 1)),
        ("looped over clamped", 4, (1, 0, 4)),
        ("looped over constant", 8, (1, 1, 1, 0, 1, 2)),
        ("looped over read", 2, (0, 2, 2)),
        ("weighted", 8, (4, 0, 1, 3, 0, 5)),
        ("a ratio", 4, (4, 1, 2)),
        ("or a constant", 8, (0, 2, 0, 8, 0, 2)),
        ("or a zero mean", 4, (0, 0, 3)),
    ],
)
def test_so_do_those_that_are_hard_to_tell_apart(name, rows, counts, devices):
    assert_one_large_batch(LOSSES[name], with_counts(rows, *counts), cpus(devices))


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("summed", [masked, focal, with_background])
@pytest.mark.parametrize("count", [torch.sum, lambda k: k.sum().item(), lambda k: len(k[k])])
def test_a_batch_that_divides_by_no_items_still_adds_its_sum(summed, count, devices):
    batches = with_counts(8, 5, 0, 3)
    assert_one_large_batch(lambda h, k: summed(h, k) / count(k), batches, cpus(devices))


def test_so_does_a_mean_over_a_share_of_none():
    def loss(h, k):
        return (h.sigmoid().sum(1) * (1 + k)).mean() / k.float().mean()

    assert_one_large_batch(loss, with_counts(8, 5, 0, 3), cpus(1))


@pytest.mark.gpu
@pytest.mark.parametrize("cards", [1, 2])
def test_it_does_so_where_only_a_card_knows_the_count(gpus, cards):
    model, batches = Model(lambda h, k: with_background(h, k) / k.sum()), with_counts(8, 5, 0, 3)
    wanted = model(*as_one(batches)).item()
    with tb.Trainer(model, None, None, gpus(cards)) as trainer:
        assert trainer.evaluate([(x, None) for x in batches])["loss"] == pytest.approx(wanted, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    ["focal over read", "two over a clamped count", "looped over compared", "or a constant"],
)
def test_and_those_of_a_step_that_a_card_would_decide(gpus, name):
    assert_one_large_batch(LOSSES[name], with_counts(4, 0, 3, 1, 2, 0, 4), gpus(1))
    assert_one_large_batch(LOSSES[name], with_counts(4, 4, 0, 1), gpus(2))


@pytest.mark.parametrize(
    ("loss", "counts", "cause"),
    [
        (LOSSES["focal over scaled"], (0, 2, 1), "was a sum"),
        (lambda h, k: focal(h, k) / (k.sum() + 1), (0, 2, 1), "was a sum"),
        (lambda h, k: focal(h, k) / max((k / 700).sum().item(), 1), (999, 1, 9), "too small"),
        (lambda h, k: focal(h + ZEROS[: len(h)], k) / COUNTS["read"](k), (9, 0, 1), "more of its"),
    ],
)
def test_what_more_rows_cannot_tell_is_refused(loss, counts, cause):
    data = [(each, None) for each in with_counts(max(64, *counts), *counts)]
    with (
        tb.Trainer(Model(loss), None, tb.SGD(0.01), "cpu:0") as trainer,
        pytest.raises(tb.TrainBridgeError, match=cause),
    ):
        trainer.fit(data, accumulate=3, progress=False)


def test_a_batch_that_fits_only_once_counts_by_what_its_pass_has_shown():
    def loss(h, k):
        return masked(h + ZEROS[: len(h)], k) / COUNTS["hidden"](k)

    model, batches = Model(loss), with_counts(64, 3, 1, 0, 2)
    wanted = sum(model(x, k).item() * k.sum().item() for x, k in batches) / 6
    with tb.Trainer(model, None, None, "cpu:0") as trainer:
        assert trainer.evaluate([(x, None) for x in batches])["loss"] == pytest.approx(wanted, 1e-5)


def test_evaluate_refuses_to_mix_what_seemed_a_sum_with_a_mean():
    with (
        tb.Trainer(Model(LOSSES["focal over scaled"]), None, None, "cpu:0") as trainer,
        pytest.raises(tb.TrainBridgeError, match=r"a mean on others.*\(sum, count\)"),
    ):
        trainer.evaluate([(each, None) for each in with_counts(4, 0, 2)])


def test_a_count_that_all_shards_clamp_to_the_whole_batchs_is_no_constant():
    data = [(each, None) for each in with_counts(4, 3, 3, 4)]
    loss = lambda h, k: focal(h, k) / k.sum().clamp(min=3)  # noqa: E731
    assert compare(lambda: (Model(loss), None), data).error < 1e-4


@pytest.mark.parametrize(
    "count", [lambda keep: keep.sum().item(), lambda keep: len(keep.nonzero())]
)
def test_an_item_that_the_model_picks_counts_though_an_audit_would_not_pick_it(count):
    def sum_and_count(h, k):
        keep = k & (model.norm(h)[:, 0] > 0)
        return picked(h, keep), count(keep)

    def loss(h, k):
        summed, items = sum_and_count(h, k)
        return summed / max(items, 1)

    torch.manual_seed(0)
    model, batches = Model(loss), with_counts(8, 8, *[1] * 7)
    model.norm = nn.BatchNorm1d(4, affine=False)
    nn.init.constant_(model.bias, -9)  # Only the batch's own mean makes any of them positive.
    sums, counts = zip(
        *(sum_and_count(nn.Linear.forward(model, x), k) for x, k in batches), strict=True
    )
    with tb.Trainer(model, None, tb.SGD(0.0), "cpu:0") as trainer:
        for each in batches:
            trainer.train_batch(each, None)
        assert {0, 1} < {*counts}
        assert trainer.step().loss == pytest.approx(sum(sums).item() / sum(counts), 1e-5)


def test_an_audit_of_new_terms_inside_their_pass_leaves_no_trace():
    def loss(h, k):
        noise = torch.rand(h.shape, generator=model.noise) + random.random()
        h = model.norm(nn.functional.dropout(h)) * noise
        if not k.all():
            model.centre.add_(1)  # Backward needs it as this pass has left it.
            return (h * model.centre).sum() / 4 + h.square().sum() / 4
        return h.square().sum() / 4

    def step_plainly(batches):
        for each in batches:
            model(*each).backward()
        torch.optim.SGD(model.parameters(), 0.01).step()

    def step(batches):
        with tb.Trainer(model, None, tb.SGD(0.01), "cpu:0") as trainer:
            for each in batches:
                trainer.train_batch(each, None)
            trainer.step()

    ends = []
    for train in (step_plainly, step):
        torch.manual_seed(0)
        random.seed(0)
        model = Model(loss)
        model.norm, model.noise = nn.BatchNorm1d(4), torch.Generator().manual_seed(0)
        model.register_buffer("centre", torch.zeros(4))
        train(with_counts(4, 4, 0, 4, 2))
        ends.append(flat(model))
    torch.testing.assert_close(*ends, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("loss", "rows"),
    [
        (lambda h, k: h.square().mean() + 0.0 * h.abs().sum() / 784, 8),
        (lambda h, k: h.square().mean() + (h - 99).relu().sum() / 10, 8),
        (lambda h, k: h.square().sum() / (len(h) + h.isnan().sum().item()), 2),
        (lambda h, k: h.isnan().sum().item() + h.square().sum() / 3 + h.abs().sum() / 10, 8),
        (lambda h, k: h.square().sum() / (0 if h.isnan().sum() > 0 else 4), 8),
    ],
)
def test_a_zero_that_is_no_count_costs_no_further_pass(loss, rows, capsys):
    def logged(h, k):
        print(len(h))
        return loss(h, k)

    with tb.Trainer(Model(logged), None, tb.SGD(0.01), cpus(2)) as trainer:
        for each in with_counts(rows, 1, 1, 1):
            capsys.readouterr()
            trainer.train_batch(each, None)
            trainer.step()
    assert "".join(capsys.readouterr().out.split()) == 2 * str(rows // 2)
