"""A moving average of the weights, and lending it to the model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from trainbridge.engines.contract.checkpoint import Restore
from trainbridge.engines.contract.operations import Tensor
from trainbridge.errors import TrainBridgeError
from trainbridge.fitting.listeners import Listener, Progress
from trainbridge.step.core import Core
from trainbridge.values.settings import non_negative
from trainbridge.values.trees import Array


class WeightAverage(Listener):
    """Keeps an exponential moving average of the trained weights and BatchNorm's statistics.

    ``fit`` validates the average, and writes it as the weights of ``best.safetensors``. Training
    goes on from the model's own weights, and the run's other checkpoints hold both.

    Args:
        decay: After each update, ``average = decay * average + (1 - decay) * weight``. It begins
            as the weight after its first update.
    """

    def __init__(self, decay: float = 0.999) -> None:
        self._decay = non_negative("decay", decay, below=1)
        self._averages: dict[str, Tensor] = {}
        self._core: Core | None = None
        self._version = 0, 0  # Of the weights that it last saw.
        self._is_given = False  # By the user, for the next fit.
        self._own: dict[str, Array] | None = None  # The model's weights, while it has ours.

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self._averages}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._averages, self._is_given = dict(state["averages"]), True

    def on_training_begin(self, progress: Progress) -> None:
        if self._own is not None:
            raise TrainBridgeError("fit was called inside applied(). Leave that block first.")
        core = progress._core
        if core.setup.shards_weights:
            raise TrainBridgeError(
                "A WeightAverage would hold the whole model on one device. With sharded weights, "
                "leave it out, and average checkpoints afterwards."
            )
        version = core.counters.weights_version
        # Steps that it has missed, as an interrupt makes it, leave them the same weights.
        is_of_others = core is not self._core or version[1] != self._version[1]
        if is_of_others and not self._is_given:
            self._averages = {}
        self._core, self._version = core, version

    def on_training_batch(self, progress: Progress) -> None:
        core, (steps, _) = progress._core, self._version
        if core.counters.steps != steps:
            with core.turn():
                core.on_model(partial(core.group.store.blend, self._averages, 1 - self._decay))
            self._version = core.counters.weights_version

    def on_training_end(self, progress: Progress) -> None:
        self._is_given = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the average for a block, to evaluate, predict, save or export it.

        If the trainer steps, loads or is closed inside the block, the model keeps what it then has.
        """
        if (core := self._core) is None:
            raise TrainBridgeError("There is no average yet. Pass this listener to fit first.")
        if self._own is not None:
            yield
            return
        if not core.is_open:
            raise TrainBridgeError(
                "The average's trainer is closed. Call applied() before closing it, or read the "
                "average from the run's best.safetensors."
            )
        version = core.counters.weights_version
        try:
            self._exchange()
            yield
        finally:
            if self._own is not None and core.is_open and core.counters.weights_version == version:
                self._exchange()
            self._own = None

    def _keep(self) -> None:
        """Inside ``applied``, let the model keep the average after the block."""
        self._own = None

    @contextmanager
    def _lifted(self) -> Iterator[None]:
        """Inside ``applied``, give the model its own weights back for a block."""
        self._exchange()
        yield
        self._exchange()

    def _exchange(self) -> None:
        """The model's own weights wait on the host, so that a card needs no room for a third."""
        core = self._core
        assert core is not None
        store, to_numpy = core.group.store, core.operations.to_numpy

        def exchange() -> None:
            if self._own is None:
                weights = store.weights()
                for renamed in self._averages.keys() - weights.keys():  # As by pruning.
                    del self._averages[renamed]
                self._own = {key: weights[key].whole() for key in self._averages}
                store.load(Restore(weights={k: to_numpy(x) for k, x in self._averages.items()}))
            else:
                store.load(Restore(weights=self._own))
                self._own = None

        with core.turn():
            core.on_model(exchange)
