"""What the step asks of an engine. The seam is at the replica, so buffers stay behind it."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypeVar

from trainbridge.devices.names import Device
from trainbridge.engines.contract.audit import Manner, Rehearsal
from trainbridge.engines.contract.checkpoint import Store
from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.contract.program import Pass, Peers
from trainbridge.ranks.world import Round, World
from trainbridge.values.batch import Batch
from trainbridge.values.notices import Notices
from trainbridge.values.totals import Total, Totals
from trainbridge.values.trees import Array

Result = TypeVar("Result")
# Returns a value that may still be on its way from a device. Calling it waits for that.
Later = Callable[[], Result]


@dataclass(frozen=True)
class Setup:
    model: Any
    loss: object  # As the user gave it. If it has parameters, they are trained too.
    callables: Sequence[object]  # The losses and metrics, whose state a captured graph must follow.
    optimizer: Any
    scheduler: object | None
    devices: Sequence[Device]
    run_on: Callable[[int, Callable[[], Any]], Any]  # Runs a task on a device's own thread.
    world: World
    notices: Notices
    seeds: Sequence[int]
    seeded: bool  # False where the seeds follow the engine's own.
    deterministic: bool
    threads: int
    precision: str
    reducer: str
    graphs: bool | None  # None: only where a replay is sure to do all that the pass does.
    compile: bool
    sync_batch_norm: bool
    always_splits: bool
    shards_weights: bool  # Over the ranks. The model may be sharded already.

    @property
    def is_split(self) -> bool:
        return len(self.devices) > 1 or self.world.size > 1


class Purpose(Enum):
    INFERENCE = auto()  # It needs the weights alone.
    TRAINING = auto()
    STEP = auto()


class Traits(NamedTuple):
    least_training_rows: int = 1  # The smallest shard that may be cut from a larger batch.
    has_statistics: bool = False
    synchronises: bool = False  # Whether the model's own layers gather in training.
    is_async: bool = False  # Whether a pass returns while a device is still at it.
    decides_on_device: bool = False  # Whether ``Replica.decide`` may be used.
    edits: int = 0  # Grows with new kinds of change to the model, and ever less with old ones.
    scheduler_maximizes: bool | None = None  # None unless a scheduler watches a result.


class Reduction(NamedTuple):
    """Where the pending step's gradients stand in this process."""

    reached: Array  # For each parameter: 1 if it has a dense gradient, 2 if a sparse one, else 0.
    has_gradient_hooks: bool
    layout: Hashable  # Its repr is the same on ranks that train the same parameters.
    round: Round
    is_stale: bool  # Whether buckets were sent before their gradients were all there.


class Measurement(NamedTuple):
    """Of one replica's shard of the summed gradients."""

    magnitude: Later[float]  # Their Euclidean norm: zero or finite only if they all are.
    totals: Later[Totals]  # Of its passes in this step.
    on_device: Tensor = None  # The engine's own, for ``Replica.decide``.


class Rule(NamedTuple):
    """What a decision needs of the host."""

    unit: float  # From the summed gradients to those of the summed loss.
    clip_norm: float | None
    allows_zeros: bool
    # The loss scale now, after a good step, and after an overflow.
    loss_scales: tuple[float, float, float] | None


class Decision(NamedTuple):
    """The first two are numbers, or tensors if the device has decided."""

    scale: Tensor  # From the summed gradients to those that the optimizer is to see.
    is_blocked: Tensor
    grounds: Later[tuple[float, Total]]  # The whole step's magnitude and loss.


class Update(NamedTuple):
    rate: float  # Not read by an engine's own optimizer, which has its own.
    rescale: float = 1.0  # A factor for the gradients, after clipping by their norm.
    rates: Sequence[float] = ()  # In place of the one, in the order of ``Store.specs``.
    correction: float | None = None  # Of Adam's bias, in place of one from each weight's count.

    def rate_of(self, parameter: int) -> float:
        return self.rates[parameter] if self.rates else self.rate


class Statistics(NamedTuple):
    flat: Array  # The batch statistics one after another, as doubles.
    rules: Array  # Each element's ``Merge``.


class Replica(Protocol):
    """The model on one device. It is called on that device's thread."""

    def upload(self, shard: Batch) -> Batch:
        """Begin to bring a later pass's inputs to the device."""

    def train(self, shard: Batch, plan: Pass, prepared: Any, peers: Peers) -> float:
        """Run the program under a recording scope. Return the divisor that backward used."""

    def evaluate(self, shard: Batch, plan: Pass, peers: Peers) -> Totals: ...

    def pending_totals(self) -> Totals: ...

    def measure(self) -> Measurement: ...

    def decide(self, measurement: Measurement, rule: Rule, peers: Peers) -> Decision:
        """Come to the gradient check's decision on the device, with no wait."""

    def apply(self, update: Update, decision: Decision, peers: Peers) -> None:
        """Update this replica's shard, publish it, and end the pending step.

        A blocked step moves no weight, and takes back what its passes did to the statistics.
        """

    def forget_failed_pass(self) -> bool:
        """After it ran out of memory: free it. Tell whether the pending step has none of it."""

    def discard(self) -> None:
        """End the pending step as a blocked one would."""


class Group(Protocol):
    """All the replicas. It is called while they are idle, and uses their threads as it needs."""

    @property
    def replicas(self) -> Sequence[Replica]:
        """They are new ones whenever ``sync`` has found the model's structure changed."""

    @property
    def traits(self) -> Traits: ...

    @property
    def store(self) -> Store: ...

    def in_use(
        self, batch: Batch | None = None, training: bool | None = None
    ) -> AbstractContextManager[object]:
        """Order the devices' work after the caller's and back, and set a pass's mode, if any."""

    def sync(self, batch: Batch | None, purpose: Purpose) -> None:
        """Bring the replicas up to the user's model. The batch settles any shapes left open."""

    def rehearsal(self, manner: Manner) -> AbstractContextManager[Rehearsal]:
        """On the first device's thread."""

    def snapshot(self, with_statistics: bool) -> Callable[[], None]:
        """Return what takes back all that audits have seen a forward pass change."""

    def guard_gradients(self) -> None:
        """Until the next pass or step, refuse the user's own work on the weights' gradients."""

    def prepare_pass(self, shards: Sequence[Batch], plan: Pass) -> Sequence[Any]:
        """Before a training pass: return, for each shard, what its replica is to be given."""

    def finish_pass(self, rows: Sequence[int], plan: Pass) -> None:
        """After a pass on shards of these sizes, make the replicas' state one again.

        If the pass was not split, they were whole batches, and count as if in turn.
        """

    def reduction(self) -> Reduction:
        """Call it once a step's passes are over."""

    def finish_reduction(self, reached: Array) -> None:
        """Reduce what backward has not, for the parameters that any rank has reached."""

    def whole_gradients(self, scale: float) -> AbstractContextManager[dict[str, Tensor]]:
        """Lend out the reduced gradients by name, times ``scale``. The step goes on with edits."""

    def learning_rate(self, number: int) -> float:
        """Return the rate of the next update, which has this number."""

    def record(self, updated: bool) -> None:
        """Count the last ``apply`` in the optimizer and its scheduler, if it was not blocked."""

    def record_result(self, value: float) -> None:
        """Tell a scheduler that watches a result."""

    def statistics(self) -> Statistics: ...

    def close(self) -> None:
        """Leave the trained model, and the user's optimizer, where they were found."""
