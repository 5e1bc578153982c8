"""The ``trainbridge`` command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence

from trainbridge.commands import doctor
from trainbridge.commands.smoke.run import smoke
from trainbridge.errors import TrainBridgeError
from trainbridge.jvm import launcher
from trainbridge.jvm.child import serve_parent
from trainbridge.jvm.djl_jar import djl_jar_path
from trainbridge.jvm.installation import jar_path
from trainbridge.values.settings import a_path
from trainbridge.version import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        if words[:1] == ["java"]:  # Its arguments are java's, which argparse would misread.
            launcher.launch(words[1:])
        if words == ["serve"]:  # Not for people: it is how a plain JVM starts Python.
            serve_parent()
        options = _parser().parse_args(words)
        devices = ",".join(filter(None, ",".join(getattr(options, "devices", ())).split(",")))
        if options.command == "demo":
            demo = [options.engine, devices, options.data, "graphs" if options.graphs else ""]
            launcher.launch(["dev.trainbridge.demo.Demo", *demo])
        if options.command == "smoke":
            return 0 if smoke(devices, options.require_gpus, options.junit_xml) else 1
        if options.command == "doctor":
            report = doctor.examine()
            print(json.dumps(report, indent=2) if options.json else doctor.as_text(report))
        else:
            print(jar_path(), *([djl_jar_path()] if options.djl else []), sep=os.pathsep)
    except TrainBridgeError as error:
        print(f"trainbridge: {error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "trainbridge", description="Train on several devices, from Java and from Python."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train a digit classifier from Java")
    demo.add_argument("--engine", type=str.lower, choices=["pytorch", "mxnet"], default="pytorch")
    demo.add_argument(
        "--data", default="", metavar="DIR", help="a folder of MNIST-format files, gzipped or not"
    )
    demo.add_argument(
        "--graphs", action="store_true", help="warn of any step that is no CUDA graph"
    )
    checkup = commands.add_parser("doctor", help="report on the GPUs, the engines and Java")
    checkup.add_argument("--json", action="store_true")
    proof = commands.add_parser("smoke", help="check that training on the devices is right")
    proof.add_argument("--require-gpus", type=int, default=0, metavar="N", help="fail with fewer")
    proof.add_argument("--junit-xml", type=a_path, metavar="FILE", help="write a report there")
    for command in (demo, proof):
        command.add_argument(
            "--devices",
            nargs="+",
            default=[],
            metavar="DEVICE",
            help="such as cpu:0,cpu:1 or gpu:0 gpu:1 (default: every GPU, else two CPU devices)",
        )
    commands.add_parser("java", help="run a Java program, with java's own arguments")
    jars = commands.add_parser("classpath", help="print the path of the jar, to compile against")
    jars.add_argument("--djl", action="store_true", help="add the engine for DJL's own programs")
    return parser
