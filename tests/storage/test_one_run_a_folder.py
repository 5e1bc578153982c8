"""A folder belongs to one run. Another is refused, and if it is let in, no model is lost."""

import random
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import trainbridge as tb
from kits import MxnetKit
from reference import assert_identical, rows, train
from storage.test_same_run import KillAt, KilledError, Stateful
from trainbridge.fitting.data_marks import mark_of_contents
from trainbridge.values.reading import read_batch

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
X, Y = rows(24)
OTHER_Y = (Y + 1) % 3


class Lazy(Dataset):
    def __init__(self, labels):
        self.labels = labels

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return X[index], self.labels[index]


class Holding(nn.Module):
    def __init__(self, reduction="mean"):
        super().__init__()
        self.loss, self.calls = nn.CrossEntropyLoss(reduction=reduction), 0

    def forward(self, out, y):
        self.calls += 1
        return self.loss(out, y)


class Weighing(nn.Module):
    def __init__(self, *alpha):
        super().__init__()
        self.alpha, self.beta = torch.tensor(alpha), alpha[0]

    def forward(self, out, y):
        return (self.alpha[y] * cross_entropy(out, y, reduction="none")).mean()

    def scale(self, out, y):
        return self.beta * cross_entropy(out, y)


def configured(beta, epochs=1):
    args = SimpleNamespace(loss={"beta": beta}, epochs=epochs)
    return lambda out, y: args.loss["beta"] * cross_entropy(out, y)


def with_plain_labels(labels):
    return DataLoader(list(zip(X[:12], labels.tolist(), strict=False)), 4)


def calling(loss):
    return lambda out, y: loss(out, y)


def arrays(count=12, labels=Y, batch_size=4):
    return tb.ArrayDataset(X[:count], labels[:count], batch_size, shuffle=True)


def tensors(count=12, labels=Y):
    return TensorDataset(torch.tensor(X[:count]), torch.tensor(labels[:count]))


def pairs(count=12):
    return [(X[i : i + 4], Y[i : i + 4]) for i in range(0, count, 4)]


def scaled(factor):
    return lambda out, y: factor * cross_entropy(out, y)


def trainer_of(loss="cross_entropy", layer=nn.ReLU, rate=0.1, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), layer(), nn.Linear(6, 3))
    optimizer = torch.optim.SGD(model.parameters(), rate)
    return tb.Trainer(model, loss, optimizer, "cpu:0", seed=0, **options)


def fit(folder, epochs, data=None, validation=(), made=None, **options):
    data, validation = data or arrays(), arrays(8) if validation == () else validation
    with trainer_of(**made or {}) as trainer:
        return trainer.fit(data, validation, epochs, checkpoint_dir=folder, **options)


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}


def case(words, first, second):
    return pytest.param(words, first, second, id=words)


def of_loss(words, first, second):
    return case(words, {"made": {"loss": first}}, {"made": {"loss": second}})


def of_loaders(words, role, first, second):
    return case(words, *({role: DataLoader(each, 4, shuffle=True)} for each in (first, second)))


