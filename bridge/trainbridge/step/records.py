"""What the core knows of a step: as it is asked for, as it is pending, and once launched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.contract.program import Pass, Program
from trainbridge.engines.contract.step import Decision, Measurement, Rule, Update
from trainbridge.engines.contract.terms import Doubt
from trainbridge.scoring.recount import Recount
from trainbridge.step.gradient_check import Judged
from trainbridge.step.splitter import Cut
from trainbridge.values.batch import Batch
from trainbridge.values.totals import Totals

# Reads or edits, in place, the whole batch's gradients by name.
GradientEditor = Callable[[dict[str, Tensor]], None]


class StepRequest(NamedTuple):
    names: Sequence[str]  # Of the scores, with "loss" first.
    update: Update | None = None  # From a caller with a schedule of its own.
    edit: GradientEditor | None = None
    allows_zeros: bool = False  # More batches are to come, so one that teaches nothing is no error.
    # False for a loop that calls ``RankSync.merge_statistics`` before anyone reads them.
    with_statistics: bool = True
    is_late: bool = False  # The caller records it only after it has launched the next passes.
    signal: int = 0  # For all the ranks to hear of.
    gaps_come_last: bool = False  # A rank that has had fewer batches has missed the last ones.


@dataclass
class PendingStep:
    rows: int = 0
    passes: int = 0
    divisor: float | None = None  # Of the losses, in the backward passes.
    launching: float = 0.0  # Seconds.
    way: tuple[bool, ...] = ()  # How the last pass was split. The ranks must agree on it.
    unit: int = 0  # And on that of its weight, where they have one.
    waiting: list[tuple[Batch, Program, Cut]] = field(default_factory=list)
    recounts: list[Recount] = field(default_factory=list)  # Not needed unless more passes come.
    settled: list[Doubt] = field(default_factory=list)


class FailedPass(NamedTuple):
    shards: Sequence[Batch]
    plan: Pass
    ended: dict[int, float]  # The divisor of each shard that got through all the same.

    def noted_on(self, error: Exception) -> Exception:
        vars(error)["_failed_pass"] = self
        return error

    @staticmethod
    def taken_from(error: Exception) -> "FailedPass | None":
        return cast(FailedPass | None, vars(error).pop("_failed_pass", None))


@dataclass
class LaunchedStep:
    request: StepRequest
    update: Update
    rule: Rule
    pending: PendingStep
    rows: int  # Of all the ranks.
    signal: int  # That any rank has had.
    totals: Totals  # Of all the ranks, as soon as they are known.
    way: str  # Of weighing its batches, unless the loss gives their weights.
    waits: list[float]  # Each device's seconds in waiting for its card.
    began: float  # This and the next two are times.
    decided: float = 0.0
    launched: float = 0.0
    measurements: dict[int, Measurement] = field(default_factory=dict)
    decision: Decision | None = None  # The first replica's, once it has applied it.
    own_totals: Totals | None = None
    judged: Judged | None = None
