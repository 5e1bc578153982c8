"""Metrics are those of the whole data set, as scikit-learn and torchmetrics find them."""

import json
from functools import partial

import numpy as np
import pytest
import torch
import torchmetrics
from scipy.special import softmax
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional

import trainbridge as tb
from kits import MxnetKit, TorchKit, normal
from trainbridge.engines.torch.ops import operations
from trainbridge.scoring import counting
from trainbridge.values import totals
from trainbridge.values.reading import read_batch

DECIDED = {"f1": sk.f1_score, "precision": sk.precision_score, "recall": sk.recall_score}


@pytest.fixture(params=[TorchKit, MxnetKit])
def engine(request):
    return request.param(None)


def echo(kit, loss, metrics, devices=3):
    """A trainer whose prediction is its input, and stays so."""
    model = kit.model(lambda w, x: x * w["one"], {"one": np.ones(1, np.float32)})
    return tb.Trainer(model, loss, tb.SGD(1e-30), kit.devices(devices), metrics)


def scored(count, classes, seed=0):
    y = np.random.default_rng(seed).integers(classes, size=count)
    return normal(seed, count, classes) + np.eye(classes, dtype=np.float32)[y], y


def expected_of(logits, y):
    chosen, shares = logits.argmax(1), softmax(logits.astype(float), 1)
    average = "binary" if logits.shape[1] == 2 else "macro"
    ranked = shares[:, 1] if average == "binary" else shares
    return {
        **{name: f(y, chosen, average=average, zero_division=0) for name, f in DECIDED.items()},
        "f1_macro": sk.f1_score(y, chosen, average="macro"),
        "f1_weighted": sk.f1_score(y, chosen, average="weighted"),
        "recall_micro": sk.recall_score(y, chosen, average="micro"),
        "accuracy": sk.accuracy_score(y, chosen),
        "auc": sk.roc_auc_score(y, ranked, multi_class="ovr"),
        "perplexity": np.exp(sk.log_loss(y, shares)),
        "top2": 1.0 if average == "binary" else sk.top_k_accuracy_score(y, logits, k=2),
    }


def assert_has(found, expected, prefix=""):
    assert {name: found[prefix + name] for name in expected} == pytest.approx(expected, 2e-6, 2e-6)


@pytest.mark.parametrize(("classes", "devices"), [(2, 1), (2, 3), (5, 1), (5, 3)])
def test_a_step_an_epoch_and_an_evaluation_agree_with_scikit_learn(engine, classes, devices):
    x, y = scored(93, classes)
    x = (2 * x).round() / 2 if classes == 2 else x  # With ties.
    expected, data = expected_of(x, y), tb.ArrayDataset(x, y, 7)
    with echo(engine, "cross_entropy", list(expected), devices) as trainer:
        assert_has(trainer.evaluate(data), expected)
        assert_has(trainer.fit(data, progress=False)[0], expected, "train_")
        trainer.train_batch(x[:2], y[:2])
        trainer.train_batch(x[2:], y[2:])
        assert_has(trainer.step().metrics, expected)


def test_top_k_breaks_ties_as_scikit_learn_does_and_gives_nan_no_credit(engine):
    x, y = scored(60, 5)
    with echo(engine, "cross_entropy", ["top2"]) as trainer:
        found = trainer.evaluate([(x.round(), y)])["top2"]
        assert found == sk.top_k_accuracy_score(y, x.round(), k=2)
        assert trainer.evaluate([(x * np.nan, y)])["top2"] == 0


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("loss", ["binary_cross_entropy", "hinge", "on probabilities"])
def test_a_single_score_is_read_as_its_loss_reads_it(engine, loss, shape):
    logits, y = scored(50, 2)
    logits = logits[:, 1] - logits[:, 0]
    expected = {name: f(y, logits > 0) for name, f in DECIDED.items()}
    expected |= {"accuracy": np.mean((logits > 0) == y), "auc": sk.roc_auc_score(y, logits)}
    x, labels = logits.reshape(shape), 2 * y - 1 if loss == "hinge" else y
    if loss == "on probabilities":
        x = 1 / (1 + np.exp(-x))
        is_torch = engine.math is torch
        loss = nn.BCELoss() if is_torch else engine.mx.gluon.loss.SigmoidBCELoss(from_sigmoid=True)
    with echo(engine, loss, list(expected)) as trainer:
        assert_has(trainer.evaluate(tb.ArrayDataset(x, labels, 8)), expected)


def test_so_is_the_logarithm_of_a_probability(torch_kit):
    def loss(scores, labels):
        return functional.binary_cross_entropy(scores.exp(), labels.float())

    logits, y = scored(50, 2)
    logits = logits[:, 1] - logits[:, 0]
    with echo(torch_kit, loss, ["accuracy"]) as trainer:
        found = trainer.evaluate(tb.ArrayDataset(-np.logaddexp(0, -logits), y, 8))
    assert_has(found, {"accuracy": np.mean((logits > 0) == y)})


