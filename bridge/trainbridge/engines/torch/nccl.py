"""Summing all the gradients on every GPU, with one grouped NCCL call over flat buffers."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.cuda import nccl

from trainbridge.engines.torch.replica import TorchReplica
from trainbridge.gpus import ask_driver

_ALIGNMENT = 64  # In elements. The fused kernels are slower on memory that is not aligned.


def obstacle(devices: Sequence[torch.device]) -> str | None:
    """Say why NCCL cannot serve these devices, or return None once it has summed on them."""
    if (
        len(devices) < 2
        or len(set(devices)) < len(devices)
        or any(d.type != "cuda" for d in devices)
    ):
        return "it needs two or more distinct GPUs"
    ordinals = {device.index for device in devices}
    if any(gpu.identity.startswith("MIG") for gpu in ask_driver().gpus if gpu.ordinal in ordinals):
        return "it does not support MIG"
    if len({torch.cuda.get_device_capability(device) for device in devices}) > 1:
        return "unlike GPUs might round their updates differently, and drift apart"
    try:
        ones = [torch.ones(1, device=device) for device in devices]
        all_reduce(ones)
    except (AttributeError, RuntimeError) as error:
        return f"it failed: {error}"
    return None if all(one.item() == len(devices) for one in ones) else "it gave a wrong sum"


def all_reduce(buffers: list[Tensor]) -> None:
    nccl.all_reduce(buffers)


class FlatGradients:
    """Runs on one thread while the replicas are idle, so no rank can fail to arrive."""

    def __init__(self, replicas: Sequence[TorchReplica], originals: Sequence[nn.Parameter]) -> None:
        self._replicas = replicas
        self._originals = originals
        self._reached: list[int] = []
        self._buffers: list[list[Tensor]] = []  # By type, then by replica.
        self._views: list[dict[int, Tensor]] = []  # By replica, then by parameter.

    def sum_everywhere(self) -> None:
        reached = [
            index
            for index, original in enumerate(self._originals)
            if original.grad is not None
            or any(r.gradients[index] is not None for r in self._replicas)
        ]
        if reached != self._reached:
            self._lay_out(reached)
        for replica, views in zip(self._replicas, self._views, strict=False):
            _pack(replica.gradients, views)
        for index in reached:
            # A loss that closes over the model, as a weight penalty does, leaves gradients there.
            if (stray := self._originals[index].grad) is not None:
                self._views[0][index].add_(stray)
                self._originals[index].grad = None
        for buffers in self._buffers:
            all_reduce(buffers)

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
