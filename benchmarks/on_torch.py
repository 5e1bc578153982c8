"""One contender on PyTorch. Arguments: weights|ours|peer WORKLOAD FOLDER DEVICES THREADS."""

import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from networks import DistilBert, network
from sync_batch_norm import synchronise_batch_norm
from workloads import WORKLOADS, Workload, ours, play, read_batches


def wait_for(devices: str) -> None:
    for name in devices.replace("gpu", "cuda").split(","):
        if name.startswith("cuda"):
            torch.cuda.synchronize(name)


def join_ranks(count: int, backend: str) -> None:
    rank = int(os.environ["RANK"])
    distributed.init_process_group(backend, os.environ["STORE"], rank=rank, world_size=count)


def by_hand(model: nn.Module, workload: Workload, folder: Path, devices: str, threads: int) -> None:
    """One device's loop. With several devices, this is one of DDP's processes."""
    torch.set_num_threads(threads)
    names = devices.replace("gpu", "cuda").split(",")
    rank = int(os.environ.get("RANK", "0"))
    device = torch.device(names[rank] if "cuda" in names[rank] else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    model.to(device)
    if "STOCK_LAYOUT" not in os.environ:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    trained = model
    if len(names) > 1:
        join_ranks(len(names), "nccl" if device.type == "cuda" else "gloo")
        synchronise_batch_norm(model)
        trained = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, broadcast_buffers=False
        )
    kind = torch.optim.Adam if workload.adam else torch.optim.SGD
    optimizer = kind(model.parameters(), workload.rate, fused=True)
    batches = [tuple(map(torch.from_numpy, pair)) for pair in read_batches(workload, folder)]
    shards = [[array.chunk(len(names))[rank] for array in batch] for batch in batches]

    def loss_of(module: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        output, label = module(x.to(device)), y.to(device)
        if workload.regression:
            return functional.mse_loss(output, label) / 2
        return functional.cross_entropy(output, label)

    def step(index: int) -> None:
        optimizer.zero_grad()
        loss_of(trained, *shards[index]).backward()
        optimizer.step()

    @torch.no_grad()
    def loss() -> float:
        pairs = zip(*(array.chunk(len(names)) for array in batches[0]), strict=True)
        losses = [loss_of(model.eval(), *pair).item() for pair in pairs]
        model.train()
        return float(np.mean(losses))

    play(step, loss, partial(wait_for, names[rank]))


def main(role: str, name: str, folder: str, devices: str = "", threads: str = "1") -> None:
    model = network(name)
    if role == "weights" and isinstance(model, DistilBert):
        model.model.save_pretrained(folder)
    elif role == "weights":
        nn.utils.parameters_to_vector(model.parameters()).numpy(force=True).tofile(
            f"{folder}/weights"
        )
    else:
        if role == "ours" and "RANK" in os.environ:
            join_ranks(len(devices.split(",")), "gloo")
            devices = devices.split(",")[int(os.environ["RANK"])]
        contend = partial(ours, wait=partial(wait_for, devices)) if role == "ours" else by_hand
        contend(model, WORKLOADS[name], Path(folder), devices, int(threads))


if __name__ == "__main__":
    main(*sys.argv[1:])