def test_logits_that_begin_far_below_zero_are_not_taken_for_logarithms():
    class Detector(nn.PReLU):
        def forward(self, x, labels):
            logits = super().forward(x)
            loss = functional.binary_cross_entropy_with_logits(logits, labels)
            return {"loss": loss, "logits": logits}

    data = [{"x": torch.full((4,), score), "labels": torch.zeros(4)} for score in (-7.0, -0.3)]
    with tb.Trainer(Detector(init=1.0), None, None, "cpu:0", ["accuracy"]) as trainer:
        assert trainer.evaluate(data)["accuracy"] == 1


def test_several_labels_to_a_row_are_averaged_over_the_columns(engine):
    y = (normal(1, 40, 3) > 0.3).astype(np.float32)
    x = normal(2, 40, 3) + y - 0.5
    expected = {name: f(y, x > 0, average="macro") for name, f in DECIDED.items()}
    expected |= {"auc": sk.roc_auc_score(y, x), "f1_micro": sk.f1_score(y, x > 0, average="micro")}
    with echo(engine, "binary_cross_entropy", list(expected)) as trainer:
        assert_has(trainer.evaluate(tb.ArrayDataset(x, y, 7)), expected)
    with echo(engine, "l2", ["f1"]) as trainer, pytest.raises(tb.DataError, match="binary loss"):
        trainer.evaluate([(x, y)])


@pytest.mark.parametrize(
    ("loss", "padding"),
    [(nn.CrossEntropyLoss(ignore_index=7), 7), (partial(functional.cross_entropy), -100)],
)
def test_padding_counts_for_nothing_even_where_a_shard_has_nothing_else(loss, padding):
    x, y = scored(72, 4)
    y[:30] = y[::5] = padding
    expected = expected_of(x[y != padding], y[y != padding])
    metrics = {name: name for name in expected} | {
        "own": torchmetrics.F1Score("multiclass", num_classes=4, average="macro")
    }
    with echo(TorchKit(None), loss, metrics) as trainer:
        found = trainer.evaluate([(x.reshape(12, 6, 4).transpose(0, 2, 1), y.reshape(12, 6))])
    assert_has(found, expected | {"own": expected["f1"]})


def test_bad_labels_and_names_are_refused_with_a_remedy(engine):
    x, y = scored(6, 3)
    with pytest.raises(tb.TrainBridgeError, match=r"'top0' is not a metric.*top5"):
        echo(engine, "cross_entropy", ["top0"])
    with echo(engine, lambda p, _: p.mean(), ["f1"]) as trainer:
        with pytest.raises(tb.DataError, match="label 3 is out of range"):
            trainer.evaluate([(x, y * 0 + 3)])
        with pytest.raises(tb.DataError, match="neither 0 nor 1"):
            trainer.evaluate([(x[:, 0], y * 0 + 2)])
    with echo(engine, "l2", ["top5"]) as trainer, pytest.raises(tb.DataError, match="single logit"):
        trainer.evaluate([(x[:, 0], y)])
    each = torchmetrics.F1Score("multiclass", num_classes=3, average=None)
    with (
        echo(engine, "cross_entropy", each) as trainer,
        pytest.raises(tb.DataError, match="several values"),
    ):
        trainer.evaluate([(x, y)])


def test_auc_is_nan_where_it_has_no_meaning(engine):
    x, y = scored(9, 2)
    with echo(engine, "cross_entropy", ["auc"]) as trainer:
        assert np.isnan(trainer.evaluate([(x, 0 * y)])["auc"])
        x[3] = np.nan
        assert np.isnan(trainer.evaluate([(x, y)])["auc"])


def test_auc_of_a_long_epoch_stays_small_and_close_however_it_is_cut():
    y = np.random.default_rng(0).integers(2, size=(300_000, 1))
    x, rule, found = normal(1, len(y), 1) + y, counting.Ranking("a test"), []
    for parts in (1, 11):
        tables = map(counting.count_scores, np.array_split(x, parts), np.array_split(y, parts))
        table = next(tables)
        for more in tables:
            table = rule.add(table, more)
        assert len(table[0]) <= 1 << 16
        found.append(rule.value(table, 0.0))
    assert found[0] == found[1] == pytest.approx(sk.roc_auc_score(y, x), abs=1e-6)


def test_torchmetrics_objects_give_what_they_would_on_all_the_rows(engine):
    x, y = normal(0, 61, 1), normal(1, 61) + normal(0, 61)
    collection = torchmetrics.MetricCollection(
        [torchmetrics.R2Score(), torchmetrics.PearsonCorrCoef(), torchmetrics.SpearmanCorrCoef()]
    )
    with echo(engine, "l2", collection) as trainer:
        found = trainer.fit(tb.ArrayDataset(x, y, 10), [(x, y)], progress=False)[0]
    assert not any(metric.update_called for metric in collection.values())
    expected = {k: v.item() for k, v in collection(torch.tensor(x[:, 0]), torch.tensor(y)).items()}
    assert_has(found, expected, "train_")
    assert_has(found, expected, "validate_")