@pytest.mark.parametrize(
    ("words", "first", "second"),
    [
        case("trained on other data", {}, {"data": arrays(labels=OTHER_Y)}),
        case("12 rows, not 8", {}, {"data": arrays(8)}),
        case("12 rows, not 16", {}, {"data": arrays(16, OTHER_Y)}),
        case("3 batches, not 2", {"data": pairs()}, {"data": pairs(8)}),
        of_loaders("on other data", "data", tensors(), tensors(labels=OTHER_Y)),
        of_loaders("other data", "data", Subset(Lazy(Y), range(6)), Subset(Lazy(Y), range(6, 12))),
        of_loaders("epoch had another batch", "data", Lazy(Y), Lazy(OTHER_Y)),
        case("validated on other data", {}, {"validation": arrays(8, OTHER_Y)}),
        case("it had validation data", {}, {"validation": None}),
        of_loaders("validation had another batch", "validation", Lazy(Y), Lazy(OTHER_Y)),
        of_loss("was cross_entropy, and is <lambda>", "cross_entropy", scaled(1)),
        of_loss("factor=1, not 2", scaled(1), scaled(2)),
        of_loss("other code", scaled(1), lambda out, y: cross_entropy(-out, y)),
        of_loss("smoothing=0.0", nn.CrossEntropyLoss(), nn.CrossEntropyLoss(label_smoothing=0.1)),
        of_loss("other weights", nn.CrossEntropyLoss(), nn.CrossEntropyLoss(torch.arange(1.0, 4))),
        of_loss("loss.reduction=sum, not mean", Holding("sum"), Holding("mean")),
        of_loss(
            "loss.name=CrossEntropyLoss",
            calling(nn.CrossEntropyLoss()),
            calling(nn.MultiMarginLoss()),
        ),
        of_loss(
            "other weight",
            *(partial(cross_entropy, weight=torch.arange(1.0, 4) ** n) for n in (1, 2)),
        ),
        case(
            "8 rows, not 12",
            *(
                {"data": DataLoader(Subset(Lazy(y), range(n)), 4)}
                for y, n in ((Y, 8), (OTHER_Y, 12))
            ),
        ),
        case(
            "2 batches, not 4",
            *(
                {"data": DataLoader(Subset(Lazy(y), range(8)), n)}
                for y, n in ((Y, 4), (OTHER_Y, 2))
            ),
        ),
        of_loss("args.loss.beta=1, not 2", configured(1), configured(2)),
        of_loss("self.beta=1.0, not 2.0", Weighing(1.0).scale, Weighing(2.0).scale),
        of_loss("other alpha", Weighing(1.0, 1, 1), Weighing(1.0, 5, 1)),
        of_loss(
            "had other code",
            lambda out, y: cross_entropy(out, y, torch.tensor([1.0, 1.0, 1.0])),
            lambda out, y: cross_entropy(out, y, torch.tensor([1.0, 5.0, 1.0])),
        ),
        case(
            "was trained on other data",
            *({"data": with_plain_labels(y)} for y in (Y, np.r_[Y[:4], OTHER_Y[4:]])),
        ),
        case(
            "1.negative_slope=0.1, not 0.2",
            *({"made": {"layer": partial(nn.LeakyReLU, slope)}} for slope in (0.1, 0.2)),
        ),
        case("validate_loss was", {}, {"made": {"validation_loss": scaled(2)}}),
        case("GELU, ReLU", {}, {"made": {"layer": nn.GELU}}),
        case("least validate_loss", {}, {"monitor": "train_loss"}),
    ],
)
def test_another_run_is_refused_by_name_and_if_let_in_deletes_no_model(
    tmp_path, words, first, second
):
    fit(tmp_path, 2, **first)
    before = files_in(tmp_path)
    with pytest.raises(tb.CheckpointError, match=f"{words}.*new folder.*strict_resume=False"):
        fit(tmp_path, 6, **second)
    assert files_in(tmp_path) == before

    with pytest.warns(RuntimeWarning, match=f"{words}.*earlier-1"):
        assert len(fit(tmp_path, 6, **second, strict_resume=False)) == 6
    assert files_in(tmp_path / "earlier-1").items() < before.items()
    assert files_in(tmp_path / "earlier-1").keys() == {
        max(before),
        max(before.keys() - {max(before)}),
    }
    assert len(fit(tmp_path, 7, **second)) == 7


def test_an_edited_program_deletes_no_model_whatever_has_changed_unseen(tmp_path):
    def unseen(factor):
        factors = iter(lambda: factor, None)
        return lambda out, y: next(factors) * cross_entropy(out, y)

    fit(tmp_path, 2, made={"loss": unseen(1)})
    before = files_in(tmp_path)
    fit(tmp_path, 9, made={"loss": unseen(2)})
    kept = "best.safetensors", "batch-000000006.safetensors"
    assert files_in(tmp_path / "earlier-1") == {name: before[name] for name in kept}


def test_a_loss_may_name_settings_that_it_does_not_use(tmp_path):
    fit(tmp_path, 1, made={"loss": configured(1, epochs=1)})
    assert len(fit(tmp_path, 2, made={"loss": configured(1, epochs=2)})) == 2


class StopsInSecondEpoch(tb.Listener):
    def on_training_batch(self, progress):
        if progress.history:
            raise KeyboardInterrupt


@pytest.mark.parametrize("role", ["data", "validation"])
def test_a_loader_with_a_state_is_told_from_one_of_other_data(tmp_path, role):
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, 2, **{role: Stateful()}, listeners=[StopsInSecondEpoch()])
    history = fit(tmp_path, 2, **{role: Stateful()})
    assert history == fit(None, 2, **{role: Stateful()})
    assert not list(tmp_path.glob("earlier-*"))
    with pytest.raises(tb.CheckpointError, match="another batch"):
        fit(tmp_path, 6, **{role: Stateful(first_seed=50)})


