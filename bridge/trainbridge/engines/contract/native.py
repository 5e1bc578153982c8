"""Models that Java's graphs are made of, and native models that they call."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from trainbridge.engines.contract.operations import Tensor
from trainbridge.values.trees import Array, Tree

# From the parameters and the inputs to the outputs.
Forward = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[Tensor, ...]]
# From a native model and its inputs to its outputs.
Run = Callable[[Any, Tree], Tree]
# A script also returns each input that it has edited, as this and its index.
EDITED = "edited_input:"
# An output that shares an input's elements is under this key, with "INDEX:whole:" or "INDEX:part:".
SHARED = "shared_input:"


class FunctionalModel(Protocol):
    """A native model whose state has the names that ``weight_name`` gives."""

    def set_trainable(self, flags: Sequence[bool]) -> None: ...


class ShardedModel(FunctionalModel, Protocol):
    @property
    def function(self) -> Any:
        """Once a group has the model, this calls the block on its shards."""


def weight_name(index: int, is_statistic: bool) -> str:
    # The ending by which both engines' groups know a model with batch statistics.
    return f"p{index}_running_mean" if is_statistic else f"p{index}"


class BareDevice(Protocol):
    """One device, for graphs that need no trainer. Any number of threads may use it at once."""

    def put(self, array: Array, lasts: bool) -> Tensor:
        """Unless it ``lasts``, the tensor may share the array's memory."""

    def copy_of(self, x: Tensor) -> Tensor:
        """Copy a tensor of any device to this one, without its history."""

    def compute(self, function: Callable[[], list[Tensor]], is_small: bool) -> list[Tensor]:
        """Call ``function``, which computes on this device, and raise what its kernels do.

        A small one gains nothing from several cores. It is slow for a thread to run both kinds.
        """


class Draws(Protocol):
    """A place in the random streams that a model on this thread draws from."""

    def have_moved(self) -> bool: ...

    def rewind(self) -> None: ...


class NativeWeight(NamedTuple):
    name: str
    role: Literal["trainable", "frozen", "statistic"]
    tensor: Tensor | None  # None until the model has seen an input, if it defers its shape.


class NativeFunction(Protocol):
    """A native model as a function of its weights, so that a graph can call it on any device.

    Where a call is given None for a weight, it takes the model's own.
    """

    @property
    def written(self) -> frozenset[int]:
        """The weights that it has been seen to write, besides the statistics."""

    @property
    def writes_shared(self) -> bool:
        """Whether it has been seen to change a state that the threads share."""

    def argument_names(self) -> list[str]: ...

    def weights(self) -> list[NativeWeight]: ...

    def unsaved(self) -> list[Tensor | Array]:
        """Return the tensors and arrays that the model holds besides."""

    def settle(self, inputs: Tree) -> None:
        """Give values to the weights whose shapes are deferred. The inputs are on the host."""

    def model_beside(self, x: Tensor) -> object:
        """Return the model that calls on this thread run, on the device of ``x``."""

    def state_beside(self, x: Tensor) -> object:
        """Return what calls have left in that model besides its weights, for ``take_up``.

        It is None at first, and the same object for as long as nothing changes.
        """

    def take_up(self, state: object, x: Tensor, for_looks: bool = False) -> None:
        """Have this thread's next calls, or its next looks, go on from a state."""

    def save_shared(self, x: Tensor) -> Callable[[], None]:
        """Return what puts back the state that the threads share."""

    def __call__(
        self, weights: Sequence[Tensor | None], inputs: Tree, training: bool, run: Run | None = None
    ) -> Tree: ...

    def rehearse(
        self, weights: Sequence[Tensor | None], inputs: Tree, training: bool, run: Run | None = None
    ) -> Tree:
        """Call it in an audit."""

    def look(
        self, weights: Sequence[Tensor | None], inputs: Tree, training: bool, run: Run | None = None
    ) -> tuple[Tree, bool]:
        """Call it for its outputs' shapes, and tell whether the inputs' shapes decide those."""
