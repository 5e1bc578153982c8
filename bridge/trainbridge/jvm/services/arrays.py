"""Arrays on devices, and the graphs that run on them without a trainer."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from trainbridge.jvm.services.registry import Registry, Reply, Service
from trainbridge.jvm.threads import Threads
from trainbridge.values.trees import Array


class Arrays(Service):
    def __init__(self, registry: Registry) -> None:
        super().__init__(registry)
        self._threads: defaultdict[str, Threads] = defaultdict(Threads)

    def compute(
        self,
        place: str,
        number: int,
        graph: str | None,
        scalars: list[float],
        sources: list[int],
        staying: list[int],
        wanted: list[int],
        forgotten: list[int],
        arrays: list[Array],
    ) -> Reply:
        """Reply that the graph is unknown if its text has to be sent."""
        if forgotten:
            self._held.residents.forget(forgotten)
        executor = self._held.executor(place)
        known = executor.graph(number, graph)
        if known is None:
            return {"unknown": True}
        run = partial(executor.run, known, scalars, sources, arrays, staying, wanted)
        # Any other needs state that a thread keeps: helpers, or a Python block's copy.
        runs_here = known.is_small and not executor.engine.keeps_threads
        return {"arrays": run() if runs_here else self._threads[place].run(run), "quick": runs_here}

    def read(self, place: str, handles: list[int], layouts: list[Any]) -> Reply:
        to_numpy = self._held.executor(place).engine.operations.to_numpy
        arrays = (to_numpy(self._held.residents[handle]) for handle in handles)
        pairs = zip(arrays, layouts, strict=True)
        return {"arrays": [np.asarray(x, dtype).reshape(shape) for x, (dtype, shape) in pairs]}

    def forget(self, handles: list[int]) -> None:
        self._held.residents.forget(handles)