def test_lazy_validation_data_is_compared_to_its_last_row(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, 2, None, DataLoader(Lazy(Y), 4), listeners=[StopsInSecondEpoch()])
    relabelled = np.concatenate([Y[:11], OTHER_Y[11:]])
    with pytest.raises(tb.CheckpointError, match="validation had another batch"):
        fit(tmp_path, 2, None, DataLoader(Lazy(relabelled), 4))
    assert len(fit(tmp_path, 2, None, DataLoader(Lazy(Y), 4))) == 2


def test_the_numbers_of_an_inner_gluon_block_are_compared(tmp_path):
    gluon = MxnetKit(None).mx.gluon

    def fit_with(slope):
        model = gluon.nn.Sequential(prefix="net_")
        with model.name_scope():
            model.add(gluon.nn.Dense(6), gluon.nn.LeakyReLU(slope), gluon.nn.Dense(3))
        model.initialize()
        with tb.Trainer(model, "cross_entropy", tb.SGD(0.1), "cpu:0") as trainer:
            return trainer.fit(arrays(), None, next(epochs), checkpoint_dir=tmp_path)

    epochs = iter(range(1, 4))
    fit_with(0.1)
    assert len(fit_with(0.1)) == 2
    with pytest.raises(tb.CheckpointError, match=r"alpha=0\.1, not 0\.3"):
        fit_with(0.3)


class Generated:
    def __init__(self, labels):
        self.labels = labels

    def __iter__(self):
        return ((X[i : i + 4], self.labels[i : i + 4]) for i in range(0, len(self.labels), 4))


def relabelled(row):
    return np.where(np.arange(12) == row, OTHER_Y[:12], Y[:12])


@pytest.mark.parametrize(
    ("make", "killed_at", "other", "validation"),
    [
        (lambda y: DataLoader(Lazy(y), 4), 4, relabelled(11), None),
        (lambda y: DataLoader(Lazy(y), 4, shuffle=True), 5, relabelled(11), ()),
        (Generated, 3, relabelled(7), ()),
        (Generated, 5, relabelled(11), ()),
        (Generated, 4, Y[:16], ()),
    ],
)
def test_lazy_training_data_is_compared_to_its_last_row(
    tmp_path, make, killed_at, other, validation
):
    with pytest.raises(KilledError):
        fit(
            tmp_path, 2, make(Y[:12]), validation, checkpoint_every=1, listeners=[KillAt(killed_at)]
        )
    before = files_in(tmp_path)
    with pytest.raises(tb.CheckpointError, match="epoch had another batch"):
        fit(tmp_path, 2, make(other), validation)
    assert files_in(tmp_path) == before
    assert fit(tmp_path, 2, make(Y[:12]), validation) == fit(None, 2, make(Y[:12]), validation)
    assert not list(tmp_path.glob("earlier-*"))


def test_a_best_that_barely_compared_training_data_chose_is_kept_on_a_restart(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, 2, Stateful(), None, listeners=[StopsInSecondEpoch()])
    best = files_in(tmp_path)["best.safetensors"]
    fit(tmp_path, 2, Stateful(), None)
    assert files_in(tmp_path / "earlier-1")["best.safetensors"] == best


def test_a_shuffle_buffer_that_cannot_be_filled_as_it_was_is_refused(tmp_path):
    class Buffered:
        def __iter__(self):
            left = list(range(24))
            while left:
                row = left.pop(random.randrange(len(left)))
                yield X[row : row + 1], Y[row : row + 1]

    class Drawing(KillAt):
        def on_training_batch(self, progress):
            random.random()
            super().on_training_batch(progress)

    random.seed(0)
    with pytest.raises(KilledError):
        fit(tmp_path, 1, Buffered(), checkpoint_every=12, listeners=[Drawing(13)])
    with pytest.raises(tb.CheckpointError, match="order or noise cannot be restored"):
        fit(tmp_path, 1, Buffered(), listeners=[Drawing(None)])


