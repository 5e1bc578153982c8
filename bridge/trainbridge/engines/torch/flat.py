"""Gradients in one flat buffer for each type, so that a collective takes them all at once."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from trainbridge.engines.torch.replica import TorchReplica

_ALIGNMENT = 64  # In elements. The fused kernels are slower on memory that is not aligned.


class FlatGradients:
    """Runs on one thread while the replicas are idle, so no rank can fail to arrive."""

    def __init__(self, replicas: Sequence[TorchReplica], originals: Sequence[nn.Parameter]) -> None:
        self._replicas = replicas
        self._originals = originals
        self._reached: list[int] = []
        self._buffers: list[list[Tensor]] = []  # By type, then by replica.
        self._views: list[dict[int, Tensor]] = []  # By replica, then by parameter.

    def sum(
        self,
        reached: list[int],
        others: Sequence[TorchReplica],
        add_up: Callable[[list[Tensor]], None],
    ) -> None:
        """Add the ``others``' gradients to the first buffer, then call ``add_up`` for each type."""
        if reached != self._reached:
            self._lay_out(reached)
        for replica, views in zip(self._replicas, self._views, strict=False):
            _pack(replica.gradients, views)
        for index in reached:
            for other in others:
                if (gradient := other.gradients[index]) is not None:
                    self._views[0][index].add_(gradient.to(self._replicas[0].device))
                    other.gradients[index] = None
            # A loss that closes over the model, as a weight penalty does, leaves gradients there.
            if (stray := self._originals[index].grad) is not None:
                self._views[0][index].add_(stray)
                self._originals[index].grad = None
        for buffers in self._buffers:
            add_up(buffers)

    def _lay_out(self, reached: list[int]) -> None:
        self._reached, self._buffers = [], []
        self._views = [{} for _ in self._replicas]
        for dtype in dict.fromkeys(self._originals[index].dtype for index in reached):
            alike = {i: self._originals[i] for i in reached if self._originals[i].dtype == dtype}
            sizes = (-(-weight.numel() // _ALIGNMENT) * _ALIGNMENT for weight in alike.values())
            *starts, total = accumulate(sizes, initial=0)
            buffers = [torch.zeros(total, dtype=dtype, device=r.device) for r in self._replicas]
            for buffer, views in zip(buffers, self._views, strict=True):
                for (index, weight), start in zip(alike.items(), starts, strict=True):
                    views[index] = buffer.as_strided(weight.shape, weight.stride(), start)
            self._buffers.append(buffers)
        self._reached = reached


def _pack(gradients: list[Tensor | None], views: dict[int, Tensor]) -> None:
    targets, sources = [], []
    for index, view in views.items():
        if (gradient := gradients[index]) is None:
            view.zero_()
        else:
            targets.append(view)
            sources.append(gradient)
        gradients[index] = view
    if targets:
        torch._foreach_copy_(targets, sources)
