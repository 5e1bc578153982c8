"""Time trainbridge beside DDP, DJL, Gluon and hand-written loops, in interleaved rounds."""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from contenders import HERE, Running, compile_java, line_up
from report import Measurement, draw_chart, require_same_loss, tables
from workloads import (
    BESIDE_DDP,
    BESIDE_PEERS,
    DJL_PROGRAMS,
    LARGE_ON_GPU,
    SMALL_ON_GPU,
    WORKLOADS,
    write_data,
)

DESCRIBE_PYTHON = """
import sys, torch
locked = getattr(sys, "_is_gil_enabled", lambda: True)()
print(f"launch ran on Python {sys.version.split()[0]}, with the GIL {'on' if locked else 'off'}.")
"""


def write_inputs(name: str, folder: Path, options: argparse.Namespace) -> int:
    """Return the steps that suit a round of such batches."""
    workload = WORKLOADS[name]
    write_data(workload, options.rows or options.batch_factor * workload.rows, folder)
    if name in (*BESIDE_PEERS, "distilbert"):  # Java and MXNet read the weights from a file.
        subprocess.run([sys.executable, HERE / "on_torch.py", "weights", name, folder], check=True)
    return max(1, workload.steps // options.batch_factor)


def measure(name: str, folder: Path, options: argparse.Namespace) -> dict[str, Measurement]:
    everyone = line_up(name, folder, options.devices.split(","), options.python)
    chosen = {who: each for who, each in everyone.items() if who in (options.only or everyone)}
    if not chosen:
        return {}
    folder.mkdir()
    usual_steps = DJL_PROGRAMS.get(name) or write_inputs(name, folder, options)
    steps = options.steps or usual_steps
    with ExitStack() as stack:
        running = {
            who: Running(contender, folder / f"{who}.log", stack)
            for who, contender in chosen.items()
        }
        results = {who: Measurement() for who in running}
        for number in range(-options.warm_up, options.rounds):
            for who in reversed(running) if number % 2 else running:
                time.sleep(0.05)  # For the last one's threads to stop spinning.
                milliseconds, loss = running[who].train(steps)
                results[who].losses.append(loss)
                if number >= 0:
                    results[who].milliseconds.append(milliseconds)
        for who, result in results.items():
            result.mebibytes = running[who].peak_mebibytes()
    if alike := {who: result for who, result in results.items() if chosen[who].whole_batch}:
        require_same_loss(name, alike)
    return results


def default_workloads(devices: list[str]) -> list[str]:
    if devices[0].startswith("cpu"):
        return [*BESIDE_DDP, "resnet18", "tensors", "launch", "distilbert", *DJL_PROGRAMS]
    return [*SMALL_ON_GPU, *LARGE_ON_GPU, *(BESIDE_PEERS if len(devices) > 1 else ())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="cpu:0,cpu:1", help="such as gpu:0,gpu:1")
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=[*WORKLOADS, *DJL_PROGRAMS],
        help="by default, as suits the devices",
    )
    parser.add_argument("--only", nargs="+", metavar="CONTENDER", help="such as: ours ddp loop")
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--warm-up", type=int, default=2, help="rounds that are not timed")
    parser.add_argument("--steps", type=int, help="in each round")
    parser.add_argument("--batch-factor", type=int, default=1, help="multiplies each batch's rows")
    parser.add_argument("--rows", type=int, help="in each batch, to try a large model quickly")
    parser.add_argument("--python", default=sys.executable, help="runs the launch workload")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="needs matplotlib")
    options = parser.parse_args()
    names = options.workloads or default_workloads(options.devices.split(","))
    with_java = not options.only or any("java" in who or "djl" in who for who in options.only)
    with tempfile.TemporaryDirectory() as scratch:
        if with_java and set(names) & {*BESIDE_PEERS, "distilbert", *DJL_PROGRAMS}:
            compile_java(Path(scratch))
        measured = {name: measure(name, Path(scratch, name), options) for name in names}
    results = {name: column for name, column in measured.items() if column}
    if not results:
        parser.error(f"none of {', '.join(options.only)} takes part in {', '.join(names)}")
    print(tables(results), end="\n\n", flush=True)
    if "launch" in results:
        subprocess.run([options.python, "-c", DESCRIBE_PYTHON], check=True)
    if options.chart:
        draw_chart(results, options.chart)


if __name__ == "__main__":
    main()
