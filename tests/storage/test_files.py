"""The checkpoint file: damage, failed writes, and files from elsewhere."""

import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import trainbridge as tb
from reference import assert_close, assert_identical, rows, train

FORMAT_1 = Path(__file__).with_name("format-1.safetensors")


def small(devices="cpu:0,cpu:1"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    return tb.Trainer(model, "cross_entropy", tb.AdamW(0.1), devices, seed=0)


@pytest.fixture
def trainer():
    with small() as made:
        train(made, *rows(8))
        yield made


def test_a_checkpoint_of_format_1_opens_whole(trainer):
    """Never write this file again. It is the fixture's trainer, as format 1 first saved it."""
    with small() as loaded:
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
    (tmp_path / "newer").write_bytes(FORMAT_1.read_bytes().replace(b'format":"1"', b'format":"2"'))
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
