"""Python's side of ``Block.fromPython``: a native model inside a graph that Java records."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainbridge import engines
from trainbridge.engines.contract.operations import Tensor
from trainbridge.errors import DataError, TrainBridgeError
from trainbridge.fitting.definition import kinds_of_layer
from trainbridge.values.trees import Tree, leaves


class PythonBlock:
    def __init__(self, factory: str, arguments: Mapping[str, Any]) -> None:
        self._factory = factory
        model = _find(factory)(**arguments)
        self.engine = engines.for_model(model)
        self.layers = kinds_of_layer(model)
        self.function = self.engine.native_function(model)
        self._argument_names = self.function.argument_names()

    def describe_outputs(
        self, engine: str | None, inputs: Sequence[dict[str, Any]], training: bool
    ) -> list[Any]:
        """From each input's name, type and shape, return each output's."""
        if engine and engines.by_name(engine) is not self.engine:
            raise TrainBridgeError(
                f"{self._factory} made a model that is not of the {engine} engine. Name the other "
                "engine in Model.newInstance."
            )
        zeros = [np.zeros(array["shape"], array["dtype"]) for array in inputs]
        arranged = self._arrange([array["name"] for array in inputs], zeros)
        try:
            outputs = self.function.probe(arranged, training)
        except Exception as error:
            shown = ", ".join(f"{array.dtype} {array.shape}" for array in zeros)
            raise DataError(f"The model of {self._factory} cannot take {shown}: {error}") from error
        named = outputs.items() if isinstance(outputs, Mapping) else [(None, outputs)]
        return [
            (name, array.dtype.name, array.shape) for name, part in named for array in leaves(part)
        ]

    def __call__(self, *operands: Tensor, names: list[str], training: bool) -> list[Tensor]:
        """Take the inputs, which have these names, and then the weights."""
        inputs = self._arrange(names, operands[: len(names)])
        return leaves(self.function(operands[len(names) :], inputs, training))

    def _arrange(self, names: Sequence[str], inputs: Sequence[Any]) -> Tree:
        known = [name in self._argument_names for name in names]
        if all(known):
            return dict(zip(names, inputs, strict=True))
        if any(known):
            raise DataError(
                f"The inputs are named {list(names)}, but the model of {self._factory} takes "
                f"{self._argument_names}. Give every input one of those names, or none."
            )
        return tuple(inputs)


def _find(factory: str) -> Any:
    module, _, function = factory.partition(":")
    if "" not in sys.path:
        sys.path.append("")  # The working folder, which a console script leaves out.
    try:
        return getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError) as error:
        raise TrainBridgeError(
            f'"{factory}" cannot be loaded: {error}. Write "module:function", with the module '
            "installed, in the working folder or on PYTHONPATH."
        ) from error
