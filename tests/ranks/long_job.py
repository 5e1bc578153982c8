"""A run with checkpoints. Its arguments are FOLDER, EPOCHS, and the step at which rank 1 dies."""

import os
import signal
import sys

import torch

import trainbridge as tb
from reference import rows

folder, epochs, fatal_step = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])


class Mortal(tb.Listener):
    def on_training_begin(self, progress):
        if progress.trainer.rank == 0:
            print("from step", progress.trainer.steps, flush=True)

    def on_training_batch(self, progress):
        first_try = os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0"
        if (progress.trainer.rank, progress.trainer.steps, first_try) == (1, fatal_step, True):
            os.kill(os.getpid(), signal.SIGKILL)


torch.manual_seed(0)
model = torch.nn.Linear(4, 3)
timeout = float(os.environ.get("TIMEOUT", "120"))
with tb.Trainer(
    model, "cross_entropy", tb.Adam(0.01), "cpu:0", seed=0, rank_timeout=timeout
) as trainer:
    data = tb.ArrayDataset(*rows(37), batch_size=9, shuffle=True)
    trainer.fit(
        data,
        None,
        epochs,
        listeners=[Mortal()],
        progress=False,
        checkpoint_dir=folder,
        checkpoint_every=2,
    )
    if trainer.rank == 0:
        print("weights", *trainer.state_dict()["weight"].ravel())
