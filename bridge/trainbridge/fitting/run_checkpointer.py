"""Keeping a run in its folder, so that it can be left at any step."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from trainbridge.errors import WorkerError
from trainbridge.fitting.interrupts import Interrupts
from trainbridge.fitting.plan import Plan
from trainbridge.fitting.programs import LastFit, Programs
from trainbridge.fitting.resume import Resume
from trainbridge.fitting.run_memory import RankState, RunMemory
from trainbridge.step.core import Core
from trainbridge.storage import checkpoints
from trainbridge.storage.folder import RunFolder, Scope
from trainbridge.storage.packing import pack


class RunCheckpointer:
    """Every rank makes the same calls, since a checkpoint has something of each."""

    def __init__(
        self, core: Core, programs: Programs, plan: Plan, memory: RunMemory, interrupts: Interrupts
    ) -> None:
        self._core, self._world, self._store = core, core.world, core.group.store
        self._programs, self._plan, self._interrupts = programs, plan, interrupts
        self.memory = memory
        self._resume: Resume | None = None
        self._has_begun = False
        self._safe: tuple[int, RankState] | None = None

    @contextmanager
    def holding(self, path: Path) -> Iterator[None]:
        """Take the folder, load its last checkpoint, and hold signals back."""
        folder = self._folder = RunFolder(path, self._world)
        last = self._programs.last_fit
        if last and last[:2] != (path.resolve(), self._core.counters.steps):
            last = None
        try:
            with self._world.announcing():
                if folder.latest:
                    self._resume = Resume(self._core, self._plan, self.memory, folder, last)
                    self._resume.load(checkpoints.read_for(self._core, folder.latest))
            self._world.exchange("a resume")
            self._interrupts.hold()
            has_failed = True
            try:
                with self._world.announcing():
                    yield
                has_failed = False
            except Exception:
                with suppress(WorkerError):  # A rank is lost. The last checkpoint stands.
                    self._save_if_signalled()
                raise
            finally:
                if self._has_begun:
                    self._note_leaving(path, has_failed)
        finally:
            folder.close()
            self._interrupts.release()

    def begin(self, has_work: bool) -> None:
        """Call it once the listeners have begun."""
        self.memory.begin()
        if self._resume is not None:
            self._resume.finish(has_work)
        self._resume, self._has_begun = None, True

    def check_states(self) -> None:
        """Refuse what cannot be saved now, and not after an epoch's work."""
        pack(self.memory.listeners.now(), "listeners")
        pack(self._store.plain_state().extra, "extra_state")

    @contextmanager
    def returnable(self) -> Iterator[None]:
        """If a signal cuts this block short, the run is saved as it was before it."""
        self._safe = self._attempts(), self.memory.of_rank()
        yield
        self._safe = None

    def save(self, *, best: bool = False, as_best: Scope = nullcontext) -> None:
        """Then let a signal that any rank has had take its course.

        Inside ``as_best`` the model has the weights that were validated.
        """
        core, state = self._core, self.memory.state
        own = self._safe[1] if self._safe else self.memory.of_rank()
        with core.turn():
            core.ranks.merge_statistics()
            states = self.memory.sections(own)
            options: dict[str, Any] = {"states": states, "trained_only": self._plan.trained_only}
            save = partial(checkpoints.save, core, position=state.position(), **options)
            self._folder.add(state.attempts, save, best=best, as_best=as_best)
        if number := max(self._world.exchange("a save", self._interrupts.pending)):
            self._interrupts.pending = number
            self._interrupts.release()
            self._interrupts.hold()  # The user's own handler has chosen to go on.

    def _note_leaving(self, path: Path, has_failed: bool) -> None:
        settings: dict[str, float] = {}
        with suppress(Exception):  # The fit's own error matters more, and a card may be lost.
            settings = self._store.plain_state().settings
        left = path.resolve(), self._core.counters.steps, has_failed, settings
        self._programs.last_fit = LastFit(*left, self._plan.train, self._plan.validation)

    def _save_if_signalled(self) -> None:
        """The signal may itself be what ended a step, by killing a loader's workers."""
        attempts = self._attempts()
        safe = attempts if self._safe and self._safe[0] == attempts else None
        ranks = self._world.exchange("a failed fit", [self._interrupts.pending, safe])
        signals, safes = zip(*ranks, strict=True)
        if any(signals) and safe is not None and set(safes) == {safe}:
            self.save()

    def _attempts(self) -> int:
        counters = self._core.counters
        return counters.steps + counters.skipped_steps + (self._core.unsettled is not None)
