"""The workloads, and the files through which every contender gets the same weights and data."""

import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import trainbridge as tb
from trainbridge.values.trees import Array

BATCHES = 8


@dataclass(frozen=True)
class Workload:
    rows: int
    row_shape: tuple[int, ...]
    outputs: int
    rate: float
    steps: int  # In one round, which should take a few tenths of a second.
    adam: bool = True
    regression: bool = False
    vocabulary: int | None = None
    bf16: bool = False


WORKLOADS = {
    "wide": Workload(1024, (2048,), 2048, 1e-4, steps=1, regression=True),
    "mlp": Workload(64, (784,), 10, 1e-3, steps=100, adam=False),
    "cnn": Workload(128, (1, 28, 28), 10, 1e-4, steps=5),
    "strided": Workload(64, (3, 32, 32), 10, 1e-4, steps=25),
    "resnet18": Workload(64, (3, 32, 32), 10, 1e-3, steps=1, adam=False),
    "transformer": Workload(32, (32,), 10, 2e-5, steps=3, vocabulary=1000),
    "tensors": Workload(32, (64,), 64, 1e-4, steps=15),
    "launch": Workload(2, (4, 16), 4, 1e-4, steps=10, adam=False),
    "distilbert": Workload(8, (64,), 3, 2e-5, steps=1, vocabulary=30522),
    "gpu-mlp": Workload(64, (784,), 10, 1e-5, steps=200),
    "gpu-cnn": Workload(128, (1, 28, 28), 10, 1e-5, steps=200),
    "gpu-transformer": Workload(32, (32,), 10, 1e-5, steps=80, vocabulary=1000),
    "gpu-lstm": Workload(64, (64,), 10, 1e-5, steps=80, vocabulary=1000),
    "gpu-resnet50": Workload(128, (3, 224, 224), 10, 1e-5, steps=16, bf16=True),
    "gpu-bert": Workload(32, (128,), 10, 1e-5, steps=24, vocabulary=30522, bf16=True),
}
BESIDE_PEERS = ("wide", "mlp", "cnn", "transformer")
BESIDE_DDP = (*BESIDE_PEERS, "strided")
SMALL_ON_GPU = ("gpu-mlp", "gpu-cnn", "gpu-transformer", "gpu-lstm")
LARGE_ON_GPU = ("gpu-resnet50", "gpu-bert")
# The steps in a round of each program in OrdinaryDjl.java, which makes its own data.
DJL_TRAINING = {
    "djl-train-mlp": 100,
    "djl-train-resnet18": 2,
    "djl-train-lstm": 40,
    "djl-train-encoder": 15,
}
DJL_PREDICTION = {
    "djl-predict-mlp": 1000,
    "djl-predict-resnet18": 30,
    "djl-predict-lstm": 400,
    "djl-predict-encoder": 300,
}
DJL_PROGRAMS = {**DJL_TRAINING, **DJL_PREDICTION, "djl-loose": 100}


def write_data(workload: Workload, rows: int, folder: Path) -> None:
    random = np.random.default_rng(0)
    shape = (BATCHES, rows, *workload.row_shape)
    words = workload.vocabulary
    x = random.integers(words, size=shape) if words else random.normal(size=shape)
    y = (
        random.normal(size=(BATCHES, rows, workload.outputs))
        if workload.regression
        else random.integers(workload.outputs, size=(BATCHES, rows))
    )
    x.astype(np.float32).tofile(folder / "x")
    y.astype(np.float32).tofile(folder / "y")


def read_batches(workload: Workload, folder: Path) -> list[tuple[Array, Array]]:
    x = np.fromfile(folder / "x", np.float32).reshape(BATCHES, -1, *workload.row_shape)
    y = np.fromfile(folder / "y", np.float32).reshape(*x.shape[:2], -1)
    inputs = x.astype(np.int64) if workload.vocabulary else x
    return list(zip(inputs, y if workload.regression else y[..., 0].astype(np.int64), strict=True))


def read_weights(folder: Path, shapes: list[tuple[int, ...]]) -> list[Array]:
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    parts = np.split(np.fromfile(folder / "weights", np.float32), ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def play_rounds(
    train: Callable[[list[int]], float | None],
    loss: Callable[[], float],
    wait: Callable[[], object],
) -> None:
    """For each number on standard input, time that many steps, and print the time and the loss.

    ``train`` takes the batches' indices. It returns the seconds that count, if not all of them do.
    """
    done = 0
    for line in sys.stdin:
        indices = [number % BATCHES for number in range(done, done + int(line))]
        wait()
        began = time.perf_counter()
        counted = train(indices)
        wait()
        seconds = time.perf_counter() - began
        done += len(indices)
        print("result", counted or seconds, loss(), flush=True)


def play(
    step: Callable[[int], object], loss: Callable[[], float], wait: Callable[[], object]
) -> None:
    def train(indices: list[int]) -> None:
        for index in indices:
            step(index)

    play_rounds(train, loss, wait)


def play_steps(trainer: tb.Trainer, batches: list[list[Array]], wait: Callable[[], object]) -> None:
    def step(index: int) -> None:
        trainer.train_batch(*batches[index])
        trainer.step()

    play(step, lambda: trainer.evaluate(batches[:1])["loss"], wait)


def ours(
    model: object,
    workload: Workload,
    folder: Path,
    devices: str,
    threads: int,
    wait: Callable[[], object],
) -> None:
    batches, is_synchronised = read_batches(workload, folder), "OWN_STATISTICS" not in os.environ
    optimizer = tb.Adam(workload.rate) if workload.adam else tb.SGD(workload.rate)
    loss = "l2" if workload.regression else "cross_entropy"
    with tb.Trainer(
        model, loss, optimizer, devices, threads=threads, sync_batch_norm=is_synchronised
    ) as trainer:
        own = [[np.array_split(a, trainer.world_size)[trainer.rank] for a in b] for b in batches]
        play_steps(trainer, own, wait)
