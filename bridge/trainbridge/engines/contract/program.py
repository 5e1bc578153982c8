"""What runs on a shard, and what it may ask of the replica that runs it."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from trainbridge.engines.contract.audit import Findings
from trainbridge.engines.contract.operations import Operations, Tensor
from trainbridge.engines.contract.scores import Score, SeenLoss
from trainbridge.engines.contract.terms import (
    ByTerms,
    Doubt,
    Factor,
    LossHistory,
    Term,
    Weighed,
    Weighing,
)
from trainbridge.ranks.world import World
from trainbridge.values.batch import Batch
from trainbridge.values.notices import Notices
from trainbridge.values.trees import Array, Tree

Value = TypeVar("Value")
Result = TypeVar("Result")


class Peers(Protocol):
    """The replicas that take part in one pass or step. A failure of one releases all that wait."""

    @property
    def world(self) -> World: ...

    def gather(
        self,
        topic: str,
        value: Value,
        combine: Callable[[list[Value]], Sequence[Result]],
        on_any_thread: bool = False,
    ) -> Result:
        """Hand in a value. ``combine`` answers each, and runs once: by default on the first."""

    def bucket_ready(self, bucket: int, start_reduction: Callable[[int], None]) -> None:
        """Say that a bucket is filled. Once all have, it is reduced while none launches work."""


class ProgramTraits(NamedTuple):
    graph_key: Hashable | None  # With a shard's shapes, it names a captured graph, or forbids one.
    needs_peers: bool
    is_replicated: bool = False  # Every rank runs all the rows, so none may count the others'.


class Program(Protocol):
    """A module with its loss, or a graph from Java."""

    @property
    def audit_key(self) -> Hashable | None:
        """Programs with one key share their audits. None means that it keeps rows apart."""

    @property
    def audited(self) -> Any:
        """What an ``Auditor`` runs."""

    @property
    def has_own_loss(self) -> bool:
        """Whether even a whole pass needs an audit, to tell how the loss is weighed."""

    @property
    def has_left_state(self) -> bool:
        """A graph from Java of a single row cannot be audited, so it tells what it has done."""

    def traits(self, findings: Findings) -> ProgramTraits: ...

    def run(self, context: "PassContext") -> dict[str, Score]:
        """Score the shard, and in training run backward too."""


@runtime_checkable
class Divisible(Protocol):
    """A program that may be trained in pieces, one after another."""

    def in_pieces(self, with_ranks: bool) -> Program:
        """Return it as it is to run then, or raise ``UnsplittableError``."""


@dataclass(slots=True)  # Not frozen, since that is slower to make.
class Pass:
    """One batch's trip through the replicas."""

    program: Program
    traits: ProgramTraits
    batch: Batch
    training: bool
    findings: Findings
    notices: Notices
    is_split: bool = False  # Whether the batch has other shards, here or on other ranks.
    first_shard: Batch | None = None  # Of them all, if it is among this pass's.
    gathers: bool = False  # Whether the replicas exchange values in the middle of it.
    why_whole: str | None = None  # The other devices are then idle, as in most such passes.
    adds_gradients: bool = False
    is_last: bool = False  # A hint that the step follows. If wrong, it costs time.
    is_late: bool = False  # The host will not wait for that step.
    # Backward is scaled as the step's mean loss would be, which hooks and fp16 rely on.
    divisor: float | None = None  # None for a step's first batch, whose own weight decides.
    loss_scale: float | None = 1.0  # None while only the devices know it.
    waits_for_all: bool = False  # No backward begins until every forward has ended well.
    can_be_repeated: bool = False  # If it meets something that its audit had not.
    # For the first device, after forward: it finds the rules of a whole batch's new terms.
    survey: Callable[[], ByTerms | None] | None = None
    is_idle: bool = False  # The batch is another rank's, and is run only for its collectives.
    # For pieces, in place of the peers' ``all_sum``.
    all_sum: Callable[[str, Sequence[float]], Sequence[float]] | None = None
    loss_history: LossHistory = field(default_factory=LossHistory)
    weighing: Weighing | None = None  # For a pass that is to add to a step.
    # The replicas set the rest.
    doubts: list[tuple[Batch, Doubt]] = field(default_factory=list)  # If it cannot be repeated.
    weighed: dict[int, Weighed] = field(default_factory=dict)  # By the id of the shard.
    has_begun_backward: bool = False
    has_new_terms: bool = False


class PassContext(Protocol):
    """One replica's part of a pass, as a program sees it."""

    @property
    def ops(self) -> Operations: ...

    @property
    def plan(self) -> Pass: ...

    @property
    def shard(self) -> Batch: ...

    @property
    def peers(self) -> Peers | None:
        """None unless the pass gathers, and the batch has other shards here or on other ranks."""

    def put(self, make: Callable[[Batch], Any], dtype: Any = None) -> Tensor:
        """Bring ``make(shard)`` to the device. A replay calls ``make`` again, on its own shard.

        Any other value from the host is frozen into a captured graph.
        """

    def labels(self, batch: Batch | None, narrowed_to: Tensor | None) -> Tree:
        """Place a batch's labels, by default the shard's, for a user's function."""

    def forward(self, with_terms: bool = False) -> Tree:
        """Run the model."""

    def call(self, function: Callable[..., Any], *arguments: Any, with_terms: bool = False) -> Any:
        """Call a user's loss or metric. Tensors that it holds are brought to this device."""

    def factors_of(self, x: object) -> Sequence[Factor]:
        """Return those of an array, which a sum of it would keep."""

    def set_factors(self, x: Tensor, factors: Sequence[Factor]) -> None: ...

    def terms_of(self, scalar: Tensor) -> Sequence[Term]:
        """Take apart what a call ``with_terms`` has made. Anything else is one term."""

    @property
    def seen_losses(self) -> Sequence[SeenLoss]:
        """In an audit: the stock losses that such calls have taken."""

    def all_sum(self, topic: str, counts: Sequence[Tensor | float]) -> Sequence[Tensor | float]:
        """Add these up over the peers. What is on a card stays there."""

    def backward(self, loss: Score) -> None:
        """Add the gradients of the shard's summed loss to the pending step."""

    def head(self) -> AbstractContextManager["Head"]:
        """Inside ``combine``: begin work on what the other replicas have handed in."""

    def backward_from(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Go on with the gradients that a head has found for the shard's outputs."""


class Head(Protocol):
    """What follows the shards, and runs once, on the first device."""

    def take(self, x: Tensor | Array, like: Tensor) -> Tensor:
        """Return a copy here, cut off from its shard, whose gradient ``backward`` can give."""

    def backward(self, loss: Score, taken: Sequence[Tensor], trains: bool) -> list[Tensor | None]:
        """Return these gradients. Weights that the head uses get theirs, if it ``trains`` them."""

    def uses_a_shard(self, loss: Tensor) -> bool:
        """Tell whether a value is known to depend on what one shard's forward left behind."""
