"""The few things that a conformance test must say in each engine's own words."""

from contextlib import contextmanager
from importlib import import_module

import numpy as np
import pytest
import torch

import cards
import trainbridge as tb
from trainbridge import engines


def replicas_of(trainer):
    return trainer._core.group.replicas


class TorchKit:
    def __init__(self, monkeypatch):
        self.math = torch

    def devices(self, count):
        return [f"cpu:{index}" for index in range(count)]

    def model(self, forward, weights, frozen=()):
        """Make a model that computes ``forward(w, *inputs)`` from a dict of weights."""

        class Model(torch.nn.Module):
            def forward(self, *inputs):
                return forward(dict(self.named_parameters()), *inputs)

        model = Model()
        for name, array in weights.items():
            model.register_parameter(
                name, torch.nn.Parameter(torch.tensor(array), name not in frozen)
            )
        return model

    def layers(self, *names):
        """Make a stock network on rows of 4, the same on every call."""
        torch.manual_seed(0)
        stock = {
            "linear": lambda: torch.nn.Linear(4, 4),
            "lazy": lambda: torch.nn.LazyLinear(4),
            "norm": lambda: torch.nn.BatchNorm1d(4, momentum=0.1),
            "dropout": lambda: torch.nn.Dropout(0.5),
        }
        return torch.nn.Sequential(*(stock[name]() for name in names))

    def linear(self, x, weight):
        return x @ weight.T

    def row_sums(self, x):
        return x.sum(-1)

    def petabyte_beside(self, x):
        return x.new_zeros(1 << 48).sum()

    def freeze(self, model, name, frozen):
        getattr(model, name).requires_grad_(not frozen)

    def set_weight(self, model, name, array):
        with torch.no_grad():
            getattr(model, name).copy_(torch.tensor(array))

    def weight(self, model, name):
        return getattr(model, name).numpy(force=True)

    def is_recording(self):
        return torch.is_grad_enabled()

    def native_sgd(self, lr):
        return lambda parameters: torch.optim.SGD(parameters, lr)

    def native_adam(self, lr):
        return lambda parameters: torch.optim.Adam(parameters, lr)

    @contextmanager
    def counting_reads(self, trainer, monkeypatch):
        """Yield a list that ends with an entry for each time the host has waited for a device."""
        ops, reads = trainer._engine.operations, []
        for name in ("read_scalars", "to_numpy"):
            real = getattr(ops, name)
            monkeypatch.setattr(ops, name, lambda x, real=real: reads.append(1) or real(x))
        yield reads

    def replica_weights(self, trainer):
        return [[p.numpy(force=True) for p in r.context.parameters] for r in replicas_of(trainer)]

    def gradients(self, loss, weights):
        """Differentiate ``loss(w, tensor)`` on one device, with no trainer involved."""
        w = {name: torch.tensor(array, requires_grad=True) for name, array in weights.items()}
        value = loss(w, torch.tensor)
        value.backward()
        return value.item(), {name: p.grad.numpy() for name, p in w.items() if p.grad is not None}

    def mean_cross_entropy(self, logits, labels):
        return torch.nn.functional.cross_entropy(logits, labels.long())


def choose_reducer(monkeypatch, reducer):
    monkeypatch.setitem(tb.Trainer.__init__.__kwdefaults__, "reducer", reducer)


class TorchCopyKit(TorchKit):
    """CPU replicas that each hold their own weights, as GPUs do."""

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        choose_reducer(monkeypatch, "copy")


class TorchGpuKit(TorchKit):
    """NCCL where the test's devices are distinct, and copies where a GPU has to serve twice."""

    def __init__(self, monkeypatch):
        if not torch.cuda.is_available():
            pytest.skip("PyTorch sees no GPU")
        super().__init__(monkeypatch)

    def devices(self, count):
        return [f"gpu:{index % torch.cuda.device_count()}" for index in range(count)]

    @contextmanager
    def counting_reads(self, trainer, monkeypatch):
        reads = []
        if cards.are_on():
            cards.take_waits()
            yield reads
            reads += cards.take_waits()
            return
        # The debug mode raises for every other kind of wait.
        wait = torch.cuda.Event.synchronize
        monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda e: reads.append(1) or wait(e))
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield reads
        finally:
            torch.cuda.set_sync_debug_mode("default")


class TorchGpuCopyKit(TorchGpuKit):
    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        choose_reducer(monkeypatch, "copy")
        monkeypatch.setitem(tb.Trainer.__init__.__kwdefaults__, "graphs", False)


class TorchGpuGraphsKit(TorchGpuKit):
    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        monkeypatch.setitem(tb.Trainer.__init__.__kwdefaults__, "graphs", True)


