"""A training run to be killed. As a program, its arguments are FOLDER and MOMENT.

Each batch is a moment, and so is each save, once its draft is written. At the chosen one it prints
a line and waits for standard input.
"""

import itertools
import os
import sys
from pathlib import Path

import numpy as np

import trainbridge as tb

MOMENTS = 46


def train(folder, listeners=()):
    nn = tb.import_mxnet().gluon.nn  # It starts in a fraction of PyTorch's time.
    model = nn.Sequential()
    model.add(nn.Dense(8), nn.BatchNorm(), nn.Dropout(0.3), nn.Dense(3))
    random = np.random.default_rng(0)
    data = tb.ArrayDataset(
        random.normal(size=(60, 4)), random.integers(3, size=60), 8, shuffle=True
    )
    optimizer = tb.Adam(tb.schedules.cosine(0.05, 32))
    with tb.Trainer(model, "cross_entropy", optimizer, "cpu:0,cpu:1", seed=0, threads=1) as trainer:
        history = trainer.fit(
            data, None, 4, listeners=listeners, checkpoint_dir=folder, checkpoint_every=3
        )
        return (
            trainer.steps,
            history,
            {name: array.tolist() for name, array in trainer.state_dict().items()},
        )


def train_with_a_pause(folder, chosen):
    moments, fsync = itertools.count(), os.fsync

    def moment(kind):
        if next(moments) == int(chosen):
            print(kind, flush=True)
            sys.stdin.readline()

    class Batches(tb.Listener):
        def on_training_batch(self, progress):
            moment("batch")

    def sync_slowly(descriptor):
        if Path(f"/proc/self/fd/{descriptor}").readlink().suffix == ".partial":
            moment("save")
        fsync(descriptor)

    os.fsync = sync_slowly
    train(folder, [Batches()])


if __name__ == "__main__":
    train_with_a_pause(*sys.argv[1:])
