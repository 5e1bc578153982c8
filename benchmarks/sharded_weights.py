"""Time shard_weights beside a hand-written fully_shard loop, on a small Llama and two CPU ranks."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import torch
from torch import Tensor, distributed

import trainbridge as tb
from contenders import Contender, Running
from on_torch import join_ranks
from report import Measurement, require_same_loss
from workloads import BATCHES, play

RANKS, ROWS, TOKENS, WORDS, RATE = 2, 4, 64, 2048, 1e-4  # The rows are each rank's.
STEP_TARGET, MEMORY_TARGET = 1.05, 1.1
Parts = tuple[Callable[[int], object], Callable[[], float], Callable[[], object]]


def llama() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes: dict[str, Any] = {"hidden_size": 256, "intermediate_size": 688, "vocab_size": WORDS}
    config = LlamaConfig(**sizes, num_hidden_layers=4, num_attention_heads=4, use_cache=False)
    return LlamaForCausalLM(config)


def adamw(weights: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(weights, RATE, fused=True)


def by_hand(batches: list[dict[str, Tensor]], folder: Path) -> Parts:
    """It saves as PyTorch advises, with each rank writing its own shards."""
    from torch.distributed.checkpoint.state_dict_saver import save
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = llama(), init_device_mesh("cpu", (RANKS,))
    for layer in (*model.model.layers, model):
        fully_shard(layer, mesh=mesh)
    optimizer = adamw(model.parameters())

    def step(index: int) -> None:
        model(**batches[index]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    @torch.no_grad()
    def loss() -> float:
        distributed.all_reduce(total := model(**batches[0]).loss)
        model.reshard()
        return float(total / RANKS)

    def save_all() -> None:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        save(state, checkpoint_id=folder / "by-hand")

    return step, loss, save_all


def ours(batches: list[dict[str, Tensor]], folder: Path) -> Parts:
    trainer = tb.Trainer(llama(), None, adamw, "cpu:0", threads=1, shard_weights=True)

    def step(index: int) -> None:
        trainer.train_batch(batches[index], None)
        trainer.step()

    return (
        step,
        lambda: trainer.evaluate(batches[:1])["loss"],
        lambda: trainer.save(folder / "ours"),
    )


def contend(who: str, folder: Path) -> None:
    torch.set_num_threads(1)
    join_ranks(RANKS, "gloo")
    random = torch.Generator().manual_seed(distributed.get_rank())
    ids = torch.randint(WORDS, (BATCHES, ROWS, TOKENS), generator=random)
    batches = [{"input_ids": each, "labels": each} for each in ids]
    step, loss, save = (ours if who == "ours" else by_hand)(batches, folder)
    saves = [save] * 2

    def save_and_score() -> float:
        """Between the first rounds, so that saving counts in the peak and not in the time."""
        if saves:
            saves.pop()()
        return loss()

    play(step, save_and_score, distributed.barrier)


def measure(folder: Path, rounds: int, warm_up: int) -> dict[str, Measurement]:
    with ExitStack() as stack:
        running = {}
        for who in "ours", "by-hand":
            meeting = {"STORE": (folder / f"{who}.store").as_uri(), "GLOO_SOCKET_IFNAME": "lo"}
            command = [sys.executable, __file__, "--as", who, "--folder", str(folder)]
            contender = Contender(command, meeting | {"HF_HUB_OFFLINE": "1"}, RANKS)
            running[who] = Running(contender, folder / f"{who}.log", stack)
        results = {who: Measurement() for who in running}
        for number in range(-warm_up, rounds):
            for who in reversed(running) if number % 2 else running:
                milliseconds, loss = running[who].train(1)
                results[who].losses.append(loss)
                results[who].milliseconds += [milliseconds] * (number >= 0)
        for who, result in results.items():
            result.mebibytes = running[who].peak_mebibytes()
    require_same_loss("llama", results)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--warm-up", type=int, default=2, help="rounds that are not timed")
    parser.add_argument("--as", dest="who", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.who:
        contend(options.who, options.folder)
        return
    with tempfile.TemporaryDirectory() as scratch:
        our, hand = measure(Path(scratch), options.rounds, options.warm_up).values()
    ratios = [a / b for a, b in zip(our.milliseconds, hand.milliseconds, strict=True)]
    low, middle, high = quantiles(ratios)
    print("| | Ours | By hand | Ratio | Target |\n| --- | --- | --- | --- | --- |")
    times = f"{median(our.milliseconds):.0f} | {median(hand.milliseconds):.0f}"
    print(f"| Step, ms | {times} | {middle:.2f} ({low:.2f} to {high:.2f}) | {STEP_TARGET} |")
    peaks = f"{our.mebibytes:.0f} | {hand.mebibytes:.0f} | {our.mebibytes / hand.mebibytes:.2f}"
    print(f"| Peak of both ranks, MiB | {peaks} | {MEMORY_TARGET} |")


if __name__ == "__main__":
    main()
