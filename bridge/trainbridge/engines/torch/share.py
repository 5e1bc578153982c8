"""One worker's part of the reduction and of the update."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainbridge.engines.contract import Update
from trainbridge.engines.shares import Piece
from trainbridge.engines.torch.copies import ModelWatch
from trainbridge.engines.torch.replica import TorchReplica
from trainbridge.engines.torch.update import Slot, apply_update
from trainbridge.optimizers import Optimizer


class TorchShare:
    def __init__(
        self,
        pieces: Sequence[Piece],
        owner: TorchReplica,
        replicas: Sequence[TorchReplica],
        originals: Sequence[nn.Parameter],
        optimizer: Optimizer | torch.optim.Optimizer,
        watch: ModelWatch,
    ) -> None:
        self._pieces = pieces
        self._owner = owner
        self._replicas = replicas
        self._originals = originals
        self._optimizer = optimizer
        self._watch = watch
        self._slots: dict[int, Slot] = {}
        self._reached: list[tuple[Piece, Slot]] = []

    def follow_weights(self) -> None:
        """Look the weights up again, since the user may have given them new memory."""
        for position, slot in self._slots.items():
            slot.weight, slot.copies = self._weights_of(self._pieces[position])

    def reduce(self) -> list[Tensor]:
        self._reached = []
        for position, piece in enumerate(self._pieces):
            index = piece.parameter
            found = [replica.gradients[index] for replica in self._replicas]
            # A loss that closes over the model, as a weight penalty does, leaves gradients there.
            found.append(self._originals[index].grad)
            parts = [_cut(part, piece).to(self._owner.device) for part in found if part is not None]
            if not parts:
                continue  # Frozen or unused, so it gets no decay and no momentum either.
            if position not in self._slots:
                self._slots[position] = Slot(*self._weights_of(piece), self._optimizer)
            slot = self._slots[position]
            _sum_into(slot.gradient, parts)
            self._reached.append((piece, slot))
        return [slot.gradient for _, slot in self._reached]

    def update(self, update: Update) -> None:
        slots = [slot for _, slot in self._reached]
        if not slots:
            return
        if isinstance(self._optimizer, Optimizer):
            apply_update(self._optimizer, update, slots)
        else:
            self._step_native(self._optimizer, update)
        for slot in slots:
            for other in slot.copies:
                other.copy_(slot.weight)

    def _step_native(self, optimizer: torch.optim.Optimizer, update: Update) -> None:
        for piece, slot in self._reached:
            self._originals[piece.parameter].grad = slot.gradient.mul_(update.scale)
        try:
            optimizer.step()
            self._watch.accept_weights()
        finally:
            for parameter in self._originals:
                parameter.grad = None

    def _weights_of(self, piece: Piece) -> tuple[Tensor, list[Tensor]]:
        """Return the owner's view of a piece, and one of each copy that has other memory."""
        own = self._owner.parameters[piece.parameter].data
        weights = [replica.parameters[piece.parameter].data for replica in self._replicas]
        others = {(weight.device, weight.data_ptr()): weight for weight in weights}
        del others[own.device, own.data_ptr()]
        return _cut(own, piece), [_cut(other, piece) for other in others.values()]


def _cut(tensor: Tensor, piece: Piece) -> Tensor:
    return tensor if piece.rows is None else tensor[piece.rows]


def _sum_into(total: Tensor, parts: list[Tensor]) -> None:
    if len(parts) == 1:
        total.copy_(parts[0])
        return
    torch.add(parts[0], parts[1], out=total)
    for part in parts[2:]:
        total.add_(part)
