"""What only a GPU can show, be it real or simulated."""

import copy
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import trainbridge as tb
from commands import run
from kits import normal
from reference import rows, steps, train
from trainbridge.engines.torch.device.streams import CudaStreams, on
from trainbridge.engines.torch.gradients.collectives import NcclCollectives

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU"),
]
TWO = ["gpu:0", "gpu:0"]


def test_the_probe_finds_the_gpus_that_pytorch_does():
    found = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    assert [gpu.identity[4:] for gpu in tb.list_gpus()] == [str(gpu.uuid) for gpu in found]


def losses(batches, devices, loss="cross_entropy", **options):
    torch.manual_seed(0)
    with tb.Trainer(nn.Linear(4, 3), loss, tb.SGD(0.1), devices, **options) as trainer:
        return [train(trainer, x, y).loss for x, y in batches]


@pytest.mark.parametrize("labels_on", ["cpu", "cuda"])
def test_a_batch_that_a_card_is_still_making_is_waited_for_by_every_card(gpus, labels_on):
    """Labels on a card are read back, and that wait alone would hide a missing one."""
    batches = [tuple(map(torch.tensor, rows(8, seed))) for seed in range(4)]

    def late():
        with torch.cuda.stream(torch.cuda.Stream()):
            for x, y in batches:
                ready, slow = x.cuda(), torch.zeros_like(x, device="cuda")
                torch.cuda._sleep(50_000_000)
                yield slow.add_(ready), y.to(labels_on)

    assert losses(late(), gpus(2)) == pytest.approx(losses(batches, "cpu:0"), rel=1e-4)


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize("as_function", [False, True])
def test_class_weights_may_be_on_the_host_or_on_the_card(place, as_function):
    def loss(weights):
        module = nn.CrossEntropyLoss(weights)
        return (lambda p, y: module(p, y)) if as_function else module

    weights = torch.tensor([1.0, 2, 5])
    expected = losses([rows(9)] * 2, "cpu:0", loss(weights))
    assert losses([rows(9)] * 2, TWO, loss(weights.to(place))) == pytest.approx(expected, rel=1e-4)


def test_closing_gives_the_memory_back():
    def cycle():
        with tb.Trainer(nn.Linear(4, 1 << 18), "cross_entropy", None, TWO, graphs=True) as trainer:
            steps(trainer, *rows(8), 4)
        torch._C._cuda_clearCublasWorkspaces()  # Each of PyTorch's pooled streams keeps one.
        return torch.cuda.memory_allocated()

    gc.disable()  # The memory must not wait for a collection.
    try:
        settled = cycle()
        assert cycle() <= settled + (1 << 20)
    finally:
        gc.enable()


def test_bf16_gradients_through_an_lstm_do_not_overflow():
    class Last(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0][:, -1]

    model = Last(4, 3, batch_first=True)
    with tb.Trainer(model, nn.MSELoss(), None, "gpu:0", precision="bf16") as trainer:
        result = train(trainer, normal(0, 4096, 5, 4), np.full((4096, 3), 500, "f"))
    assert np.isfinite(result.gradient_norm)


def test_a_trainer_can_be_closed_after_a_kernels_check_has_failed():
    program = """
import numpy as np, pytest, trainbridge as tb
from torch import nn
model = nn.Sequential(nn.Embedding(10, 4), nn.Flatten(), nn.Linear(8, 3))
trainer, ids = tb.Trainer(model, "cross_entropy", None, "gpu:0"), np.ones((4, 2), int)
with pytest.raises(tb.DeviceError, match="cannot use the card again"):
    trainer.fit([(ids, ids[:, 0]), (10 * ids, ids[:, 0])])
trainer.close()
"""
    assert "left on its card" in run(sys.executable, "-c", program).stderr


def test_the_count_of_gpus_is_cudas_own_once_it_has_started():
    program = """
import os, torch
torch.cuda.is_available()
os.environ["CUDA_VISIBLE_DEVICES"] = ""
from trainbridge.engines.torch import engine
print(engine.visible_gpus().count, torch._C._cuda_getDeviceCount())
"""
    ours, cudas = run(sys.executable, "-c", program).stdout.split()
    assert ours == cudas


def test_a_uuid_from_the_probe_selects_the_card():
    only = os.environ | {"CUDA_VISIBLE_DEVICES": tb.list_gpus()[0].identity}
    program = "import torch; print(torch.cuda.device_count(), torch.ones(1).cuda().item())"
    assert run(sys.executable, "-c", program, env=only).stdout.split() == ["1", "1.0"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_nccl_takes_each_type_from_a_thread(dtype):
    ones, total = (torch.full((128,), n, dtype=dtype, device="cuda") for n in (1, 0))
    streams = [torch.cuda.current_stream()]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(NcclCollectives().reduce_scatter, [ones], [total], streams).result()
    assert total.sum().item() == 128


@pytest.mark.parametrize("count", [1, 3])
def test_fused_kernels_take_shards_of_channels_last_weights(gpus, count, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    start = nn.Sequential(nn.Conv2d(64, 3, 2), nn.Flatten()).to(memory_format=torch.channels_last)
    ends = []
    for devices in ("cpu:0", gpus(count)):
        optimizer = tb.AdamW(eps=1e-3)
        with tb.Trainer(copy.deepcopy(start), "cross_entropy", optimizer, devices) as trainer:
            steps(trainer, normal(0, 8, 64, 2, 2), rows(8)[1], 3)
            ends.append(trainer.state_dict()["0.weight"])
    np.testing.assert_allclose(*ends, atol=1e-5)


@pytest.mark.parametrize("devices", [["gpu:0", "cpu:1"], ["cpu:1", "gpu:0"]])
def test_unlike_devices_share_weights_statistics_and_tensor_attributes(devices, tmp_path):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x * self.scale)

    def trained(devices, *more):
        torch.manual_seed(0)
        model = nn.Sequential(Scaled(4, 3), *more)
        model[0].scale = torch.full((4,), 2.0, device=devices[0].replace("gpu", "cuda"))
        with tb.Trainer(
            model, "cross_entropy", tb.Adam(eps=1e-3), devices, sync_batch_norm=True
        ) as trainer:
            steps(trainer, *rows(17), 2)
            trainer.save(tmp_path / "state")
            trainer.load(tmp_path / "state")
            steps(trainer, *rows(17), 2)
            return trainer.predict(rows(5)[0])

    expected = trained(["cpu:0"], nn.BatchNorm1d(3))
    np.testing.assert_allclose(trained(devices, nn.BatchNorm1d(3)), expected, atol=1e-4)


def test_pinned_blocks_are_not_reused_under_a_busy_card():
    streams, source = CudaStreams(torch.device("cuda", 0), False), torch.empty(1 << 20)
    with on(streams.computing):
        torch.cuda._sleep(500_000_000)
        means = [streams.upload(source.fill_(n)).mean() for n in range(30)]
        assert torch.stack(means).tolist() == pytest.approx(list(range(30)))
