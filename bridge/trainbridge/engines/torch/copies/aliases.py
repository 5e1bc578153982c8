"""Where a model holds a weight besides its layer's table, as a scripted LSTM does in a list."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.jit import ScriptModule

from trainbridge.audit.object_graph import Variable, contents, inside
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.copies import scripts

Place = tuple[Callable[[Any], None], Any]  # What assigns to it, and what it holds.


class Aliases(NamedTuple):
    places: list[Place]
    positions: Mapping[int, int]  # From a weight's id to its index.

    @classmethod
    def of(cls, model: nn.Module, positions: Mapping[int, int]) -> "Aliases":
        found = [
            (assign, value)
            for assign, value in _places_in(model, positions)
            if any(id(x) in positions for x in scripts.tensors_in(value))
        ]
        return cls(found, positions)

    def bind(self, weights: Sequence[Tensor]) -> None:
        def present(x: Tensor) -> Tensor:
            return weights[self.positions[id(x)]] if id(x) in self.positions else x

        for assign, value in self.places:
            assign(compat.tree_map_only(Tensor, present, value))

    def unbind(self) -> None:
        for assign, value in self.places:
            assign(value)


def _places_in(model: nn.Module, weights: Container[int]) -> Iterator[Place]:
    graph = inside(model)
    tables = {id(table) for layer in model.modules() for table in _tables_of(layer)}
    closures = (code.__closure__ or () for code in graph.code if isinstance(code, FunctionType))
    for holder in (*graph.holders, *(Variable(cell, "") for each in closures for cell in each)):
        if isinstance(holder, ScriptModule):
            own = {name for table in _tables_of(holder) for name, _ in table.items()}
            for name, value in scripts.attributes_of(holder).items():
                if name not in own:
                    yield partial(compat.compiled(holder).setattr, name), value
        elif isinstance(holder, Variable):
            yield from ((holder.assign, x) for x in holder if _is_held_whole(x, weights))
        elif id(holder) not in tables and isinstance(place := contents(holder), (dict, list)):
            for key, value in place.items() if isinstance(place, dict) else enumerate(place):
                if _is_held_whole(value, weights):
                    yield partial(place.__setitem__, key), value


def _tables_of(layer: nn.Module) -> tuple[Any, Any]:
    return compat.own_parameters(layer), compat.own_buffers(layer)


def _is_held_whole(value: Any, weights: Container[int]) -> bool:
    """A list or a dict is a holder of its own."""
    return id(value) in weights or isinstance(value, tuple)
