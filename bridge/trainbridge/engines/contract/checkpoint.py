"""What an engine stores and restores."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from trainbridge.values.sources import Source
from trainbridge.values.trees import Array

Value = TypeVar("Value")


class WeightSpec(NamedTuple):
    key: str  # The name in ``Store.weights``. Tied weights have one key.
    shape: tuple[int, ...] | None  # None, or with a size of 0, until the model has seen an input.
    own: tuple[slice, ...] = ()  # This rank's part of a sharded weight.

    @property
    def is_deferred(self) -> bool:
        return self.shape is None or 0 in self.shape

    def admits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        sizes = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(ours in (0, size) for ours, size in sizes)


# Begins the name of a weight that is trained with the model and is no part of it, such as a loss's.
BESIDE_THE_MODEL = "trainbridge/loss/"


@dataclass(frozen=True)
class OptimizerState(Generic[Value]):
    kind: str
    arrays: dict[str, list[Value]]  # By the weight's key. One that was never updated has none.
    settings: Any  # JSON. For our optimizers, each weight's count of updates, by its key.


class PlainState(NamedTuple):
    """All that is stored beside the weights, the optimizer's state and the generators."""

    optimizer_kind: str
    scheduler_kind: str | None
    scheduler: dict[str, Any] | None
    extra: dict[str, Any]  # What layers save besides their arrays.
    never_trained: set[str]  # The keys of the weights that have been frozen all along.
    switches: dict[str, Any]  # What a listener may flip: which weights train, and the like.
    settings: dict[str, Any]  # The rates and the like that a load replaces, named for a message.


class RandomStates(NamedTuple):
    """If the states are those of other devices, new streams start from ``salt``."""

    states: Sequence[Array]
    salt: int


@dataclass(frozen=True, kw_only=True)
class Restore:
    """What a store is to take in. Whatever is left out stays as it is."""

    switches: Mapping[str, Any] = field(default_factory=dict)
    optimizer: OptimizerState[Array] | None = None
    weights: Mapping[str, Array] = field(default_factory=dict)  # By key. They fit their specs.
    extra: Mapping[str, Any] = field(default_factory=dict)
    statistics: Array | None = None  # As ``Group.statistics`` lays them out.
    buffers: Mapping[str, Array] = field(default_factory=dict)  # From ``Store.buffers``.
    scheduler: dict[str, Any] | None = None
    trained: Collection[str] = ()  # The keys of weights that have been trained at some time.
    random: RandomStates | None = None
    seed: int | None = None  # Starts random streams that follow from it alone.


class Store(Protocol):
    """Reading changes nothing, and loading is in place."""

    def specs(self) -> dict[str, WeightSpec]: ...

    def weights(self) -> dict[str, Source]:
        """Return the weights and statistics that have a shape, uncopied."""

    def buffers(self) -> dict[str, Array]:
        """Return copies of the arrays that no optimizer can train, saved or not."""

    def blend(self, averages: dict[str, Any], share: float) -> None:
        """Move each average this share of the way to its trained weight or statistic, by key.

        One that is missing begins as a copy, of at least 32 bits.
        """

    def optimizer_state(self) -> OptimizerState[Source]:
        """Return it whole, wherever its shards are. One rank may ask alone."""

    def random_states(self) -> list[Array]: ...

    def plain_state(self) -> PlainState: ...

    def load(self, restore: Restore) -> None: ...
