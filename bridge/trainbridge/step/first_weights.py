"""The ranks of a job start from rank 0's weights."""

from functools import partial

import numpy as np

from trainbridge.devices.gpus import ask_driver
from trainbridge.devices.names import Device
from trainbridge.engines.contract.checkpoint import Restore
from trainbridge.engines.contract.step import Group, Purpose, Setup
from trainbridge.errors import TrainBridgeError
from trainbridge.values.batch import Batch
from trainbridge.values.trees import Array

_BYTES_AT_ONCE = 8 << 20  # Or one weight, so that starting does not set the peak of memory.


class FirstWeights:
    def __init__(self, setup: Setup, group: Group) -> None:
        self._world, self._group, self._run_on = setup.world, group, setup.run_on
        self._taken = self._world.size == 1
        if self._taken:
            return
        deferred = any(spec.is_deferred for spec in group.store.specs().values())
        own = {"deferred": deferred, "gpu": _whole_card(setup.devices[0])}
        ranks = self._world.exchange("the start", own)
        gpus = [rank["gpu"] for rank in ranks]
        if all(gpus) and len(set(gpus)) == len(gpus):
            self._world.use_nccl()
        elif setup.devices[0].is_gpu:
            message = (
                "The ranks will sum over Gloo, through the host, because NCCL needs a whole card "
                "of its own on every rank. Give each rank other GPUs, and no MIG instances."
            )
            setup.notices.note("gloo", RuntimeWarning(message))
        self._taken = setup.shards_weights  # Each rank has shards of its own.
        if not any(rank["deferred"] for rank in ranks):
            with group.in_use():
                self.take(None)

    def take(self, batch: Batch | None) -> None:
        """If the model defers its shapes, this has had to wait for a batch."""
        if self._taken:
            return
        world, store = self._world, self._group.store
        if batch is not None:
            self._group.sync(batch, Purpose.INFERENCE)
        specs, own = store.specs(), self._run_on(0, store.weights)
        forms = {name: (x.shape, x.dtype.name) for name, x in own.items()}
        first = world.exchange("the first weights", forms if world.rank == 0 else None)[0]
        unlike = [
            n
            for n, (shape, _) in first.items()
            if not (n in specs and specs[n].admits(tuple(shape)))
        ]
        unlike += [n for n, spec in specs.items() if n not in first and not spec.is_deferred]
        if unlike:
            raise TrainBridgeError(
                f"Rank 0's model differs from this rank's in {', '.join(unlike[:8])}. Build the "
                "same model on every rank."
            )
        world.exchange("the first weights")  # So that all hear of that.
        weights: dict[str, Array] = {}
        for count, (name, (shape, dtype)) in enumerate(first.items(), 1):
            array = np.empty(shape, dtype) if world.rank else self._run_on(0, own[name].whole)
            world.broadcast(array)
            weights[specs[name].key] = array
            if count == len(first) or sum(x.nbytes for x in weights.values()) >= _BYTES_AT_ONCE:
                self._run_on(0, partial(store.load, Restore(weights=weights)))
                weights = {}
        self._taken = True


def _whole_card(device: Device) -> str | None:
    gpus = ask_driver().gpus if device.is_gpu else ()
    cards = (gpu.identity for gpu in gpus if gpu.ordinal == device.index)
    return next((identity for identity in cards if identity.startswith("GPU")), None)
