"""The checkpoint file: damage, failed writes, and files from elsewhere."""

import errno
import fcntl
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import trainbridge as tb
from kits import MxnetKit, TorchKit
from reference import assert_close, assert_identical, classifier_weights, classify, rows, train
from trainbridge.storage.atomic import replacing

FORMAT_1 = Path(__file__).with_name("format-1.safetensors")


def small(devices="cpu:0,cpu:1", **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    return tb.Trainer(model, "cross_entropy", tb.AdamW(0.1), devices, seed=0, **options)


@pytest.fixture
def trainer():
    with small() as made:
        train(made, *rows(8))
        yield made


def test_a_checkpoint_of_format_1_opens_whole():
    """Never write this file again. It is this trainer after a step, as format 1 first saved it."""
    with small(sync_batch_norm=False) as trainer, small(sync_batch_norm=False) as loaded:
        train(trainer, *rows(8))
        loaded.load(FORMAT_1)
        for each in (trainer, loaded):
            train(each, *rows(8, 1))
        assert loaded.steps == 2
        # The bias before a BatchNorm has only rounding for a gradient, which Adam magnifies.
        steady = [n for n in trainer.state_dict() if n not in ("0.bias", "1.running_mean")]
        assert_close(*({n: each.state_dict()[n] for n in steady} for each in (loaded, trainer)))


def test_any_cut_or_changed_byte_is_refused_and_changes_nothing(trainer, tmp_path):
    whole, before = FORMAT_1.read_bytes(), trainer.state_dict()
    random = np.random.default_rng(0)
    header_end = 8 + int.from_bytes(whole[:8], "little")
    places = [*range(0, header_end, 7), *random.integers(len(whole), size=100)]
    cuts = [whole[:length] for length in (0, 5, *random.integers(len(whole), size=30))]
    for damaged in (*cuts, *(whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in places)):
        (tmp_path / "damaged").write_bytes(damaged)
        with pytest.raises(
            tb.CheckpointError, match=r"damaged (is cut off|has been alt|holds|is of)"
        ):
            trainer.load(tmp_path / "damaged")
    assert_identical(trainer.state_dict(), before)


def test_a_newer_format_a_pickle_and_an_absent_file_are_named(trainer, tmp_path):
    (tmp_path / "newer").write_bytes(FORMAT_1.read_bytes().replace(b'format":"1"', b'format":"3"'))
    torch.save({}, tmp_path / "pickle")
    for name, message in (("newer", "Upgrade"), ("pickle", "never read"), ("absent", "No such")):
        with pytest.raises(tb.CheckpointError, match=message):
            trainer.load(tmp_path / name)


def test_a_write_that_runs_out_of_room_is_an_error_and_leaves_the_earlier_file(trainer, tmp_path):
    trainer.save(tmp_path / "state")
    earlier = (tmp_path / "state").read_bytes()
    train(trainer, *rows(8))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(tb.CheckpointError, match="cannot be written"):
            trainer.save(tmp_path / "state")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"state": earlier}


def test_safetensors_own_reader_finds_the_weights_and_no_device(trainer, tmp_path):
    trainer.save(tmp_path / "state")
    stored = safetensors.torch.load_file(tmp_path / "state")
    assert_identical({n: stored[n].numpy() for n in trainer.state_dict()}, trainer.state_dict())
    assert not any(word in (tmp_path / "state").read_bytes() for word in (b"cpu", b"gpu", b"cuda"))


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    return model


def test_tied_weights_stay_tied_and_bfloat16_is_read(tmp_path):
    source, model = tied().bfloat16(), tied()
    safetensors.torch.save_model(source, tmp_path / "plain")
    safetensors.torch.save_file({f"{i}.weight": torch.rand(5, 3) for i in "01"}, tmp_path / "apart")
    with tb.Trainer(model, "cross_entropy", devices="cpu:0,cpu:1") as trainer:
        trainer.load(tmp_path / "plain")
        assert torch.equal(model[1].weight, source[0].weight.float())
        train(trainer, [0, 1], [1, 2])
        trainer.save(tmp_path / "state")
        trainer.load(tmp_path / "state")
        with pytest.raises(tb.CheckpointError, match=r"different values for the tied 1\.weight"):
            trainer.load(tmp_path / "apart")
    assert model[1].weight is model[0].weight


def test_a_folder_and_a_huge_file_of_another_kind_are_refused_by_name(trainer, tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 38)  # A hole, which takes no room.
    with pytest.raises(tb.CheckpointError, match="huge is cut off, damaged or not a safetensors"):
        trainer.load(tmp_path / "huge")
    (tmp_path / "huge").unlink()
    for method, message in (trainer.save, "it is a folder"), (trainer.load, "not a file"):
        for path in (".", "/", tmp_path):
            with pytest.raises(tb.CheckpointError, match=message):
                method(path)


class Scaled(nn.Linear):
    def __init__(self, wrap):
        super().__init__(4, 3)
        self.gain, self.wrap = 1.0, wrap

    def forward(self, x):
        return self.gain * super().forward(x)

    def get_extra_state(self):
        return self.wrap(self.gain)

    def set_extra_state(self, state):
        self.gain = float(state["gain"] if isinstance(state, dict) else state)


