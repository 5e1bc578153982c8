"""Who takes part, each in processes of its own that sleep between its rounds."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, cast

from trainbridge.jvm.djl_jar import djl_jar_path
from trainbridge.jvm.installation import jar_path
from workloads import DJL_PROGRAMS, LARGE_ON_GPU, WORKLOADS

HERE = Path(__file__).parent
DJL = HERE.parent / "build/djl"
# What the trainbridge command sets in its own process.
ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_TOP_PAD_": str(64 << 20),
}


@dataclass(frozen=True)
class Contender:
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    ranks: int = 1
    whole_batch: bool = True  # If not, its loss cannot be compared with the others'.


def line_up(
    workload: str, folder: Path, devices: list[str], launch_python: str
) -> dict[str, Contender]:
    cores = len(os.sched_getaffinity(0))
    share = max(1, cores // len(devices))
    every, first = ",".join(devices), devices[0]

    def python(script: str, role: str, places: str, threads: int) -> list[str]:
        return [
            sys.executable,
            str(HERE / script),
            role,
            workload,
            str(folder),
            places,
            str(threads),
        ]

    def java(engine: str, places: str) -> list[str]:
        rate, shape = WORKLOADS[workload].rate, ",".join(map(str, WORKLOADS[workload].row_shape))
        return ["OnJava", engine, workload, str(folder), places, str(rate), shape]

    def ranks(role: str, name: str, **more: str) -> Contender:
        meeting = {"STORE": (folder / name).as_uri(), "GLOO_SOCKET_IFNAME": "lo"}
        return Contender(python("on_torch.py", role, every, share), meeting | more, len(devices))

    if workload == "launch":
        command = [launch_python, str(HERE / "on_replicas.py"), workload, str(folder)]
        checkout = {"PYTHONPATH": str(HERE.parent / "bridge")}
        return {
            "one-replica": Contender([*command, "1"], checkout),
            "two-replicas": Contender([*command, "2"], checkout),
        }
    if workload.startswith("gpu-"):
        alone = ["tuned-loop", "ours-fit", "bare-graph", "ours-graphs"]
        many = ["ours-8-launch", "ours-8-step"] if workload in LARGE_ON_GPU else []
        return {
            who: Contender(python("on_one_gpu.py", who, first, cores), whole_batch=who in alone)
            for who in alone + many
        }
    classes = folder.parent
    if workload in DJL_PROGRAMS:
        return _ordinary_djl(workload, classes, every)
    hosted = [sys.executable, "-m", "trainbridge", "java", "-cp", str(classes / "ours")]
    on_djl = [*hosted[:-1], f"{jar_path()}:{classes}/trainbridge-djl.jar:{DJL}/*:{classes}/djl"]
    on_djl.append("-Dai.djl.default_engine=Trainbridge")
    one_share = ",".join(map(str, sorted(os.sched_getaffinity(0))[:share]))
    width = {"OMP_NUM_THREADS": str(share)}
    # Those that are compared stand close, since the speed of a shared machine drifts.
    contenders = {
        "ours-one-device": Contender(python("on_torch.py", "ours", first, cores)),
        "loop": Contender(python("on_torch.py", "peer", first, cores)),
        "ddp-stock-layout": ranks("peer", "stock", STOCK_LAYOUT="1"),
        "ours-ranks": ranks("ours", "ranks"),
        "ddp": ranks("peer", "ddp"),
        "ours-one-share": Contender(python("on_torch.py", "ours", first, share)),
        "ours": Contender(python("on_torch.py", "ours", every, share)),
        "ours-java": Contender([*hosted, *java("PyTorch", every)]),
        "ours-java-child": Contender(
            ["java", "-cp", f"{jar_path()}:{classes}/ours", *java("PyTorch", every)],
            {"TRAINBRIDGE_PYTHON": sys.executable},
        ),
        "ours-java-by-hand": Contender([*hosted, "-Dby.hand=true", *java("PyTorch", every)]),
        "ours-java-by-hand-one-share": Contender(
            ["taskset", "-c", one_share, *hosted, "-Dby.hand=true", *java("PyTorch", first)]
        ),
        "djl-mxnet": Contender(
            [
                "java",
                "-cp",
                f"{DJL}/*:{classes}/djl",
                *java("MXNet", "cpu" if "cpu" in first else every),
            ],
            _offline_djl(classes) | {"OMP_NUM_THREADS": str(cores)},
        ),
        **{
            f"djl-on-ours-{engine.lower()}": Contender(
                [*on_djl, f"-Dtrainbridge.engine={engine}", *java("Trainbridge", every)],
                _offline_djl(classes),
            )
            for engine in ("PyTorch", "MXNet")
        },
        "ours-mxnet": Contender(python("on_mxnet.py", "ours", every, share)),
        "gluon": Contender(python("on_mxnet.py", "peer", every, share), width),
    }
    if workload == "distilbert":
        options = ["-cp", f"{jar_path()}:{classes}/trainbridge-djl.jar:{DJL}/*:{classes}/djl"]
        options += "-Dai.djl.default_engine=Trainbridge", f"-Dtrainbridge.devices={every}"
        pretrained = Contender(
            ["java", *options, "PretrainedStep", str(folder), str(WORKLOADS[workload].rate)],
            _offline_djl(classes) | {"TRAINBRIDGE_PYTHON": sys.executable},
        )
        return {"ours": contenders["ours"], "djl-on-ours-pytorch": pretrained}
    if workload == "strided":
        return {who: contenders[who] for who in ("ours-ranks", "ddp", "ours")}
    if workload == "resnet18":
        own = Contender(contenders["ours"].command, {"OWN_STATISTICS": "1"}, whole_batch=False)
        return {"ddp": contenders["ddp"], "ours": contenders["ours"], "ours-own-statistics": own}
    if workload == "tensors":
        return {who: contenders[who] for who in ("ours-one-device", "loop")}
    if workload != "cnn":  # No other has images to lay out.
        del contenders["ddp-stock-layout"]
    return contenders


def _ordinary_djl(workload: str, classes: Path, devices: str) -> dict[str, Contender]:
    """Both run under plain ``java``. DJL's engine has every core, and ours shares them out."""

    def java(jars: str, engine: str, places: str) -> Contender:
        options = ["-cp", f"{jars}:{classes}/djl", f"-Dai.djl.default_engine={engine}"]
        environment = _offline_djl(DJL.with_name("djl-cache"))  # It unpacks 500 MB.
        return Contender(
            ["java", *options, "OrdinaryDjl", workload, places],
            environment | {"TRAINBRIDGE_PYTHON": sys.executable},
        )

    ours = f"{jar_path()}:{classes}/trainbridge-djl.jar:{DJL}/*"
    return {
        "djl-pytorch": java(f"{DJL}-pytorch/*", "PyTorch", "cpu" if "cpu" in devices else devices),
        "djl-on-ours-pytorch": java(ours, "Trainbridge", devices),
    }


