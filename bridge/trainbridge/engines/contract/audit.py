"""What an audit of a split asks of an engine, and what it finds."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.contract.scores import Convention
from trainbridge.engines.contract.terms import ByTerms
from trainbridge.values.batch import Batch
from trainbridge.values.outputs import Path
from trainbridge.values.trees import Array

if TYPE_CHECKING:
    from trainbridge.engines.contract.program import PassContext


@dataclass(frozen=True)
class Interleaved:
    """An axis of several blocks of rows, as when time steps or two views are laid end to end."""

    axis: int


# How the shards' parts of an output make the whole batch's: along an axis, or by arithmetic.
Join = int | Interleaved | ByTerms | Literal["mean", "sum", "same", "never"]


@dataclass(frozen=True)
class Findings:
    obstacle: str | None = None  # Why the pass must run whole.
    is_proven: bool = False  # If not, and it is split all the same, joins are guessed.
    why_one_device: str | None = None  # The rows may be cut, but not shared out among devices.
    least_rows: int = 1
    joins: Mapping[Path, Join] = field(default_factory=dict)
    mixed: frozenset[Path] = frozenset()  # Outputs whose joins do not give the whole batch's.
    loss: ByTerms | None = None  # Of a model's own loss, or a function's.
    way: str = ""  # Of weighing a batch by that loss.
    weight_per_row: float = 1.0
    coefficients: tuple[float, ...] | None = None  # Of that loss's first run, if it had no rows.
    # Whether one site may make several of its terms that are of no items, as with heads.
    may_have_heads: bool = True
    loss_on_shards: bool = False  # Else a function runs once, on the joined outputs.
    convention: Convention | None = None  # Of such a loss, for the metrics.
    is_stateless: bool = False  # Whether a batch finds nothing that the last has left.
    reports_in_order: bool = False  # Outside the model, as to a log.
    has_statistics: bool = False  # Whether forward takes any of its batch, as BatchNorm does.
    keeps_only_statistics: bool = False  # BatchNorm's, which on MXNet count as a state.
    averages_statistics: bool = False  # Each shard moves its own, as with InstanceNorm.
    loss_has_state: bool = False  # It writes something, if only a log.
    loss_remembers_rows: bool = False  # Its value depends on those of an earlier pass.
    norms_of_weights: frozenset[str] = frozenset()  # BatchNorms whose input all shards have.
    can_change: bool = True  # Whether a later pass may mix rows with no edit to the model.
    searched: frozenset[Hashable] = frozenset()  # What the searches for a floor have covered.
    checked_route: Hashable = None  # Of the last few rows whose gradients were seen to add up.

    @property
    def may_go_side_by_side(self) -> bool:
        return self.is_stateless and not self.reports_in_order


class Written(NamedTuple):
    values: Array
    join: Literal["same", "mean", "pooled", "gradient", "min", "max"]
    layer: str = ""  # Whose statistics they are, if that has a name.


class Trace(NamedTuple):
    """What has changed since a rehearsal was last restored."""

    written: Mapping[str, Written]  # Weights, buffers, and what a synchronised BatchNorm sums.
    left: Mapping[tuple[Path, str], Any]  # Whatever else the model keeps, with its name.
    outside: Sequence[Any]  # The holders outside the model, which all the replicas share.
    reported: Mapping[tuple[Path, str], Any]  # What is new in those, as in ``left``.
    wrote_shared: bool  # Whether an array that they share was written.
    has_state: bool  # Whether anything in the model but BatchNorm's statistics has changed.
    norms: Sequence[float] | None = None  # Of each layer's result, if the rest is elementwise.
    largest: int | None = None  # The most elements in any operation's result, if that is seen.
    reads_values: bool = True  # Python may have learnt more of a tensor than its shape.
    route: int | None = None  # A hash of the operations, if backward is only their derivative.
    draws_freely: bool = False  # A run has drawn numbers that do not follow the coin.


class Manner(NamedTuple):
    """How a rehearsal runs."""

    training: bool
    with_gradients: bool
    in_own_precision: bool  # Else autocast is off.
    is_inside_a_pass: bool = False  # Between its forward and its backward.
    # BatchNorm and random draws work as in a pass. Only an engine that shows factors is asked to.
    is_live: bool = False


class Rehearsal(Protocol):
    """Runs of the user's own model, on the first device's thread, that can be taken back.

    Unless it is live, random draws are held still and BatchNorm is set aside. A whole sample must
    run first.
    """

    @property
    def is_rough(self) -> bool:
        """Whether it computes in sixteen bits."""

    @property
    def drew(self) -> bool:
        """Whether any run has drawn more than dropout masks."""

    @property
    def collectives(self) -> Sequence[str]:
        """The layers at which the last forward pass would have waited for the other replicas."""

    def include(self, part: object) -> None:
        """Treat this as a part of the model too."""

    def running(
        self,
        sample: Batch,
        rows: range,
        coin: float,
        meddle: Callable[[], None] | None = None,
    ) -> AbstractContextManager["PassContext"]:
        """A draw that is not for a row has the quantile ``coin``.

        ``meddle`` is called wherever another replica's thread could come between.
        """

    def unwatched(self) -> AbstractContextManager[object]:
        """Inside ``running``: for the audit's own operations, which write and draw nothing."""

    def gradient_sketch(self, scalar: Tensor) -> dict[str, Array]:
        """Return a few fixed projections of each weight's gradient."""

    def trace(self) -> Trace: ...

    def restore(self) -> None: ...
