"""Keeping the replicas, and their captured graphs, true to the user's model.

The first replica is that model. Where following it is in doubt, the others copy it again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainbridge.engines.contract import Setup
from trainbridge.engines.reach import Variable, inside, outside
from trainbridge.engines.splitting import note_unalike_writes
from trainbridge.engines.torch.followers import Follower
from trainbridge.engines.torch.lanes import Lane
from trainbridge.engines.torch.roster import Roster
from trainbridge.engines.torch.scripts import ScriptWatch, reach_of, tensors_in
from trainbridge.engines.torch.statistics import Statistics, saved_buffers
from trainbridge.engines.torch.tensors import TensorWatch
from trainbridge.engines.watch import Watch

_MOST_COMPARISONS = 8  # Of written buffers on a GPU, where each is a wait.


class Following:
    def __init__(
        self, setup: Setup, lanes: Sequence[Lane], roster: Roster, shares_weights: bool
    ) -> None:
        self._setup = setup
        self._model: nn.Module = setup.model
        self._roster = roster
        self.followers = [Follower(lane, lanes[0].device, shares_weights) for lane in lanes[1:]]
        self._captures = setup.graphs and any(lane.runs_behind for lane in lanes)
        # An edit through .data leaves no trace. On the CPU it is cheap to assume one every time.
        # Alike GPUs compare norms instead, in the step's one read-back.
        self.copies_always = (
            not all(lane.runs_behind for lane in lanes)
            or len({lane.model for lane in lanes[:2]}) > 1
        )
        self.shares_weights = shares_weights
        self._comparisons = 0
        self.edition = 0  # Grows with each change that is more than a tensor's values or a mode.
        self.last_change = ""
        self.copy_model(roster)

    def is_current(self, for_step: bool) -> bool:
        if for_step:  # Only the weights matter to an update.
            own_weights = self.followers and not self.shares_weights
            return not own_weights or (not self.copies_always and self._tensors.unchanged())
        if (self.copies_always and self._unshared) or self._scripts.edits():
            return False
        return self._holders.unchanged() and self._tensors.unchanged() and self._outside_unchanged()

    def copy_model(self, roster: Roster) -> None:
        self._roster = roster
        self._reach = reach_of(self._model)
        for follower in self.followers:
            follower.copy(self._model, self._reach, roster)
        models = [self._model, *(follower.module for follower in self.followers)]
        self.statistics = Statistics(models, self._setup.sync_batch_norm)
        self._watch()
        self._changed("its layers")

    def catch_up(self, everything: bool) -> None:
        """``everything`` copies all the values, and not only those seen to have changed."""
        if not self._outside_unchanged():
            names = [_name_of(holder, new) for holder, _, new in self._outside.changes()]
            if names or not self._outside_tensors_are_inputs():
                self._changed(names[0] if names else "a tensor that its code refers to")
            self._watch_outside()
        changed = self._tensors.changed()
        if self._tensors.moved() or any(x.device != self._home() for x in changed):
            self._changed("a tensor's memory")
        rebound = self._follow_scripts()
        if not self._holders.unchanged() and not self._follow_holders():
            return
        if rebound:
            self._reach_again()
        for follower in self.followers:
            if everything:
                follower.copy_values([*self._reach.tensors, *self._roster.parameters])
            else:
                follower.copy_values([*changed, *(self._unshared if self.copies_always else ())])
        self._tensors.accept()

    def needs_merging(self, training: bool) -> bool:
        if not self.followers:
            return False
        moved = self.statistics.has_ranges or (training and self.statistics.has_any)
        return moved or not self._tensors.unchanged()

    def merge(self, rows: Sequence[int]) -> bool:
        """Merge the statistics, take all else that forward wrote from the first, and say if any."""
        self.statistics.merge(rows)
        statistics = self.statistics.tensors()
        if self._tensors.moved():
            self._changed("a tensor's memory")
        merged = set(map(id, statistics))
        written = [x for x in self._tensors.changed() if id(x) not in merged]
        if written and (self.copies_always or self._comparisons < _MOST_COMPARISONS):
            self._comparisons += 1
            self._compare(written, self.followers[: len(rows) - 1])
        for follower in self.followers:
            follower.copy_values([*statistics, *written])
        self._tensors.accept()
        return bool(written)

    def accept_update(self) -> None:
        """The user's optimizer has written the weights, and its share has passed them on."""
        self._tensors.accept()

    def marked(self, replica: int) -> list[Tensor]:
        """Return the tensors whose norm shows whether a replica has missed an edit."""
        return [] if self.copies_always else self._marked[replica]

    def _compare(self, written: Sequence[Tensor], followers: Sequence[Follower]) -> None:
        names = {id(x): name for name, x in self._model.state_dict(keep_vars=True).items()}
        state = [x for x in written if id(x) in names]
        for follower in followers:
            if (tensor := follower.differs_in(state)) is not None:
                note_unalike_writes(self._setup.notices, names[id(tensor)])
                return

    def _follow_scripts(self) -> bool:
        """Patch the copies' TorchScript, and tell whether that gave them new tensors."""
        edits = self._scripts.edits()
        for script, name, value in edits:
            if name != "training":
                self._changed(_name_of(script, {name: value}))
            for follower in self.followers:
                follower.patch_script((script, name, value))
        if edits:
            self._scripts.accept()
        return any(tensors_in(value) for _, _, value in edits)

    def _follow_holders(self) -> bool:
        """Patch the copies if that is enough, and else make new ones and return False."""
        changes = list(self._holders.changes())
        for holder, _, new in changes:
            if not (isinstance(holder, nn.Module) and new.keys() == {"training"}):
                self._changed(_name_of(holder, new))
        if not all(f.can_patch(*change) for f in self.followers for change in changes):
            self.copy_model(self._roster)
            return False
        for follower in self.followers:
            for change in changes:
                follower.patch(*change)
        if all(new.keys() == {"training"} for _, _, new in changes):
            self._holders.accept()
        else:
            self._reach_again()
        return True

    def _reach_again(self) -> None:
        self._reach = reach_of(self._model)
        for follower in self.followers:
            follower.keep_only([*self._reach.tensors, *self._roster.parameters])
        self._watch()

    def _watch(self) -> None:
        tensors = list(
            {id(x): x for x in (*self._reach.tensors, *self._roster.parameters)}.values()
        )
        self._holders, self._tensors = Watch(self._reach.holders), TensorWatch(tensors)
        self._scripts = ScriptWatch(self._reach)
        self._unshared = self.followers[0].unshared() if self.followers else []
        constants = [p.get() for p in saved_buffers(self._model) if p.rule is None]
        marked = [x for x in (*self._roster.parameters, *constants) if x.is_floating_point()]
        self._marked = [marked, *(list(map(f.twin_of, marked)) for f in self.followers[:1])]
        self._watch_outside()

    def _watch_outside(self) -> None:
        """The replicas share what lies outside the model. Only a graph can fall behind it."""
        found = outside(self._reach, self._setup.callables) if self._captures else inside()
        self._outside, self._outside_tensors = Watch(found.holders), TensorWatch(found.tensors)
        self.generators = found.generators

    def _outside_unchanged(self) -> bool:
        if not self._captures:
            return True
        return self._outside.unchanged() and self._outside_tensors.unchanged()

    def _outside_tensors_are_inputs(self) -> bool:
        """A graph reads the present values of tensors on its own device, while they stay put."""
        changed = self._outside_tensors.changed()
        return not self._outside_tensors.moved() and all(x.device == self._home() for x in changed)

    def _home(self) -> torch.device:
        parameters = self._roster.parameters
        return parameters[0].device if parameters else torch.device("cpu")

    def _changed(self, what: str) -> None:
        self.edition, self.last_change = self.edition + 1, what


def _name_of(holder: Any, new: dict[Any, Any]) -> str:
    if isinstance(holder, Variable):
        return f"the variable {holder.name}"
    keys = [key for key in new if isinstance(key, str)]
    return f"{type(holder).__name__}.{keys[0]}" if keys else f"a {type(holder).__name__} in it"