def test_a_torchmetric_is_not_misled_by_a_small_shard_and_keeps_few_rows():
    x, y = normal(0, 50_001), np.random.default_rng(1).integers(2, size=50_001)
    x[-1], y[-1] = 0.3, 1  # By itself it looks like a probability, and so like a no.
    with echo(
        TorchKit(None), "binary_cross_entropy", {"own": torchmetrics.Accuracy("binary")}
    ) as trainer:
        batches = tb.ArrayDataset(x, y, 1000)
        assert trainer.evaluate(batches)["own"] == pytest.approx(np.mean((x > 0) == y), abs=1e-6)
        program = trainer._programs.validation
        each = (trainer._core.evaluate(read_batch(*batch), program) for batch in batches)
        assert sum(array.size for array in totals.add_up(each)["own"].tally.arrays) < 36_000


def test_a_run_resumed_in_mid_epoch_reports_the_whole_epoch(engine, tmp_path):
    class Crash(tb.Listener):
        def on_training_batch(self, progress):
            if progress.batch == 5:
                raise InterruptedError

    def fit(*listeners):
        metrics = {name: name for name in expected_of(x, y)}
        metrics["own"] = torchmetrics.AUROC("multiclass", num_classes=3)
        with echo(engine, "cross_entropy", metrics) as trainer:
            options = {"checkpoint_dir": tmp_path, "checkpoint_every": 2, "progress": False}
            return trainer.fit(tb.ArrayDataset(x, y, 7), listeners=listeners, **options)

    x, y = scored(60, 3)
    with pytest.raises(InterruptedError):
        fit(Crash())
    assert_has(fit()[0], expected_of(x, y) | {"own": expected_of(x, y)["auc"]}, "train_")


def test_totals_stored_as_pairs_still_load():
    stored = json.loads('{"loss": [3.0, 2], "summed": [5.0, null]}')
    assert totals.values(totals.from_plain(stored)) == {"loss": 1.5, "summed": 5.0}


def test_a_step_reads_back_once_whatever_the_metrics(monkeypatch):
    reads = []
    for name in ("read_scalars", "read_arrays", "to_numpy"):
        read = getattr(operations, name)
        monkeypatch.setattr(operations, name, lambda x, read=read: reads.append(1) or read(x))
    x, y = scored(20, 3)
    with echo(TorchKit(None), "cross_entropy", list(expected_of(x, y)), devices=1) as trainer:
        trainer.train_batch(x, y)
        trainer.train_batch(x, y)
        assert not reads
        trainer.step()
    assert len(reads) == 1


@pytest.mark.parametrize("shape", [(20, 1, 3, 3), (20, 5)])
def test_accuracy_under_a_binary_loss_counts_elements_unless_the_labels_are_one_hot(engine, shape):
    scores, bits = normal(0, *shape), (normal(1, *shape) > 0.5).astype(np.float32)
    one_hot = np.eye(shape[-1], dtype=np.float32)[bits.argmax(-1)]
    by_row = (scores.argmax(-1) == one_hot.argmax(-1)).mean()
    with echo(engine, "binary_cross_entropy", ["accuracy"]) as trainer:
        for labels, expected in (bits, ((scores > 0) == bits).mean()), (one_hot, by_row):
            assert_has(trainer.evaluate(tb.ArrayDataset(scores, labels, 7)), {"accuracy": expected})


@pytest.mark.parametrize("metric", ["accuracy", "f1"])
def test_lone_scores_that_look_like_probabilities_are_refused(engine, metric):
    labels = (normal(0, 60) > 0).astype(np.float32)
    with echo(engine, "l2", [metric]) as trainer, pytest.raises(tb.DataError, match="BCELoss"):
        trainer.evaluate([(0.1 + 0.8 * labels, labels)])


@pytest.mark.parametrize("metric", ["accuracy", "f1"])
def test_so_are_any_that_the_loss_draws_towards_0_and_1(engine, metric):
    signs = np.sign(normal(0, 60))
    with echo(engine, "l2", [metric]) as trainer:
        assert trainer.evaluate([(1.2 * signs, signs)])[metric] == 1
        with pytest.raises(tb.DataError, match="towards labels of 0 and 1"):
            trainer.evaluate([(0.2 + (signs > 0), np.float32(signs > 0))])


@pytest.mark.parametrize("name", ["f1_macro", "top-5", "MulticlassAccuracy", "BinaryAUROC"])
def test_early_stopping_knows_which_way_a_metric_goes(name):
    with pytest.warns(RuntimeWarning, match="maximize=True"):
        tb.EarlyStopping(f"validate_{name}", maximize=False)
    rising = tb.Progress(None, 9, 1, history=[{f"validate_{name}": x} for x in (0.1, 0.2)])
    tb.EarlyStopping(f"validate_{name}", patience=1).on_epoch(rising)
    assert not rising.stopped
