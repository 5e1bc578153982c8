"""Reading a checkpoint for sharded weights, so that no rank holds all of it."""

from pathlib import Path

import numpy as np

from trainbridge.ranks.world import World
from trainbridge.storage import file
from trainbridge.storage.weights import Specs
from trainbridge.values.trees import Array

_OF_OPTIMIZER = f"{file.OURS}optimizer/"


def scattered(
    path: Path, contents: file.Contents | None, world: World, specs: Specs
) -> file.Contents:
    """Send rank 0's contents out an array at a time.

    Another rank's arrays have the whole shape, and only its own part filled in. The system gives
    no memory to the zeros around it until they are written.
    """
    stored = contents.arrays if contents else {}
    own_forms = [(name, x.shape, x.dtype.str) for name, x in stored.items()]
    record, forms = world.exchange("a load", contents and (contents.record, own_forms))[0]
    arrays: dict[str, Array] = {}
    for name, shape, dtype in forms:
        whole = stored[name] if contents else np.empty(shape, dtype)
        world.broadcast(whole)
        spec = specs.get(name.split("/", 3)[-1] if name.startswith(_OF_OPTIMIZER) else name)
        arrays[name] = whole
        if contents is None and spec and spec.own and spec.shape == whole.shape:
            arrays[name] = np.zeros(shape, dtype)
            arrays[name][spec.own] = whole[spec.own]
    return file.Contents(arrays, record, str(path))
