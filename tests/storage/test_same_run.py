"""A resumed run is the same run, or says why it is not."""

import random
import shutil
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import trainbridge as tb
from kits import MxnetKit, TorchKit
from reference import assert_close, assert_identical, classifier, classifier_weights, classify, rows

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
THREE = [rows(4, seed) for seed in range(3)]


class KilledError(Exception):
    pass


class KillAt(tb.Listener):
    def __init__(self, step):
        self.step = step

    def on_training_batch(self, progress):
        if progress.steps == self.step:
            raise KilledError


def assert_resumes(run, folder, steps):
    """``run(seed, listeners, **options)`` returns a dict of arrays."""
    unbroken = run(0, [])
    for step in steps:
        options = {"checkpoint_dir": folder / str(step), "checkpoint_every": 1}
        with pytest.raises(KilledError):
            run(0, [KillAt(step)], **options)
        assert_identical(run(1, [], **options), unbroken)


@pytest.mark.parametrize("engine", [TorchKit, MxnetKit])
def test_it_remembers_what_was_thawed_and_a_listeners_average_of_the_weights(tmp_path, engine):
    kit = engine(None)

    class Thaw(tb.Listener):
        def on_training_begin(self, progress):
            kit.freeze(self.model, "first", True)

        def on_epoch(self, progress):
            if progress.epoch == 1:
                kit.freeze(self.model, "first", False)

    class Average(tb.Listener):
        def on_training_begin(self, progress):
            self.mean = kit.math.zeros((6, 4))

        def on_training_batch(self, progress):
            as_tensor = torch.tensor if engine is TorchKit else kit.math.array
            self.mean = 0.9 * self.mean + as_tensor(progress.trainer.state_dict()["first"]) / 10

        def state_dict(self):
            return {"mean": self.mean}

        def load_state_dict(self, state):
            self.mean = state["mean"]

    def run(_seed, listeners, **options):
        thaw, average = Thaw(), Average()
        thaw.model = kit.model(classify(kit), classifier_weights())
        with tb.Trainer(thaw.model, "cross_entropy", tb.Adam(0.1), kit.devices(2)) as trainer:
            trainer.fit(THREE, None, 3, listeners=[thaw, average, *listeners], **options)
            mean = average.mean.numpy() if engine is TorchKit else average.mean.asnumpy()
            return trainer.state_dict() | {"mean": mean}

    assert_resumes(run, tmp_path, [3, 6])


def test_it_remembers_an_added_group_of_parameters(tmp_path):
    def run(_seed, listeners, **options):
        model = TorchKit(None).layers("linear", "linear")
        model[0].requires_grad_(False)
        optimizer = torch.optim.Adam(model[1].parameters(), 0.1)

        class Add(tb.Listener):
            def on_epoch(self, progress):
                if progress.epoch == 1:
                    model[0].requires_grad_(True)
                    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.03})

        with tb.Trainer(model, "cross_entropy", optimizer, "cpu:0,cpu:1") as trainer:
            trainer.fit(THREE, None, 3, listeners=[Add(), *listeners], **options)
            return trainer.state_dict()

    assert_resumes(run, tmp_path, [6])


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + random.random() * torch.randn(4), y


def test_a_run_by_steps_resumes_anywhere_though_all_its_parts_draw_random_numbers(
    tmp_path, torch_kit
):
    class Draw(tb.Listener):
        def on_training_batch(self, progress):
            random.random()

    def run(seed, listeners, **options):
        model = TorchKit(None).layers("linear", "dropout", "linear")
        random.seed(seed)
        torch.manual_seed(seed)
        data = DataLoader(Noisy(*map(torch.tensor, rows(20))), 4, shuffle=True)
        plan = {"max_steps": 8, "validate_every": 2, "accumulate": 2}
        with tb.Trainer(model, "cross_entropy", tb.SGD(0.1), torch_kit.devices(1)) as trainer:
            history = trainer.fit(data, data, listeners=[Draw(), *listeners], **plan, **options)
            return trainer.state_dict() | {"history": [list(each.values()) for each in history]}

    assert_resumes(run, tmp_path, range(2, 9))


