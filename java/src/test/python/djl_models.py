"""Factories through which the tests of the engine for DJL see what happens in Python."""

import gc
import os
import threading
import warnings
import weakref
from pathlib import Path

import torch
from torch import nn

from trainbridge.engines.torch.ops import operations
from trainbridge.java_graphs.executor import DeviceExecutor
from trainbridge.java_graphs.residents import Residents
from trainbridge.java_graphs.runs import GraphRunner

warnings.filterwarnings("always", "A batch did not fit")  # Else a process says a text only once.
_meetings = {}
_made = weakref.WeakValueDictionary()


def note(log, line):
    with Path(log).open("a") as file:
        print(line, file=file)


def witness(log):
    """Notes the rows, the rank and the thread of each backward pass, and its type."""

    class Witness(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            if y.requires_grad and not torch._C._len_torch_dispatch_stack():  # Else in an audit.
                seen = f"{len(x)} {os.environ.get('RANK', 0)} {threading.get_ident()} {y.dtype}"
                y.register_hook(lambda _: note(log, seen))
            return y

    return Witness(4, 3)


def crowded(rows, normalises=False):
    """Runs out of memory on more rows than these, if it is to keep a graph of them."""

    class Crowded(nn.Sequential):
        def forward(self, x):
            x.mul_(2)  # A second try must not see this.
            if len(x) > rows and torch.is_grad_enabled():
                raise torch.OutOfMemoryError("A stand-in for a full card.")
            return super().forward(x)

    return Crowded(nn.Linear(4, 4), nn.BatchNorm1d(4) if normalises else nn.Tanh())


def room(rows):
    """From now on Java's own tanh runs out of memory on more rows than these, unless that is 0."""

    def tanh(x):
        if 0 < rows < len(x):
            raise torch.OutOfMemoryError("A stand-in for a full card.")
        return torch.tanh(x)

    operations.tanh = tanh if rows else torch.tanh
    return nn.Identity()


def mlflow_runs(uri, log):
    """Notes each run's status, and the steps of its validation losses."""
    import mlflow

    client, lines = mlflow.MlflowClient(uri), []
    for run in client.search_runs([client.get_experiment_by_name("tested").experiment_id]):
        points = client.get_metric_history(run.info.run_id, "epoch/validate_loss")
        lines.append(" ".join([run.info.status, *map(str, sorted(x.step for x in points))]))
    Path(log).write_text("\n".join(lines))
    return nn.Identity()


def scripted(file):
    """Saves a layer of ones as TorchScript, and returns it."""
    layer = nn.Linear(4, 3, bias=False)
    nn.init.ones_(layer.weight)
    torch.jit.script(layer).save(file)
    return layer


def counted(log):
    """Notes each graph that runs and each result that is fetched, for as long as the log exists."""

    def count(owner, name):
        method = getattr(owner, name)

        def counting(*arguments):
            if Path(log).exists():
                note(log, name)
            return method(*arguments)

        setattr(owner, name, counting)

    for place in ((GraphRunner, "run"), (GraphRunner, "fetch"), (DeviceExecutor, "run")):
        count(*place)
    return nn.Linear(4, 3)


def meeting(name, size):
    """Its passes wait until so many are under way. Each gives its weights' address."""
    barrier = _meetings.setdefault(name, threading.Barrier(size, timeout=30))

    class Meeting(nn.Linear):
        def forward(self, x):
            if x.any():  # Else its shapes are being found, or it is warming up.
                barrier.wait()
            return torch.tensor([divmod(self.weight.data_ptr(), 1 << 24)]).float()

    return Meeting(4, 3)


class Tracked(nn.Linear):
    def forward(self, x):
        _made.update({id(x): x for x in (self, self.weight)})
        return super().forward(x.mul_(2))


def tracked():
    model = Tracked(4, 3)
    _made[id(model)] = model
    return model


def census(log):
    """Notes how many tracked models and weights live, and then each array that stays in Python."""
    gc.unfreeze()
    (residents,) = (x for x in gc.get_objects() if type(x) is Residents)
    lines = [len(_made), *(f"{x.device} {x.numel()}" for x in list(residents._tensors.values()))]
    Path(log).write_text("".join(f"{line}\n" for line in lines))
    return nn.Identity()


def uploads(log):
    """Notes the size of each array that Java sends with a graph from now on, and each fetch."""
    gather, run, fetch = Residents.gather, GraphRunner.run, GraphRunner.fetch

    def gathering(self, device, sources, arrays):
        note(log, " ".join(str(x.size) for x in arrays))
        return gather(self, device, sources, arrays)

    def running(self, number, slot, goal, scalars, arrays):
        note(log, " ".join(str(x.size) for x in arrays if not torch.is_tensor(x)))
        return run(self, number, slot, goal, scalars, arrays)

    def fetching(*arguments):
        note(log, "fetch")
        return fetch(*arguments)

    Residents.gather, GraphRunner.run, GraphRunner.fetch = gathering, running, fetching
    return nn.Identity()
