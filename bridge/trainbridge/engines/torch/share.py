"""One worker's part of the update. It holds that part's state, and passes its result on."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainbridge.engines.contract import Update
from trainbridge.engines.planning import Piece
from trainbridge.engines.torch.lanes import Lane
from trainbridge.engines.torch.reducer import cut
from trainbridge.engines.torch.tensors import copy_all
from trainbridge.engines.torch.update import (
    Cohort,
    Numbers,
    apply_update,
    numbers_for,
    prepares_gradients,
)
from trainbridge.optimizers import Optimizer, moments_of

_WARM_UPS = 2
_weight, _moments = attrgetter("weight"), attrgetter("moments")
Grouping = tuple[tuple[int, ...], ...]  # The positions of each cohort.


class Moments(NamedTuple):
    """One of our optimizers' state for a weight, or for a piece of one."""

    tensors: Sequence[Tensor]
    updates: int


@dataclass(slots=True)
class _Slot:
    weight: Tensor
    copies: list[Tensor]  # The followers' pieces that have other memory.
    moments: list[Tensor] = field(default_factory=list)
    updates: int = 0


class _Captured(NamedTuple):
    grouping: Grouping
    numbers: Tensor
    replay: Callable[[], None]


class Share:
    def __init__(
        self,
        pieces: Sequence[Piece],
        owner: tuple[Lane, Sequence[Tensor]],
        followers: Sequence[tuple[Lane, Sequence[Tensor]]],
        optimizer: Any,
        may_capture: bool,
    ) -> None:
        self.pieces = pieces
        self.gradients: list[Tensor | None] = []  # For each piece, from the sum until the update.
        self.is_edited = False
        self._lane, self._parameters = owner
        self._followers = followers
        self._may_capture = may_capture
        self._optimizer = optimizer
        self._slots: list[_Slot | None] = [None] * len(pieces)
        self._captured: _Captured | None = None
        self._repeats: tuple[Grouping, int] = (), 0

    def follow_weights(self) -> None:
        """Look the weights up again, since they may have been given new memory."""
        for slot, piece in zip(self._slots, self.pieces, strict=True):
            if slot is not None:
                slot.weight, slot.copies = self._weights_of(piece)
        self.forget_capture()

    def receive(self, gradients: list[Tensor | None]) -> None:
        """Take the summed gradients. One that is None gets no decay and no momentum either."""
        self.gradients = gradients
        for position, gradient in enumerate(gradients):
            # Made before the check, so that running out of memory cannot stop an update halfway.
            if gradient is not None and self._slots[position] is None:
                self._open_slot(position)

    def receive_edited(self, whole: Sequence[Tensor | None]) -> None:
        """Take our pieces of the whole gradients, as hooks and listeners have left them."""
        gradients: list[Tensor | None] = []
        for piece in self.pieces:
            weight, source = cut(self._parameters[piece.parameter], piece), whole[piece.parameter]
            gradients.append(
                None if source is None else torch.empty_like(weight).copy_(cut(source, piece))
            )
        self._lane.keep(gradient for gradient in gradients if gradient is not None)
        self.receive(gradients)
        self.is_edited = True

    def release(self) -> None:
        self.gradients, self.is_edited = [], False

    def update(self, update: Update, sparse_rows: Mapping[int, Tensor]) -> None:
        pairs = zip(self._slots, self.gradients, strict=False)
        reached = {at: slot for at, (slot, g) in enumerate(pairs) if slot and g is not None}
        if not reached:
            return
        if isinstance(self._optimizer, Optimizer):
            self._update_ours(update, reached)
        else:
            self._update_natively(update, sparse_rows)
        if copies := [(other, slot.weight) for slot in reached.values() for other in slot.copies]:
            copy_all(copies)
        for lane, _ in self._followers:
            lane.after(self._lane)
            lane.after()  # Small weights arrive on this thread's stream for that card.

    def wants_capture(self) -> bool:
        grouping, repeats = self._repeats
        return repeats >= _WARM_UPS and (not self._captured or self._captured.grouping != grouping)

    def capture(self, gradients: Sequence[Tensor]) -> None:
        """``gradients`` are where each piece's sum will lie."""
        grouping = self._repeats[0]
        numbers = torch.ones(len(grouping), len(Numbers._fields), device=self._lane.device)

        def run() -> None:
            for positions, row in zip(grouping, numbers, strict=True):
                apply_update(self._optimizer, self._cohort(positions, gradients), Numbers(*row))

        self._captured = _Captured(grouping, numbers, self._lane.capture(run))

    def forget_capture(self) -> None:
        self._captured, self._repeats = None, ((), 0)

    def ever_reached(self) -> list[Piece]:
        return [piece for slot, piece in zip(self._slots, self.pieces, strict=True) if slot]

    def moments(self) -> Iterator[tuple[Piece, Moments]]:
        for slot, piece in zip(self._slots, self.pieces, strict=True):
            if slot is not None and slot.updates:
                yield piece, Moments(slot.moments, slot.updates)

    def load_moments(self, moments: Mapping[int, Moments]) -> None:
        """Take our pieces of whole weights' state. Memory that we have stays where it is."""
        for position, piece in enumerate(self.pieces):
            stored, slot = moments.get(piece.parameter), self._slots[position]
            if stored is not None:
                slot = slot or self._open_slot(position)
                for ours, theirs in zip(slot.moments, stored.tensors, strict=True):
                    ours.copy_(cut(theirs, piece))
            elif slot is not None and slot.moments:
                torch._foreach_zero_(slot.moments)
            if slot is not None:
                slot.updates = stored.updates if stored else 0

    def _update_ours(self, update: Update, reached: Mapping[int, _Slot]) -> None:
        # A fused kernel takes one type at a time, and Adam's rate depends on a weight's count.
        cohorts: defaultdict[tuple[torch.dtype, int, float], list[int]] = defaultdict(list)
        for position, slot in reached.items():
            slot.updates += 1
            rate = update.rate_of(self.pieces[position].parameter)
            cohorts[slot.weight.dtype, slot.updates, rate].append(position)
        numbers = [
            numbers_for(
                self._optimizer,
                Update(rate, update.scale, (), update.correction),
                updates,
                prepares_gradients(self._optimizer, dtype),
            )
            for dtype, updates, rate in cohorts
        ]
        grouping = tuple(map(tuple, cohorts.values()))
        may_capture = self._may_capture and not self.is_edited
        if may_capture and all(dtype != torch.float64 for dtype, *_ in cohorts):
            on_device = self._lane.upload(torch.tensor(numbers), torch.float32)
            if self._captured and self._captured.grouping == grouping:
                self._captured.numbers.copy_(on_device)
                self._captured.replay()
                return
            self._repeats = grouping, 1 + (self._repeats[1] if self._repeats[0] == grouping else 0)
            # As a graph would. Replicas that all update must round alike, captured or not.
            numbers = [Numbers(*row) for row in on_device]
        elif self._repeats[0] != grouping:
            self._repeats = grouping, 0
        for positions, each in zip(grouping, numbers, strict=True):
            apply_update(self._optimizer, self._cohort(positions, self.gradients), each)

    def _cohort(self, positions: Sequence[int], gradients: Sequence[Any]) -> Cohort:
        slots = list(map(self._slots.__getitem__, positions))
        moments = list(map(list, zip(*map(_moments, slots), strict=True)))
        return Cohort(list(map(_weight, slots)), [gradients[at] for at in positions], moments)

    def _update_natively(self, update: Update, sparse_rows: Mapping[int, Tensor]) -> None:
        pairs = zip(self.pieces, self.gradients, strict=True)
        gradients = {piece.parameter: gradient for piece, gradient in pairs if gradient is not None}
        if update.scale != 1:
            torch._foreach_mul_(list(gradients.values()), update.scale)
        for parameter in self._parameters:
            parameter.grad = None  # Whatever the user's own work has left there.
        for index, gradient in gradients.items():
            if index in sparse_rows:
                rows = sparse_rows[index].to(gradient.device)
                gradient = torch.sparse_coo_tensor(
                    rows[None], gradient[rows], gradient.shape, check_invariants=False
                )
            self._parameters[index].grad = gradient
        try:
            self._optimizer.step()
        finally:
            for index in gradients:
                self._parameters[index].grad = None
        self.follow_weights()  # Some optimizers give a weight new memory.

    def _open_slot(self, position: int) -> _Slot:
        slot = self._slots[position] = _Slot(*self._weights_of(self.pieces[position]))
        slot.moments = [torch.zeros_like(slot.weight) for _ in range(moments_of(self._optimizer))]
        return slot

    def _weights_of(self, piece: Piece) -> tuple[Tensor, list[Tensor]]:
        own = self._parameters[piece.parameter].data
        weights = [parameters[piece.parameter].data for _, parameters in self._followers]
        others = {(weight.device, weight.data_ptr()): weight for weight in weights}
        others.pop((own.device, own.data_ptr()), None)
        return cut(own, piece), [cut(other, piece) for other in others.values()]
