"""Taking apart whatever a model returns, and putting it together again in its own classes."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from trainbridge.values.trees import Tree

Path = tuple[Any, ...]


def parts_of(output: Tree, is_tensor: Callable[[Any], bool]) -> dict[Path, Any]:
    """Return the tensors, and the plain values beside them, by the keys that lead to each."""
    return dict(_walk(output, is_tensor, (), ()))


def with_parts(output: Tree, parts: Mapping[Path, Any], path: Path = ()) -> Tree:
    """Return ``output`` with these parts in place of its own. It is not changed itself."""
    if path in parts:
        return parts[path]
    if not any(other[: len(path)] == path for other in parts):
        return output
    children = _children(output) or {}
    new = {key: with_parts(child, parts, (*path, key)) for key, child in children.items()}
    if isinstance(output, (tuple, list)):
        kind: Any = type(output)
        return kind(*new.values()) if hasattr(output, "_fields") else kind(new.values())
    rebuilt = copy.copy(output)
    for key, child in new.items():
        if isinstance(output, Mapping):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)  # A dataclass may be frozen.
    return rebuilt


def map_tensors(
    function: Callable[[Any], Any], output: Tree, is_tensor: Callable[[Any], bool]
) -> Tree:
    if is_tensor(output):
        return function(output)
    parts = parts_of(output, is_tensor).items()
    return with_parts(output, {path: function(x) for path, x in parts if is_tensor(x)})


def named_part(output: Tree, name: str) -> Any:
    """Return ``output["loss"]`` or ``output.loss``, say, or None."""
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _walk(
    value: Any, is_tensor: Callable[[Any], bool], path: Path, above: tuple[int, ...]
) -> Iterator[tuple[Path, Any]]:
    children = None if is_tensor(value) or id(value) in above else _children(value)
    if children is None:
        yield path, value
        return
    for key, child in children.items():
        yield from _walk(child, is_tensor, (*path, key), (*above, id(value)))


def _children(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Sequence):
        return dict(enumerate(value)) if isinstance(value, (tuple, list)) else None
    if callable(value):  # A layer, a function or a class is no result.
        return None
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return getattr(value, "__dict__", None) or None