@pytest.mark.parametrize("wrap", [torch.tensor, lambda gain: {"gain": gain}])
def test_extra_state_reaches_every_replica_and_load_state_dict(tmp_path, wrap):
    first, second, plain = (nn.Sequential(Scaled(wrap)) for _ in range(3))
    first[0].gain, x = 5.0, rows(4)[0]
    with tb.Trainer(first, "cross_entropy", devices="cpu:0") as trainer:
        trainer.save(tmp_path / "state")
    plain.load_state_dict(tb.read_state_dict(tmp_path / "state"))
    with tb.Trainer(second, "cross_entropy", devices="cpu:0,cpu:1") as trainer:
        trainer.predict(x)
        trainer.load(tmp_path / "state")
        for outputs in (trainer.predict(x), plain(torch.tensor(x)).detach()):
            np.testing.assert_allclose(outputs, first(torch.tensor(x)).detach(), atol=1e-6)


def test_load_state_dict_takes_tied_weights_and_format_1(tmp_path):
    source, model = tied(), tied()
    with tb.Trainer(source, "cross_entropy", devices="cpu:0") as trainer:
        trainer.save(tmp_path / "state")
    model.load_state_dict(tb.read_state_dict(tmp_path / "state"))
    assert torch.equal(model[1].weight, source[0].weight)
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    model.load_state_dict(tb.read_state_dict(FORMAT_1))
    assert model[1].num_batches_tracked == 1


@pytest.mark.parametrize("engine", [TorchKit, MxnetKit])
def test_a_checkpoint_of_the_trained_weights_keeps_all_that_ever_were(tmp_path, engine):
    kit, file = engine(None), tmp_path / "state"

    def make(base, frozen):
        weights = classifier_weights() | {"base": np.full((4, 4), base, "f4")}
        model = kit.model(lambda w, x: classify(kit)(w, kit.linear(x, w["base"])), weights, frozen)
        return model, tb.Trainer(model, "cross_entropy", kit.native_sgd(0.1), kit.devices(2))

    model, first = make(0.1, ["base"])
    with first, make(0.1, ["base", "first"])[1] as second, make(0.2, ["base"])[1] as other:
        train(first, *rows(8))
        kit.freeze(model, "first", True)
        train(first, *rows(8))
        first.save(file, trained_only=True)
        second.load(file)
        assert_identical(second.state_dict(), first.state_dict())
        second.save(file, trained_only=True)
        assert tb.read_state_dict(file).keys() == {"first", "last"}
        before = other.state_dict()
        with pytest.raises(tb.CheckpointError, match="the frozen base had other values"):
            other.load(file)
        assert_identical(other.state_dict(), before)


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


@pytest.mark.parametrize("engine", [TorchKit, MxnetKit])
def test_saving_takes_under_half_the_files_size_in_memory(tmp_path, engine):
    kit = engine(None)
    model = kit.model(lambda w, x: x * w["w"].mean(), {"w": np.ones((3000, 3000), "f4")})
    with tb.Trainer(model, "cross_entropy", tb.Adam(), kit.devices(2)) as trainer:
        train(trainer, *rows(4))
        expected = trainer.state_dict()
        Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
        before = resident("VmRSS")
        trainer.save(tmp_path / "state")
        extra, size = resident("VmHWM") - before, (tmp_path / "state").stat().st_size
    print(f"{extra / size:.3f} of {size:,} bytes")
    assert extra < size / 2
    assert np.array_equal(tb.read_state_dict(tmp_path / "state")["w"], expected["w"])


def test_saving_again_keeps_the_mode_and_writes_through_a_link(trainer, tmp_path):
    (link := tmp_path / "link").symlink_to(target := tmp_path / "elsewhere/target")
    trainer.save(link)
    first = target.read_bytes()
    target.chmod(0o640)
    os.utime(target, (0, 0))
    train(trainer, *rows(8))
    trainer.save(link)
    assert link.is_symlink()
    assert target.read_bytes() != first
    assert (target.stat().st_mode & 0o777, target.stat().st_mtime > 0) == (0o640, True)
    with replacing(target) as draft:
        assert draft.stat().st_mode & 0o077 == 0


def test_a_save_clears_the_draft_of_a_killed_one_and_leaves_a_live_ones(trainer, tmp_path):
    saving = (
        "import pathlib, sys; from trainbridge.storage.atomic import replacing\n"
        "with replacing(pathlib.Path(sys.argv[1])) as draft: print(draft, flush=True); input()"
    )
    (tmp_path / ".mine.partial").touch()
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", saving, tmp_path / "other"], **pipes) as other:
        draft = Path(os.fsdecode(other.stdout.readline().strip()))
        trainer.save(tmp_path / "model")
        assert draft.exists()
        other.kill()
        other.wait()
    trainer.save(tmp_path / "model")
    assert sorted(file.name for file in tmp_path.iterdir()) == [".mine.partial", "model"]


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS], ids=["NFS", "Lustre"])
def test_saves_on_a_file_system_without_locks_leave_each_other_alone(
    trainer, tmp_path, monkeypatch, code
):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    with replacing(tmp_path / "other") as draft:
        draft.write_text("half")
        trainer.save(tmp_path / "model")
    assert (tmp_path / "other").read_text() == "half"
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model", "other"]
    trainer.load(tmp_path / "model")
    if code == errno.ENOLCK:  # For the other, filelock has a way of its own.
        with pytest.raises(tb.CheckpointError, match=r"without locks.*Mount it"):
            trainer.fit([rows(8)], checkpoint_dir=tmp_path / "run")


def test_a_url_is_not_taken_for_a_local_folder(trainer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tb.TrainBridgeError, match=r"^s3://\.\.\. is a URL"):
        trainer.save("s3://bucket/model")
    assert not list(tmp_path.iterdir())
