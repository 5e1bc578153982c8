"""One fast, correct trainer for several devices, on PyTorch and MXNet.

Importing this package loads no engine, no JVM and no CUDA.
"""

from trainbridge.data import ArrayDataset
from trainbridge.engines import import_mxnet
from trainbridge.errors import (
    CheckpointError,
    DataError,
    DeviceError,
    GradientError,
    TrainBridgeError,
    WorkerError,
)
from trainbridge.gpus import Gpu, list_gpus
from trainbridge.optimizers import SGD, Adam, AdamW
from trainbridge.timings import Timings
from trainbridge.trainer import StepResult, Trainer
from trainbridge.version import __version__

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "ArrayDataset",
    "CheckpointError",
    "DataError",
    "DeviceError",
    "Gpu",
    "GradientError",
    "StepResult",
    "Timings",
    "TrainBridgeError",
    "Trainer",
    "WorkerError",
    "__version__",
    "import_mxnet",
    "list_gpus",
]
