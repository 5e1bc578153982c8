"""Factories for the tests of Block.fromPython. Each makes the same model on either engine."""

import ctypes
import time
import warnings
from pathlib import Path

import numpy as np

import trainbridge as tb

TABLE = np.linspace(-1, 1, 15, dtype=np.float32).reshape(5, 3)


def bag(engine, scale=1.0):
    """Sum the rows of a table that ``ids`` picks and ``mask`` keeps."""
    if engine == "PyTorch":
        import torch

        class Bag(torch.nn.Embedding):
            def forward(self, ids, mask):
                return {"logits": scale * (super().forward(ids) * mask[..., None]).sum(1)}

        return Bag(5, 3, _weight=torch.tensor(TABLE))
    mx = tb.import_mxnet()

    class GluonBag(mx.gluon.nn.Embedding):
        def hybrid_forward(self, ops, ids, mask, weight):
            rows = super().hybrid_forward(ops, ids, weight)
            return scale * ops.broadcast_mul(rows, mask.expand_dims(2)).sum(1)

    return GluonBag(5, 3, weight_initializer=mx.init.Constant(mx.nd.array(TABLE)))


def normalised(engine):
    """Batch statistics, then a layer that does not know its input size."""
    if engine == "PyTorch":
        from torch import nn

        return nn.Sequential(nn.BatchNorm1d(4), nn.LazyLinear(3))
    nn = tb.import_mxnet().gluon.nn
    model = nn.HybridSequential()
    model.add(nn.BatchNorm(), nn.Dense(3))
    return model


def centring(engine):
    """It mixes rows."""
    if engine == "PyTorch":
        import torch

        class Centring(torch.nn.Module):
            def forward(self, x):
                return x - x.mean(0)

        return Centring()
    return tb.import_mxnet().gluon.nn.Lambda(lambda x: x - x.mean(0))


def dropping(engine):
    if engine == "PyTorch":
        from torch import nn

        return nn.Dropout(0.5)
    return tb.import_mxnet().gluon.nn.Dropout(0.5)


def recurrent(cell):
    """PyTorch's own two-layer, two-way network, as the yardstick for ours."""
    from torch import nn

    return getattr(nn, cell)(4, 3, num_layers=2, bidirectional=True, batch_first=True)


def misbehaving(folder):
    """Its forward pass does what a file called "orders" in the folder says, if there is one."""
    from torch import nn

    class Misbehaving(nn.Linear):
        def forward(self, x):
            orders = Path(folder, "orders")
            order = orders.read_text() if orders.exists() else ""
            if order == "crash":
                ctypes.string_at(0)
            if order == "warn":
                warnings.warn("a planted warning", stacklevel=1)
            if order == "wait":
                Path(folder, "waiting").touch()
                while orders.exists():
                    time.sleep(0.01)
            return super().forward(x)

    return Misbehaving(4, 3)


def viewing():
    """Its input must be contiguous."""
    from torch import nn

    class Viewing(nn.Module):
        def forward(self, x):
            return x.view(-1).view(x.shape)

    return Viewing()
