"""The state of TorchScript modules, which lives in C++ where no walk or copy of ours finds it."""

from collections.abc import Callable, Container
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from trainbridge.audit.object_graph import ATOMS, ObjectGraph, inside
from trainbridge.engines.torch.compat import compiled, script_attributes, tree_leaves, tree_map_only

Edit = tuple[ScriptModule, str, Any]  # A module, an attribute's name, and its value.


def object_graph_of(model: nn.Module, *parts: object) -> ObjectGraph:
    """Find what a copy of a model copies."""
    graph = inside(model, *parts)
    for tensor in tensors_in([value for _, _, value in _attributes_in(graph)]):
        if id(tensor) not in graph.seen:
            graph.seen[id(tensor)] = tensor
            graph.tensors.append(tensor)
    return graph


def attributes_of(script: ScriptModule) -> dict[str, Any]:
    """Return its own weights, buffers and plain values, ``training`` among them."""
    listed = script_attributes(script)
    return {name: x for name, x in listed if all(map(_is_plain, tree_leaves(x)))}


def tensors_in(value: Any) -> list[Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, Tensor)]


def complete_copies(graph: ObjectGraph, memo: dict[int, Any]) -> None:
    """TorchScript copies itself in C++, which takes no notice of the memo."""
    for script in _scripts_in(graph):
        if id(script) in memo:
            memo |= zip(map(id, script.modules()), memo[id(script)].modules(), strict=True)
    for edit in _attributes_in(graph):
        apply_to_copy(edit, memo, lambda x: memo[id(x)])


def apply_to_copy(edit: Edit, memo: dict[int, Any], copy_of: Callable[[Tensor], Tensor]) -> None:
    script, name, value = edit
    if id(script) in memo:
        compiled(memo[id(script)]).setattr(name, tree_map_only(Tensor, copy_of, value))


class ScriptWatch:
    def __init__(self, graph: ObjectGraph, besides: Container[int | str] = ()) -> None:
        """It leaves out the attributes that have these names, or hold a tensor with such an id."""
        self._places = [
            (script, name)
            for script, name, value in _attributes_in(graph)
            if name not in besides and not any(id(x) in besides for x in tensors_in(value))
        ]
        self.accept()

    def accept(self) -> None:
        self._marks = [_mark(value) for _, _, value in self.read()]

    def edits(self) -> list[Edit]:
        pairs = zip(self.read(), self._marks, strict=True)
        return [edit for edit, mark in pairs if _mark(edit[2]) != mark]

    def read(self) -> list[Edit]:
        return [(script, name, compiled(script).getattr(name)) for script, name in self._places]


def _scripts_in(graph: ObjectGraph) -> list[ScriptModule]:
    return [holder for holder in graph.holders if isinstance(holder, ScriptModule)]


def _attributes_in(graph: ObjectGraph) -> list[Edit]:
    scripts = _scripts_in(graph)
    return [(each, name, x) for each in scripts for name, x in attributes_of(each).items()]


def _is_plain(value: Any) -> bool:
    if isinstance(value, (Tensor, *ATOMS)):
        return True
    # An instance of a scripted class comes as a copy. A child module has no attributes here.
    fields = getattr(value, "__dict__", {}).values()
    return bool(fields) and all(isinstance(x, ATOMS) for x in tree_leaves(list(fields)))


def _mark(value: Any) -> object:
    """Each read makes new lists and numbers. A tensor keeps its id, since the graph holds it."""
    if isinstance(value, (Tensor, *ATOMS)):
        return id(value) if isinstance(value, Tensor) else value
    if isinstance(value, dict):
        return list(value), _mark(list(value.values()))
    if isinstance(value, list) and value and isinstance(value[0], (str, int, float)):
        return value  # Such as a vocabulary, too long to walk.
    return list(map(_mark, value)) if isinstance(value, (list, tuple)) else vars(value)
