"""Java's trainers and predictors."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from trainbridge.java_graphs.export import Sample, export
from trainbridge.java_graphs.nodes import Graph
from trainbridge.jvm.services.registry import Reply, Service
from trainbridge.jvm.session import Session
from trainbridge.ranks.world import World
from trainbridge.storage.atomic import replacing
from trainbridge.values.trees import Array


class Trainers(Service):
    def open(
        self, handle: int, new_handle: int, settings: dict[str, Any], arrays: list[Array]
    ) -> None:
        session = self._made(settings, arrays, self._held.worlds[handle])
        self._held.add(self._held.sessions, new_handle, session)

    def reopen(
        self, handle: int, settings: dict[str, Any], earlier: list[int], arrays: list[Array]
    ) -> None:
        old = self._held.sessions[handle]
        moments = old.moments()  # First, since the other ranks hold shards of them until then.
        session = self._made(settings, arrays, old.core.world)
        session.take_over(old, moments, earlier)
        self._held.sessions[handle] = session

    def run(
        self,
        handle: int,
        number: int,
        slot: int,
        graph: str | None,
        forgotten: list[int],
        trainable: list[bool] | None,
        goal: str | None,
        scalars: list[float],
        place: str | None,
        sources: list[int],
        arrays: list[Array],
    ) -> Reply:
        """Without a place every input is among the arrays. Else ``Residents`` reads the sources."""
        session = self._held.sessions[handle]
        session.runs.forget(forgotten)
        if graph is not None:
            self._held.off_java(partial(session.runs.define, slot, graph))
        if trainable is not None:
            session.set_trainable(trainable)
        residents, new = self._held.residents, dict[int, Any]()
        if place is not None:
            given, new = residents.gather(self._held.executor(place).device, sources, arrays)
            arrays = session.runs.readable(slot, given)
        totals, results = session.runs.run(number, slot, goal, scalars, arrays)
        if new:
            residents.add(new)
        return {"totals": session.listed(totals), "arrays": results}

    def fetch(self, handle: int, number: int, positions: list[int]) -> Reply:
        return {"arrays": self._held.sessions[handle].runs.fetch(number, positions)}

    def leave(
        self, handle: int, number: int, positions: list[int], place: str, staying: list[int]
    ) -> None:
        runs, device = self._held.sessions[handle].runs, self._held.executor(place).device
        tensors = runs.put_together(number, positions, device)
        self._held.residents.add(dict(zip(staying, tensors, strict=True)))

    def step(
        self, handle: int, terms: dict[str, Any], timed: bool, if_any: bool, patient: bool
    ) -> Reply:
        return self._held.sessions[handle].step(terms, timed, if_any, allows_zeros=patient)

    def require_learning(self, handle: int) -> None:
        self._held.sessions[handle].core.check.require_learning()

    def has_pending(self, handle: int) -> Reply:
        return {"pending": self._held.sessions[handle].core.pending.rows > 0}

    def pending(self, handle: int) -> Reply:
        session = self._held.sessions[handle]
        return {"totals": session.listed(session.core.pending_totals())}

    def take_gradients(self, handle: int) -> Reply:
        return self._held.sessions[handle].take_gradients()

    def moments(self, handle: int) -> Reply:
        found = self._held.sessions[handle].moments()
        return {
            "entries": [[index, count, len(own)] for index, (count, own) in found.items()],
            "arrays": [array for _, own in found.values() for array in own],
        }

    def add_moments(self, handle: int, entries: list[list[int]], arrays: list[Array]) -> None:
        source = iter(arrays)
        more = {i: (count, [next(source).copy() for _ in range(n)]) for i, count, n in entries}
        self._held.sessions[handle].add_moments(more)

    def validate_nothing(self, handle: int) -> Reply:
        session = self._held.sessions[handle]
        return {"totals": session.listed(session.validate_nothing())}

    def gather(self, handle: int, arrays: list[Array]) -> Reply:
        ranks = self._held.sessions[handle].core.world.gather_arrays("a loss", arrays)
        return {"counts": list(map(len, ranks)), "arrays": [x for rank in ranks for x in rank]}

    def announce(self, handle: int, message: str) -> None:
        self._held.sessions[handle].announce(message)

    def weights(self, handle: int) -> Reply:
        return {"arrays": self._held.sessions[handle].weights()}

    def assign(self, handle: int, arrays: list[Array]) -> None:
        self._held.sessions[handle].assign(arrays)

    def save(self, handle: int, path: str, position: dict[str, Any]) -> None:
        self._held.sessions[handle].save_with(Path(path), position)

    def save_in_folder(
        self, handle: int, folder: int, batches: int, best: bool, position: dict[str, Any]
    ) -> None:
        self._held.sessions[handle].save_in(self._held.folders[folder], batches, best, position)

    def restore(self, handle: int, path: str, weights_only: bool) -> Reply:
        return self._held.sessions[handle].restore_from(Path(path), weights_only)

    def require_no_rollback(self, handle: int, path: str) -> None:
        self._held.sessions[handle].require_no_rollback(Path(path))

    def export(
        self,
        handle: int,
        path: str,
        names: list[str],
        samples: list[dict[str, Any]],
        free: list[int],
        arrays: list[Array],
    ) -> None:
        session, remaining = self._held.sessions[handle], iter(arrays)
        read = [
            Sample(
                Graph.parse(s["graph"]), s["scalars"], [*islice(remaining, s["arrays"])], s["sizes"]
            )
            for s in samples
        ]
        if session.core.world.rank == 0:
            write = partial(export, read, session.weights(), self._held.blocks, names, free)
            # On a new thread, since a Python block keeps a copy per thread, which this would spoil.
            with replacing(Path(path)) as draft, ThreadPoolExecutor(1) as thread:
                thread.submit(write, draft).result()

    def close(self, handle: int, weights: bool) -> Reply:
        return {"arrays": self._held.sessions.pop(handle).finish(weights)}

    def _made(self, settings: dict[str, Any], weights: list[Array], world: World) -> Session:
        return self._held.off_java(partial(Session, settings, weights, world, self._held.blocks))
