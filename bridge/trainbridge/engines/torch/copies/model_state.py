"""All that a run of a model may change: telling what it has, and putting it back."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from trainbridge.audit.watch import PythonState, left_in
from trainbridge.engines.common.statistics import Merge
from trainbridge.engines.contract.audit import Trace, Written
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.copies import scripts
from trainbridge.engines.torch.copies.statistics import saved_buffers
from trainbridge.engines.torch.habits import Habits
from trainbridge.engines.torch.modes.memory import has_plain_memory, memory_of
from trainbridge.engines.torch.modes.stillness import Stillness
from trainbridge.engines.torch.ops.operations import is_tensor, to_numpy
from trainbridge.values.outputs import parts_of

_JOINS: dict[Any, Any] = {Merge.MEAN: "mean", Merge.LEAST: "min", Merge.GREATEST: "max"}


class ModelState:
    def __init__(self, model: nn.Module, parts: Sequence[Any], callables: Sequence[object]) -> None:
        self._model, graph = model, scripts.object_graph_of(model, *parts)
        self.python, self._scripts = PythonState(graph, callables), scripts.ScriptWatch(graph)
        self._script_values = self._scripts.read()
        self._own = [x for x in graph.tensors if _can_be_written(x)]
        self._shared = [
            x for x in self.python.around.tensors if is_tensor(x) and _can_be_written(x)
        ]
        self._data = [(x, x.data, memory_of(x)) for x in (*self._own, *self._shared)]
        self._gradients = [(x, x.grad) for x, _, _ in self._data if x.is_leaf and x.requires_grad]
        self.stillness = Stillness(x for x, _, _ in self._data)
        self._saved = self._saved_tensors()
        self._classes = [(module, type(module)) for module in model.modules()]
        self._rules = {id(slot.get()): slot.rule for slot in saved_buffers(model)}
        layers = (m for m in model.modules() if isinstance(m, compat.BatchNorm))
        self._of_batch_norm = {id(x) for layer in layers for x in layer.buffers()}

    def keeping_versions(self) -> ExitStack:
        """A graph that has saved a tensor must not take it for changed, once it is restored."""
        stack = ExitStack()
        for x in (x for x, _, _ in self._data if not x.is_inference()):
            stack.enter_context(compat.keeping_version(x))
        return stack

    def set_gradients_aside(self) -> None:
        for x, _ in self._gradients:
            x.grad = None

    def trace(self, read: Callable[[Any], Any], habits: Habits) -> Trace:
        changes, outside = self.python.changes(), self.python.changed_outside()
        edits = self._scripts.edits()
        moved = {id(x) for x, _, memory in self._data if memory_of(x) != memory}
        if self.stillness.wrote:
            moved |= {id(x) for x, _, _ in self._data if self.stillness.was_written(x)}
        saved = self._saved_tensors() if changes or edits else self._saved
        written = {  # Copied first, since memory that NumPy has seen cannot be resized.
            name: Written(to_numpy(x.detach().to_dense().clone()), self._join_of(name))
            for name, x in saved.items()
            if id(x) in moved or x is not self._saved.get(name)
        }
        changed = [x for x in self._own if id(x) in moved and id(x) not in self._of_batch_norm]
        unmerged = (x for x in changed if self._rules.get(id(x)) is None)
        left = left_in(changes, is_tensor, read)
        left |= {((id(x),), "a tensor that it holds"): read(x) for x in unmerged}
        for script, name, value in edits:
            parts = parts_of(value, is_tensor).items()
            left |= {((id(script), name, *path), name): read(x) for path, x in parts}
        habits.writes |= any(self._rules.get(id(self._saved.get(n))) is None for n in written)
        habits.holders |= {id(h): h for h in (*(change[0] for change in changes), *outside)}
        habits.tensors |= {id(x): x for x in changed}
        wrote_shared = self.python.wrote_an_array() or any(id(x) in moved for x in self._shared)
        reported = left_in(self.python.reports(), is_tensor, read)
        has_state = bool(changes or edits or changed)
        return Trace(written, left, outside, reported, wrote_shared, has_state)

    def restore(self) -> None:
        with torch.no_grad():
            self.stillness.restore()
        moved = [
            (x, data) for x, data, at in self._data if (memory_of(x), x.shape) != (at, data.shape)
        ]
        for x, data in moved:
            x.data = data
        if moved:  # What has been resized in place stays at its new address.
            self._data = [(x, data, memory_of(x)) for x, data, _ in self._data]
            self.stillness.hold(x for x, _, _ in self._data)
        for x, gradient in self._gradients:
            if x.grad is not gradient:
                x.grad = gradient
        self.python.restore()
        for module, kind in self._classes:
            if type(module) is not kind:  # A lazy layer changes it in its first call.
                module.__class__ = kind
        if self._scripts.edits():
            for script, name, value in self._script_values:
                compat.compiled(script).setattr(name, value)

    def _join_of(self, name: str) -> Any:
        return _JOINS.get(self._rules.get(id(self._saved.get(name))), "same")

    def _saved_tensors(self) -> dict[str, Tensor]:
        kept = {id(slot.get()) for slot in saved_buffers(self._model)}
        buffers = (pair for pair in self._model.named_buffers() if id(pair[1]) in kept)
        return dict((*self._model.named_parameters(), *buffers))


def _can_be_written(x: Tensor) -> bool:
    """One that is empty may be resized in place."""
    return bool(memory_of(x)) or (has_plain_memory(x) and not x.numel())
