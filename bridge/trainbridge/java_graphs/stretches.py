"""Running a stretch of a recurring graph as one function, which needs no GIL.

Each call into an engine hands the GIL to another device's thread, and then waits to get it back.
For small operations that takes longer than they do.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from trainbridge.engines.contract.operations import Operations, Tensor

Function = Callable[..., Tensor]
_LEAST_STEPS = 3
_RUNS_BEFORE_TRACING = 8  # Tracing costs about as much as these could have saved.


class Step(NamedTuple):
    position: int
    function: Function
    operands: Sequence[int]
    spent: Sequence[int]  # The values that it is the last to use.
    is_pure: bool  # Whether it only calls kernels, and the same ones whatever the values.
    is_in_place: bool  # Whether it may write over its first operand.


def run(steps: Iterable[Step], values: list[Tensor]) -> None:
    """Fill in ``values``, which holds the leaves, and last of all a tensor of the device."""
    for position, function, operands, spent, _, _ in steps:
        values[position] = function(*[values[operand] for operand in operands])
        for operand in spent:
            values[operand] = None


def in_stretches(ops: Operations, steps: Sequence[Step]) -> Callable[[list[Tensor]], None]:
    """Return what runs the steps. Its kernels are those of ``run``, so no bit of a result moves."""
    parts: list[Callable[[list[Tensor]], None]] = []
    for is_pure, group in groupby(steps, lambda step: step.is_pure):
        own = list(group)
        is_worth_it = is_pure and len(own) >= _LEAST_STEPS
        parts.append(_Stretch(ops, own) if is_worth_it else partial(run, own))

    def run_all(values: list[Tensor]) -> None:
        for part in parts:
            part(values)

    return run_all


class _Stretch:
    def __init__(self, ops: Operations, steps: Sequence[Step]) -> None:
        self._ops, self._steps, self._runs = ops, steps, 0
        made = {step.position for step in steps}
        spent = {position for step in steps for position in step.spent}
        self._read = sorted({operand for step in steps for operand in step.operands} - made)
        self._left, self._spent = sorted(made - spent), sorted(spent - made)
        self._traced: _Traced | None = None

    def __call__(self, values: list[Tensor]) -> None:
        self._runs += 1
        if self._runs == _RUNS_BEFORE_TRACING:
            self._traced = self._trace(values)
        traced = self._traced
        if traced is None or repr([values[i] for i in traced.numbers]) != traced.constants:
            run(self._steps, values)
            return
        results = traced.function(*[values[i] for i in traced.tensors])
        for position, result in zip(self._left, results, strict=True):
            values[position] = result
        for position in self._spent:
            values[position] = None

    def _trace(self, values: Sequence[Tensor]) -> "_Traced | None":
        tensors = [i for i in self._read if self._ops.is_tensor(values[i])]
        numbers = [i for i in self._read if i not in tensors]
        if any(isinstance(values[i], bool) for i in numbers):  # PyTorch's tracer fails on one.
            return None

        def compute(*given: Tensor) -> tuple[Tensor, ...]:
            own = list(values)
            for position, tensor in zip(tensors, given, strict=True):
                own[position] = tensor
            run(self._steps, own)
            return tuple(own[position] for position in self._left)

        # Tracing is a run of its own, and the real one follows it.
        overwritten = {step.operands[0] for step in self._steps if step.is_in_place}
        examples = [self._ops.copy(values[i]) if i in overwritten else values[i] for i in tensors]
        function = self._ops.trace(compute, examples)
        constants = repr([values[i] for i in numbers])  # As text, since 0.0 == -0.0.
        return None if function is None else _Traced(function, tensors, numbers, constants)


class _Traced(NamedTuple):
    function: Function
    tensors: Sequence[int]
    numbers: Sequence[int]  # These are frozen into it, so it serves only while they stay the same.
    constants: str
