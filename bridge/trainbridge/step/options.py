"""A trainer's settings, checked once for Python and for Java."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from trainbridge.devices.cores import threads_per_device
from trainbridge.devices.names import Device
from trainbridge.engines.common.numerics import mixed_seed
from trainbridge.engines.contract.step import Setup
from trainbridge.errors import TrainBridgeError
from trainbridge.ranks.world import World
from trainbridge.step.gradient_check import GradientCheck, LossScale
from trainbridge.step.workers import Workers
from trainbridge.values.notices import Notices
from trainbridge.values.settings import one_of, positive, whole_number


@dataclass(frozen=True)
class Options:
    """``Trainer`` says what each means."""

    model: Any
    optimizer: Any
    devices: list[Device]
    _: KW_ONLY
    loss: object = None
    callables: Sequence[object] = ()
    scheduler: object | None = None
    seed: int | None = None
    deterministic: bool = False
    threads: int | None = None
    precision: str = "fp32"
    clip_norm: float | None = None
    reducer: str = "auto"
    strict_gradients: bool = False
    skip_non_finite: bool = False
    graphs: bool | None = None
    compile: bool = False
    sync_batch_norm: bool = True
    split: str = "auto"
    shard_weights: bool = False

    def __post_init__(self) -> None:
        one_of("precision", self.precision, "fp32", "bf16", "fp16")
        one_of("reducer", self.reducer, "auto", "copy", "nccl")
        one_of("split", self.split, "auto", "always")
        if self.seed is not None:
            whole_number("seed", self.seed, least=0)
        if self.threads is not None:
            whole_number("threads", self.threads, least=1)
        if self.clip_norm is not None:
            positive("clip_norm", self.clip_norm)
        if self.compile and len(self.devices) > 1:
            raise TrainBridgeError(
                f"compile=True is for one device in each process, and {len(self.devices)} were "
                "asked for: torch.compile is not safe from several threads. Start a rank for each "
                "device with torchrun, or leave it out and rely on CUDA graphs."
            )

    def gradient_check(self, notices: Notices) -> GradientCheck:
        scale = LossScale() if self.precision == "fp16" else None
        leniency = self.strict_gradients, self.skip_non_finite
        return GradientCheck(*leniency, self.clip_norm, scale, notices)

    def setup(self, world: World, workers: Workers, entropy: Any) -> Setup:
        return Setup(
            model=self.model,
            loss=self.loss,
            callables=self.callables,
            optimizer=self.optimizer,
            scheduler=self.scheduler,
            devices=self.devices,
            run_on=workers.run_on,
            world=world,
            notices=Notices(),
            seeds=[mixed_seed(entropy, world.rank, 1 + i) for i in range(len(self.devices))],
            seeded=self.seed is not None,
            deterministic=self.deterministic,
            threads=int(self.threads or threads_per_device(self.devices)),
            precision=self.precision,
            reducer=self.reducer,
            graphs=bool(self.graphs) if self.compile else self.graphs,
            compile=self.compile,
            sync_batch_norm=self.sync_batch_norm,
            always_splits=self.split == "always",
            shards_weights=self.shard_weights,
        )
