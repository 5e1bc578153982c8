"""The Python models that are blocks in Java."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import numpy as np

from trainbridge.java_graphs.pretrained.block import PretrainedBlock
from trainbridge.java_graphs.python_block import PythonBlock
from trainbridge.java_graphs.script_block import ScriptBlock
from trainbridge.jvm.services.registry import Reply, Service
from trainbridge.values.trees import Array

_KINDS = {"FACTORY": PythonBlock, "SCRIPT": ScriptBlock, "PRETRAINED": PretrainedBlock}


class Blocks(Service):
    def block(
        self,
        new_handle: int,
        kind: str,
        source: str,
        arguments: dict[str, Any],
        seed: int,
        likely: str,
    ) -> Reply:
        block = self._held.off_java(lambda: _KINDS[kind](source, arguments, seed, likely))
        marks = self._held.off_java(block.marks)
        self._held.add(self._held.blocks, new_handle, block)
        return {
            "engine": block.engine.build().name,
            "layers": " ".join(block.layers),
            "digest": block.digest,
            "weights": [(*weight, mark) for weight, mark in zip(block.weights, marks, strict=True)],
        }

    def block_guess(self, handle: int, inputs: list[tuple[str, list[int]]], fill: int) -> Reply:
        arrays = [np.full(shape, fill, dtype) for dtype, shape in inputs]
        return {
            "outputs": self._held.off_java(lambda: self._held.blocks[handle].guess_outputs(arrays))
        }

    def block_weights(self, handle: int, indices: list[int]) -> Reply:
        return {
            "arrays": self._held.off_java(lambda: self._held.blocks[handle].first_values(indices))
        }

    def pretrained_task(self, handle: int) -> Reply:
        return {"task": self._pretrained(handle).task}

    def pretrained_foresee(self, handle: int, names: list[str], shapes: list[list[int]]) -> Reply:
        return {"outputs": self._pretrained(handle).foresee(names, shapes)}

    def pretrained_encode(self, handle: int, text: str) -> Reply:
        return {"ids": self._held.off_java(lambda: self._pretrained(handle).encode(text))}

    def pretrained_decode(self, handle: int, prompt: list[int], ids: list[int]) -> Reply:
        return {"text": self._held.off_java(lambda: self._pretrained(handle).decode(prompt, ids))}

    def pretrained_save(
        self, handle: int, folder: str, indices: list[int], arrays: list[Array]
    ) -> None:
        given = dict(zip(indices, arrays, strict=True))
        # A thread keeps the weights of its last call, and the memory of these is Java's.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._pretrained(handle).save, Path(folder), given).result()

    def _pretrained(self, handle: int) -> PretrainedBlock:
        return cast(PretrainedBlock, self._held.blocks[handle])
