"""Keeping each device's model equal to the user's, which is itself the first device's.

Where an edit cannot be followed for sure, the others copy the model again.
"""

from collections import Counter
from collections.abc import Container, Sequence
from enum import IntEnum
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from trainbridge.audit.watch import Watch
from trainbridge.engines.contract.step import Setup
from trainbridge.engines.torch.copies.closures import ClosureWatch, name_of_change
from trainbridge.engines.torch.copies.model_copy import ModelCopy
from trainbridge.engines.torch.copies.parameter_index import ParameterIndex
from trainbridge.engines.torch.copies.scripts import ScriptWatch, object_graph_of, tensors_in
from trainbridge.engines.torch.copies.statistics import MergedBuffers, saved_buffers
from trainbridge.engines.torch.copies.tensors import TensorWatch
from trainbridge.errors import TrainBridgeError, UnsplittableError

_MOST_COMPARISONS = 8  # Of written buffers on a GPU, where each is a wait.


class Change(IntEnum):
    NOTHING = 0
    VALUES = 1  # The same modules and parameters, with other contents.
    STRUCTURE = 2  # Whatever was built on the modules or the parameters must be built again.


class ModelCopies:
    def __init__(
        self, setup: Setup, devices: Sequence[torch.device], optimizer: Any, shares_weights: bool
    ) -> None:
        self._setup, self._optimizer, self._home = setup, optimizer, devices[0]
        self._model: nn.Module = setup.model
        self._others = [ModelCopy(device, devices[0], shares_weights) for device in devices[1:]]
        on_cards = [device.type == "cuda" for device in devices]
        self._captures = setup.graphs is not False and any(on_cards)
        self._watches = setup.is_split or self._captures  # Else nothing can fall behind the model.
        self.shares_weights = shares_weights
        # An edit through .data leaves no trace. On the CPU it is cheap to assume one every time.
        # Alike GPUs compare fingerprints instead.
        names = map(torch.cuda.get_device_name, devices[:2])
        self.copies_always = not all(on_cards) or len(set(names)) > 1
        self.is_stale = False  # Set it to have the next sync copy every value.
        self.version = 0  # Grows with each change that is more than a tensor's values or a mode.
        self.last_change = ""
        self._edits = Counter[str]()
        self._comparisons = 0
        self.index = ParameterIndex(self._model, setup.loss, optimizer)
        self._copy_model()

    @property
    def generators(self) -> list[Any]:
        """Those that the user's code holds outside the model."""
        return self._closures.generators if self._closures else []

    @property
    def watched_code(self) -> Container[CodeType]:
        return self._closures.code if self._closures else ()

    def hides_state_from_graphs(self, is_screened: bool) -> bool:
        """After a pass: whether it may read the unwatched, or if screened has assigned anything."""
        closures = self._closures
        if closures is None or not closures.sees_all:
            return True
        return is_screened and bool(
            closures.was_assigned() or not self._holders.unchanged() or self._scripts.edits()
        )

    def end_captures(self) -> None:
        self._captures, self._watches = False, self._setup.is_split

    @property
    def edits(self) -> int:
        return sum(count.bit_length() for count in self._edits.values())

    def is_current(self, weights_only: bool) -> bool:
        """A quick look, with no work on any device."""
        if self.is_stale or not self.index.unchanged():
            return False
        if not self._watches or (weights_only and (self.shares_weights or not self._others)):
            return True
        if (self.copies_always and self._unshared) or not self._tensors.unchanged():
            return False
        return weights_only or (
            self._holders.unchanged()
            and not self._scripts.edits()
            and (self._closures is None or self._closures.unchanged())
        )

    def sync(self, after_audit: bool = False) -> Change:
        everything, self.is_stale = self.is_stale, False
        if not self.index.unchanged():
            if any(x.device != self._home for x in self._model.parameters()):
                self._model.to(self._home)  # The user need not know where we have put the rest.
            if not self.index.refresh():
                self.index = ParameterIndex(self._model, self._setup.loss, self._optimizer)
                self._copy_model()
                return Change.STRUCTURE
            everything = True
            self._note("which weights train, or their memory")
        if not self._watches:
            return Change.NOTHING
        changed = self._tensors.changed()
        if self._tensors.moved() or any(x.device != self._home for x in changed):
            self._note("a tensor's memory")
        if any(id(x) not in self._weights for x in changed) and not after_audit:
            self._edits["a buffer's values"] += 1
        self._follow_closures()
        has_new_tensors = self._follow_scripts()
        if not (self._holders.unchanged() or self._patch_holders()):
            self._copy_model()
            return Change.STRUCTURE
        if has_new_tensors:
            self._find_tensors_again()
        stale = [*changed, *(self._unshared if self.copies_always else ())]
        self._copy_values([*self._graph.tensors, *self.index.parameters] if everything else stale)
        return Change.VALUES

    def needs_merging(self, training: bool) -> bool:
        if not self._others:
            return False
        moved = self.statistics.has_ranges or (training and self.statistics.has_any)
        return moved or not self._tensors.unchanged()

    def merge(self, rows: Sequence[int], checks: bool) -> bool:
        """Merge the statistics, take all else that forward wrote from the first, and say if any.

        It ``checks`` that the others have written the same.
        """
        self.statistics.merge(rows)
        statistics = self.statistics.tensors()
        if self._tensors.moved():
            self._note("a tensor's memory")
        merged = set(map(id, statistics))
        written = [x for x in self._tensors.changed() if id(x) not in merged]
        may_compare = self.copies_always or self._comparisons < _MOST_COMPARISONS
        if written and may_compare and checks:
            self._comparisons += 1
            self._compare(written, self._others[: len(rows) - 1])
        self._copy_values([*statistics, *written])
        return bool(written)

    def accept_update(self) -> None:
        """The user's optimizer has written the weights, and the reducer has passed them on."""
        if self._watches:
            self._tensors.accept()

    def copy_always(self) -> None:
        self.copies_always = self.is_stale = True

    def fingerprinted(self) -> list[list[Tensor]]:
        """Return the first two models' tensors whose norms show if the second missed an edit."""
        return [] if self.copies_always or not self._others else self._fingerprinted

    def _copy_model(self) -> None:
        if self._watches:
            self._graph = object_graph_of(self._model)
            for other in self._others:
                other.copy(self._model, self._graph, self.index)
        self.modules = [self._model, *(other.module for other in self._others)]
        self.parameters = [self.index.parameters, *(other.parameters for other in self._others)]
        self.statistics = MergedBuffers(self.modules, self._setup.sync_batch_norm)
        self.buffers = saved_buffers(self._model)
        self._closures: ClosureWatch | None = None
        if self._watches:
            self._watch()
        self._note("its layers")

    def _copy_values(self, tensors: Sequence[Tensor]) -> None:
        for other in self._others:
            other.copy_values(tensors)
        self._tensors.accept()

    def _compare(self, written: Sequence[Tensor], others: Sequence[ModelCopy]) -> None:
        names = {id(x): name for name, x in self._model.state_dict(keep_vars=True).items()}
        state = [x for x in written if id(x) in names]
        for other in others:
            if (tensor := other.differs_in(state)) is None:
                continue
            self.is_stale, cause = True, f"forward writes {names[id(tensor)]} from its rows"
            if id(tensor) not in self._weights:
                raise UnsplittableError(cause)
            raise TrainBridgeError(
                f"The step was dropped, because {cause}, and no audit had seen it do so. Write it "
                "between steps, or use one device."
            )

    def _follow_closures(self) -> None:
        if self._closures and not self._closures.unchanged():
            if change := self._closures.unseen_by_graphs():
                self._note(change)
            self._watch_closures()

    def _follow_scripts(self) -> bool:
        """Patch the copies' TorchScript, and tell whether that gave them new tensors."""
        edits = self._scripts.edits()
        for script, name, value in edits:
            if name != "training":
                self._note(name_of_change(script, {name: value}))
            for other in self._others:
                other.patch_script((script, name, value))
        if edits:
            self._scripts.accept()
        return any(tensors_in(value) for _, _, value in edits)

    def _patch_holders(self) -> bool:
        """Tell whether that was enough."""
        changes = list(self._holders.changes())
        for holder, _, new in changes:
            if not (isinstance(holder, nn.Module) and new.keys() == {"training"}):
                self._note(name_of_change(holder, new))
        if not all(other.can_patch(*change) for other in self._others for change in changes):
            return False
        for other in self._others:
            for change in changes:
                other.patch(*change)
        if all(new.keys() == {"training"} for _, _, new in changes):
            self._holders.accept()
        else:
            self._find_tensors_again()
        return True

    def _find_tensors_again(self) -> None:
        self._graph = object_graph_of(self._model)
        for other in self._others:
            other.keep_only([*self._graph.tensors, *self.index.parameters])
        self._watch()

    def _watch(self) -> None:
        graph, parameters = self._graph, self.index.parameters
        tensors = list({id(x): x for x in (*graph.tensors, *parameters)}.values())
        self._holders, self._tensors = Watch(graph.holders), TensorWatch(tensors)
        self._scripts, self._weights = ScriptWatch(graph), set(map(id, parameters))
        self._unshared = self._others[0].unshared() if self._others else []
        self.buffers = saved_buffers(self._model)
        constants = [slot.get() for slot in self.buffers if slot.rule is None]
        first = [x for x in (*parameters, *constants) if x.is_floating_point()]
        self._fingerprinted = [first, *(list(map(o.copy_of, first)) for o in self._others[:1])]
        self._watch_closures()

    def _watch_closures(self) -> None:
        is_wary = self._captures and self._setup.graphs is None  # Nobody has vouched for graphs.
        self._closures = ClosureWatch(self._graph, self._setup.callables, self._home, is_wary)

    def _note(self, change: str) -> None:
        self.version, self.last_change = self.version + 1, change
        self._edits[change] += 1
