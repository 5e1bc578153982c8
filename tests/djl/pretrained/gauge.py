"""Python blocks whose only job is to look into the process that a rank trains in."""

import gc
import json
import os
from pathlib import Path

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from trainbridge.jvm.session import Session


def held(tensors):
    parts = (x.to_local() if isinstance(x, DTensor) else x for x in tensors)
    return sum(x.untyped_storage().nbytes() for x in parts)


def peak(file):
    Path(f"{file}-{os.environ['RANK']}").write_text(
        str(torch.cuda.max_memory_allocated(int(os.environ["LOCAL_RANK"])))
    )
    return nn.Identity()


def watch(file):
    """From now on, note the bytes of the open trainer's weights, at rest and inside each layer."""
    (session,) = (x for x in gc.get_objects() if type(x) is Session and x.core.is_open)
    model, most = session.core.setup.model, 0
    shards = list(model.parameters())

    def note(*_):
        nonlocal most
        if is_in_torch_dispatch_mode():  # An audit would follow all this, slowly.
            return
        most = max(most, held({*shards, *model.parameters()}))
        moments = session.core.group._optimizer._moments.values()
        found = {"shards": held(shards), "most": most, "moments": sum(map(held, moments))}
        Path(f"{file}-{os.environ['RANK']}").write_text(json.dumps(found))

    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(note)
    return nn.Identity()
