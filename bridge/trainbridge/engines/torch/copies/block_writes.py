"""Learning from a look what a model's calls write, and taking that back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from trainbridge.audit.object_graph import ObjectGraph
from trainbridge.audit.watch import PythonState
from trainbridge.audit.writes import is_a_log
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.copies.tensors import copy_all
from trainbridge.engines.torch.modes.memory import memory_of
from trainbridge.engines.torch.modes.saved_writes import SavedWrites
from trainbridge.engines.torch.ops.operations import is_tensor


class BlockWrites:
    def __init__(self, weights: Sequence[Tensor], parameters: int) -> None:
        """The model's own weights begin with so many parameters."""
        self._weights, self._count = set(map(id, weights)), parameters
        self.parameters: frozenset[int] = frozenset()
        self.to_other_tensors = False  # Of its own. Through .data that leaves no trace.
        self.to_shared = False  # What it names outside itself, or NumPy's arrays.
        self._shared_tensors: dict[int, Tensor] = {}

    @contextmanager
    def undoing(self, graph: ObjectGraph, handles: Sequence[Tensor]) -> Iterator[SavedWrites]:
        """The model may give new memory to the ``handles`` of its weights."""
        python, places = PythonState(graph, (), puts_all_back=False), list(map(memory_of, handles))
        own = [x for x in graph.tensors if id(x) not in self._weights]
        around = list(filter(is_tensor, python.around.tensors))
        saved = SavedWrites([*handles, *own, *around])
        try:
            yield saved
            pairs = enumerate(zip(handles[: self._count], places, strict=False))
            self._note([i for i, (x, at) in pairs if memory_of(x) != at or saved.was_written(x)])
            if any(map(saved.was_written, own)):
                self.to_other_tensors = True
            if shared := {id(x): x for x in around if saved.was_written(x)}:
                self._shared_tensors = self._shared_tensors | shared
            if (
                shared
                or python.wrote_an_array()
                or not all(map(is_a_log, python.changed_outside()))
            ):
                self.to_shared = True
        finally:
            saved.restore()
            python.restore_shared()

    @contextmanager
    def noting(self, weights: Sequence[Tensor | None]) -> Iterator[None]:
        """Around a real call, whose state may have switched on a write that no look has seen."""
        given = [(i, x) for i, x in enumerate(weights[: self._count]) if x is not None]
        marks = [_mark_of(x) for _, x in given]
        yield
        self._note([i for (i, x), mark in zip(given, marks, strict=True) if _mark_of(x) != mark])

    def save_shared(self, graph: ObjectGraph) -> Callable[[], None]:
        python = PythonState(graph, (), puts_all_back=False)
        saved = [(x.data, x.data.clone()) for x in self._shared_tensors.values()]

        def restore() -> None:
            python.restore_shared()
            copy_all(saved)

        return restore

    def _note(self, parameters: Sequence[int]) -> None:
        if parameters:
            self.parameters = self.parameters.union(parameters)


def _mark_of(x: Tensor) -> tuple[int, int]:
    return compat.version(x), x.data_ptr()
