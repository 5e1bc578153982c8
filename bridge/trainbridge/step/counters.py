"""What a trainer counts as its steps go by."""

import math
from collections.abc import Sequence
from time import perf_counter

from trainbridge.engines.contract.step import Setup
from trainbridge.step.batch_norm_cost import BatchNormCost
from trainbridge.step.gradient_check import Verdict
from trainbridge.step.host_bound import HostBoundDetector
from trainbridge.step.records import LaunchedStep
from trainbridge.values.timings import Timings
from trainbridge.values.totals import Total


class Counters:
    def __init__(self, setup: Setup) -> None:
        self.steps = self.skipped_steps = self.loads = 0
        self.passes_a_step = 1
        self.common_divisor = 1.0  # An earlier step's weight, which all the ranks know.
        self.timings = Timings([0.0] * len(setup.devices))
        self.host_bound = HostBoundDetector(setup)
        self.batch_norm = BatchNormCost(len(setup.devices))

    @property
    def weights_version(self) -> tuple[int, int]:
        """It changes with each update and each load, which may leave ``steps`` as it was."""
        return self.steps, self.loads

    def take_timings(self) -> Timings:
        taken, self.timings = self.timings, Timings([0.0] * len(self.timings.compute))
        return taken

    def time_pass(self, seconds: Sequence[float]) -> float:
        """Take each device's seconds, and return the longest."""
        for index, spent in enumerate(seconds):
            self.timings.compute[index] += spent
        return max(seconds)

    def count(self, step: LaunchedStep, is_async: bool) -> None:
        assert step.judged is not None
        self.steps += step.judged.verdict is Verdict.UPDATE
        self.skipped_steps += step.judged.verdict is Verdict.SKIP
        self.passes_a_step = step.pending.passes or self.passes_a_step
        waited = self.time_pass(step.waits) if is_async else 0.0
        self.host_bound.note(step.pending.launching, waited)
        self.batch_norm.note(step.pending.rows / (step.pending.passes or 1), step.pending.launching)
        self.timings.steps += 1
        self.timings.reduce += step.decided - step.began - (0 if step.request.is_late else waited)
        self.timings.update += (step.launched or perf_counter()) - step.decided

    def follow_divisor(self, loss: Total) -> None:
        if loss.weight and math.isfinite(loss.weight):
            self.common_divisor = abs(loss.weight)
