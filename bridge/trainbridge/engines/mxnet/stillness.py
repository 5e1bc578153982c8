"""What an audit changes in MXNet's operators, so that the same rows give the same results."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from mxnet.ndarray import register
from mxnet.operator import get_all_registered_operators

from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.mxnet.runtime import Node, handle_of
from trainbridge.engines.mxnet.term_tape import following
from trainbridge.values.batch import Batch
from trainbridge.values.trees import Array, leaves


def _handles(pattern: str) -> set[int | None]:
    return {handle_of(name) for name in get_all_registered_operators() if re.search(pattern, name)}


_DRAWING = _handles("random_(?!pdf)|sample_|shuffle|_npi_(uniform|normal|choice|multinomial)")
_DROPPING, _NORMALISING = _handles("^(Dropout|RNN)$"), _handles("^(_contrib_(Sync)?)?BatchNorm")


@dataclass
class Stillness:
    """MXNet's draws cannot be made by row. So a shard gets its part of the whole sample's."""

    sets_norms_aside: bool  # Also those that meet no peers.
    repeats_draws: bool
    has_drawn: bool = False  # More than dropout masks.
    _sample: Batch | None = None
    _rows: range = range(0)
    _draws: list[Array] = field(default_factory=list)
    _drawn: int = 0

    def begin(self, sample: Batch, rows: range) -> None:
        self._draws = self._draws if sample is self._sample else []
        self._sample, self._rows, self._drawn = sample, rows, 0

    def options_for(self, handle: int | None) -> dict[str, str]:
        if handle in _NORMALISING and self.sets_norms_aside:
            return {"use_global_stats": "True"}
        return {"p": "0"} if handle in _DROPPING else {}

    def edit(self, nodes: Sequence[Node]) -> set[int]:
        """Give a graph's operators those options, and return those that draw."""
        handles = {i: handle_of(node["op"]) for i, node in enumerate(nodes) if node["op"] != "null"}
        for i, handle in handles.items():
            nodes[i].setdefault("attrs", {}).update(self.options_for(handle))
            for graph in nodes[i].get("subgraphs", ()):
                self.edit(graph["nodes"])
        return {i for i, handle in handles.items() if handle in _DRAWING}

    def repeat(self, draw: Tensor) -> None:
        """Overwrite it with the sample's earlier one."""
        if self._drawn == len(self._draws):
            with following(None):
                self._draws.append(draw.asnumpy())
        earlier, self._drawn = self._draws[self._drawn], self._drawn + 1
        for axis, (whole, own) in enumerate(zip(earlier.shape, draw.shape, strict=False)):
            if whole > own:
                start = own // len(self._rows) * self._rows.start
                earlier = earlier.take(range(start, start + own), axis, mode="clip")
        if earlier.shape == draw.shape:
            draw._sync_copyfrom(earlier)


class _ThisThread(threading.local):
    stillness: Stillness | None = None


this_thread = _ThisThread()


@contextmanager
def held(stillness: Stillness | None) -> Iterator[None]:
    outer, this_thread.stillness = this_thread.stillness, stillness
    try:
        yield
    finally:
        this_thread.stillness = outer


def _invoke_still(handle: int, arrays: Any, keys: Any, values: Any, *rest: Any) -> Any:
    if (stillness := this_thread.stillness) is None:
        return _invoke(handle, arrays, keys, values, *rest)
    options = dict(zip(keys, values, strict=True)) | stillness.options_for(handle)
    result = _invoke(handle, arrays, [*options], [*options.values()], *rest)
    stillness.has_drawn |= handle in _DRAWING
    if handle in _DRAWING and stillness.repeats_draws:
        for draw in leaves(result):
            stillness.repeat(draw)
    return result


_invoke, register._imperative_invoke = register._imperative_invoke, _invoke_still
