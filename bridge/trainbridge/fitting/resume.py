"""Taking a run up from its folder's last checkpoint, if it is the same run."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from trainbridge.engines.contract.checkpoint import RandomStates, Restore
from trainbridge.errors import CheckpointError
from trainbridge.fitting.definition import change_in
from trainbridge.fitting.feed import DataPosition
from trainbridge.fitting.plan import Plan
from trainbridge.fitting.programs import LastFit
from trainbridge.fitting.replay import Match, start_workers
from trainbridge.fitting.run_identity import Changes
from trainbridge.fitting.run_memory import RankState, RunMemory
from trainbridge.fitting.run_state import place_in_format_1
from trainbridge.step.core import Core
from trainbridge.storage import checkpoints
from trainbridge.storage.file import Contents
from trainbridge.storage.folder import RunFolder
from trainbridge.storage.snapshot import state_in

_HOLDS_ITS_WEIGHTS = " The trainer now holds that run's weights."


class Resume:
    """``load`` comes before the listeners begin, and ``finish`` after. Every rank calls both."""

    def __init__(
        self, core: Core, plan: Plan, memory: RunMemory, folder: RunFolder, last: LastFit | None
    ) -> None:
        """``last`` is how this very trainer left the folder, if it has not trained since."""
        self._core, self._world, self._store = core, core.world, core.group.store
        self._plan, self._memory, self._folder, self._last_fit = plan, memory, folder, last
        self._state = memory.state

    def load(self, contents: Contents) -> None:
        core, memory, last = self._core, self._memory, self._last_fit
        position = checkpoints.position_in(contents)
        self._is_in_step = core.counters.steps == (contents.record or {})["steps"]
        with core.turn():
            plain = self._store.plain_state()
            changes = memory.identity.compare(contents, plain, self._world.rank, self._world.size)
            undone, left = None, {}
            if last and last.has_failed:
                undone, left = checkpoints.rollback_by(core, contents), last.settings
            else:
                checkpoints.require_no_rollback(core, contents)
            self._compare_settings(changes, contents, left)
            changes = self._agreed(changes)
            self._require_leave(changes)
            self._load_trainer(contents)
            self._place = self._load_own_rank(state_in(contents, "ranks"), position)
        if undone:
            self._warn(f"{undone}. Its fit has failed, so it goes back to the checkpoint.")
        # No comparison sees everything. A restart asks for the same again, and an edited program,
        # in which more may have changed, for something else.
        is_edited = state_in(contents, "request") != memory.request or changes.has_other_batches
        changes.is_unproven = is_edited and not self._is_live
        self._state.restore(position, state_in(contents, "history"))
        self._make_room_for(self._agreed(changes))
        if changes.refused and changes.has_other_scores:  # It was stopped by unlike scores.
            self._state.progress.stopped = False
        if changes.has_other_loss or (changes.has_other_batches and position["batch"]):
            self._state.totals = {}
        if not changes.has_other_loss:
            vars(core.weighing).update(state_in(contents, "weighing") or {})
        if changes.has_other_batches:  # The epoch begins again.
            self._state.progress.batch = 0
            self._place = replace(self._place.without_marks(), taken=0)
        memory.recipes = state_in(contents, "recipes") or []
        memory.listeners.before_results = state_in(contents, "listeners_before_results") or {}
        self._listener_states = state_in(contents, "listeners") or {}

    def finish(self, has_work: bool) -> None:
        listeners = self._memory.listeners
        for name in listeners.missing_from(self._listener_states):
            self._warn(f"holds no state for the listener {name}, which starts afresh.")
        listeners.load(self._listener_states)
        changes = self._agreed(self._replay(has_work))
        self._require_leave(changes, _HOLDS_ITS_WEIGHTS)
        self._make_room_for(changes)
        if not has_work:
            self._tell_of_the_end()

    @property
    def _is_live(self) -> bool:
        """Whether this trainer left off at the checkpoint, on this very data."""
        last = self._last_fit
        return bool(last and self._is_in_step and last.train is self._plan.train)

    def _tell_of_the_end(self) -> None:
        """Its results must not pass for those of settings that it never had."""
        progress, memory = self._state.progress, self._memory
        ended = (
            f"is of a run that has ended, after {progress.epoch} epochs and {progress.steps} steps"
        )
        remedy = "It was stopped. Name" if progress.stopped else "Ask for more, or name"
        changes = [change_in(recipe, memory.recipe) for recipe in memory.recipes]
        # A seed may hold its rank's number.
        change = self._world.from_first("a run's settings", lambda: all(changes) and changes[-1:])
        if change and self._plan.strict_resume:
            raise CheckpointError(
                f"{self._folder.latest} {ended}. It {change[0]}, and nothing would be trained with "
                f"the new setting. {remedy} a new folder.{_HOLDS_ITS_WEIGHTS}"
            )
        self._warn(f"{ended}, so it was loaded and nothing was trained. {remedy} a new folder.")

    def _compare_settings(
        self, changes: Changes, contents: Contents, left: dict[str, float]
    ) -> None:
        """The optimizer's and the scheduler's own settings are loaded with their state.

        ``left`` has those that a failed fit had come to.
        """
        first, last = (state_in(contents, name) or {} for name in ("settings", "last_settings"))
        if not last and self._core.counters.steps:
            return
        if unlike := [
            f"{name} is {first[name]:g} and not {value:g}"
            for name, value in self._memory.first_settings.items()
            if name in first and value not in (first[name], last.get(name), left.get(name))
        ]:
            changes.add(
                f"its own settings come back with it, so {', '.join(unlike[:4])} (a listener's "
                "on_training_begin can change them)",
                of_scores=False,
            )

    def _load_trainer(self, contents: Contents) -> None:
        store, memory, switches = self._store, self._memory, self._store.plain_state().switches
        memory.flipped = state_in(contents, "switches") or {}
        # Which of a loss's weights are loaded depends on them.
        store.load(Restore(switches=memory.flipped))
        try:
            checkpoints.load(self._core, contents)
        except CheckpointError:
            store.load(Restore(switches=switches))
            raise
        memory.first_settings = state_in(contents, "settings") or memory.first_settings

    def _load_own_rank(
        self, ranks: list[RankState] | None, position: dict[str, Any]
    ) -> DataPosition:
        if ranks and len(ranks) == self._world.size:
            own = ranks[self._world.rank]
            random = RandomStates(own["streams"], self._core.counters.steps)
            self._core.on_model(partial(self._store.load, Restore(random=random)))
            self._memory.validation.last = own.get("validated")
            return DataPosition(**own["place"])
        # The data is now shared out in another way, so only the count of batches carries over.
        place = DataPosition(**ranks[0]["place"]) if ranks else place_in_format_1(position)
        place = place.without_marks()
        return replace(place, epoch_random=None, random=None) if self._world.rank else place

    def _replay(self, has_work: bool) -> Changes:
        """Lazy data can be compared only by reading it, as the listeners had set it up."""
        changes, plan, memory, place = Changes(), self._plan, self._memory, self._place
        last, states = self._last_fit if self._is_in_step else None, self._listener_states
        cause = "this is other data, or its order or noise cannot be restored"
        if names := memory.listeners.cannot_go_back():
            cause += f" (a listener that changes the data, as {names} may, needs a state_dict)"
        if plan.validation is not None and not (last and last.validation is plan.validation):
            own = partial(self._world.own_rows, least_rows=1)
            with memory.listeners.as_before_results(states):
                repeats = memory.validation.repeats(own)
            if repeats is False:
                changes.add(f"its validation had another batch: {cause}", of_scores=True)
            elif self._state.progress.history:
                changes.is_unproven = not (repeats or memory.identity.knows_validation)
                if memory.validation.last is None:
                    start_workers(plan.validation)
        is_live = self._is_live
        as_it_was = memory.listeners.as_before_results(states)
        match = memory.feed.resume(place, as_it_was, is_live=is_live, has_work=has_work)
        if match is Match.OTHER:
            change = f"its last epoch had another batch: {cause}"
            changes.add(change, of_scores=memory.identity.judges_training)
        # A sample is too little to go by, where the training data has chosen a best.
        has_chosen = memory.identity.judges_training and bool(self._state.progress.history)
        is_shown = match is Match.ALL or (match is Match.SAMPLE and not has_chosen)
        changes.is_unproven |= not (is_shown or is_live or memory.identity.knows_training)
        return changes

    def _agreed(self, own: Changes) -> Changes:
        ranks = self._world.exchange("a run's changes", asdict(own))
        refused = dict.fromkeys(change for each in ranks for change in each.pop("refused"))
        return Changes([*refused], **{flag: any(each[flag] for each in ranks) for flag in ranks[0]})

    def _require_leave(self, changes: Changes, note: str = "") -> None:
        if changes.refused and self._plan.strict_resume:
            raise CheckpointError(
                f"{self._folder.latest} cannot be taken up as the same run: "
                f"{'; '.join(changes.refused)}. For a new run, name a new folder. To go on from "
                f"it all the same, pass strict_resume=False.{note}"
            )

    def _make_room_for(self, changes: Changes) -> None:
        if changes.refused or changes.has_other_scores:
            kept = self._folder.keep_earlier(with_a_new_best=changes.has_other_scores)
            if changes.has_other_scores:
                self._state.start_a_new_best()
            how = "; ".join(changes.refused) or "its data has grown"
            self._warn(f"goes on as another run: {how}. Its models will be kept in {kept}.")
        elif changes.is_unproven:
            self._folder.keep_earlier(with_a_new_best=False)

    def _warn(self, about_the_checkpoint: str) -> None:
        self._core.notices.warn(f"{self._folder.latest} {about_the_checkpoint}")