class Stateful:
    """A loader that goes back to its start only when it is asked for a batch too many."""

    def __init__(self, first_seed=0):
        self.epoch = self.index = 0
        self.read, self.first_seed = [], first_seed

    def __iter__(self):
        while self.index < 3:
            self.read.append(3 * self.epoch + self.index)
            self.index += 1
            yield rows(4, self.first_seed + self.read[-1])
        self.epoch, self.index = self.epoch + 1, 0

    def state_dict(self):
        return {"place": (self.epoch, self.index)}

    def load_state_dict(self, state):
        self.epoch, self.index = state["place"]


def test_a_loader_with_a_state_resumes_by_reading_at_most_one_batch_again(tmp_path, torch_kit):
    read = []

    def run(_seed, listeners, **options):
        with classifier(torch_kit) as trainer:
            trainer.fit(data := Stateful(), None, 3, listeners=listeners, **options)
            read.append(data.read)
            return trainer.state_dict()

    assert_resumes(run, tmp_path, [3, 4, 5])
    assert read == [[*range(9)], [1, *range(2, 9)], [1, *range(3, 9)], [*range(4, 9)]]


def fit(folder, epochs, data=THREE, rate=0.1, **options):
    model = TorchKit(None).layers("linear")
    optimizer = torch.optim.SGD(model.parameters(), rate)
    with tb.Trainer(model, "cross_entropy", optimizer, "cpu:0") as trainer:
        return trainer.fit(data, None, epochs, checkpoint_dir=folder, **options)


def test_a_run_that_has_ended_says_so(tmp_path):
    history = fit(tmp_path, 1)
    with pytest.warns(RuntimeWarning, match="nothing was trained"):
        assert fit(tmp_path, 1) == history


def test_a_fresh_run_keeps_an_earlier_runs_best(tmp_path):
    fit(tmp_path, 4)
    best = (tmp_path / "best.safetensors").read_bytes()
    for file in tmp_path.glob("batch-*"):
        file.unlink()
    with pytest.warns(RuntimeWarning, match="earlier-1"):
        fit(tmp_path, 2)
    assert (tmp_path / "earlier-1/best.safetensors").read_bytes() == best


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_newest_checkpoint_is_kept_and_the_way_on_is_given(tmp_path, damage):
    history, newest = fit(tmp_path, 3), tmp_path / "batch-000000009.safetensors"
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.raises(tb.CheckpointError, match=r"go on from batch-000000006\.") as caught:
        fit(tmp_path, 3)
    command, *paths = str(caught.value).split("`")[1].split()
    assert (command, paths[0]) == ("mv", str(newest))
    shutil.move(*paths)
    assert fit(tmp_path, 3) == history


class Keeping(tb.Listener):
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_state_comes_back_with_its_types_or_is_refused_at_the_first_step(tmp_path):
    state = {
        3: [(1.5, None), {"a"}, b"\0", Counter([2, 2]), deque([True], 4), float("inf"), 2**80],
        "arrays": (np.float32(2), np.zeros((0, 2), "i2"), np.arange(6).reshape(2, 3).T),
        "tensors": [torch.tensor(1.5).bfloat16(), torch.tensor([True])],
    }
    fit(tmp_path, 1, listeners=[Keeping(state)])
    fit(tmp_path, 2, listeners=[resumed := Keeping(None)])
    assert repr(resumed.state) == repr(state)
    with pytest.raises(tb.CheckpointError, match=r"\['Keeping'\]\['x'\] is a Random"):
        fit(tmp_path / "other", 1, listeners=[Keeping({"x": random.Random()}), KillAt(2)])


def stored_run(folder, seed, listeners=()):
    """Never write its files again: they are as each format's first release left them at step 6."""
    model = TorchKit(None).layers("linear", "norm", "dropout")
    random.seed(seed)
    torch.manual_seed(seed)
    data = DataLoader(Noisy(*map(torch.tensor, rows(20))), 5, shuffle=True)
    with tb.Trainer(model, "cross_entropy", tb.SGD(0.1, 0.9), "cpu:0", seed=0) as trainer:
        options = {"checkpoint_dir": folder, "checkpoint_every": 6, "listeners": listeners}
        history = trainer.fit(data, THREE, 3, **options)
        return trainer.state_dict() | {"history": [list(each.values()) for each in history]}


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_of_each_format_resumes_in_mid_epoch(tmp_path, version):
    stored = Path(__file__).with_name(f"run-of-format-{version}.safetensors")
    shutil.copy(stored, tmp_path / "batch-000000006.safetensors")
    assert_close(stored_run(tmp_path, seed=1), stored_run(tmp_path / "unbroken", seed=0))


