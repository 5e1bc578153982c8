"""One device, for graphs that need no trainer. They all use a card's default stream."""

from collections.abc import Callable

import torch
from torch import Tensor

from trainbridge.devices.cores import threads_per_device
from trainbridge.devices.names import Device
from trainbridge.engines.torch.copies.lending import Borrowing
from trainbridge.engines.torch.ops.operations import host_tensor
from trainbridge.values.trees import Array


class BareDevice:
    def __init__(self, device: Device) -> None:
        self._card = torch.device("cuda", device.index) if device.is_gpu else None
        self._threads = threads_per_device([device])

    def put(self, array: Array, lasts: bool) -> Tensor:
        if self._card is not None:
            return host_tensor(array).to(self._card)
        return host_tensor(array.copy() if lasts else array)

    def copy_of(self, x: Tensor) -> Tensor:
        return x.detach().to(self._card or "cpu", copy=True)

    def compute(self, function: Callable[[], list[Tensor]], is_small: bool) -> list[Tensor]:
        if self._card is not None:
            with torch.cuda.device(self._card), Borrowing():
                return function()
        threads = 1 if is_small else self._threads
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        if is_small:  # It calls no model.
            return function()
        with Borrowing():
            return function()
