"""Capturing one pass. That runs nothing, so the step, statistics and generator are untouched."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainbridge.audit.object_graph import inside
from trainbridge.audit.watch import generator_states, restore_generators
from trainbridge.engines.contract.program import Pass
from trainbridge.engines.contract.scores import Score
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.compat import tree_leaves
from trainbridge.engines.torch.device.graphs import Captured
from trainbridge.engines.torch.device.inputs import Input, make_input
from trainbridge.engines.torch.gradients.accumulator import Accumulator
from trainbridge.engines.torch.pass_context import ReplicaContext, TorchPassContext
from trainbridge.values.batch import Batch

_REACHES_FIRST = "the pass uses the first device's weights or other tensors, through a closure"
_ABOUT_A_TENSOR = "__get__", "__len__", "dim", "numel", "size"


def capture_pass(
    train: Callable[[TorchPassContext], dict[str, Score]],
    replica: ReplicaContext,
    shard: Batch,
    plan: Pass,
    sources: Sequence[Input],
    accumulators: Sequence[Accumulator],
    first_weights: Sequence[Tensor],
    generators: Sequence[Any],
) -> Captured:
    """Raise ``RuntimeError`` if a replay would not do what the pass does."""
    slot = replica.slot
    inputs = [make_input(source, shard, plan, slot.streams).clone() for source in sources]
    context, scores = TorchPassContext(replica, shard, plan, None, iter(inputs)), {}

    def run() -> None:
        with _KeepingToOwn(slot.streams.device, first_weights if slot.index else ()):
            scores.update({n: Score(*map(_detached, each)) for n, each in train(context).items()})

    on_host = [*inside(replica.module).generators, *generators, torch.default_generator]
    states = generator_states(on_host)
    try:
        with accumulators[slot.index].rehearsal() as reached:
            launch = slot.graphs.capture(run)
    finally:
        drew = restore_generators(on_host, states)
    if drew:
        raise RuntimeError("the pass draws random numbers on the host, which a graph would freeze")
    if accumulators[0].any_left():
        accumulators[0].clear_grads()
        raise RuntimeError(_REACHES_FIRST)
    if len(context.sources) != len(sources):
        raise RuntimeError("the pass does not take the same path every time")
    weighed = plan.weighed.pop(id(shard), None)
    return Captured(context.sources, inputs, scores, reached, context.divisor, launch, weighed)


class _KeepingToOwn(compat.FunctionMode):
    """Raises before a capture reaches another replica's stream. CUDA would not say why."""

    def __init__(self, device: torch.device, others: Sequence[Tensor]) -> None:
        super().__init__()
        self._device, self._others = device, {id(x) for x in others if x.requires_grad}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") not in _ABOUT_A_TENSOR:
            for x in (x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)):
                if id(x) in self._others or (x.is_cuda and x.device != self._device):
                    raise RuntimeError(_REACHES_FIRST)
        return func(*args, **(kwargs or {}))


def _detached(part: Any) -> Any:
    return part.detach() if isinstance(part, Tensor) else part
