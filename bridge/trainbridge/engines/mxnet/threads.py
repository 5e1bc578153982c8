"""What a context's thread keeps for as long as its trainer. It inherits nothing from the caller."""

import mxnet as mx
from mxnet import nd

from trainbridge.engines.contract.step import Setup
from trainbridge.engines.mxnet import parameter_index
from trainbridge.engines.mxnet.randomness import Stream
from trainbridge.engines.mxnet.runtime import enqueueing, limit_compute_threads, wait_for
from trainbridge.errors import DeviceError


class ThreadState:
    """It is made on that thread."""

    def __init__(self, setup: Setup, index: int, context: mx.Context, uses_numpy: bool) -> None:
        self.index, self.context, self.stream = index, context, Stream(setup.seeds[index])
        parameter_index.ours.thread = True
        mx.npx.set_np(uses_numpy, uses_numpy)  # An earlier trainer had this thread.
        try:
            with enqueueing:
                # Random state is per thread, and unseeded threads all draw the same dropout masks.
                mx.random.seed(setup.seeds[index])
                self.anchor = nd.zeros(1, context) * 1
                self.anchor.attach_grad()
            wait_for([self.anchor])
        except mx.MXNetError as error:
            raise DeviceError(
                f"MXNet cannot run a kernel here: {error} Its wheels have no code for GPUs after "
                "Ada; use PyTorch on those."
            ) from error
        if context.device_type == "cpu":
            limit_compute_threads(context, setup.threads)
