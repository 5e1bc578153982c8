"""The model of a Java trainer whose weights are a block's, sharded by that block's layers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from trainbridge.engines.contract.native import Forward, Run
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.copies.block_copy import Slot
from trainbridge.engines.torch.copies.statistics import normalises_batches
from trainbridge.engines.torch.device.inputs import InputTypes
from trainbridge.engines.torch.fully_sharded import wrapping
from trainbridge.engines.torch.io.native import NativeFunction
from trainbridge.engines.torch.modes.training import in_mode
from trainbridge.engines.torch.ops.functional import FunctionalModel
from trainbridge.engines.torch.ops.operations import NARROW, is_tensor, widened
from trainbridge.errors import TrainBridgeError
from trainbridge.ranks.world import World
from trainbridge.values.outputs import map_tensors
from trainbridge.values.trees import Array, Tree, call_with

_WITHOUT = "Remove trainbridge.shardWeights."


class ShardedFunctionalModel(FunctionalModel):
    """Its state is Java's weights under their usual names, so checkpoints are the usual ones.

    The block's other weights are frozen. They are sharded too, and never saved.
    """

    function: "ShardedFunction"

    def __init__(
        self,
        forward: Forward,
        weights: Sequence[Array],
        statistics: Sequence[bool],
        block: NativeFunction,
        places: Sequence[int],
    ) -> None:
        super().__init__(forward, weights, statistics)
        self._unsharded = block, places

    def shard(self, device: torch.device, world: World) -> nn.Module:
        """Return the module that ``fully_shard`` has wrapped last."""
        block, places = vars(self).pop("_unsharded")  # An audit would walk the host's model.
        module, slots = block.copy_for_sharding(device)
        if any(map(normalises_batches, module.modules())):
            raise TrainBridgeError(
                f"With sharded weights, BatchNorm cannot take a batch's statistics. {_WITHOUT}"
            )
        self.root = _Root(module)
        wrapping.require_one_model(self.root, world)
        buffers = [slot for slot in slots if slot[2] in places and not _is_weight(slot)]
        self.function = ShardedFunction(self.root, buffers, device)
        slots = list(filter(_is_weight, slots))
        names = dict(zip(places, self._names, strict=True))
        types = _fill(slots, self._give_up(names, device, world))
        wrapping.shard_layers(self.root, device, world, partial(_policy, types))
        for table, name, index in slots:
            if index in names:
                setattr(self, names[index], table[name])
        return self.root

    def state_dict(self, *_: Any, **__: Any) -> Any:
        return dict(zip(self._names, self._weights(), strict=True))

    def _give_up(
        self, names: Mapping[int, str], device: torch.device, world: World
    ) -> dict[int, Tensor]:
        """Return rank 0's weights. Any that were still held here would stay whole on the device."""
        weights: dict[int, Tensor] = {}
        for index, name in names.items():
            if isinstance(x := getattr(self, name), nn.Parameter):
                wrapping.take_from_rank_0(x, world)
                weights[index] = x
            setattr(self, name, None if index in weights else x.to(device))
        return weights


class ShardedFunction:
    """Stands for the block's ``NativeFunction``. A call is a collective, and uses the shards."""

    written: frozenset[int] = frozenset()
    writes_shared = False

    def __init__(self, root: "_Root", buffers: Sequence[Slot], device: torch.device) -> None:
        self._root, self._buffers, self._device = root, buffers, device
        self._modules, self._types = list(root.module.modules()), InputTypes(root.module)

    def model_beside(self, x: Tensor) -> object:
        return self._root

    def state_beside(self, x: Tensor) -> None:
        """There is only one copy."""

    def take_up(self, state: object, x: Tensor, for_looks: bool = False) -> None:
        pass

    def save_shared(self, x: Tensor) -> Callable[[], None]:
        return lambda: None

    def __call__(
        self, weights: Sequence[Tensor | None], inputs: Tree, training: bool, run: Run | None = None
    ) -> Tree:
        with in_mode(self._root.module, self._modules, training), self._with_buffers(weights):
            outputs = self._root(run or call_with, self._types.on(self._device, inputs))
        return map_tensors(widened, outputs, is_tensor)

    rehearse = __call__

    def look(
        self, weights: Sequence[Tensor | None], inputs: Tree, training: bool, run: Run | None = None
    ) -> tuple[Tree, bool]:
        return self(weights, inputs, training, run), False

    @contextmanager
    def _with_buffers(self, weights: Sequence[Any]) -> Iterator[None]:
        """The ranks would not merge what each has written."""
        own = [table[name] for table, name, _ in self._buffers]
        lent = [weights[i].to(x.dtype) for (_, _, i), x in zip(self._buffers, own, strict=True)]
        versions = list(map(compat.version, lent))
        self._put(lent)
        try:
            yield
            for (table, name, _), x, version in zip(self._buffers, lent, versions, strict=True):
                if table[name] is not x or compat.version(x) != version:
                    raise TrainBridgeError(
                        f"The model writes its buffer {name}, which ranks with sharded weights "
                        f"cannot keep alike. {_WITHOUT}"
                    )
        finally:
            self._put(own)

    def _put(self, buffers: Sequence[Tensor]) -> None:
        for (table, name, _), x in zip(self._buffers, buffers, strict=True):
            table[name] = x


class _Root(nn.Module):
    """Its forward gathers the weights outside the layers, whichever part of the model is run."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, run: Run, inputs: Tree) -> Tree:
        """``fully_shard`` would warn of any view."""
        outputs = run(self.module, inputs)
        return map_tensors(lambda x: x.clone() if compat.is_view(x) else x, outputs, is_tensor)


def _is_weight(slot: Slot) -> bool:
    table, name, _ = slot
    return isinstance(table[name], nn.Parameter)


def _fill(slots: Sequence[Slot], given: Mapping[int, Tensor]) -> dict[int, torch.dtype]:
    """Put Java's weights in their layers. Return the type that each weight computes in, by id.

    A frozen one gets a parameter of its own too, since ``fully_shard`` moves what it is given.
    """
    weights, types = dict(given), {}
    for table, name, index in slots:
        if index not in weights:
            weights[index] = nn.Parameter(table[name].detach(), requires_grad=False)
        types[id(weights[index])], table[name] = table[name].dtype, weights[index]
    return types


def _policy(types: Mapping[int, torch.dtype], layer: nn.Module) -> MixedPrecisionPolicy:
    """Java has 32 bits of a weight that computes in 16. Its shard keeps them, for the update."""
    weights = [x for x in layer.parameters() if not isinstance(x, DTensor)]
    if not any(types[id(x)] in NARROW and x.dtype not in NARROW for x in weights):
        return MixedPrecisionPolicy()
    dtype, *others = {types[id(x)] for x in weights}
    if others:
        raise TrainBridgeError(
            "A layer trains weights of 16 bits beside weights of another type, and fully_shard "
            'gathers them in one. Leave out "dtype", and set trainbridge.precision to bf16.'
        )
    return MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