@pytest.mark.parametrize("holder", [list, iter, lambda batches: tb.ArrayDataset(*batches[1])])
def test_other_text_with_the_same_labels_is_other_data(tmp_path, holder):
    class Model(nn.Linear):
        def forward(self, text):
            return super().forward(torch.tensor([[float(len(each))] for each in text]))

    def fit_on(word):
        with tb.Trainer(Model(1, 3), "cross_entropy", None, "cpu:0") as trainer:
            batches = [({"text": ["a", each]}, Y[:2]) for each in ("b", word)]
            trainer.fit(holder(batches), checkpoint_dir=tmp_path)

    fit_on("c")
    with pytest.raises(tb.CheckpointError, match="other data"):
        fit_on("other")


def test_one_value_of_a_large_batch_changes_its_mark():
    x = np.zeros((3, 1 << 16), "f4")[:, 1:]
    marks = {mark_of_contents(read_batch(x), may_wait=False)}
    for place in (1, 5), (2, -1):
        x[place] = 1
        marks.add(mark_of_contents(read_batch(x), may_wait=False))
    assert [is_whole for _, is_whole in marks] == [True] * 3


def test_data_that_cannot_be_compared_keeps_the_earlier_models(tmp_path):
    with pytest.raises(KilledError):  # One batch leaves nothing to go back to.
        fit(tmp_path, 2, Stateful(), checkpoint_every=1, listeners=[KillAt(5)])
    before = files_in(tmp_path)
    fit(tmp_path, 6, Stateful(first_seed=50))
    kept = "batch-000000004.safetensors", "best.safetensors"
    assert files_in(tmp_path / "earlier-1") == {name: before[name] for name in kept}


def test_batches_that_are_objects_are_compared_by_the_arrays_in_them(tmp_path):
    class Model(nn.Linear):
        def forward(self, graph):
            return cross_entropy(super().forward(graph.x), graph.y)

    def fit_on(labels):
        with tb.Trainer(Model(4, 3), None) as trainer:
            graphs = [SimpleNamespace(x=torch.tensor(X), y=torch.tensor(labels))]
            trainer.fit(graphs, checkpoint_dir=tmp_path)

    fit_on(Y)
    with pytest.raises(tb.CheckpointError, match="trained on other data"):
        fit_on(OTHER_Y)


@pytest.mark.parametrize(
    ("words", "first", "second"),
    [
        ("lr=0.1, not 0.5", tb.SGD(0.1), tb.SGD(0.5)),
        ("weight_decay=0, not 0.1", tb.Adam(), tb.Adam(weight_decay=0.1)),
        ("base=0.1, not 0.2", *(tb.SGD(tb.schedules.cosine(rate, 3)) for rate in (0.1, 0.2))),
    ],
)
def test_an_ended_run_does_not_pass_for_one_of_other_settings(tmp_path, words, first, second):
    def fit_with(optimizer, epochs):
        with tb.Trainer(nn.Linear(4, 3), "cross_entropy", optimizer) as trainer:
            return trainer.fit(arrays(), epochs=epochs, checkpoint_dir=tmp_path)

    fit_with(first, 1)
    with pytest.raises(tb.CheckpointError, match=f"has ended.*{words}.*new folder"):
        fit_with(second, 1)
    assert len(fit_with(second, 2)) == 2
    with pytest.warns(RuntimeWarning, match="nothing was trained"):  # As when run again.
        fit_with(first, 1)


def test_a_new_rate_that_the_checkpoint_would_override_is_refused(tmp_path):
    fit(tmp_path, 1)
    with pytest.raises(tb.CheckpointError, match=r"lr is 0\.1 and not 0\.5"):
        fit(tmp_path, 2, made={"rate": 0.5})


def test_neither_the_best_nor_early_stopping_compares_unlike_scores(tmp_path):
    def stopping():
        return [tb.EarlyStopping(patience=2)]

    lower = fit(tmp_path, 2, made={"loss": scaled(0.1)}, listeners=stopping())
    made = {"loss": scaled(1)}
    with pytest.warns(RuntimeWarning, match="another run"):
        fit(tmp_path, 3, made=made, listeners=stopping(), strict_resume=False)
    later = [
        each["validate_loss"] for each in fit(tmp_path, 6, made=made, listeners=stopping())[2:]
    ]
    assert len(later) == 4
    assert min(later) > lower[-1]["validate_loss"]
    with trainer_of(**made) as trainer:
        trainer.load(tmp_path / "best.safetensors")
        assert trainer.evaluate(arrays(8))["loss"] == min(later)


