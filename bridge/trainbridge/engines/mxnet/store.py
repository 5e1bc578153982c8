"""What a checkpoint holds of a Gluon block, its optimizer and its replicas."""

from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np

from trainbridge.engines.contract.checkpoint import OptimizerState, PlainState, Restore, WeightSpec
from trainbridge.engines.mxnet.interfaces import for_us, for_user
from trainbridge.engines.mxnet.operations import on_context, to_source
from trainbridge.engines.mxnet.optimizer_shard import OptimizerShard
from trainbridge.engines.mxnet.parameter_index import ParameterIndex
from trainbridge.engines.mxnet.randomness import Stream
from trainbridge.engines.mxnet.runtime import enqueueing
from trainbridge.engines.mxnet.scheduler import MxnetScheduler
from trainbridge.engines.mxnet.statistics import MergedStatistics
from trainbridge.optimizers import Optimizer, kind_of
from trainbridge.values.sources import Source, source_of
from trainbridge.values.trees import Array, leaves

_RUNNING_NUMBERS = ("m_schedule",)  # Nadam keeps it on itself, and not in its state.
_SWITCHES = ("grad_req", "lr_mult", "wd_mult")


class MxnetStore:
    def __init__(
        self,
        index: ParameterIndex,
        optimizer: Any,
        scheduler: MxnetScheduler | None,
        streams: Sequence[Stream],
        statistics: MergedStatistics,
        states: dict[int, tuple[Sequence[Array], int]],
    ) -> None:
        self._parameter_index, self._optimizer, self._scheduler = index, optimizer, scheduler
        self._streams, self._statistics = streams, statistics
        ours = isinstance(optimizer, Optimizer)
        self._optimizer_kind = kind_of(optimizer) if ours else f"MXNet's {type(optimizer).__name__}"
        self._shards: Sequence[OptimizerShard] = ()
        self._waiting = states  # Until there are shards.
        self._once_trained: set[str] = set()

    def use_shards(self, shards: Sequence[OptimizerShard]) -> None:
        self._shards = shards
        self._hand_out()

    def specs(self) -> dict[str, WeightSpec]:
        keys: dict[Any, str] = {}
        return {
            # A size that is not yet known is -1 under mx.np.
            name: WeightSpec(
                keys.setdefault(p, name), p.shape and tuple(max(n, 0) for n in p.shape)
            )
            for name, p in self._parameter_index.named.items()
        }

    def weights(self) -> dict[str, Source]:
        named = self._parameter_index.named.items()
        return {name: to_source(p._data[0])[0] for name, p in named if p._data}

    def buffers(self) -> dict[str, Array]:
        named = self._parameter_index.named
        return {n: x.whole() for n, x in self.weights().items() if not named[n]._differentiable}

    def blend(self, averages: dict[str, Any], share: float) -> None:
        index, frozen = self._parameter_index, self._never_trained()
        with enqueueing:
            for key, parameter in zip(index.keys, index.parameters, strict=True):
                is_real = np.dtype(parameter.dtype).kind == "f"
                if parameter._data and is_real and key not in frozen:
                    x = for_us(parameter._data[0])
                    wide = x.astype(np.result_type(x.dtype, "f4"))
                    average = averages.get(key, wide).as_in_context(x.context)
                    averages[key] = average + (wide - average) * share

    def random_states(self) -> list[Array]:
        return [stream.state() for stream in self._streams]

    def plain_state(self) -> PlainState:
        scheduler = self._scheduler
        return PlainState(
            optimizer_kind=self._optimizer_kind,
            scheduler_kind=scheduler.kind if scheduler else None,
            scheduler=scheduler.state() if scheduler else None,
            extra={},  # A Gluon block keeps nothing but parameters.
            never_trained=self._never_trained(),
            switches={name: getattr(*place) for name, place in self._switch_places().items()},
            settings=self._settings(),
        )

    def load(self, restore: Restore) -> None:
        with enqueueing:
            for name, place in self._switch_places().items() if restore.switches else ():
                if name in restore.switches:
                    setattr(*place, restore.switches[name])
        if restore.optimizer is not None:
            self._load_optimizer_state(restore.optimizer)
        if restore.weights or restore.buffers:
            self._assign({**restore.weights, **restore.buffers})
        if restore.statistics is not None:
            self._statistics.assign(restore.statistics)
        if restore.scheduler is not None and self._scheduler:
            self._scheduler.load(restore.scheduler)
        self._once_trained.update(restore.trained)
        if restore.random is not None:
            self._load_random_states(*restore.random)
        if restore.seed is not None:
            for index, stream in enumerate(self._streams):
                stream.restore(np.array([restore.seed + index, 0]))

    def _load_random_states(self, states: Sequence[Array], salt: int) -> None:
        # Each engine and kind of device has a random state of its own size.
        if [state.shape for state in self.random_states()] != [state.shape for state in states]:
            states = [np.array([stream.first_seed, salt]) for stream in self._streams]
        for stream, state in zip(self._streams, states, strict=True):
            stream.restore(state)

    def _assign(self, weights: Mapping[str, Array]) -> None:
        self._parameter_index.spread()
        with enqueueing:
            for key, array in weights.items():
                parameter = self._parameter_index.named[key]
                values = for_user(on_context(array, mx.cpu(), parameter.dtype))
                parameter._load_init(values, self._parameter_index.contexts)

    def _never_trained(self) -> set[str]:
        parameter_index = self._parameter_index
        updated = {index for shard in self._shards for index in shard.updates}
        frozen = {
            parameter_index.keys[index]
            for index, p in enumerate(parameter_index.parameters)
            if p._differentiable
            and index not in updated
            and (p.grad_req == "null" or p not in parameter_index.optimized)
        }
        return frozen - self._once_trained

    def _settings(self) -> dict[str, Any]:
        if isinstance(self._optimizer, Optimizer):
            return {}
        scheduled = self._scheduler.state().items() if self._scheduler else ()
        numbers = {f"the scheduler's {k}": v for k, v in scheduled if isinstance(v, (int, float))}
        return {"the optimizer's lr": self._optimizer.lr, **numbers}

    def optimizer_state(self) -> OptimizerState[Source]:
        keys = self._parameter_index.keys
        states = {i: ([source_of([x]) for x in xs], n) for i, (xs, n) in self._waiting.items()}
        for shard in self._shards:
            for index, held in shard.states().items():
                states[index] = [to_source(x)[0] for x in leaves(held)], shard.updates[index]
        settings: Any = {keys[index]: count for index, (_, count) in states.items()}
        if not isinstance(self._optimizer, Optimizer):
            kept = [(k, v) for k, v in vars(self._optimizer).items() if k in _RUNNING_NUMBERS]
            settings = [*self._optimizer._index_update_count.items(), *kept] or None
        arrays = {keys[index]: list(each) for index, (each, _) in states.items()}
        return OptimizerState(self._optimizer_kind, arrays, settings)

    def _load_optimizer_state(self, state: OptimizerState[Array]) -> None:
        ours = isinstance(self._optimizer, Optimizer)
        self._waiting = {
            index: (state.arrays[key], state.settings[key] if ours else 1)
            for index, key in enumerate(self._parameter_index.keys)
            if state.arrays.get(key)
        }
        self._hand_out()
        if not ours:
            counts = self._optimizer._index_update_count
            counts.clear()
            for key, value in state.settings or ():
                (vars(self._optimizer) if key in _RUNNING_NUMBERS else counts)[key] = value
            self._optimizer.num_update = max(counts.values(), default=0)

    def _switch_places(self) -> dict[str, tuple[object, str]]:
        named = self._parameter_index.named.items()
        places = {f"{name}.{switch}": (p, switch) for name, p in named for switch in _SWITCHES}
        if not isinstance(self._optimizer, Optimizer):
            places["lr"] = self._optimizer, "lr"  # Which set_learning_rate moves.
        return places

    def _hand_out(self) -> None:
        for shard in self._shards:
            shard.load_states(self._waiting)
        if self._shards:
            self._waiting = {}
