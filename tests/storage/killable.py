"""A training run to be killed. Its arguments are FOLDER and, if it is to pause, a MOMENT.

Each batch is a moment, and so is each save, once its draft is written. At the chosen one it prints
a line and waits for standard input.
"""

import hashlib
import itertools
import os
import sys
from pathlib import Path

import numpy as np

import trainbridge as tb

folder, chosen = sys.argv[1], sys.argv[2:]
moments, fsync = itertools.count(), os.fsync


def moment(kind):
    if chosen == [str(next(moments))]:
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
mx = tb.import_mxnet()  # It starts in a fraction of PyTorch's time.
nn = mx.gluon.nn
model = nn.Sequential()
model.add(nn.Dense(8), nn.BatchNorm(), nn.Dropout(0.3), nn.Dense(3))
random = np.random.default_rng(0)
data = tb.ArrayDataset(random.normal(size=(60, 4)), random.integers(3, size=60), 8, shuffle=True)
rate = tb.schedules.cosine(0.05, 80)
with tb.Trainer(model, "cross_entropy", tb.Adam(rate), "cpu:0,cpu:1", seed=0) as trainer:
    history = trainer.fit(
        data, None, 10, listeners=[Batches()], checkpoint_dir=folder, checkpoint_every=3
    )
    weights = b"".join(array.tobytes() for array in trainer.state_dict().values())
print("end", trainer.steps, hashlib.sha256(weights).hexdigest(), history)
