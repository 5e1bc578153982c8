"""One contender on one GPU. Arguments: CONTENDER WORKLOAD FOLDER DEVICE THREADS.

A CPU device runs the same code, less the pinning, the streams and the capture.
"""

import copy
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import trainbridge as tb
from networks import network
from workloads import BATCHES, WORKLOADS, Workload, play, play_rounds, read_batches

REPLICAS = 8
Pair = list[Tensor]


class Uploader:
    """Keeps the next batch on its way, on a stream of its own, while this one computes."""

    def __init__(self, batches: list[Pair], device: torch.device) -> None:
        self._batches, self._device = batches, device
        self._streams = torch.get_device_module(device)
        self._copying = self._streams.Stream()
        self._ahead = self._upload(0)

    def take(self, index: int) -> Pair:
        """Batches must be taken in order."""
        computing = self._streams.current_stream()
        computing.wait_stream(self._copying)
        taken, self._ahead = self._ahead, self._upload((index + 1) % BATCHES)
        for tensor in taken:
            if tensor.is_cuda:
                tensor.record_stream(computing)
        return taken

    def _upload(self, index: int) -> Pair:
        with self._streams.stream(self._copying):
            return [t.to(self._device, non_blocking=True, copy=True) for t in self._batches[index]]


def captured(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Warm a step up, which trains, and return what replays it."""
    streams = torch.get_device_module(device)
    side = streams.Stream()
    streams.synchronize()
    with streams.stream(side):
        for _ in range(3):
            step()
    if device.type == "cpu":
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay


def by_hand(
    model: nn.Module, workload: Workload, batches: list[Pair], device: torch.device, graph: bool
) -> None:
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    capturable = graph and device.type == "cuda"
    adam = torch.optim.Adam(model.parameters(), workload.rate, fused=True, capturable=capturable)
    uploader = Uploader(batches, device)

    def loss_of(x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, workload.bf16, cache_enabled=not graph):
            return functional.cross_entropy(model(x), y)

    def train(x: Tensor, y: Tensor) -> None:
        adam.zero_grad()
        loss_of(x, y).backward()
        adam.step()

    @torch.no_grad()
    def loss() -> float:
        model.eval()
        value = loss_of(*(tensor.to(device) for tensor in batches[0])).item()
        model.train()
        return value

    wait = torch.get_device_module(device).synchronize
    if not graph:
        play(lambda index: train(*uploader.take(index)), loss, wait)
        return
    fixed = [tensor.to(device, copy=True) for tensor in batches[0]]
    untrained = copy.deepcopy(model.state_dict())
    replay = captured(partial(train, *fixed), device)
    # Undo the warm-up, in place, since the graph holds this memory.
    model.load_state_dict(untrained)
    for state in adam.state.values():
        torch._foreach_zero_(list(state.values()))

    def step(index: int) -> None:
        torch._foreach_copy_(fixed, uploader.take(index))
        replay()

    play(step, loss, wait)


def through_fit(trainer: tb.Trainer, batches: list[Pair], wait: Callable[[], None]) -> None:
    def train(indices: list[int]) -> None:
        trainer.fit([batches[index] for index in indices], progress=False)

    play_rounds(train, lambda: trainer.evaluate(batches[:1])["loss"], wait)


def on_many_replicas(
    trainer: tb.Trainer, batches: list[Pair], wait: Callable[[], None], whole_step: bool
) -> None:
    """With two rows a replica the card has little to do, so the time is mostly the host's."""
    tiny = [[tensor[: 2 * REPLICAS] for tensor in pair] for pair in batches]

    def train(indices: list[int]) -> float | None:
        launching = 0.0
        for index in indices:
            began = time.perf_counter()
            trainer.train_batch(*tiny[index])
            launching += time.perf_counter() - began
            trainer.step()
        return None if whole_step else launching

    play_rounds(train, lambda: trainer.evaluate(tiny[:1])["loss"], wait)


def main(who: str, name: str, folder: str, place: str, threads: str) -> None:
    workload, model = WORKLOADS[name], network(name)
    on_cpu = place.startswith("cpu")
    device = torch.device("cpu" if on_cpu else place.replace("gpu", "cuda"))
    batches = [list(map(torch.from_numpy, pair)) for pair in read_batches(workload, Path(folder))]
    if not on_cpu:
        torch.cuda.set_device(device)
        batches = [[tensor.pin_memory() for tensor in pair] for pair in batches]
    if not who.startswith("ours"):
        torch.set_num_threads(int(threads))
        by_hand(model, workload, batches, device, graph=who == "bare-graph")
        return
    count = REPLICAS if who.startswith(f"ours-{REPLICAS}") else 1
    places = [f"cpu:{index}" if on_cpu else place for index in range(count)]
    options: dict[str, Any] = {"precision": "bf16" if workload.bf16 else "fp32"}
    options["graphs"] = who != "ours-fit"
    wait = torch.get_device_module(device).synchronize
    adam = tb.Adam(workload.rate)
    with tb.Trainer(model, "cross_entropy", adam, places, threads=int(threads), **options) as ours:
        if count == 1:
            through_fit(ours, batches, wait)
        else:
            on_many_replicas(ours, batches, wait, whole_step=who.endswith("step"))


if __name__ == "__main__":
    main(*sys.argv[1:])