@pytest.mark.parametrize("make", [arrays, pairs, lambda count: DataLoader(tensors(count), 4)])
def test_data_that_has_only_grown_goes_on_from_the_end_of_an_epoch(tmp_path, make):
    first = fit(tmp_path, 1, make(12))
    with pytest.raises(KilledError):
        fit(tmp_path, 2, make(16), checkpoint_every=1, listeners=[KillAt(6)])
    with pytest.raises(
        tb.CheckpointError, match="inside an epoch of 4 batches, but this data has g"
    ):
        fit(tmp_path, 2, make(24))
    assert fit(tmp_path, 2, make(16))[:1] == first
    assert max(tmp_path.glob("batch-*")).name == "batch-000000007.safetensors"


def test_grown_data_starts_a_new_best_if_the_training_loss_chooses_it(tmp_path):
    fit(tmp_path, 1, validation=None)
    best = files_in(tmp_path)["best.safetensors"]
    with pytest.warns(RuntimeWarning, match="its data has grown"):
        fit(tmp_path, 2, arrays(16), validation=None)
    assert files_in(tmp_path / "earlier-1")["best.safetensors"] == best


def test_the_same_rows_go_on_in_batches_of_another_size(tmp_path):
    fit(tmp_path, 1)
    assert len(fit(tmp_path, 2, arrays(batch_size=6), arrays(8, batch_size=3))) == 2
    for epochs, size in (1, 6), (2, 4):
        loaders = (DataLoader(tensors(), size) for _ in range(2))
        assert len(fit(tmp_path / "loaders", epochs, *loaders)) == epochs


def test_a_stream_that_has_moved_on_is_refused_or_read_from_where_it_is(tmp_path):
    stream = iter(pairs(24))
    with trainer_of() as unbroken:
        unbroken.fit(iter(pairs(24)), max_steps=6)
        expected = unbroken.state_dict()
    with trainer_of() as trainer:
        trainer.fit(stream, max_steps=2, checkpoint_dir=tmp_path)
        trainer.fit(stream, max_steps=4, checkpoint_dir=tmp_path)
    with trainer_of() as trainer:
        with pytest.raises(tb.CheckpointError, match="another batch"):
            trainer.fit(iter(pairs(24)[4:]), max_steps=6, checkpoint_dir=tmp_path)
        with pytest.warns(RuntimeWarning, match="another run"):
            trainer.fit(stream, max_steps=6, checkpoint_dir=tmp_path, strict_resume=False)
        assert_identical(trainer.state_dict(), expected)


def test_a_live_trainer_goes_on_with_its_own_run_though_the_noise_cannot_be_restored(tmp_path):
    class Unseeded:
        def __iter__(self):
            return ((x + np.random.default_rng().normal(size=x.shape), y) for x, y in pairs())

    data = Unseeded()
    with trainer_of() as trainer:
        for epochs in 1, 2:
            assert len(trainer.fit(data, data, epochs, checkpoint_dir=tmp_path)) == epochs
    with pytest.raises(tb.CheckpointError, match="noise cannot be restored"):
        fit(tmp_path, 3, data, data)


@pytest.mark.parametrize("words", ["is of step 3, but this trainer is at step 4", "other values"])
def test_a_live_trainer_is_not_rolled_back_unless_it_loads_the_file_itself(tmp_path, words):
    with trainer_of() as trainer, trainer_of(rate=0.2) as other:
        trainer.fit(arrays(), checkpoint_dir=tmp_path)
        if "step" in words:
            train(trainer, X, Y)
        else:
            other.save(tmp_path / "other")
            trainer.load(tmp_path / "other", weights_only=True)
        before = trainer.state_dict()
        with pytest.raises(tb.CheckpointError, match=f"{words}.*load that file first"):
            trainer.fit(arrays(), epochs=2, checkpoint_dir=tmp_path, strict_resume=False)
        assert_identical(trainer.state_dict(), before)
        trainer.load(tmp_path / "batch-000000003.safetensors")
        trainer.fit(arrays(), epochs=2, checkpoint_dir=tmp_path)
        assert trainer.steps == 6


def test_a_program_that_warms_up_first_resumes_and_a_failed_fit_says_that_it_goes_back(tmp_path):
    def warmed_up():
        train(trainer := trainer_of(), X, Y)
        return trainer

    with warmed_up() as trainer:
        trainer.fit(arrays(), epochs=3)
        expected = trainer.state_dict()
    with warmed_up() as trainer:
        with pytest.raises(KilledError):
            trainer.fit(arrays(), epochs=2, checkpoint_dir=tmp_path, listeners=[KillAt(5)])
        with pytest.warns(
            RuntimeWarning, match=r"is of step 4, but this trainer is at step 6.*goes back"
        ):
            trainer.fit(arrays(), epochs=2, checkpoint_dir=tmp_path)
    with warmed_up() as trainer:
        trainer.fit(arrays(), epochs=3, checkpoint_dir=tmp_path)
        assert_identical(trainer.state_dict(), expected)


