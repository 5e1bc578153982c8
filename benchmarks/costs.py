"""What audits add to a run of 1,000 steps, and the memory that a weight takes on one of 4 ranks."""

import itertools
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

import trainbridge as tb
from networks import network
from trainbridge.devices.allocator import keep_freed_memory
from trainbridge.step.splitter import Splitter
from workloads import WORKLOADS, read_batches, write_data

STEPS, RUNS, RANKS = 1000, 3, 4


def require_finite(_: nn.Module, inputs: tuple[torch.Tensor]) -> None:
    """A model that reads a value may branch on it, so it is audited more often."""
    if not inputs[0][0].isfinite().all():
        raise ValueError("The input is not finite.")


def share_of_audits(name: str, reads_a_value: bool) -> float:
    """Return the time in audits, and in deciding whether one is due, over all the rest."""
    keep_freed_memory()
    workload, audit, auditing = WORKLOADS[name], Splitter._audit, [0.0]

    def timed_audit(*arguments: Any) -> Any:
        began = time.perf_counter()
        made = audit(*arguments)
        auditing[0] += time.perf_counter() - began
        return made

    with tempfile.TemporaryDirectory() as folder:
        write_data(workload, workload.rows, Path(folder))
        batches = itertools.islice(itertools.cycle(read_batches(workload, Path(folder))), STEPS)
    optimizer = tb.Adam(workload.rate) if workload.adam else tb.SGD(workload.rate)
    model = network(name)
    if reads_a_value:
        model.register_forward_pre_hook(require_finite)
    with (
        tb.Trainer(model, "cross_entropy", optimizer, "cpu:0,cpu:1") as trainer,
        mock.patch.object(Splitter, "_audit", timed_audit),
    ):
        began = time.perf_counter()
        trainer.fit(batches, progress=False)
        return auditing[0] / (time.perf_counter() - began - auditing[0])


def bytes_a_weight(rank: int, store: str) -> float:
    """Return how far the peak of resident memory grows, once a tiny model has loaded the code."""

    def peak_after(model: nn.Module, width: int) -> int:
        with tb.Trainer(model, "l2", tb.Adam(), "cpu:0", threads=1) as trainer:
            trainer.fit([(torch.randn(4, width), torch.randn(4, width))] * 4, progress=False)
            return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=RANKS)
    before = peak_after(nn.Linear(256, 256), 256)
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(96)))
    return (peak_after(model, 1024) - before) / sum(x.numel() for x in model.parameters())


if __name__ == "__main__":
    spawning = multiprocessing.get_context("spawn")
    fixed = [(name, False) for name in ("mlp", "strided", "cnn", "transformer")]
    for workload_name, reads in (*fixed, ("mlp", True), ("strided", True)):
        with spawning.Pool(1, maxtasksperchild=1) as fresh:
            shares = fresh.starmap(share_of_audits, [(workload_name, reads)] * RUNS, 1)
        listed = ", ".join(f"{share:.1%}" for share in sorted(shares))
        print(f"Audits add {listed} on {workload_name}{', if it reads a value' * reads}")
    with tempfile.TemporaryDirectory() as scratch, spawning.Pool(RANKS) as ranks:
        places = [(rank, Path(scratch, "store").as_uri()) for rank in range(RANKS)]
        print(f"A weight takes {max(ranks.starmap(bytes_a_weight, places, 1)):.1f} bytes on a rank")
