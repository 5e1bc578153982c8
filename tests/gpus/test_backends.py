"""Models that use cuDNN's switches, as Hugging Face's CTC models do."""

import threading

import pytest
import torch
from torch import nn

import trainbridge as tb
from trainbridge.engines.torch.modes import backends

cudnn = torch.backends.cudnn


@pytest.fixture(autouse=True)
def cudnn_is_on(monkeypatch):
    """Simulated cards turn it off, but nothing here convolves."""
    monkeypatch.setattr(cudnn, "enabled", True)


def switches():
    return cudnn.enabled, cudnn.allow_tf32, torch.get_float32_matmul_precision()


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_an_audit_turns_tf32_off_and_then_back(precision, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(precision)
    with backends.without_tf32():
        assert switches() == (True, False, "highest")
    assert switches() == (True, True, precision)


@pytest.mark.gpu
@pytest.mark.simulated_cards  # Replicas on one card would take turns.
def test_such_a_model_is_split_and_leaves_the_switches_as_they_were(gpus):
    class Switching(nn.Linear):
        def forward(self, x):
            if not meeting.is_set():
                with cudnn.flags(enabled=False):
                    return super().forward(x)
            with cudnn.flags(enabled=False):
                is_first = not entered.is_set()
                (entered if is_first else overlapped).set()
                assert (overlapped if is_first else left).wait(10)
            left.set()
            return super().forward(x)

    meeting, entered, overlapped, left = (threading.Event() for _ in range(4))
    x, y, before = torch.randn(14, 3), torch.randn(14, 1), switches()
    with tb.Trainer(Switching(3, 1), "l2", tb.SGD(0.1), gpus(2)) as trainer:
        for _ in range(2):  # These are audited.
            trainer.train_batch(x, y)
        meeting.set()
        trainer.train_batch(x, y)
    assert overlapped.is_set()
    assert switches() == before
