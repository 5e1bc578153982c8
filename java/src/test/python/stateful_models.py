"""Models whose forward pass keeps or writes something, and the plain loop that they must match."""

import threading
from collections import deque
from pathlib import Path

import numpy as np

import trainbridge as tb

SHARED = {}


def counter(model, x):
    model.steps += model.is_training()
    return x * min(1, model.steps / 8)


def carried(model, x):
    """It is made of the rows, so training runs whole, and only evaluation is split."""
    if model.is_training():
        model.memory = x.detach().mean(0) + (0 if model.memory is None else model.memory / 2)
    return x - model.memory if model.memory is not None else x


def unsaved(model, x):
    if model.is_training():
        model.write(model.scale, model.scale * 0.9)
    return x * (model.scale + 0)


def nested(model, x):
    model.memory = model.memory or {"recent": deque([1], 3)}
    if model.is_training():
        model.memory["recent"].append(model.memory["recent"][-1] * 0.8)
    return x * sum(model.memory["recent"])


def outside(model, x):
    """It moves too little for a second run to show in the outputs."""
    SHARED["scale"] *= 0.995 if model.is_training() else 1
    model.array *= 0.995 if model.is_training() else 1
    return x * SHARED["scale"] * float(model.array[0])


def teacher(model, x):
    student, average = model.weights()
    if model.is_training():
        model.write(average, (average + student) / 2)
    return x * average


def replaced(model, x):
    student, average = model.weights()
    if model.is_training():
        model.replace_average((average + student) / 2)
    return x * model.weights()[1]


def listed(model, x):
    """It keeps its weights in a list of its own, and they must go on learning."""
    model.memory = model.memory or model.weights()
    return x * model.memory[0]


def logged(model, x):
    """Neither a lock nor a long log's old entries are copied."""
    model.memory = model.memory or threading.Lock()
    if model.is_training():
        model.log += [[len(model.log)] for _ in range(50)]
    return x * (1 + sum(entry[0] for entry in model.log) / 1e5)


def on_pytorch(kind):
    import torch
    from torch import nn

    class Scripted(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps, self.shift = 0, torch.zeros(4)

        def forward(self, x):
            if self.training:
                self.steps += 1
                self.shift = self.shift + 0.1
            return x * self.steps / 4 + self.shift

    class Encoder(nn.TransformerEncoder):
        """Its padding is zero only on the fused path."""

        def __init__(self):
            super().__init__(nn.TransformerEncoderLayer(2, 2, 4, 0.0, batch_first=True), 1)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.linspace(0.5, 2, 4))
            self.average = nn.Parameter(self.w.detach().clone(), requires_grad=False)
            self.register_buffer("scale", torch.ones(4), persistent=False)
            self.steps, self.memory, self.array, self.log = 0, None, np.ones(1), []
            layers = {"encoder": Encoder, "synchronised": lambda: nn.SyncBatchNorm(4)}
            layers["scripted"] = lambda: torch.jit.script(Scripted())
            self.layer = layers.get(kind, nn.Identity)()
            self.function = globals().get(kind, lambda model, x: model.layer(x))

        def is_training(self):
            return self.training

        def weights(self):
            return [self.w, self.average]

        def write(self, x, values):
            x.data.copy_(values.detach())

        def replace_average(self, values):
            self.average.data = values.detach()

        def forward(self, x):
            if kind == "encoder":
                padding = torch.stack([x[:, 0] > 9, x[:, 0] > 0], 1)
                return self.layer(x.view(-1, 2, 2), src_key_padding_mask=padding).flatten(1)
            return self.function(self, x * self.w)

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return Model()


def on_mxnet(kind):
    mx = tb.import_mxnet()

    class Model(mx.gluon.Block):
        def __init__(self):
            super().__init__()
            first = mx.init.Constant(mx.nd.array(np.linspace(0.5, 2, 4)))
            self.w = self.params.get("w", shape=(4,), init=first)
            self.average = self.params.get("average", shape=(4,), init=first, grad_req="null")
            self.steps, self.memory, self.array, self.scale = 0, None, np.ones(1), mx.nd.ones(4)
            self.function = globals()[kind]
            self.initialize()

        def is_training(self):
            return mx.autograd.is_training()

        def weights(self):
            return [self.w.data(), self.average.data()]

        def write(self, x, values):
            with mx.autograd.pause():
                x[:] = values

        def replace_average(self, values):
            with mx.autograd.pause():
                self.average.set_data(values)

        def forward(self, x):
            return self.function(self, x * self.w.data())

    return Model()


def made(engine, kind):
    SHARED["scale"] = 1.0
    return (on_pytorch if engine == "PyTorch" else on_mxnet)(kind)


def plain_loop(engine, kind, file):
    """Save the predictions that three steps of a plain loop lead to."""
    model, rows = made(engine, kind), np.sin(np.arange(36, dtype=np.float32) ** 2).reshape(9, 4)
    if engine == "PyTorch":
        import torch

        x, sgd = torch.tensor(rows), torch.optim.SGD(model.parameters(), 0.3)
        for _ in range(3):
            sgd.zero_grad()
            (model(x) - 1).square().mean().backward()
            sgd.step()
        with torch.no_grad():
            predictions = model.eval()(x).numpy()
    else:
        mx = tb.import_mxnet()
        x, sgd = mx.nd.array(rows), mx.gluon.Trainer([model.w], "sgd", {"learning_rate": 0.3})
        for _ in range(3):
            with mx.autograd.record():
                loss = (model(x) - 1).square().mean()
            loss.backward()
            sgd.step(1)
        predictions = model(x).asnumpy()
    Path(file).write_text("\n".join(map(str, predictions.ravel())))
    return model


def frozen_counter():
    """It has statistics to move, and gives the number of its training passes."""
    from torch import nn

    class Counting(nn.BatchNorm1d):
        steps = 0

        def forward(self, x):
            self.steps += self.training
            return super().forward(x) * 0 + self.steps

    return Counting(4, affine=False)


def annealed():
    from torch import nn

    class Annealed(nn.PReLU):
        scale = 1.0

        def forward(self, x):
            self.scale *= 0.8 if self.training else 1
            return super().forward(x) * self.scale

    return Annealed()


def hooked(when):
    from torch import nn

    class Hooked(nn.Linear):
        def forward(self, x):
            if when == "forward" and self.weight.requires_grad:
                self.weight.register_hook(lambda gradient: gradient * 0)
            return super().forward(x)

    model = Hooked(4, 3)
    if when == "made":
        model.weight.register_hook(lambda gradient: gradient * 0)
    elif when == "accumulated":
        model.weight.register_post_accumulate_grad_hook(lambda weight: weight.grad.zero_())
    return model