def test_a_new_rate_after_a_failed_fit_is_refused_too(tmp_path):
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tb.Trainer(model, "cross_entropy", optimizer, "cpu:0") as trainer:
        with pytest.raises(KilledError):
            trainer.fit(arrays(), epochs=2, checkpoint_dir=tmp_path, listeners=[KillAt(5)])
        optimizer.param_groups[0]["lr"] = 0.5
        with pytest.raises(tb.CheckpointError, match=r"lr is 0\.1 and not 0\.5"):
            trainer.fit(arrays(), epochs=2, checkpoint_dir=tmp_path)


def test_a_run_that_a_listener_stopped_goes_on_under_other_scores(tmp_path):
    class Stopping(tb.Listener):
        def on_epoch(self, progress):
            progress.stop()

    assert len(fit(tmp_path, 3, listeners=[Stopping()])) == 1
    with pytest.warns(RuntimeWarning, match="another run"):
        assert len(fit(tmp_path, 3, validation=arrays(16), strict_resume=False)) == 3


class Curriculum(tb.Listener):
    """It is also the data set that it changes."""

    scale = np.ones(4, "f4")

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return X[index] * self.scale, Y[index]

    def on_epoch(self, progress):
        self.scale = self.scale + 0.5

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]


def test_a_listener_that_changes_the_data_and_keeps_no_state_is_named(tmp_path):
    class Forgetful(Curriculum):
        state_dict = None

    fit(tmp_path, 2, DataLoader(data := Forgetful(), 4), listeners=[data])
    with pytest.raises(tb.CheckpointError, match="as Forgetful may, needs a state_dict"):
        fit(tmp_path, 3, DataLoader(data := Forgetful(), 4), listeners=[data])


class Noisy(Lazy):
    def __init__(self):
        super().__init__(Y)
        self.noise = np.random.default_rng(0)

    def __getitem__(self, index):
        return X[index] + self.noise.normal(), Y[index]


def with_a_curriculum(folder, listeners):
    data = Curriculum()
    loaders = DataLoader(data, 4, shuffle=True), DataLoader(data, 4)
    return fit(folder, 4, *loaders, listeners=[data, *listeners])


def with_noisy_validation(folder, listeners):
    return fit(folder, 4, validation=DataLoader(Noisy(), 4), listeners=listeners)


def with_noise_from_outside(folder, listeners):
    noise = np.random.default_rng(0)

    class Outside(Lazy):
        def __getitem__(self, index):
            return X[index] + noise.normal(), Y[index]

    return fit(folder, 2, DataLoader(Outside(Y), 4), listeners=[KillAt(5)] if listeners else [])


def with_growing_data(folder, listeners):
    fit(folder, 1, arrays(12))
    return fit(folder, 3, arrays(24), listeners=[KillAt(10)] if listeners else [])


def with_one_stream_in_two_stages(folder, listeners):
    stream, options = iter(pairs(24)), {"checkpoint_dir": folder, "checkpoint_every": 1}
    with trainer_of() as trainer:
        trainer.fit(stream, max_steps=2, **options)
        return trainer.fit(stream, max_steps=6, listeners=[KillAt(4)] * len(listeners), **options)


def with_one_loss_in_two_stages(folder, listeners):
    made = {"loss": Holding()}
    fit(folder / "first", 1, made=made)
    return fit(folder / "second", 4, made=made, listeners=listeners)


@pytest.mark.parametrize(
    "program",
    [
        with_a_curriculum,
        with_noisy_validation,
        with_noise_from_outside,
        with_growing_data,
        with_one_stream_in_two_stages,
        with_one_loss_in_two_stages,
    ],
)
def test_a_program_that_is_killed_and_run_again_ends_as_an_unbroken_one(tmp_path, program):
    warnings.filterwarnings("ignore", ".*nothing was trained")  # Of a stage that had ended.
    with pytest.raises(KilledError):
        program(tmp_path / "killed", [KillAt(7)])
    assert program(tmp_path / "killed", []) == program(tmp_path / "unbroken", [])
