"""What only a real GPU can show."""

import warnings

import pytest
import torch
from torch import nn

import trainbridge as tb
from reference import rows, train

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU"),
]


def test_the_probe_finds_the_gpus_that_pytorch_does():
    found = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    assert [gpu.identity[4:] for gpu in tb.list_gpus()] == [str(gpu.uuid) for gpu in found]


def test_a_step_waits_for_each_replica_once():
    devices = ["gpu:0", f"gpu:{torch.cuda.device_count() - 1}"]
    with tb.Trainer(nn.Linear(4, 3), "cross_entropy", None, devices, ["accuracy"]) as trainer:
        train(trainer, *rows(8))
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                train(trainer, *rows(8))
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(wait.message) for wait in waits) == 2