class MxnetKit:
    devices, counting_reads = TorchKit.devices, TorchKit.counting_reads

    def __init__(self, monkeypatch):
        self.mx = tb.import_mxnet()
        self.math = self.mx.nd

    def model(self, forward, weights, frozen=()):
        class Model(self.mx.gluon.Block):
            def forward(self, *inputs):
                w = {name: getattr(self, name).data(inputs[0].ctx) for name in weights}
                return forward(w, *inputs)

        model = Model()
        for name, array in weights.items():
            setattr(model, name, model.params.get(name, shape=array.shape, init="zeros"))
            getattr(model, name).initialize()
            self.set_weight(model, name, array)
            self.freeze(model, name, name in frozen)
        return model

    def layers(self, *names):
        self.mx.random.seed(0)
        nn = self.mx.gluon.nn
        stock = {
            "linear": lambda: nn.Dense(4, in_units=4),
            "lazy": lambda: nn.Dense(4),
            "norm": lambda: nn.BatchNorm(in_channels=4),
            "dropout": lambda: nn.Dropout(0.5),
        }
        model = nn.HybridSequential()
        model.add(*(stock[name]() for name in names))
        model.initialize(self.mx.init.Xavier())
        model.hybridize()
        return model

    def linear(self, x, weight):
        return self.math.dot(x, weight, transpose_b=True)

    def row_sums(self, x):
        return x.sum(axis=-1)

    def petabyte_beside(self, x):
        # No one array may be so large. These are never written, so they cost only addresses.
        return [self.math.empty(1 << 30, x.context, "float64") for _ in range(1 << 17)]

    def freeze(self, model, name, frozen):
        getattr(model, name).grad_req = "null" if frozen else "write"

    def set_weight(self, model, name, array):
        getattr(model, name).set_data(self.math.array(array))

    def weight(self, model, name):
        return getattr(model, name).list_data()[0].asnumpy()

    def is_recording(self):
        return self.mx.autograd.is_recording()

    def native_sgd(self, lr):
        return lambda parameters: self.mx.optimizer.SGD(learning_rate=lr)

    def native_adam(self, lr):
        return lambda parameters: self.mx.optimizer.Adam(learning_rate=lr)

    def replica_weights(self, trainer):
        parameters = trainer._core.group.parameter_index.parameters
        copies = range(len(parameters[0]._data))  # Parameter.data would count as an edit.
        return [[p._data[copy].asnumpy() for p in parameters] for copy in copies]

    def gradients(self, loss, weights):
        w = {name: self.math.array(array) for name, array in weights.items()}
        for weight in w.values():
            weight.attach_grad()
        with self.mx.autograd.record():
            value = loss(w, self.math.array)
        value.backward()
        return value.asnumpy().item(), {
            name: p.grad.asnumpy() for name, p in w.items() if p._fresh_grad
        }

    def mean_cross_entropy(self, logits, labels):
        return self.mx.gluon.loss.SoftmaxCrossEntropyLoss()(logits, labels).mean()


class MxnetCopyKit(MxnetKit):
    """CPU contexts that reduce through the kvstore, as GPUs do."""

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        choose_reducer(monkeypatch, "copy")


class MxnetTwiceKit(MxnetCopyKit):
    """The path of a GPU that is listed twice, on CPU contexts."""

    def __init__(self, monkeypatch):
        def contexts_for(setup):
            return [self.mx.cpu(index // 2) for index in range(len(setup.devices))]

        super().__init__(monkeypatch)
        group = import_module("trainbridge.engines.mxnet.group")
        monkeypatch.setattr(group, "contexts_for", contexts_for)


class MxnetNumpyKit(MxnetKit):
    """Models written with mx.np. The mode is the thread's, and ends with the test."""

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        self.math = self.mx.np
        self.mx.npx.set_np()

    def linear(self, x, weight):
        return self.math.dot(x, weight.T)

    def petabyte_beside(self, x):
        return [self.math.empty(1 << 30, "float64", ctx=x.ctx) for _ in range(1 << 17)]


class MxnetGpuKit(MxnetKit):
    def __init__(self, monkeypatch):
        if not engines.is_installed("MXNet") or not engines.by_name("MXNet").visible_gpus().count:
            pytest.skip("MXNet sees no GPU")
        super().__init__(monkeypatch)

    def devices(self, count):
        return [f"gpu:{index % self.mx.context.num_gpus()}" for index in range(count)]


KITS = {
    "torch": TorchKit,
    "torch-copy": TorchCopyKit,
    "mxnet": MxnetKit,
    "mxnet-copy": MxnetCopyKit,
    "mxnet-twice": MxnetTwiceKit,
    "mxnet-np": MxnetNumpyKit,
}
GPU_KITS = {
    "torch-gpu": TorchGpuKit,
    "torch-gpu-copy": TorchGpuCopyKit,
    "torch-gpu-graphs": TorchGpuGraphsKit,
    "mxnet-gpu": MxnetGpuKit,
}


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)
