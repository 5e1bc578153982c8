"""Handing a model to ``fully_shard``, and checking one that the user has."""

from collections import Counter
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from trainbridge.engines.torch.optim.several import members_of
from trainbridge.errors import TrainBridgeError
from trainbridge.ranks.world import World


def shard(model: nn.Module, device: torch.device, world: World, optimizer: Any) -> None:
    """An optimizer that the user has made gets the shards in place of the weights."""
    given = optimizer if isinstance(optimizer, (list, tuple)) else members_of(optimizer)
    optimizers = [each for each in given if isinstance(each, torch.optim.Optimizer)]
    if any(each.state for each in optimizers):
        raise TrainBridgeError(
            "The optimizer has state for the whole weights. Pass a function that makes it, and "
            "load any state from a checkpoint."
        )
    names = {id(x): name for name, x in model.named_parameters()}
    require_one_model(model, world)
    for weight in model.parameters():
        take_from_rank_0(weight, world)
    groups = [group for each in optimizers for group in each.param_groups]
    for group in groups:  # A weight that it held on to would stay whole on the device.
        group["params"] = [names.get(id(x), x) for x in group["params"]]
    shard_layers(model, device, world, lambda _: MixedPrecisionPolicy())
    shards = dict(model.named_parameters())
    for group in groups:
        group["params"] = [shards[x] if isinstance(x, str) else x for x in group["params"]]


def shard_layers(
    model: nn.Module,
    device: torch.device,
    world: World,
    policy_for: Callable[[nn.Module], MixedPrecisionPolicy],
) -> None:
    """Each layer goes to the device and is cut there, so the whole model is never on it."""
    backend = "nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"
    timeout = timedelta(seconds=world.timeout)
    mesh = DeviceMesh.from_group(distributed.new_group(None, timeout, backend), device.type)
    for layer in [*_repeated_layers(model), model]:
        fully_shard(layer, mesh=mesh, mp_policy=policy_for(layer))


def require_supported(model: nn.Module, device: torch.device, world: World) -> None:
    if not hasattr(FSDPModule, "reset_iter_state"):
        raise TrainBridgeError(
            f"The fully_shard of PyTorch {torch.__version__} cannot take a pass back, which the "
            "audit needs. Upgrade to 2.13 or later."
        )
    if not isinstance(model, FSDPModule):
        raise TrainBridgeError(
            "Only some of the model's layers are sharded. Call fully_shard on the model too, last."
        )
    for name, x in model.named_parameters():
        is_sharded = isinstance(x, DTensor) and [type(each) for each in x.placements] == [Shard]
        if not (is_sharded and _ranks_of(x) == list(range(world.size))):
            raise TrainBridgeError(
                f"{name} is not sharded over just the trainer's {world.size} ranks. Give "
                "fully_shard a mesh of one axis with all the ranks, and no ignored_params."
            )
        if x.device != device:
            raise TrainBridgeError(
                f"The shard of {name} is on {x.device}, but this rank's device is {device}. Make "
                "them the same: call to_empty for a model on meta, and use no offload_policy."
            )
    for layer in sharded_layers(model):
        layer.set_gradient_divide_factor(world.size)  # The default, which the step makes good.


def sharded_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def take_from_rank_0(x: Tensor, world: World) -> None:
    if world.size > 1:
        host = x.detach().cpu().contiguous()
        world.broadcast(host.view(-1).view(torch.uint8).numpy() if x.numel() else np.empty(0))
        x.detach().copy_(host)


def require_one_model(model: nn.Module, world: World) -> None:
    if any(nn.parameter.is_lazy(x) or x.is_meta or not x.ndim for x in model.parameters()):
        raise TrainBridgeError(
            "shard_weights needs weights that have values and at least one axis. Run a lazy model "
            "once, give a scalar the shape (1,), and shard a model on meta yourself."
        )
    own = [[name, list(x.shape), str(x.dtype)] for name, x in model.named_parameters()]
    if any(theirs != own for theirs in world.exchange("the model's form", own)):
        raise TrainBridgeError("The ranks' models differ. Build the same model on every rank.")


def _ranks_of(x: Any) -> Any:
    return x.device_mesh.mesh.tolist()


def _repeated_layers(model: nn.Module) -> list[nn.Module]:
    """A layer that shares a weight with another is left to the model's own group."""
    uses = Counter(x for _, x in model.named_parameters(remove_duplicate=False))

    def is_apart(layer: nn.Module) -> bool:
        own = Counter(x for _, x in layer.named_parameters(remove_duplicate=False))
        return all(uses[x] == count for x, count in own.items())

    return list(filter(is_apart, _outermost_repeats(model)))


def _outermost_repeats(module: nn.Module) -> Iterator[nn.Module]:
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    is_a_stack = isinstance(module, (nn.ModuleList, nn.Sequential))
    kinds = Counter(map(type, children))
    for child in children:
        is_called = type(child).forward is not nn.Module.forward
        if is_a_stack and is_called and kinds[type(child)] > 1:
            yield child
        else:
            yield from _outermost_repeats(child)