def compile_java(classes: Path) -> None:
    source = (HERE / "OnJava.java").read_text()
    for name, package, jars in (
        ("ours", "dev.trainbridge.", jar_path()),
        ("djl", "ai.djl.", DJL / "*"),
    ):
        file = classes / name / "OnJava.java"
        file.parent.mkdir()
        file.write_text(source.replace("dev.trainbridge.", package))
        subprocess.run(["javac", "-cp", jars, file], check=True)
    options = ["-cp", f"{DJL}/*:{shutil.copy(djl_jar_path(), classes)}", "-d", f"{classes}/djl"]
    programs = HERE / "OrdinaryDjl.java", HERE / "PretrainedStep.java"
    subprocess.run(["javac", *options, *map(str, programs)], check=True)


def _offline_djl(cache: Path) -> dict[str, str]:
    """Otherwise DJL would report home, and download an MXNet of its own."""
    mxnet = importlib.util.find_spec("mxnet")
    return {
        "DJL_OFFLINE": "true",
        "OPT_OUT_TRACKING": "true",
        "DJL_CACHE_DIR": str(cache),
        "MXNET_LIBRARY_PATH": str(Path(mxnet.origin).parent) if mxnet and mxnet.origin else "",
    }


class Running:
    def __init__(self, contender: Contender, log: Path, stack: ExitStack) -> None:
        self._log = log
        errors = stack.enter_context(log.open("w"))
        self._processes = [
            stack.enter_context(
                subprocess.Popen(
                    contender.command,
                    env=os.environ
                    | ALLOCATOR
                    | contender.environment
                    | ({"RANK": str(rank)} if contender.ranks > 1 else {}),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    text=True,
                )
            )
            for rank in range(contender.ranks)
        ]
        for process in self._processes:  # A rank ends only when all have been told to.
            stack.callback(cast(IO[str], process.stdin).close)

    def train(self, steps: int) -> tuple[float, float]:
        """Return the milliseconds that a step took, and the first batch's loss afterwards."""
        for process in self._processes:
            print(steps, file=process.stdin, flush=True)
        answers = [self._answer(cast(IO[str], process.stdout)) for process in self._processes]
        return 1000 * max(seconds for seconds, _ in answers) / steps, answers[0][1]

    def peak_mebibytes(self) -> float:
        ids = [str(process.pid) for process in self._processes]
        lists = [file for pid in ids for file in Path(f"/proc/{pid}/task").glob("*/children")]
        ids += " ".join(file.read_text() for file in lists).split()
        statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in ids)
        return sum(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses))) / 1024

    def _answer(self, output: IO[str]) -> tuple[float, float]:
        for line in output:
            if line.startswith("result "):
                _, seconds, loss = line.split()
                return float(seconds), float(loss)
        raise SystemExit(f"{self._log.stem} ended early:\n{self._log.read_text()}")
