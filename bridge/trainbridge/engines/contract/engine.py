"""The module ``engine`` of an engine's package."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from trainbridge.devices.gpus import Build
from trainbridge.devices.names import Device, VisibleGpus
from trainbridge.engines.contract.native import (
    BareDevice,
    Draws,
    Forward,
    FunctionalModel,
    NativeFunction,
    ShardedModel,
)
from trainbridge.engines.contract.operations import Operations, Tensor
from trainbridge.engines.contract.scores import Scorer
from trainbridge.engines.contract.step import Group, Setup
from trainbridge.values.trees import Array, Tree


class Tracer(Protocol):
    """A profiler that sees every thread."""

    def start(self) -> None: ...

    def span(self, name: str) -> AbstractContextManager[object]: ...

    def stop(self) -> dict[str, Any]:
        """Return the trace, in Chrome's format."""


class Engine(Protocol):
    @property
    def operations(self) -> Operations: ...

    @property
    def keeps_threads(self) -> bool:
        """Whether a thread that ends loses memory, so that later trainers must reuse it."""

    def build(self) -> Build: ...

    def visible_gpus(self) -> VisibleGpus: ...

    def entropy(self) -> int | None:
        """Return a seed that follows the engine's own, if that can be read, and draw nothing."""

    def is_sharded(self, model: Any) -> bool:
        """Tell whether the user has spread its weights over the ranks."""

    def group(self, setup: Setup) -> Group: ...

    def read_loss(self, loss: object) -> Scorer | None:
        """Return a stock loss's scorer, or what a subclass of one says that it divides by."""

    def functional_model(
        self, forward: Forward, weights: Sequence[Array], statistics: Sequence[bool]
    ) -> FunctionalModel:
        """Make a native model that calls ``forward``, and takes its inputs' types as they are.

        The flags mark the weights that are batch statistics, which ``forward`` itself updates.
        """

    def sharded_model(
        self,
        forward: Forward,
        weights: Sequence[Array],
        statistics: Sequence[bool],
        block: Any,
        places: Sequence[int],
    ) -> ShardedModel:
        """Make one to be sharded. Its weights are those at these places in a native function."""

    def native_function(self, model: Any) -> NativeFunction: ...

    def load_script(self, file: str) -> Any:
        """Return the model in a TorchScript file."""

    def draws(self, like: Tensor) -> Draws:
        """Mark where the streams stand, for the device of ``like``."""

    def seeded(self, seed: int, like: Tensor | None = None) -> AbstractContextManager[None]:
        """Seed the default generator of the host, or of the device of ``like``, for a while."""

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

    def tracer(self, devices: Sequence[Device]) -> Tracer: ...
    def bare_device(self, device: Device) -> BareDevice: ...
