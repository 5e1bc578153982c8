"""The ratios of step times that the project aims for."""

from dataclasses import dataclass

from workloads import (
    BESIDE_DDP,
    BESIDE_PEERS,
    DJL_PREDICTION,
    DJL_TRAINING,
    LARGE_ON_GPU,
    SMALL_ON_GPU,
)


@dataclass(frozen=True)
class Target:
    """``above``'s time over ``below``'s, as a geometric mean over the workloads."""

    measure: str
    above: str
    below: str
    workloads: tuple[str, ...]
    bound: float
    at_least: bool = False


def _each(
    measure: str, above: str, below: str, names: tuple[str, ...], bound: float, least: bool = False
) -> list[Target]:
    return [Target(measure, above, below, (name,), bound, least) for name in names]


_ON_PYTORCH = "djl-pytorch", "djl-on-ours-pytorch"
TARGETS = [
    *_each("One GPU, graphs off", "ours-fit", "tuned-loop", (*SMALL_ON_GPU, *LARGE_ON_GPU), 1.10),
    *_each("One GPU, graphs on", "ours-graphs", "bare-graph", LARGE_ON_GPU, 1.05),
    Target("What graphs gain", "tuned-loop", "ours-graphs", SMALL_ON_GPU, 2.0, at_least=True),
    *_each("Launching 8 replicas", "ours-8-launch", "ours-graphs", LARGE_ON_GPU, 0.5),
    Target("Two devices", "ddp", "ours", BESIDE_PEERS, 1.3, at_least=True),
    *_each("Two devices", "ddp", "ours", BESIDE_DDP, 1.0, least=True),
    Target("Synchronised BatchNorm", "ours", "ours-own-statistics", ("resnet18",), 1.15),
    Target("Synchronised BatchNorm", "ours", "ddp", ("resnet18",), 1.0),
    *_each("One device", "ours-one-device", "loop", ("mlp", "tensors"), 1.15),
    Target("A second replica, with the GIL off", "two-replicas", "one-replica", ("launch",), 1.05),
    Target("Two ranks", "ours-ranks", "ddp", BESIDE_PEERS, 1.0),
    Target("Two ranks", "ours-ranks", "ddp", ("mlp",), 1.1),
    Target("From Java", "ours-java", "ours", ("mlp",), 1.15),
    *_each("From Java", "ours-java", "ours", ("wide", "cnn", "transformer"), 1.05),
    Target("A pretrained model from Java", "djl-on-ours-pytorch", "ours", ("distilbert",), 1.05),
    Target("DJL's training", *_ON_PYTORCH, (*DJL_TRAINING,), 1.2, at_least=True),
    *_each("DJL's training", *_ON_PYTORCH, (*DJL_TRAINING,), 1.0, least=True),
    Target("DJL's predictors", *_ON_PYTORCH, (*DJL_PREDICTION,), 0.7, at_least=True),
    Target("DJL's loose arrays", *_ON_PYTORCH, ("djl-loose",), 0.5, at_least=True),
    Target("DJL on MXNet", "djl-mxnet", "djl-on-ours-mxnet", BESIDE_PEERS, 1.3, at_least=True),
    *_each("DJL's API against ours", "djl-on-ours-pytorch", "ours-java", BESIDE_PEERS, 1.1),
    *_each("A Java loop by hand", "ours-java-by-hand", "ours-java", BESIDE_PEERS, 1.25),
    Target(
        "A Java loop by hand, on two devices",
        "ours-java-by-hand-one-share",
        "ours-java-by-hand",
        ("wide",),
        1.4,
        at_least=True,
    ),
]
