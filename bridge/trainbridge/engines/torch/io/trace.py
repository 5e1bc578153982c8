"""PyTorch's profiler, over all the threads of the process."""

import json
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from trainbridge.devices.names import Device
from trainbridge.engines.torch import compat
from trainbridge.errors import TrainBridgeError


class TorchTracer:
    def __init__(self, devices: Sequence[Device]) -> None:
        if (config := compat.profiling_all_threads()) is None:
            raise TrainBridgeError(
                f"The profiler of PyTorch {torch.__version__} sees only the thread that starts it, "
                "and none of the devices' work. Upgrade PyTorch, or use trainer.timings()."
            )
        on_cards = [ProfilerActivity.CUDA] if any(device.is_gpu for device in devices) else []
        self._profile = torch.profiler.profile(
            activities=[ProfilerActivity.CPU, *on_cards], experimental_config=config
        )

    def start(self) -> None:
        if compat.is_profiling():
            raise TrainBridgeError("Another profiler is running, and PyTorch has one. Stop that.")
        self._profile.start()

    def span(self, name: str) -> AbstractContextManager[object]:
        return torch.profiler.record_function(name)

    def stop(self) -> dict[str, Any]:
        self._profile.stop()
        with tempfile.TemporaryDirectory() as folder:
            self._profile.export_chrome_trace(str(file := Path(folder, "trace.json")))
            trace: dict[str, Any] = json.loads(file.read_bytes())
        return trace
