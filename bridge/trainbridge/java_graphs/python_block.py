"""Python's side of ``fromPython``: a native model inside a graph that Java records."""

import importlib
import random
import sys
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from trainbridge import engines
from trainbridge.audit.watch import generator_states, restore_generators
from trainbridge.devices.names import Device
from trainbridge.engines.contract.native import Run
from trainbridge.engines.contract.operations import Tensor
from trainbridge.errors import DataError, TrainBridgeError
from trainbridge.fitting.definition import kinds_of_layer
from trainbridge.java_graphs.block_outputs import Output, Returned, javas_type
from trainbridge.java_graphs.reruns import Computation, Reruns, Rows
from trainbridge.values.trees import Array, Tree


class Call(NamedTuple):
    """The attributes of a call in a graph. Its operands are inputs, weights, and maybe a ticket."""

    names: list[str]
    training: bool
    run: str = "only"  # Or "first" or "again", which have a ticket, or "look" or "audit".
    given: list[int] | None = None  # The weights that Java has, unless it has all.
    firsts: list[int] | None = None  # If an array is given twice, each input's first place.
    generate: dict[str, Any] | None = None
    sharded: bool = False  # A trainer has shards of the block on its device.

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> "Call":
        return cls(**{key: attributes[key] for key in cls._fields if key in attributes})

    def kind(self, outputs: int) -> Hashable:
        return *self.names, self.training, outputs


class PythonBlock:
    """The same seed makes the same model again, as far as ``digest`` can tell."""

    def __init__(self, source: str, arguments: Mapping[str, Any], seed: int, engine: str) -> None:
        """``engine`` is the one whose model the program is likely to make."""
        self.source, self._seed = source, seed
        make = self._factory(arguments)
        with seeded(seed, engine):
            model = make()
        self.engine = engines.for_model(model)
        with seeded(seed + 1):
            self.function = self.engine.native_function(model)
        self.layers = kinds_of_layer(model)
        self.weights = [(name, role) for name, role, _ in self.function.weights()]
        has_statistics = any(role == "statistic" for _, role in self.weights)
        self.may_normalise = has_statistics or "BatchNorm" in self.layers
        self.digest = sum(map(self._checksum, self.function.unsaved()))
        self.row_axes: dict[tuple[Hashable, int], int] = {}  # As audits have found them.
        self.state: object = None  # What its runs have left besides the weights.
        self.version = 0  # Of that state.
        self._reruns = Reruns(self.engine, f"the model of {source}")

    def marks(self) -> list[int]:
        """Return for each weight a checksum if it may stay here, and else 0."""
        return [0] * len(self.weights)

    def first_values(self, indices: Sequence[int]) -> list[Array]:
        """Return none while any of these weights still lacks a shape."""
        weights, to_numpy = self.function.weights(), self.engine.operations.to_numpy
        tensors = [weights[index].tensor for index in indices]
        if any(x is None for x in tensors):
            return []
        return [np.asarray(to_numpy(x), javas_type(x)) for x in tensors]

    def guess_outputs(self, inputs: Sequence[Array]) -> list[Output]:
        """Run on made-up values, for a program that asks for shapes and has no batch yet."""
        device, found = self.engine.bare_device(Device("cpu", 0)), []

        def look() -> list[Tensor]:
            call = Call([""] * len(inputs), training=False, run="look", given=[])
            tensors = [device.put(array, lasts=True) for array in inputs]
            with seeded(self._seed + 2):
                self.function.settle(self._arrange(call, tensors)[0])
            self.function.take_up(self.state, tensors[0], for_looks=True)
            found.append(self(call, None, *tensors))
            return found[0].tensors

        try:
            device.compute(look, is_small=False)
        except Exception as error:
            raise self._cannot_take(inputs, error) from error
        return found[0].outputs()

    def __call__(self, call: Call, rows: Rows, *operands: Tensor) -> Returned:
        count, like, ops = len(call.names), operands[0], self.engine.operations
        inputs, run = self._arrange(call, operands[:count])
        indices = range(len(self.weights)) if call.given is None else call.given
        given = dict(zip(indices, operands[count:], strict=False))
        weights = [given.get(i) for i in range(len(self.weights))]
        if call.run == "look":
            draws = self.engine.draws(like)
            returned = Returned.of(ops, *self.function.look(weights, inputs, call.training, run))
            self._reruns.has_drawn |= draws.have_moved()
            return returned
        if call.run == "audit":
            return Returned.of(ops, self.function.rehearse(weights, inputs, call.training, run))

        def compute(weights: Sequence[Tensor | None]) -> Returned:
            return Returned.of(ops, self.function(weights, inputs, call.training, run))

        # A CUDA graph has its scalars as tensors, and replays no Python.
        if call.run == "only" or ops.is_tensor(ticket := operands[-1]):
            return compute(weights)
        rerun = self._reruns.first if call.run == "first" else self._reruns.again
        return rerun(ticket, rows, like, Computation(self.function, weights, compute))

    def _factory(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        module, _, name = self.source.partition(":")
        if "" not in sys.path:
            sys.path.append("")  # The working folder, which a console script leaves out.
        try:
            factory: Any = reduce(getattr, name.split("."), importlib.import_module(module))
        except (ImportError, AttributeError, ValueError) as error:
            raise TrainBridgeError(
                f'"{self.source}" cannot be loaded: {error}. Write "module:function", with the '
                "module installed, in the working folder or on PYTHONPATH."
            ) from error
        return partial(factory, **arguments)

    def _arrange(self, call: Call, inputs: Sequence[Tensor]) -> tuple[Tree, Run | None]:
        """Return the inputs as the model takes them, and what calls it, if not the usual."""
        known = [name in self._argument_names for name in call.names]
        if all(known):
            return dict(zip(call.names, inputs, strict=True)), None
        if any(known):
            raise DataError(
                f"The inputs are named {call.names}, but the model of {self.source} takes "
                f"{self._argument_names}. Give every input one of those names, or none."
            )
        return tuple(inputs), None

    @cached_property
    def _argument_names(self) -> list[str]:
        return self.function.argument_names()

    def _checksum(self, x: Tensor | Array) -> int:
        with suppress(TypeError, RuntimeError):  # NumPy cannot hold every kind of tensor.
            array = x if isinstance(x, np.ndarray) else self.engine.operations.to_numpy(x)
            return 0 if array.dtype.hasobject else zlib.crc32(array.tobytes())
        return 0

    def _cannot_take(self, inputs: Sequence[Array], error: Exception) -> DataError:
        shown = ", ".join(f"{array.dtype} {array.shape}" for array in inputs)
        return DataError(f"The model of {self.source} cannot take {shown}: {error}")


@contextmanager
def seeded(seed: int, *likely: str) -> Iterator[None]:
    """Seed the host's generators for a while: Python's, NumPy's and each loaded engine's."""
    with ExitStack() as stack:
        for name in engines.NAMES:
            if name in likely or engines.is_loaded(name):
                stack.enter_context(engines.by_name(name).seeded(seed))
        stack.callback(restore_generators, (), generator_states(()))
        random.seed(seed)
        np.random.seed(seed % 2**32)
        yield