def stored_run_on_arrays(folder, labels=0, listeners=()):
    """Never write its file again: it is as the last release of format 2 left it at step 6."""
    model = TorchKit(None).layers("linear", "linear")
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    data = tb.ArrayDataset(rows(20)[0], rows(20, labels)[1], 5, shuffle=True)
    devices = "cpu:0,cpu:1"
    with tb.Trainer(
        model, "cross_entropy", optimizer, devices, seed=0, scheduler=scheduler
    ) as ours:
        options = {"checkpoint_dir": folder, "checkpoint_every": 6, "listeners": listeners}
        history = ours.fit(data, THREE, 3, **options)
        return ours.state_dict() | {"history": [list(each.values()) for each in history]}


def test_a_stored_run_on_arrays_refuses_other_data_and_resumes_on_its_own(tmp_path):
    stored = Path(__file__).with_name("run-of-format-2-on-arrays.safetensors")
    shutil.copy(stored, tmp_path / "batch-000000006.safetensors")
    with pytest.raises(tb.CheckpointError, match="trained on other data"):
        stored_run_on_arrays(tmp_path, labels=1)
    assert_close(stored_run_on_arrays(tmp_path), stored_run_on_arrays(tmp_path / "unbroken"))
    assert (tmp_path / "earlier-1/batch-000000006.safetensors").read_bytes() == stored.read_bytes()


def test_it_remembers_the_datas_own_generator_and_nadams_schedule(tmp_path):
    kit = MxnetKit(None)

    class Noisy:
        def __init__(self, seed):
            self.random = np.random.default_rng(seed)

        def __iter__(self):
            return ((x + self.random.normal(size=x.shape), y) for x, y in THREE)

    def run(seed, listeners, **options):
        with classifier(kit, optimizer=tb.import_mxnet().optimizer.Nadam(0.05)) as trainer:
            trainer.fit(Noisy(seed), None, 2, listeners=listeners, **options)
            return trainer.state_dict()

    assert_resumes(run, tmp_path, [2, 4])


def test_a_subclass_of_array_dataset_resumes_with_its_shuffling(tmp_path):
    class Own(tb.ArrayDataset):
        pass

    def run(_seed, listeners, **options):
        with classifier(TorchKit(None), 1, seed=0) as trainer:
            trainer.fit(Own(*rows(8), 4, shuffle=True), None, 3, listeners=listeners, **options)
            return trainer.state_dict()

    assert_resumes(run, tmp_path, [3, 4])


def test_a_run_that_a_listener_left_at_once_goes_on(tmp_path):
    class OutOfTime(tb.Listener):
        def on_training_batch(self, progress):
            progress.stop(now=True)

    for listeners, steps in ([OutOfTime()], 1), ([], 5):
        with classifier(TorchKit(None), 1) as trainer:
            trainer.fit(THREE, max_steps=5, listeners=listeners, checkpoint_dir=tmp_path)
            assert trainer.steps == steps


class NoisyInWorkers(Noisy):
    def __getitem__(self, index):
        return (
            super().__getitem__(index) if self.is_noisy else TensorDataset.__getitem__(self, index)
        )


@pytest.mark.parametrize(("is_noisy", "steps"), [(False, [2, 3, 4, 5]), (True, [2, 3, 4])])
def test_persistent_workers_resume_exactly_until_their_noise_is_lost(tmp_path, is_noisy, steps):
    def run(seed, listeners, **options):
        model = TorchKit(None).layers("linear")
        torch.manual_seed(seed)
        (data := NoisyInWorkers(*map(torch.tensor, rows(8)))).is_noisy = is_noisy
        loaders = [DataLoader(data, 4, True, num_workers=1, persistent_workers=True) for _ in "tv"]
        with tb.Trainer(model, "cross_entropy", tb.SGD(0.1), "cpu:0") as trainer:
            history = trainer.fit(*loaders, 3, listeners=listeners, **options)
            return trainer.state_dict() | {"history": [list(each.values()) for each in history]}

    assert_resumes(run, tmp_path, steps)
    for step in (5,) if is_noisy else ():
        with pytest.raises(tb.CheckpointError, match="noise cannot be restored"):
            assert_resumes(run, tmp_path, [step])
