"""What a checkpoint holds of a sharded model: the same as of any other."""

from collections.abc import Mapping

from torch import Tensor
from torch.distributed.tensor import DTensor

from trainbridge.engines.contract.checkpoint import Restore, WeightSpec
from trainbridge.engines.contract.step import Setup
from trainbridge.engines.torch.device.rng import GroupRng
from trainbridge.engines.torch.fully_sharded.optimizer import OptimizerOfShards
from trainbridge.engines.torch.fully_sharded.shards import local
from trainbridge.engines.torch.io.store import TorchStore
from trainbridge.values.sources import Source
from trainbridge.values.trees import Array


class StoreOfShards(TorchStore):
    def __init__(self, setup: Setup, optimizer: OptimizerOfShards, rng: GroupRng) -> None:
        super().__init__(setup, optimizer, rng)
        self._world, self._shards = setup.world, optimizer.shards
        self._names = {id(x): name for name, x in optimizer.weights.items()}

    def specs(self) -> dict[str, WeightSpec]:
        tensors, place = self._tensors(), self._shards.own_place
        return {n: spec._replace(own=place(tensors[n])) for n, spec in super().specs().items()}

    def weights(self) -> dict[str, Source]:
        return {
            name: self._shards.source([self._names.get(id(x), name)], x)
            for name, x in self._tensors().items()
        }

    def blend(self, averages: dict[str, Tensor], share: float) -> None:
        raise NotImplementedError("an average of sharded weights is refused")

    def load(self, restore: Restore) -> None:
        changes_shards = restore.weights or restore.optimizer is not None
        if changes_shards:  # Another rank may still be reading this one's.
            self._world.exchange("a change of the weights or their moments")
        super().load(restore)
        if changes_shards:  # Nobody may read a shard before its rank has loaded it.
            self._world.exchange("the end of a load")

    def _assign(self, weights: Mapping[str, Array]) -> None:
        whole = dict(weights)
        for name, x in self._tensors().items():
            if name in whole and isinstance(x, DTensor):
                local(x).copy_(local(self._shards.own_part(whole.pop(name), x)))
        super()._assign(whole)
