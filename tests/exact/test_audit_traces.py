"""An audit leaves no trace, and takes little memory."""

import itertools
import queue
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional

import trainbridge as tb
from commands import run
from exact.test_audit import Own, X, Y
from oracle import assert_exact, assert_runs_whole, cpus
from reference import assert_close, train


class Counts:
    calls = 0


@pytest.mark.parametrize("devices", [1, 2])
def test_an_audit_leaves_no_trace_in_what_the_loss_keeps(devices):
    confusion, history, Counts.calls = np.zeros((4, 4), int), [0.0] * 20_000, 0

    def loss(p, y):
        np.add.at(confusion, (y, p.argmax(1)), 1)
        history.append(len(p))
        Counts.calls += 1
        return functional.cross_entropy(p, y)

    with tb.Trainer(nn.Linear(8, 4), loss, None, cpus(devices)) as trainer:
        trainer.fit([(X, Y)] * 3, progress=False)
    assert (confusion.sum(), history[20_000:], Counts.calls) == (48, [16] * 3, 3)


def test_a_loss_that_reads_an_iterator_is_not_audited_and_runs_whole():
    def make():
        steps = itertools.count(1)
        return nn.Linear(8, 4), lambda p, y: functional.cross_entropy(p, y) / next(steps)

    assert_exact(make, devices=1)
    assert_runs_whole("uses an iterator", make)


@pytest.mark.parametrize("view", [torch.Tensor.numpy, np.asarray])
def test_a_write_through_numpy_is_taken_back_and_seen(view):
    def writing(name, value):
        def make():
            model = nn.Linear(8, 4)
            model.register_buffer("kept", torch.zeros(4))

            def write(module, _, output):
                view(getattr(module, name).detach())[:] += value(output.detach())

            model.register_forward_hook(write)
            return model, functional.cross_entropy

        return make

    assert_exact(writing("kept", lambda _: 1), devices=1)
    assert_exact(writing("bias", lambda _: 0.1))
    assert_runs_whole("writes kept", writing("kept", lambda output: output.mean(0).numpy()))


@pytest.mark.parametrize("is_scripted", [False, True])
def test_an_audit_takes_back_what_a_hook_writes_in_backward(is_scripted):
    script = torch.jit.CompilationUnit("def add(x, n: int):\n    return x.add_(n)\n")
    add = script.add if is_scripted else lambda x, n: x.add_(n)

    class Counting(nn.Linear):
        def forward(self, x):
            output = super().forward(x)
            if output.requires_grad:
                output.register_hook(self.count)
            return output

        def count(self, gradient):
            add(self.seen, len(gradient))

    model = Counting(8, 4)
    model.register_buffer("seen", torch.zeros(()), persistent=False)
    with tb.Trainer(model, lambda p, _: p.square().mean(), tb.SGD(0.1), "cpu:0,cpu:1") as trainer:
        train(trainer, X, Y)
    assert model.seen == len(X) // 2  # The first device's rows.


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_buffers_that_forward_resizes_are_put_back_and_can_still_be_resized():
    def make():
        model = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4))
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model), nn.CrossEntropyLoss()

    def trained(devices):
        torch.manual_seed(0)
        with tb.Trainer(*make(), tb.SGD(0.1), cpus(devices)) as trainer:
            trainer.state_dict()
            trainer.fit([(X, Y)] * 3, progress=False)
            return trainer.state_dict()

    with pytest.warns(tb.SplitWarning, match="scale from its rows"):
        assert_close(trained(2), trained(1))


def test_an_audit_leaves_no_trace_in_the_generators():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    def function(_, h, y):
        if len(h) != 8:  # Only audits see such a shard, or the whole.
            h = h + 0 * (random.random() + np.random.rand() + torch.rand(()))
        return functional.cross_entropy(h, y)

    with tb.Trainer(Own(function), None, None, cpus(2)) as trainer:
        before = states()
        train(trainer, (X, Y), None)
        assert states() == before


BESIDE_A_FROZEN_BASE = """
import resource, torch, trainbridge as tb
from torch import nn

def peak_after_a_step(base, width):
    model = nn.Sequential(base.requires_grad_(False), nn.Linear(width, 2))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with tb.Trainer(model, "l2", tb.SGD(0.1), "cpu:0,cpu:1") as trainer:
        trainer.fit([(torch.randn(8, width), torch.randn(8, 2))], progress=False)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024

peak_after_a_step(nn.Linear(512, 512), 512)
print(peak_after_a_step(nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(4))), 4096) / 256)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux counts the peak in KiB")
def test_an_audit_copies_no_frozen_base():
    assert float(run(sys.executable, "-c", BESIDE_A_FROZEN_BASE).stdout) < 0.1


def test_an_audit_keeps_no_gradient_until_the_end_of_backward():
    def watch(module, inputs, output):
        if output.requires_grad and len(output) == 5:
            output.register_hook(lambda _: seen.put([x.grad for x in model[2].parameters()]))

    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
    seen = queue.SimpleQueue()  # An audit puts lists back as they were.
    model[0].register_forward_hook(watch)
    with tb.Trainer(model, "cross_entropy", tb.SGD(0.1), cpus(2)) as trainer:
        train(trainer, X, Y)
    assert seen.get_nowait() == [None, None]


def test_it_follows_a_forward_that_a_decorator_has_turned_into_a_proxy():
    class Proxy:
        """It passes for the function, as those of the wrapt package do."""

        __class__ = property(lambda self: type(self.function))

        def __init__(self, function):
            self.function = function

        def __getattr__(self, name):
            return getattr(self.function, name)

        def __get__(self, model, owner):
            return self.function.__get__(model, owner)

    class Counting(nn.Linear):
        @Proxy
        def forward(self, x):
            calls.append(len(x))
            return nn.Linear.forward(self, x)

    calls = []
    with tb.Trainer(Counting(8, 4), "cross_entropy", None, cpus(2)) as trainer:
        trainer.evaluate([(X, Y)])
    assert calls == [len(X) // 2] * 2
