"""Time trainbridge beside DDP, DJL, Gluon and a hand-written loop, in interleaved rounds."""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from contenders import HERE, Running, compile_java, line_up
from report import Measurement, draw_chart, require_same_loss, tables
from workloads import WORKLOADS, write_data

WARM_UP_ROUNDS = 2


def measure(name: str, folder: Path, options: argparse.Namespace) -> dict[str, Measurement]:
    workload = WORKLOADS[name]
    folder.mkdir()
    write_data(workload, options.batch_factor * workload.rows, folder)
    subprocess.run([sys.executable, HERE / "on_torch.py", "weights", name, folder], check=True)
    steps = options.steps or max(1, workload.steps // options.batch_factor)
    with ExitStack() as stack:
        running = {
            who: Running(contender, folder / f"{who}.log", stack)
            for who, contender in line_up(name, folder, options.devices.split(",")).items()
            if not options.only or who in options.only
        }
        results = {who: Measurement() for who in running}
        for number in range(-WARM_UP_ROUNDS, options.rounds):
            for who in reversed(running) if number % 2 else running:
                time.sleep(0.05)  # For the last one's threads to stop spinning.
                milliseconds, loss = running[who].train(steps)
                results[who].losses.append(loss)
                if number >= 0:
                    results[who].milliseconds.append(milliseconds)
        for who, result in results.items():
            result.mebibytes = running[who].peak_mebibytes()
    require_same_loss(name, results)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="cpu:0,cpu:1", help="such as gpu:0,gpu:1")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--only", nargs="+", metavar="CONTENDER", help="such as: ours ddp loop")
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--steps", type=int, help="in each round")
    parser.add_argument("--batch-factor", type=int, default=1, help="multiplies each batch's rows")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="needs matplotlib")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not options.only or any("java" in who or who == "djl" for who in options.only):
            compile_java(Path(scratch))
        results = {name: measure(name, Path(scratch, name), options) for name in options.workloads}
    print(tables(results))
    if options.chart:
        draw_chart(results, options.chart)


if __name__ == "__main__":
    main()
