"""How much faster two one-thread CPU devices train a small CNN than one does."""

import argparse
import copy
import statistics
import time

import numpy as np
import torch
from torch import nn

import trainbridge as tb
from trainbridge.allocator import keep_freed_memory

ROWS = 128


def small_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 5 * 5, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--steps", type=int, default=10, help="in each round")
    options = parser.parse_args()

    keep_freed_memory()  # As the trainbridge command does.
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    batch = random.random((ROWS, 1, 28, 28), np.float32), random.integers(10, size=ROWS)
    model = small_cnn()
    trainers = [
        tb.Trainer(copy.deepcopy(model), "cross_entropy", tb.Adam(1e-4), devices, threads=1)
        for devices in (["cpu:0"], ["cpu:0", "cpu:1"])
    ]
    times: list[list[float]] = [[], []]
    losses = [0.0, 0.0]
    # The rounds alternate, so that a slow spell of the machine hits both. The first is a warm-up.
    for _ in range(1 + options.rounds):
        for index, trainer in enumerate(trainers):
            began = time.perf_counter()
            losses[index] = trainer.fit([batch] * options.steps)[0]["train_loss"]
            times[index].append(1000 * (time.perf_counter() - began) / options.steps)
    for trainer, (_, *rounds), loss in zip(trainers, times, losses, strict=True):
        print(f"{len(trainer.devices)} device(s): {summary(rounds)} ms a step, loss {loss:.4f}")
        trainer.close()
    if abs(losses[0] - losses[1]) > 0.01 * losses[0]:
        raise SystemExit("The losses differ, so the times are not of the same work.")
    print(f"speed-up: {summary([one / two for one, two in zip(*times, strict=True)][1:])}")


def summary(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


if __name__ == "__main__":
    main()
