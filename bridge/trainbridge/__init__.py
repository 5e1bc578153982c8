"""One fast, correct trainer for several devices, on PyTorch and MXNet.

Importing this package loads no engine, no JVM and no CUDA.
"""

from trainbridge import schedules
from trainbridge.devices.gpus import Gpu, list_gpus
from trainbridge.engines import import_mxnet
from trainbridge.errors import (
    CheckpointError,
    DataError,
    DeviceError,
    GradientError,
    SplitWarning,
    TrainBridgeError,
    WorkerError,
)
from trainbridge.fitting.average import WeightAverage
from trainbridge.fitting.csv_log import CsvLog
from trainbridge.fitting.listeners import EarlyStopping, Listener, Progress
from trainbridge.fitting.mlflow import MLflow
from trainbridge.fitting.profiler import Profiler
from trainbridge.fitting.tensorboard import TensorBoard
from trainbridge.optimizers import SGD, Adam, AdamW
from trainbridge.scoring.functions import RowWise
from trainbridge.storage.checkpoints import read_state_dict
from trainbridge.trainer import Trainer
from trainbridge.tuning.trial import ReportToTrial, SearchResult, Trial, TrialResult
from trainbridge.tuning.tune import tune
from trainbridge.values.batch import Shared
from trainbridge.values.data import ArrayDataset
from trainbridge.values.timings import Timings
from trainbridge.values.totals import StepResult
from trainbridge.version import __version__

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "ArrayDataset",
    "CheckpointError",
    "CsvLog",
    "DataError",
    "DeviceError",
    "EarlyStopping",
    "Gpu",
    "GradientError",
    "Listener",
    "MLflow",
    "Profiler",
    "Progress",
    "ReportToTrial",
    "RowWise",
    "SearchResult",
    "Shared",
    "SplitWarning",
    "StepResult",
    "TensorBoard",
    "Timings",
    "TrainBridgeError",
    "Trainer",
    "Trial",
    "TrialResult",
    "WeightAverage",
    "WorkerError",
    "__version__",
    "import_mxnet",
    "list_gpus",
    "read_state_dict",
    "schedules",
    "tune",
]
