"""On GPUs, fit reads a step after it has launched the next passes. That changes no result."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import cards
import trainbridge as tb
from kits import TorchKit, replicas_of
from reference import assert_close, assert_identical, rows, train
from trainbridge.step import gradient_check

pytestmark = pytest.mark.gpu


class Watching(tb.Listener):
    """It may look at the weights after any step, so no step is read late."""

    def on_training_batch(self, progress):
        pass


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, 40, bias=False), nn.BatchNorm1d(40), nn.Dropout(0.2), nn.Linear(40, 3)
    )


def trainer_on(devices, optimizer=None, **options):
    optimizer = optimizer or tb.Adam(tb.schedules.cosine(0.05, 9), eps=1e-3)
    if options.get("graphs"):
        options["sync_batch_norm"] = False  # Across devices, that cannot be captured.
    return tb.Trainer(network(), nn.CrossEntropyLoss(), optimizer, devices, seed=0, **options)


def good(count, first=0):
    return [rows(8, seed) for seed in range(first, first + count)]


NAN = rows(8)[0] * np.nan, rows(8)[1]
PADDING = rows(8)[0], np.full(8, -100)
OPTIMIZERS = {
    "our SGD": lambda: {"optimizer": tb.SGD(lambda n: 0.3 / n, 0.9, weight_decay=0.1, clip=0.1)},
    "our Adam": dict,
    "PyTorch's SGD": lambda: {
        "optimizer": lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, dampening=0.3),
        "scheduler": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5),
    },
    "PyTorch's AdamW": lambda: {
        "optimizer": lambda parameters: torch.optim.AdamW(parameters, eps=1e-3, weight_decay=0.3),
        "scheduler": lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 20),
    },
}


def late_and_by_hand(devices, batches, accumulate=1, **options):
    """Train both ways until any error, and once more by hand. Return what they agree on."""
    ends = []
    for is_late in (True, False):
        with trainer_on(devices, **options) as trainer:
            error = None
            try:
                if is_late:
                    trainer.fit(batches, accumulate=accumulate, progress=False)
                for number, batch in enumerate(() if is_late else batches, 1):
                    trainer.train_batch(*batch)
                    if number % accumulate == 0 or number == len(batches):
                        trainer.step()
            except tb.GradientError as raised:
                error = str(raised)
            counts = error, trainer.steps, trainer.skipped_steps, trainer._core.check.scale
            state = trainer.state_dict()
            # This shows the moments, the schedule, and that nothing is left pending. A refused late
            # step has drawn the next batch's masks too.
            replicas_of(trainer)[0].context.module[2].p = 0
            last = train(trainer, *rows(8, 99))
            state |= {f"then {name}": x for name, x in trainer.state_dict().items()}
            ends.append((counts, state | {"last": np.array([last.loss, last.rate])}))
            first, *others = TorchKit(None).replica_weights(trainer)
            assert all(all(map(np.array_equal, first, own)) for own in others)
    assert ends[0][0] == ends[1][0]
    assert_close(ends[0][1], ends[1][1], 2e-3 if "precision" in options else 1e-5)
    return ends[0][0]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("count", "graphs"), [(1, True), (3, False)])
def test_clipped_and_skipped_steps_equal_those_by_hand(gpus, optimizer, count, graphs):
    batches = [NAN, *good(3), NAN, NAN, *good(1, 3), PADDING, rows(2), NAN]
    options = {"clip_norm": 0.8, "skip_non_finite": True, "graphs": graphs}
    ended = late_and_by_hand(gpus(count), batches, **options, **OPTIMIZERS[optimizer]())
    assert ended == (None, 5, 5, 1)


@pytest.mark.parametrize(
    "optimizer", ["our Adam", pytest.param("PyTorch's SGD", marks=pytest.mark.long)]
)
@pytest.mark.parametrize(("before", "after"), [(0, 2), (3, 2), (3, 0)])
def test_a_bad_step_moves_nothing_and_raises_as_by_hand(gpus, optimizer, before, after):
    batches = [*good(before), NAN, *good(after)]
    error, steps, *_ = late_and_by_hand(gpus(2), batches, **OPTIMIZERS[optimizer]())
    assert "NaN or infinity (the loss is nan)" in error
    assert steps == before


def test_a_step_of_zero_gradients_is_refused_as_by_hand(gpus):
    def loss(prediction, label):
        return (prediction.sum(1) * label).square().sum(), len(label)

    ends, batches = [], [*good(2), (rows(8)[0], np.zeros(8, int)), *good(2)]
    for listeners in ([], [Watching()]):
        options = {"strict_gradients": True, "seed": 0}
        with tb.Trainer(network(), loss, tb.AdamW(0.1), gpus(2), **options) as trainer:
            with pytest.raises(tb.GradientError, match="all zero"):
                trainer.fit(batches, listeners=listeners, progress=False)
            ends.append(trainer.state_dict() | {"steps": trainer.steps})
    assert ends[0]["steps"] == 2
    assert_close(*ends)


@pytest.mark.parametrize(
    ("accumulate", "graphs"),
    [pytest.param(1, False, marks=pytest.mark.long), (1, True), (2, False)],
)
def test_the_loss_scale_shrinks_and_grows_as_by_hand(gpus, monkeypatch, accumulate, graphs):
    monkeypatch.setattr(gradient_check, "_STEPS_TO_GROW", 2)
    monkeypatch.setattr(gradient_check.LossScale.__init__, "__defaults__", (2.0**19, 0))
    batches = [*good(7), PADDING, *good(7 * accumulate, 7)]
    options = {"precision": "fp16", "graphs": graphs}
    error, steps, skipped, scale = late_and_by_hand(gpus(2), batches, accumulate, **options)
    assert (error, steps >= 4, skipped >= 3) == (None, True, True)
    assert 2.0**19 > scale > 2.0**19 / 2**skipped


def test_the_history_is_that_of_steps_that_are_read_at_once(gpus):
    histories = []
    for listeners in ([], [Watching()]):
        with trainer_on(gpus(3), metrics=["accuracy", "f1"], skip_non_finite=True) as trainer:
            plan = {"max_steps": 7, "validate_every": 3, "listeners": listeners, "progress": False}
            histories.append(trainer.fit([*good(2), NAN, rows(5)], good(1), **plan))
    assert len(histories[0]) == 3
    assert histories[0] == [pytest.approx(results, abs=1e-5) for results in histories[1]]


@pytest.mark.simulated_cards
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"graphs": True, "precision": "fp16"},
        {"reducer": "copy", "clip_norm": 1.0, "metrics": ["accuracy", "f1"]},
        OPTIMIZERS["PyTorch's AdamW"](),
    ],
)
def test_a_step_waits_for_each_card_once_and_leaves_it_work(gpus, options):
    each_step = []

    def batches():
        for batch in good(14):
            each_step.append(cards.take_waits())
            yield batch

    with trainer_on(gpus(4), **options) as trainer:
        trainer.fit(batches())
    for waits in each_step[-3:]:  # No audit is due in these.
        assert Counter(wait.card for wait in waits) == dict.fromkeys(range(4), 1)
        assert all(wait.work_left for wait in waits)


class Refilling:
    """Five noisy batches, all in the same two arrays."""

    def __init__(self, fails_at=None, noise=1.0):
        self.x, self.y = rows(8)
        self.fails_at, self.noise = fails_at, noise

    def __iter__(self):
        for index in range(5):
            self.x[:], self.y[:] = rows(8, index)
            self.x += np.float32(self.noise * random.random())
            if index == self.fails_at:
                raise OSError("planted")
            yield self.x, self.y


def weights_after(devices, data, seed=0, **options):
    random.seed(seed)
    with trainer_on(devices) as trainer:
        trainer.fit(data, epochs=2, progress=False, **options)
        return trainer.state_dict()


@pytest.mark.parametrize(("listeners", "steps"), [([], [1, 1, 2]), ([Watching()], [1, 2, 3])])
def test_a_batch_is_fetched_before_the_last_step_is_read_unless_a_listener_could_edit_it(
    gpus, listeners, steps
):
    steps_at_fetch = []

    def batches():
        for _ in range(3):
            steps_at_fetch.append(trainer.steps)
            yield rows(8)

    with trainer_on(gpus(2)) as trainer:
        train(trainer, *rows(8))
        trainer.fit(batches(), listeners=listeners, progress=False)
    assert steps_at_fetch == steps


@pytest.mark.parametrize(("is_list", "ahead"), [(True, 2), (False, 0)])
def test_only_fixed_data_is_sent_ahead_of_an_update_that_the_host_waits_for(gpus, is_list, ahead):
    model, uploads, data = torch.nn.Linear(4, 3), [], [rows(8)] * 3
    unsharded = torch.optim.RMSprop(model.parameters())
    with tb.Trainer(model, "cross_entropy", unsharded, gpus(2)) as trainer:
        upload = trainer._core.upload
        trainer._core.upload = lambda batch: uploads.append(upload(batch))
        trainer.fit(data if is_list else iter(data), progress=False)
    assert len(uploads) == ahead


def test_data_that_refills_its_arrays_is_not_misread_even_if_a_listener_goes_over_it(gpus):
    data = Refilling(noise=0)

    class Evaluate(tb.Listener):
        def on_training_batch(self, progress):
            progress.trainer.evaluate(data)

    for listeners in ([], [Evaluate()]):
        expected = weights_after(gpus(2), good(5), listeners=listeners)
        assert_identical(weights_after(gpus(2), data, listeners=listeners), expected)


@pytest.mark.parametrize("listeners", [[], [Watching()]])
def test_a_failed_fetch_is_raised_after_the_step_and_the_run_resumes_exactly(
    gpus, tmp_path, listeners
):
    options = {"checkpoint_dir": tmp_path, "listeners": listeners}
    with pytest.raises(OSError, match="planted"):
        weights_after(gpus(2), Refilling(fails_at=3), checkpoint_every=1, **options)
    assert max(tmp_path.glob("batch-*")).stem == "batch-000000003"
    resumed = weights_after(gpus(2), Refilling(), seed=1, **options)
    assert_identical(resumed, weights_after(gpus(2), Refilling(), listeners=listeners))


def test_an_edit_through_data_between_late_steps_drops_the_step_and_is_kept(gpus):
    def batches():
        yield from good(4)
        edited.append(model[0].weight.data.mul_(4).clone())
        yield from good(1)

    model, edited = network(), []
    with tb.Trainer(model, "cross_entropy", tb.SGD(0.01), gpus(2)) as trainer:
        with pytest.raises(tb.TrainBridgeError, match=r"edited through \.data"):
            trainer.fit(batches(), progress=False)
        assert trainer.steps == 4
        assert torch.equal(model[0].weight, edited[0])
        trainer.fit(good(1), progress=False)
        assert all(map(np.array_equal, *TorchKit(None).replica_weights(trainer)))


def test_fit_says_once_that_the_host_holds_the_devices_back(gpus):
    with trainer_on(gpus(1)) as trainer:
        note = trainer._core.counters.host_bound.note
        trainer._core.counters.host_bound.note = lambda *_: note(launching=1.0, waiting=0.001)
        with pytest.warns(RuntimeWarning, match="pass graphs=True") as caught:
            trainer.fit([rows(4)] * 110, progress=False)
    assert [warning.filename for warning in caught] == [__file__]
