"""MXNet's two kinds of array. Its classic operators, which we use, refuse those of ``mx.np``.

So arrays are converted at the edge, which copies nothing and keeps their place in the graph.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import mxnet as mx

from trainbridge.engines.contract.operations import Tensor

# What Gluon keeps on a block that it has traced.
CACHES = "_cached_graph", "_cached_op", "_cached_op_args", "_in_format", "_out_format"


def uses_numpy(block: Any) -> bool:
    """Ask on the caller's thread: the mode is thread-local, and a block may set it for itself."""
    parameters = block.collect_params().values()
    if arrays := [parameter._data[0] for parameter in parameters if parameter._data]:
        return isinstance(arrays[0], mx.np.ndarray)
    decorated = (
        type(each).__init__.__code__.co_filename == mx.util.__file__ for each in blocks_of(block)
    )
    unknown = (-1 in (parameter.shape or ()) for parameter in parameters)
    return bool(parameters) and (mx.npx.is_np_array() or any(decorated) or any(unknown))


def blocks_of(block: Any) -> Iterator[Any]:
    yield block
    for child in block._children.values():
        yield from blocks_of(child)


def ids_of_arrays(parameters: Iterable[Any]) -> set[int]:
    """Of their values and their gradients, on every context."""
    return {id(x) for p in parameters for x in (*(p._data or ()), *(p._grad or ()))}


def for_us(x: Any) -> Tensor:
    if not isinstance(x, mx.np.ndarray):
        return x
    return (x if x.ndim else x.reshape(1)).as_nd_ndarray()


def for_user(x: Tensor) -> Any:
    return x.as_np_ndarray() if mx.npx.is_np_array() else x
