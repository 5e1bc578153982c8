"""One context, for graphs that need no trainer."""

from collections.abc import Callable

import mxnet as mx

from trainbridge.devices.names import Device
from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.mxnet.operations import on_context
from trainbridge.engines.mxnet.runtime import enqueueing, wait_for
from trainbridge.values.trees import Array


class BareDevice:
    def __init__(self, device: Device) -> None:
        self._context = mx.gpu(device.index) if device.is_gpu else mx.cpu()

    def put(self, array: Array, lasts: bool) -> Tensor:
        with enqueueing:
            return on_context(array, self._context)

    def copy_of(self, x: Tensor) -> Tensor:
        with enqueueing:
            return x.copyto(self._context)

    def compute(self, function: Callable[[], list[Tensor]], is_small: bool) -> list[Tensor]:
        with enqueueing:
            results = function()
        wait_for(results)
        return results
