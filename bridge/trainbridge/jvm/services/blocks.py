"""The models behind ``Block.fromPython``."""

from typing import Any

from trainbridge.java_graphs.python_block import PythonBlock
from trainbridge.jvm.services.registry import Registry, Reply, Service
from trainbridge.jvm.threads import Threads


class Blocks(Service):
    def __init__(self, registry: Registry) -> None:
        super().__init__(registry)
        self._probing = Threads()

    def block(self, new_handle: int, factory: str, arguments: dict[str, Any]) -> Reply:
        block = self._held.off_java(lambda: PythonBlock(factory, arguments))
        weights = self._held.off_java(block.function.weights)
        self._held.add(self._held.blocks, new_handle, block)
        return {
            "layers": " ".join(block.layers),
            "weights": [(weight.name, weight.role) for weight in weights],
        }

    def block_outputs(
        self, handle: int, engine: str | None, inputs: list[dict[str, Any]], training: bool
    ) -> Reply:
        describe = self._held.blocks[handle].describe_outputs
        # Without an engine it may draw deferred weights, from the random state of its factory.
        run = self._probing.run if engine else self._held.off_java
        return {"outputs": run(lambda: describe(engine, inputs, training))}

    def block_weights(self, handle: int) -> Reply:
        """Reply with no arrays while any weight still lacks a shape."""
        weights = self._held.off_java(self._held.blocks[handle].function.weights)
        values = [weight.values for weight in weights]
        return {"arrays": [] if any(array is None for array in values) else values}
