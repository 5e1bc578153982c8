"""One replica's part of a pass: what a program may ask of PyTorch."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from trainbridge.engines.contract import Pass, Peers, Setup
from trainbridge.engines.replica import divisor_of
from trainbridge.engines.scoring.scores import CrossEntropy, Score
from trainbridge.engines.torch import intercept, layout, operations, products, randomness, sync_norm
from trainbridge.engines.torch.head import TorchHead
from trainbridge.engines.torch.inputs import InputTypes
from trainbridge.engines.torch.lanes import Lane, on_all
from trainbridge.engines.torch.trial import Habits
from trainbridge.values.batch import Batch, arrays_of, unpacked
from trainbridge.values.outputs import map_tensors
from trainbridge.values.scopes import NOTHING
from trainbridge.values.trees import Array, Tree, call_with

Value = TypeVar("Value")
Result = TypeVar("Result")
# How to make one of a pass's inputs on the host, and its type on the device.
Source = tuple[Callable[[Batch, Pass], Any], torch.dtype | None]
_rate = attrgetter("p")
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Bench:
    """What stays the same from one pass of a replica to the next."""

    setup: Setup
    lane: Lane
    lanes: Sequence[Lane]
    habits: Habits
    module: nn.Module
    parameters: Sequence[Tensor]

    def __post_init__(self) -> None:
        modules = list(self.module.modules())
        self.types = InputTypes(self.module)
        self.call: Any = torch.compile(self.module) if self.setup.compile else self.module
        self.sync_layers = [m for m in modules if isinstance(m, nn.SyncBatchNorm)]
        self.recurrent = [m for m in modules if isinstance(m, nn.RNNBase)]
        self.dropouts = [m for m in modules if isinstance(m, nn.modules.dropout._DropoutNd)]
        self.convolves = not self.setup.compile and layout.can_change_layout(self.module)
        on_cpu = not (self.lane.runs_behind or self.setup.compile)
        self.multiplies = on_cpu and self.setup.precision == "fp32" and products.would_gain(modules)


class TorchWork:
    ops = operations

    def __init__(
        self,
        bench: Bench,
        shard: Batch,
        plan: Pass,
        peers: Peers,
        fixed: Iterator[Tensor] | None = None,
    ) -> None:
        """While a graph is captured, the inputs are the ``fixed`` tensors, in turn."""
        self._bench, self._lane, self._fixed = bench, bench.lane, fixed
        self.shard, self.plan = shard, plan
        self.peers = _Waiting(peers, bench.lane) if plan.meets else None
        self.sources: list[Source] = []
        self.divisor: Callable[[Pass], float] = lambda plan: plan.divisor or 1.0
        self._records = bench.setup.graphs and bench.lane.runs_behind
        self._in_sync_layer: list[None] = []
        self._in_loss = False

    def scope(self) -> AbstractContextManager[object]:
        """Set up what must hold in forward, in the loss, and in a forward that backward repeats."""
        bench, lane = self._bench, self._lane
        side_by_side = bench.setup.is_split and not (lane.takes_turns or lane.has_turn)
        randomness.this_thread.generator = lane.generator if side_by_side else None
        tables = []
        if side_by_side and (bench.habits.drops or any(map(_rate, bench.dropouts))):
            tables.append(intercept.own_dropout())
        # In inference any handler would turn a transformer layer's own fast path off.
        if bench.multiplies and self.plan.training:
            tables.append(intercept.faster_products())
        if bench.recurrent and bench.setup.precision != "fp32":
            tables.append(intercept.recurrence_in_float32())
        if self.peers and self.plan.training and (bench.sync_layers or bench.setup.sync_batch_norm):
            tables.append(intercept.synchronised(self.peers, self._synchronises))
        if not (tables or bench.sync_layers or bench.convolves):
            return NOTHING
        with ExitStack() as stack:
            if bench.sync_layers:
                stack.enter_context(
                    sync_norm.as_plain_layers(bench.sync_layers, self._in_sync_layer)
                )
            if bench.convolves:
                stack.enter_context(layout.ChannelsLast())
            if tables:
                stack.enter_context(intercept.Intercept(intercept.combined(tables)))
            return stack.pop_all()

    def put(self, make: Callable[[Batch], Any], dtype: Any = None) -> Tensor:
        return self._put((lambda shard, _: make(shard), dtype))

    def labels(self, batch: Batch | None, narrowed_to: Tensor | None) -> Tree:
        def dtype_of(y: Array) -> torch.dtype | None:
            if y.dtype.kind == "f":
                return None if narrowed_to is None else narrowed_to.dtype
            return None if y.dtype.kind == "b" else torch.int64

        if batch is None:
            return self._put_all("labels", dtype_of)
        upload = self._lane.upload
        return unpacked(lambda y: upload(operations.host_tensor(y), dtype_of(y)), batch.labels)

    def forward(self, taken: list[CrossEntropy] | None = None) -> Tree:
        bench = self._bench
        inputs = self._put_all("inputs", bench.types.of)
        if taken is None and bench.setup.precision == "fp32":
            return call_with(bench.call, inputs)
        with ExitStack() as stack:
            if taken is not None:
                stack.enter_context(intercept.Intercept(intercept.counting(taken)))
            if dtype := _AUTOCAST.get(bench.setup.precision):
                # A capture must not find weights that an earlier pass has cast.
                kind, cached = self._lane.device.type, self._fixed is None
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=cached))
            output = call_with(bench.call, inputs)
        return map_tensors(operations.widened, output, operations.is_tensor) if dtype else output

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._in_loss = True
        try:
            with intercept.mixing_types():
                if all(lane.device.type == "cpu" for lane in self._bench.lanes):
                    return function(*arguments)
                with intercept.OnDevice(self._lane.device):
                    return function(*arguments)
        finally:
            self._in_loss = False

    def backward(self, loss: Score) -> None:
        # A loss that reaches no parameter has zero gradients, which the step reports.
        seed = self.seed_for(loss, is_whole=self.shard.rows == self.plan.batch.rows)
        if seed is not None:
            intercept.backward((loss.sum,), (seed,))

    def backward_from(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        pairs = [(x, g) for x, g in zip(outputs, gradients, strict=True) if x.requires_grad]
        self._lane.keep(gradients)
        intercept.backward(tuple(x for x, _ in pairs), tuple(gradient for _, gradient in pairs))

    def seed_for(self, loss: Score, is_whole: bool) -> Tensor | None:
        weighed = Score(None, None if loss.weight is None else _without_tensor(loss.weight))
        divisor = self.divisor = lambda plan: divisor_of(weighed, plan, is_whole)
        if not (isinstance(loss.sum, Tensor) and loss.sum.requires_grad):
            return None
        if not self._records:
            # Always a new one: it may end as a parameter's gradient, which the update writes.
            return torch.full_like(loss.sum, self.plan.loss_scale / divisor(self.plan))
        shape = tuple(loss.sum.shape)
        return self._put(
            (lambda _, plan: np.full(shape, plan.loss_scale / divisor(plan)), loss.sum.dtype)
        )

    @contextmanager
    def head(self) -> Iterator[TorchHead]:
        bench, generator = self._bench, randomness.this_thread.generator
        randomness.this_thread.generator = None
        try:
            head = TorchHead(self.seed_for, bench.lane.device, bench.parameters, bench.habits)
            with on_all(bench.lanes), self._lane.own_turn(), head.guarding():
                yield head
        finally:
            randomness.this_thread.generator = generator

    def _synchronises(self) -> bool:
        return bool(self._in_sync_layer) or (
            self._bench.setup.sync_batch_norm and not self._in_loss
        )

    def _put(self, source: Source) -> Tensor:
        if self._records:
            self.sources.append(source)
        if self._fixed is not None:
            return next(self._fixed)
        return make_input(source, self.shard, self.plan, self._lane)

    def _put_all(self, side: str, dtype_of: Callable[[Any], torch.dtype | None]) -> Tree:
        positions = itertools.count()

        def put(array: Any) -> Tensor:
            at = next(positions)
            if self._records:
                x = self._put(
                    (lambda shard, _: arrays_of(getattr(shard, side))[at], dtype_of(array))
                )
            else:
                x = _placed(array, dtype_of(array), self._lane)
            # The model may differentiate by its input.
            return x.detach().requires_grad_() if getattr(array, "requires_grad", False) else x

        return unpacked(put, getattr(self.shard, side))


def make_input(source: Source, shard: Batch, plan: Pass, lane: Lane) -> Tensor:
    make, dtype = source
    return _placed(make(shard, plan), dtype, lane)


def _placed(array: Array | Tensor, dtype: torch.dtype | None, lane: Lane) -> Tensor:
    x = operations.as_tensor(array)
    return lane.upload(x.detach() if x.requires_grad else x, dtype)


def _without_tensor(weight: Any) -> Any:
    """A weight on the device cannot be read here. It stands as any that is not known."""
    return () if isinstance(weight, Tensor) else weight


class _Waiting:
    """Peers, for a replica that gives up its turn with the generator while it waits for them."""

    def __init__(self, peers: Peers, lane: Lane) -> None:
        self._peers, self._lane = peers, lane
        self.has_ranks = peers.has_ranks
        self.across_ranks, self.reduce = peers.across_ranks, peers.reduce

    def meet(
        self, topic: str, value: Value, combine: Callable[[list[Value]], Sequence[Result]]
    ) -> Result:
        with self._lane.own_turn(False):
            return self._peers.meet(topic, value, combine)

    def all_sum(self, topic: str, array: Array) -> Array:
        with self._lane.own_turn(False):
            return self._peers.all_sum(topic, array)
