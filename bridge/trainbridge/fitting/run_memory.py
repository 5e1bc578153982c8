"""All that a run's checkpoints hold beside the trainer's own state."""

from collections.abc import Sequence
from typing import Any

from trainbridge.engines.contract.checkpoint import Restore
from trainbridge.fitting.definition import Definition, Description
from trainbridge.fitting.feed import Feed
from trainbridge.fitting.listener_states import ListenerStates
from trainbridge.fitting.plan import Plan
from trainbridge.fitting.programs import Programs
from trainbridge.fitting.replay import ValidationWitness
from trainbridge.fitting.run_identity import RunIdentity
from trainbridge.fitting.run_state import RunState
from trainbridge.step.core import Core
from trainbridge.storage.packing import gathered

RankState = dict[str, Any]  # What each rank has for itself: its data and its random streams.
_OF_WEIGHING = "way", "is_mixed", "is_empty"


class RunMemory:
    """Saving reads it, and resuming fills it."""

    def __init__(
        self,
        core: Core,
        programs: Programs,
        plan: Plan,
        state: RunState,
        feed: Feed,
        listeners: Sequence[Any],
    ) -> None:
        self._world, self._store, self._programs = core.world, core.group.store, programs
        self.state, self.feed, self._weighing = state, feed, core.weighing
        self.listeners = ListenerStates(listeners)
        self.identity = RunIdentity(plan, programs.definition, state.best)
        self.validation = ValidationWitness(plan.validation, programs.read)
        self.first_settings = self._store.plain_state().settings
        self.flipped: dict[str, Any] = {}  # The switches that the run itself has flipped.
        self.recipe = programs.recipe | {".accumulate": plan.accumulate}
        self.request = self.recipe | {".epochs": plan.epochs, ".max_steps": plan.max_steps}
        self.recipes: list[Description] = []  # All that the run has trained by.
        self._first_switches: dict[str, Any] = {}
        self._definition: Definition | None = None

    def begin(self) -> None:
        """The listeners have begun, so they can no longer undo what the run had flipped."""
        self._store.load(Restore(switches=self.flipped))
        self._first_switches = self._store.plain_state().switches

    def note_results(self) -> None:
        """Call it before ``on_epoch``, which may set the data up anew or anneal the loss."""
        self.listeners.note_before_results()
        self._definition = None

    def of_rank(self) -> RankState:
        place, streams = vars(self.feed.place()), self._store.random_states()
        own = {"place": place, "streams": streams, "validated": self.validation.last}
        return own | self.identity.of_rank()

    def sections(self, own: RankState) -> dict[str, Any]:
        """Every rank must call it."""
        plain = self._store.plain_state()
        self.flipped = {
            name: value
            for name, value in plain.switches.items()
            if name in self.flipped or value != self._first_switches.get(name, value)
        }
        self._definition = self._definition or self._programs.steady_definition()
        if self.recipe not in self.recipes:
            self.recipes.append(self.recipe)
        return {
            "ranks": gathered(self._world, own, "The training data's state"),
            "history": self.state.history_lines(),
            "listeners": self.listeners.now(),
            "listeners_before_results": self.listeners.before_results,
            "switches": self.flipped,
            "settings": self.first_settings,
            "last_settings": plain.settings,
            "definition": self._definition,
            "recipes": self.recipes,
            "request": self.request,
            "weighing": {name: getattr(self._weighing, name) for name in _OF_WEIGHING},
        }
