"""Saving, loading and resuming, on every engine and reducer."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import trainbridge as tb
from reference import (
    assert_close,
    assert_identical,
    classifier,
    classifier_weights,
    classify,
    rows,
    train,
)

OPTIMIZERS = {
    "adam": lambda _: tb.Adam(tb.schedules.cosine(0.05, 12)),
    "momentum": lambda _: tb.SGD(0.1, 0.9),
    "native": lambda kit: kit.native_adam(0.05),
}


class Killed(Exception):  # noqa: N818
    pass


class KillAt(tb.Listener):
    def __init__(self, step):
        self.step = step

    def on_training_batch(self, progress):
        if progress.trainer.steps == self.step:
            raise Killed


def noisy(kit, optimizer="adam", devices=2, seed=0):
    model = kit.layers("lazy", "norm", "dropout", "linear")
    return tb.Trainer(
        model, "cross_entropy", OPTIMIZERS[optimizer](kit), kit.devices(devices), seed=seed
    )


def on_the_cpu(kit):
    if "gpu" in kit.devices(1)[0]:
        pytest.skip("Only the CPU repeats its random numbers exactly")


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_loaded_trainer_goes_on_exactly_and_saving_disturbs_nothing(
    kit, tmp_path, optimizer, devices
):
    on_the_cpu(kit)
    ends = []
    for role in ("unbroken", "saving", "loading"):
        with noisy(kit, optimizer, devices, seed=int(role == "loading")) as trainer:
            for step in range(0 if role == "loading" else 2):
                train(trainer, *rows(9, step))
            if role != "unbroken":
                (trainer.save if role == "saving" else trainer.load)(tmp_path / "state")
            for step in range(2, 4):
                train(trainer, *rows(9, step))
            ends.append(trainer.state_dict() | {"steps": trainer.steps})
    assert_identical(ends[1], ends[0])
    assert_identical(ends[2], ends[0])


@pytest.mark.parametrize("devices", [1, 3])
def test_a_checkpoint_goes_on_with_another_number_of_devices(kit, tmp_path, devices):
    def trainer_on(count):  # Large enough for its state to be shared out by rows.
        model = kit.model(classify(kit), classifier_weights(hidden=20_000))
        return tb.Trainer(model, "cross_entropy", tb.SGD(0.01, 0.9), kit.devices(count))

    with trainer_on(4) as first, trainer_on(devices) as second:
        train(first, *rows(8))
        first.save(tmp_path / "state")
        train(second, *rows(5))
        second.train_batch(*rows(6))
        second.load(tmp_path / "state")
        for trainer in (first, second):
            train(trainer, *rows(8, 1))
        assert_close(second.state_dict(), first.state_dict(), 1e-6)


def test_the_saved_statistics_are_the_average(kit, tmp_path):
    with noisy(kit) as first, noisy(kit, devices=3) as second:
        train(first, *rows(9))
        first.save(tmp_path / "state")
        second.load(tmp_path / "state")
        assert_identical(second.state_dict(), first.state_dict())
        np.testing.assert_allclose(second.predict(rows(6)[0]), first.predict(rows(6)[0]), atol=1e-6)


@pytest.mark.parametrize("prefix", ["", "module."])
def test_plain_weights_load_on_every_replica_and_leave_the_optimizer(kit, tmp_path, prefix):
    doubled = {name: 2 * array for name, array in classifier_weights().items()}
    save_file({prefix + name: array for name, array in doubled.items()}, tmp_path / "weights")
    with classifier(kit) as trainer:
        train(trainer, *rows(4))
        trainer.load(tmp_path / "weights")
        assert trainer.steps == 1
        assert_identical(trainer.state_dict(), doubled)
        outputs = trainer.predict(np.ones((2, 4)))
        assert (outputs[0] == outputs[1]).all()


def test_a_file_that_does_not_fit_names_its_keys_and_changes_nothing(kit, tmp_path):
    save_file({"first": np.zeros((6, 5), "f4"), "other": np.zeros(1)}, tmp_path / "weights")
    with classifier(kit, optimizer=tb.Adam()) as other:
        train(other, *rows(4))
        other.save(tmp_path / "adam")
    with classifier(kit) as trainer:
        trainer.train_batch(*rows(4))
        with pytest.raises(
            tb.CheckpointError, match=r"lacks last.*has no other.*first is \(6, 5\)"
        ):
            trainer.load(tmp_path / "weights")
        with pytest.raises(tb.CheckpointError, match="state of Adam, but this trainer has SGD"):
            trainer.load(tmp_path / "adam")
        assert_identical(trainer.state_dict(), classifier_weights())
        assert trainer.step().rows == 4
        trainer.load(tmp_path / "adam", weights_only=True)


@pytest.mark.parametrize("killed_at", [2, 4, 5, 8])
def test_a_resumed_fit_ends_as_an_unbroken_one(kit, tmp_path, killed_at):
    on_the_cpu(kit)

    def fit(seed=0, **options):
        with noisy(kit, seed=seed) as trainer:
            data = tb.ArrayDataset(*rows(30), batch_size=8, shuffle=True)
            return trainer.fit(data, [rows(5)], 3, **options), trainer.state_dict()

    history, weights = fit()
    with pytest.raises(Killed):
        fit(checkpoint_dir=tmp_path, checkpoint_every=1, listeners=[KillAt(killed_at)])
    for listeners in ([], [KillAt(13)]):  # The second finds the run finished.
        resumed = fit(seed=1, checkpoint_dir=tmp_path, listeners=listeners)
        assert resumed[0] == history
        assert_identical(resumed[1], weights)
