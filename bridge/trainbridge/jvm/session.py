"""A trainer whose model, loss and evaluators are whatever graphs Java records."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from trainbridge import engines, optimizers
from trainbridge.devices.names import resolve
from trainbridge.engines.contract.checkpoint import OptimizerState, Restore, WeightSpec
from trainbridge.engines.contract.native import weight_name
from trainbridge.engines.contract.step import Update
from trainbridge.errors import TrainBridgeError, WorkerError
from trainbridge.java_graphs import program
from trainbridge.java_graphs.python_block import PythonBlock
from trainbridge.java_graphs.runs import GraphRunner
from trainbridge.java_graphs.sharded import Sharding
from trainbridge.jvm.listeners import JavaListeners
from trainbridge.ranks.world import World
from trainbridge.step.core import Core
from trainbridge.step.options import Options
from trainbridge.step.records import StepRequest
from trainbridge.storage import checkpoints
from trainbridge.storage.file import Contents
from trainbridge.storage.folder import RunFolder
from trainbridge.values.settings import non_negative
from trainbridge.values.totals import Stepped, Totals
from trainbridge.values.trees import Array

Moments = tuple[int, list[Array]]  # A weight's count of updates, and the optimizer's arrays for it.


class Session:
    """Callers hold ``turn``."""

    def __init__(
        self,
        settings: dict[str, Any],
        weights: Sequence[Array],
        world: World,
        blocks: Mapping[int, PythonBlock],
    ) -> None:
        engine, statistics = engines.by_name(settings["engine"]), settings["statistics"]
        self.turn = threading.Lock()
        self._shapes = {weight_name(i, statistics[i]): w.shape for i, w in enumerate(weights)}
        self._names: list[str] = settings["names"]
        self._replaced: set[str] = set()  # The weights that the session before it did not have.
        self._listeners: JavaListeners | None = None
        self.last_step: Stepped | None = None
        # What trains need not be what the first evaluator reports, so each has a name.
        self._scores = ["loss", *map(str, range(settings["scores"]))]
        sharding = settings["sharding"] and Sharding(blocks, **settings["sharding"])
        make = partial(sharding.model, engine) if sharding else engine.functional_model
        self._model = make(program.forward, weights, statistics)
        options = Options(
            self._model,
            optimizers.named(settings["optimizer"], **settings["settings"]),
            resolve(settings["devices"], engine.visible_gpus),
            seed=settings["seed"],
            # Java has joined already: it needs its rank before it has weights.
            **{key: value for key, value in settings["options"].items() if key != "rank_timeout"},
        )
        self._optimizer_kind = optimizers.kind_of(options.optimizer)
        core = self.core = (sharding.core if sharding else Core)(engine, options, world)
        setting = program.Setting(
            engine.operations,
            blocks,
            self._scores,
            is_split=len(core.devices) > 1 or world.size > 1,
            captures=core.setup.graphs if core.group.traits.is_async else False,
            synchronises=options.sync_batch_norm,
            results_are_on_host=options.precision == "fp32"
            and not (engine.keeps_threads or core.group.traits.is_async),
        )
        self.runs: GraphRunner = (
            sharding.runner(core, setting)
            if sharding
            else GraphRunner(core, setting, settings["ranks_share_batches"])
        )

    def take_over(
        self, other: "Session", theirs: Mapping[int, Moments], earlier: Sequence[int]
    ) -> None:
        """Go on from a session whose weights had these positions, or -1, and close it."""
        self.add_moments({i: theirs[old] for i, old in enumerate(earlier) if old in theirs})
        checkpoints.restore_counts(self.core, checkpoints.counts_of(other.core))
        self._replaced = {name for name, old in zip(self._names, earlier, strict=True) if old < 0}
        self.turn = other.turn
        other.close()

    def be_heard_by(self, listeners: JavaListeners) -> None:
        if listeners is not self._listeners:
            keys = dict(zip(self._names, self._shapes, strict=True))
            listeners.follow(self.core, keys, self._replaced)
            self._listeners = listeners

    def moments(self) -> dict[int, Moments]:
        """Return the optimizer's state, by the position of each weight that has any."""

        def read() -> dict[int, Moments]:
            state = self.core.group.store.optimizer_state()
            return {
                index: (state.settings[key], [x.whole() for x in state.arrays[key]])
                for index, key in enumerate(self._shapes)
                if key in state.arrays
            }

        return self.core.on_model(read)

    def add_moments(self, more: Mapping[int, Moments]) -> None:
        keys, store = list(self._shapes), self.core.group.store
        every = {keys[index]: each for index, each in (self.moments() | dict(more)).items()}
        arrays = {key: own for key, (_, own) in every.items()}
        counts = {key: count for key, (count, _) in every.items()}
        state = OptimizerState(self._optimizer_kind, arrays, counts)
        self.core.on_model(partial(store.load, Restore(optimizer=state)))

    def set_trainable(self, flags: Sequence[bool]) -> None:
        self.core.on_model(partial(self._model.set_trainable, flags))

    def step(
        self, terms: dict[str, Any], timed: bool, if_any: bool, allows_zeros: bool
    ) -> dict[str, Any]:
        core = self.core
        try:
            with core.world.announcing():
                request = StepRequest(
                    self._scores, self._update(**terms), allows_zeros=allows_zeros
                )
        except TrainBridgeError:
            core.drop_pending_step()
            raise
        if if_any:
            launched = core.launch_step(request)
            stepped = core.record(launched) if launched else None
        else:
            stepped = core.step(request)
        self.last_step, spent = stepped, core.counters.take_timings()
        return {
            "rows": stepped.rows if stepped else 0,
            "gradient_norm": float(stepped.norm if stepped else 0),
            "totals": self.listed(stepped.totals if stepped else {}),
            "seconds": [spent.reduce, spent.update, *spent.compute] if timed else [],
            **self._counts(),
        }

    def take_gradients(self) -> dict[str, Any]:
        gradients, loss = self.core.take_gradients(self._scores)
        reached = [(i, key) for i, key in enumerate(self._shapes) if key in gradients]
        return {
            "indices": [index for index, _ in reached],
            "arrays": [gradients[key].reshape(self._shapes[key]) for _, key in reached],
            "weight": loss.weight,
            "loss": float(loss.sum),
        }

    def validate_nothing(self) -> Totals:
        return self.core.evaluate(None, None)

    def announce(self, message: str) -> None:
        """Pass on to the other ranks a failure that happened in Java."""
        with suppress(WorkerError), self.core.failing_together():
            raise WorkerError(message)

    def weights(self) -> list[Array]:
        state = self.core.host_weights()
        return [state[name].reshape(shape) for name, shape in self._shapes.items()]

    def assign(self, weights: Sequence[Array]) -> None:
        restore = Restore(weights=dict(zip(self._shapes, weights, strict=True)))
        self.core.on_model(partial(self.core.group.store.load, restore))

    def save_with(self, path: Path, position: dict[str, Any]) -> None:
        states = {"java_listeners": self._listeners.state()} if self._listeners else None
        checkpoints.save(self.core, path, position, self._specs(), states=states)

    def save_in(
        self, folder: RunFolder, batches: int, best: bool, position: dict[str, Any]
    ) -> None:
        """The best checkpoint has the weights that were validated, and the others the trained."""
        save, heard = partial(self.save_with, position=position), self._listeners
        with heard.with_own_weights() if heard else nullcontext():
            folder.add(
                batches, save, best=best, as_best=heard.with_average if heard else nullcontext
            )

    def read(self, path: Path) -> Contents:
        return checkpoints.read_for(self.core, path, self._specs())

    def restore_from(self, path: Path, weights_only: bool) -> dict[str, Any]:
        contents = self.read(path)
        position = (contents.record or {}).get("position") or {}
        checkpoints.load(self.core, contents, weights_only, self._specs())
        return {"position": position, **self._counts()}

    def require_no_rollback(self, path: Path) -> None:
        checkpoints.require_no_rollback(self.core, self.read(path), self._specs())

    def finish(self, with_weights: bool) -> list[Array]:
        """Close, and return the last weights if Java lacks them."""
        try:
            self.core.drop_pending_step()
            return self.weights() if with_weights else []
        finally:
            self.close()

    def close(self) -> None:
        self.core.close()

    def listed(self, totals: Totals) -> list[Any]:
        """Return the evaluators' totals, or none if no batch has had any."""
        return [(totals[n].sum, totals[n].weight) for n in self._scores[1:] if n in totals]

    def _update(self, rates: list[float], correction: float | None, rescale: float) -> Update:
        """There is one rate, or one for each weight."""
        each = []
        if len(rates) > 1:
            checked = map(non_negative, (f"The learning rate of {n}" for n in self._names), rates)
            by_key = dict(zip(self._shapes, checked, strict=True))
            each = [by_key[key] for key in self.core.group.store.specs()]
        which = f"The learning rate of update {self.core.counters.steps + 1}"
        return Update(non_negative(which, rates[0] if rates else 0.0), rescale, each, correction)

    def _counts(self) -> dict[str, int]:
        counters = self.core.counters
        return {"steps": counters.steps, "skipped_steps": counters.skipped_steps}

    def _specs(self) -> dict[str, WeightSpec]:
        """Java's names and shapes are stored, since they are the same on both engines."""
        stored = self.core.group.store.specs()
        specs = (WeightSpec(key, shape, stored[key].own) for key, shape in self._shapes.items())
        return dict(zip(self._names, specs, strict=True))
