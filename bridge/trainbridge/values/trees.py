"""Arrays nested in tuples, lists and dicts, as models take and return them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tree = Any
Array = NDArray[Any]


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply ``function`` to the matching leaves of trees that have one structure."""
    # By far the commonest two, and asking about Mapping is slow.
    if type(tree) is np.ndarray:
        return function(tree, *others)
    if type(tree) is tuple and not others:
        return tuple([map_leaves(function, item) for item in tree])
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, (tuple, list)):
        items = [map_leaves(function, *group) for group in zip(tree, *others, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    return None if tree is None else function(tree, *others)


def leaves(tree: Tree) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def call_with(function: Callable[..., Any], inputs: Tree) -> Any:
    """Pass a tuple as positional arguments, a dict as keywords, and an array as it is."""
    if isinstance(inputs, dict):
        return function(**inputs)
    return function(*inputs) if isinstance(inputs, tuple) else function(inputs)
