"""What an engine provides. The seam is at the replica, so device memory never crosses it."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from trainbridge.devices.gpus import Build
from trainbridge.devices.names import Device, VisibleGpus
from trainbridge.engines.operations import Operations, Tensor
from trainbridge.engines.scoring.scores import CrossEntropy, Score, Scorer
from trainbridge.engines.splitting import Findings
from trainbridge.ranks.world import World
from trainbridge.values.batch import Batch
from trainbridge.values.notices import Notices
from trainbridge.values.sources import Source
from trainbridge.values.totals import Totals
from trainbridge.values.trees import Array, Tree

Value = TypeVar("Value")
Result = TypeVar("Result")
# From the parameters and the inputs to the outputs.
Forward = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[Tensor, ...]]


@dataclass(frozen=True)
class Setup:
    model: Any
    loss: object  # As the user gave it. If it has parameters, they are trained too.
    callables: Sequence[object]  # The losses and metrics, whose state a captured graph must follow.
    optimizer: Any
    devices: Sequence[Device]
    world: World
    notices: Notices
    seeds: Sequence[int]
    seeded: bool  # False where the seeds follow the engine's own.
    deterministic: bool
    threads: int
    precision: str
    reducer: str
    graphs: bool
    compile: bool
    sync_batch_norm: bool

    @property
    def is_split(self) -> bool:
        return len(self.devices) > 1 or self.world.size > 1


class Peers(Protocol):
    """The replicas that have rows in one pass. A failure of one releases all that wait."""

    @property
    def has_ranks(self) -> bool: ...

    def meet(
        self, topic: str, value: Value, combine: Callable[[list[Value]], Sequence[Result]]
    ) -> Result:
        """Hand in a value. ``combine`` runs once, on the first's thread, and answers each."""

    def across_ranks(self, topic: str, arrays: Sequence[Array]) -> tuple[list[list[Array]], int]:
        """Inside ``combine``: return the arrays of each rank with rows, and this one's place."""

    def all_sum(self, topic: str, array: Array) -> Array:
        """Sum over all the replicas of all the ranks."""

    def reduce(self, bucket: int, start_sum: Callable[[int], None]) -> None:
        """Say that a bucket is filled. The last replica to say so starts its sum."""


