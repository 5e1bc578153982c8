"""Values that a forward pass leaves behind, and whether a loss may read one shard's of them."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from trainbridge.engines.reach import Variable, inside, read_by
from trainbridge.engines.watch import Trace
from trainbridge.values.notices import Notices
from trainbridge.values.outputs import Path, parts_of


class Place(NamedTuple):
    """Where a value was left. It is the same from one trial to the next."""

    holder: int  # The id of the model, if it is anywhere in that, or else of what holds it.
    name: str | None  # Of the attribute or the variable. A collection's items have none.
    path: Path


def left_in(trace: Trace, model: object, is_tensor: Callable[[Any], bool]) -> dict[Place, Any]:
    """Return the tensors that a run has left anywhere, and the numbers left in the model."""
    own = inside(model).holders if trace.changes else []
    ids, left = set(map(id, own)), {}
    for holder, _, new in trace.changes:
        at, is_own = _id_of(holder), id(holder) in ids
        for path, x in parts_of(new, is_tensor).items():
            if is_tensor(x) or (is_own and isinstance(x, (int, float))):
                name = _name_of(holder, path[0], own if is_own else [])
                left[Place(id(model) if is_own else at, name, (at, *path))] = x
    return left


def any_read(places: Iterable[Place], model: object, callables: Iterable[object]) -> bool:
    """Tell whether the code of these functions leads to one of the places, and names it."""
    own = inside(model)
    found = read_by(callables, own)
    reached = set(map(_id_of, found.holders))
    if any(id(holder) in found.seen for holder in own.holders):
        reached.add(id(model))
    return any(p.holder in reached and (p.name is None or p.name in found.names) for p in places)


def note_leftover(notices: Notices) -> None:
    notices.inexact(
        "a loss or metric uses a value that forward left behind, on the model or through a hook, "
        "and so sees one device's rows of it",
        "Return that value from forward, with the rows on its first axis.",
    )


def _id_of(holder: Any) -> int:
    return id(holder.place if isinstance(holder, Variable) else holder)


def _name_of(holder: Any, key: Any, owners: Iterable[Any]) -> str | None:
    if isinstance(holder, Variable):
        return holder.name
    if not isinstance(holder, (dict, list, set)) and hasattr(holder, "__dict__"):
        return str(key)
    attributes = (item for owner in owners for item in getattr(owner, "__dict__", {}).items())
    return next((name for name, value in attributes if value is holder), None)