class Work(Protocol):
    """One replica's part of a pass, as a program sees it."""

    @property
    def ops(self) -> Operations: ...

    @property
    def plan(self) -> "Pass": ...

    @property
    def shard(self) -> Batch: ...

    @property
    def peers(self) -> Peers | None:
        """None unless the pass meets, and the batch has other shards here or on other ranks."""

    def put(self, make: Callable[[Batch], Any], dtype: Any = None) -> Tensor:
        """Bring ``make(shard)`` to the device. A replay calls ``make`` again, on its own shard.

        Any other value from the host is frozen into a captured graph.
        """

    def labels(self, batch: Batch | None, narrowed_to: Tensor | None) -> Tree:
        """Place a batch's labels, by default the shard's, for a user's function."""

    def forward(self, taken: list[CrossEntropy] | None = None) -> Tree:
        """Run the model. ``taken`` gets each cross-entropy that it takes."""

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a user's loss or metric. Tensors that it holds are brought to this device."""

    def backward(self, loss: Score) -> None:
        """Add the gradients of the shard's summed loss to the pending step."""

    def head(self) -> AbstractContextManager["Head"]:
        """Inside ``combine``: begin work on what the other replicas have handed in."""

    def backward_from(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Go on with the gradients that a head has found for the shard's outputs."""


class NeedsShardsError(Exception):
    """A function in a head has asked for a derivative that only the shards' own graphs hold."""


class Head(Protocol):
    """What follows the shards, and runs once, on the first device."""

    def take(self, x: Tensor | Array, like: Tensor) -> Tensor:
        """Return a copy here, cut off from its shard, whose gradient ``backward`` can give."""

    def backward(self, loss: Score, taken: Sequence[Tensor], trains: bool) -> list[Tensor | None]:
        """Return these gradients. Weights that the head uses get theirs, if it ``trains`` them."""

    def reach(self, loss: Tensor) -> Literal["outputs", "weights", "one shard"]:
        """Say what else than the taken outputs a value depends on, if anything."""


class Program(Protocol):
    """What runs on a shard: a module with its loss, or a graph from Java."""

    @property
    def names(self) -> Sequence[str]:
        """Of the scores, with "loss" first."""

    @property
    def key(self) -> Hashable | None:
        """With a shard's shapes, this keys captured graphs. None asks for no capture just now."""

    @property
    def needs_peers(self) -> bool: ...

    @property
    def keeps_rows_apart(self) -> bool:
        """Whether that is known. If not, the model is tried on a few rows, whole against split."""

    @property
    def may_reach_first(self) -> bool:
        """Whether other threads may leave gradients with the first replica's weights."""

    def run(self, work: Work) -> dict[str, Score]:
        """Score the shard, and in training run backward too."""


@dataclass(slots=True)  # Not frozen, since that is slower to make.
class Pass:
    """One batch's trip through the replicas."""

    program: Program
    batch: Batch
    training: bool
    findings: Findings
    notices: Notices
    meets: bool
    last: bool = False  # A hint that the step follows, so sums may start. If wrong, it costs time.
    # Backward is scaled as the step's mean loss would be, which hooks and fp16 rely on.
    divisor: float | None = None  # None for a step's first batch, whose own weight decides.
    loss_scale: float = 1.0
    token: object = field(default_factory=object)  # To know the pass again without keeping it.


class Reading(NamedTuple):
    """A step's one read-back from a device.

    ``magnitude`` is the Euclidean norm of the replica's share of the summed gradients. It is zero
    only if they all are, and finite only if they all are.
    """

    totals: Totals
    magnitude: float
    waited: float = 0.0  # Seconds, for the device to end its backward pass.
    weights_mark: float | None = None  # Unequal marks show an edit that reached only the first.


class Update(NamedTuple):
    rate: float  # Not read by an engine's own optimizer, which has its own.
    scale: float  # From the summed gradients to the batch's: the step's one division.
    rates: Sequence[float] = ()  # In place of the one, in the order of ``Store.weight_specs``.
    correction: float | None = None  # Of Adam's bias, in place of one from each weight's count.

    def rate_of(self, parameter: int) -> float:
        return self.rates[parameter] if self.rates else self.rate


class Replica(Protocol):
    """The model on one device. It is called on that device's thread."""

    def start(self) -> None:
        """Set all thread-local state, since nothing is inherited from the caller."""

    def upload(self, shard: Batch) -> Batch:
        """Begin to bring a later pass's inputs to the device."""

    def forward_backward(self, shard: Batch, plan: Pass, peers: Peers) -> float:
        """Run the program under a recording scope. Return the divisor that backward used."""

    def evaluate(self, shard: Batch, plan: Pass, peers: Peers) -> Totals: ...

    def predict(self, shard: Batch, plan: Pass, peers: Peers) -> Tree:
        """Return the model's output, with NumPy's arrays in place of tensors."""

    def pending_totals(self) -> Totals: ...

    def reduce(self) -> Reading:
        """End the sums of this replica's share of the parameters, and measure them."""

    def update(self, update: Update) -> None:
        """Update this replica's share, pass it to the others, and end the pending step."""

    def discard(self) -> None:
        """Forget the pending step, and what it did to the batch statistics."""


class Reducer(Protocol):
    """The sums that do not wait for the step. It is used while the workers are idle."""

    @property
    def buffers(self) -> Sequence[Any]:
        """What the ranks sum, one flat array for each bucket."""

    @property
    def is_spoilt(self) -> bool:
        """Whether sums began before the gradients were all there."""

    @property
    def has_work(self) -> bool:
        """Whether ``finish`` is needed before the replicas can reduce."""

    def reached(self) -> Array:
        """Mark each parameter with 1 if it has a dense gradient, with 2 if a sparse, else 0."""

    def start_sums(self) -> None:
        """Start those that backward has not, or all of them again if they are spoilt."""

    def finish(self, reached: Array) -> None:
        """Do that, and have the shares wait for them all."""


class WeightSpec(NamedTuple):
    key: str  # The name in ``Store.state``. Tied weights have one key.
    shape: tuple[int, ...] | None  # None, or with a size of 0, until the model has seen an input.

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


class Scheduler(Protocol):
    """A user's scheduler, for an engine's own optimizer. It is called on the caller's thread."""

    @property
    def kind(self) -> str: ...

    @property
    def maximizes(self) -> bool | None:
        """Which way it wants a result to go, or None if it watches none."""

    def after_update(self) -> None: ...

    def after_result(self, value: float) -> None: ...

    def state(self) -> dict[str, Any]: ...

    def load(self, state: dict[str, Any]) -> None: ...


class Store(Protocol):
    """What a checkpoint holds. Reading changes nothing, and loading is in place."""

    @property
    def optimizer_kind(self) -> str: ...

    @property
    def scheduler(self) -> Scheduler | None: ...

    def use_scheduler(self, given: object) -> None: ...

    def weight_specs(self) -> dict[str, WeightSpec]: ...

    def state(self) -> dict[str, Array]: ...

    def sources(self) -> dict[str, Source]:
        """Return the same, uncopied."""

    def assign(self, weights: Mapping[str, Array]) -> None:
        """Give every replica these weights, which fit their specs."""

    def extra_state(self) -> dict[str, Any]:
        """Return what layers save besides their arrays."""

    def load_extra_state(self, state: Mapping[str, Any]) -> None: ...

    def never_trained(self) -> set[str]:
        """Return the keys of the weights that have been frozen all along."""

    def note_trained(self, keys: Iterable[str]) -> None: ...

    def switches(self) -> dict[str, Any]:
        """Return, as plain values, what a listener may flip: which weights train, and the like."""

    def set_switches(self, switches: Mapping[str, Any]) -> None: ...

    def settings(self) -> dict[str, Any]:
        """Return the rates and the like that a load replaces, under names fit for a message."""

    def optimizer_state(self) -> OptimizerState[Source]: ...

    def load_optimizer_state(self, state: OptimizerState[Array]) -> None: ...

    def random_states(self) -> list[Array]: ...

    def load_random_states(self, states: Sequence[Array], salt: int) -> None:
        """If the states are those of other devices, start new random streams from ``salt``."""

    def start_random_streams(self, seed: int) -> None:
        """Start streams that follow from this seed alone."""


class Statistics(Protocol):
    """The model's batch statistics, on which this process's replicas agree between passes."""

    def flat(self) -> Array:
        """Return them one after another, as doubles."""

    def rules(self) -> Array:
        """Return each element's ``Merge``."""

    def assign(self, flat: Array) -> None: ...


class Group(Protocol):
    """All the replicas. It is used while they are idle."""

    @property
    def replicas(self) -> Sequence[Replica]: ...

    @property
    def reducer(self) -> Reducer: ...

    @property
    def store(self) -> Store: ...

    @property
    def statistics(self) -> Statistics | None: ...

    # Bookkeeping, on the caller's thread.

    @property
    def least_training_rows(self) -> int:
        """The smallest shard that may be cut from a larger batch."""

    @property
    def synchronises(self) -> bool:
        """Whether the model's own layers meet their peers in training."""

    @property
    def runs_behind(self) -> bool:
        """Whether a pass returns while a device is still at it, and gains by an early upload."""

    @property
    def edition(self) -> int:
        """Grows with each change to the model that might change how it treats its rows."""

    @property
    def has_gradient_hooks(self) -> bool: ...

    @property
    def optimizer(self) -> Any:
        """One of ours, or the engine's own that the user gave or had a function make."""

    def native_rate(self) -> float:
        """Return the present rate of an engine's own optimizer."""

    def in_use(self, training: bool | None = None) -> AbstractContextManager[object]:
        """Order the devices' work after the caller's and back, and set a pass's mode, if any."""

    def is_ready(self, for_step: bool = False) -> bool:
        """Tell whether the replicas exist, and the user has not changed the model since."""

    def begin_pass(self, shards: Sequence[Batch], plan: Pass) -> Mapping[int, Callable[[], None]]:
        """Return what some replicas must do before a training pass, each by itself."""

    def needs_merging(self, training: bool) -> bool: ...

    # Device work, on the first device's thread.

    def open(self) -> None: ...

    def prepare(self, batch: Batch | None) -> None:
        """Make ``is_ready`` true. The batch settles any shapes that the model has left open."""

    def examine(self, batch: Batch, training: bool) -> Findings | None:
        """Try the model on a few rows, and leave no trace. None means that it could not be."""

    def merge(self, rows: Sequence[int]) -> None:
        """After a pass on shards of these sizes, make the replicas' state one again."""

    def show_gradients(self, scale: float) -> dict[str, Tensor]:
        """Between ``reduce`` and ``update``: give the model its whole batch's gradients."""

    def take_gradients(self) -> None:
        """Take those back, edits and all, for ``reduce`` to measure again."""

    def follow_unseen_edit(self) -> None:
        """Copy the first replica's weights, now and before every later pass."""

    def close(self) -> None:
        """Leave the trained model where it was found."""


class FunctionalModel(Protocol):
    """A native model whose state has the names that ``weight_name`` gives."""

    def set_trainable(self, flags: Sequence[bool]) -> None: ...

    def assign(self, weights: Sequence[Array]) -> None: ...


def weight_name(index: int, is_statistic: bool) -> str:
    # The ending by which both engines' groups know a model with batch statistics.
    return f"p{index}_running_mean" if is_statistic else f"p{index}"


class NativeWeight(NamedTuple):
    name: str
    role: Literal["trainable", "frozen", "statistic"]
    values: Array | None  # None until the model has seen an input, if it defers its shape.


class NativeFunction(Protocol):
    """A native model as a function of its weights, so that a graph can call it on any device."""

    def argument_names(self) -> list[str]: ...

    def weights(self) -> list[NativeWeight]: ...

    def probe(self, inputs: Tree, training: bool) -> Tree:
        """Run on host arrays, for the outputs' shapes. That settles any deferred weights."""

    def __call__(self, weights: Sequence[Tensor], inputs: Tree, training: bool) -> Tree: ...


class Engine(Protocol):
    """The module ``engine`` of an engine's package."""

    @property
    def operations(self) -> Operations: ...

    @property
    def keeps_threads(self) -> bool:
        """Whether a thread that ends loses memory, so that later trainers must reuse it."""

    def build(self) -> Build: ...

    def visible_gpus(self) -> VisibleGpus: ...

    def entropy(self) -> int | None:
        """Return a seed that follows the engine's own, if that can be read, and draw nothing."""

    def group(self, setup: Setup) -> Group: ...

    def native_scorer(self, loss: object) -> Scorer | None:
        """Return the scorer for one of the engine's stock loss objects, or None."""

    def declared_weight(self, loss: object) -> Callable[[Batch], float | None] | None:
        """Say what a loss of the user's own class divides by, if its base class tells."""

    def functional_model(
        self, forward: Forward, weights: Sequence[Array], statistics: Sequence[bool]
    ) -> FunctionalModel:
        """Make a native model that calls ``forward``, and takes its inputs' types as they are.

        The flags mark the weights that are batch statistics, which ``forward`` itself updates.
        """

    def native_function(self, model: Any) -> NativeFunction: ...

    def export(
        self,
        model: Any,
        example: Tree,
        file: Path,
        names: Sequence[str] = (),
        free: Sequence[int] = (),
    ) -> None:
        """Write ONNX, from an example of two rows or more.

        ``free`` names for each input an axis of any length besides the rows, or is 0.
        """

    def tensor_source(self, x: Tensor) -> tuple[Source, str]:
        """Return a tensor's values, and what ``tensor_from`` needs to know of its type."""

    def tensor_from(self, array: Array, kind: str) -> Tensor:
        """Return a copy on the host."""

    def compute(self, forward: Forward, inputs: Sequence[Array]) -> list[Array]:
        """Call ``forward`` once on the host, with no parameters and no recording."""
