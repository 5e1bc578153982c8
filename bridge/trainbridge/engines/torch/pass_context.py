"""One replica's part of a pass: what a program may ask of PyTorch."""

import itertools
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trainbridge.engines.common.numerics import divisor_of
from trainbridge.engines.contract.program import Pass, Peers
from trainbridge.engines.contract.scores import Score, SeenLoss
from trainbridge.engines.contract.step import Setup
from trainbridge.engines.contract.terms import Factor, Term
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.copies.statistics import normalises_batches
from trainbridge.engines.torch.device.exchange import combined
from trainbridge.engines.torch.device.inputs import (
    Input,
    InputTypes,
    make_input,
    object_on,
    own_copy,
    upload,
)
from trainbridge.engines.torch.device.slot import DeviceSlot
from trainbridge.engines.torch.device.streams import together
from trainbridge.engines.torch.fully_sharded.tied_terms import Ties
from trainbridge.engines.torch.habits import Habits
from trainbridge.engines.torch.head import TorchHead
from trainbridge.engines.torch.modes import batch_norm, intercept, layout, randomness
from trainbridge.engines.torch.modes.forwards import with_forward
from trainbridge.engines.torch.modes.term_tape import TermTape
from trainbridge.engines.torch.ops import onednn, operations
from trainbridge.engines.torch.ops.normalisation import normalise
from trainbridge.values.batch import Batch, arrays_of, unpacked
from trainbridge.values.outputs import map_tensors
from trainbridge.values.scopes import NOTHING
from trainbridge.values.trees import Array, Tree, call_with

_rate = attrgetter("p")
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class ReplicaContext:
    """What stays the same from one pass of a replica to the next."""

    setup: Setup
    slot: DeviceSlot
    slots: Sequence[DeviceSlot]
    habits: Habits
    module: nn.Module
    parameters: Sequence[Tensor]

    def __post_init__(self) -> None:
        modules = list(self.module.modules())
        self.types = InputTypes(self.module, self.habits.input_types)
        self.call: Any = torch.compile(self.module) if self.setup.compile else self.module
        self.sync_layers = [m for m in modules if isinstance(m, nn.SyncBatchNorm)]
        self.has_batch_norm = any(map(normalises_batches, modules))
        self.recurrent = [m for m in modules if isinstance(m, nn.RNNBase)]
        self.dropouts = [m for m in modules if isinstance(m, compat.Dropout)]
        self.has_cards = any(slot.streams.is_async for slot in self.slots)
        self.encoders = [m for m in modules if isinstance(m, nn.TransformerEncoder)]
        self._is_compiled = self.setup.compile or any(map(compat.is_compiled, modules))
        is_plain = not (self.has_cards or self._is_compiled) and self.setup.precision == "fp32"
        self.multiplies = is_plain and onednn.would_gain(modules)
        self._names: dict[int, str] = {}

    @cached_property
    def convolves(self) -> bool:
        """It walks the model's objects, which an audit has no need of."""
        return not self._is_compiled and layout.can_change_layout(self.module)

    @property
    def normalises(self) -> bool:
        return self.has_batch_norm or self.habits.normalises

    def name_of(self, x: Tensor | None) -> str:
        """Name a weight or a buffer as every replica does, or else return nothing."""
        if x is not None and id(x) not in self._names:
            named = (*self.module.named_parameters(), *self.module.named_buffers())
            self._names = {id(tensor): name.rpartition(".")[0] or name for name, tensor in named}
        return self._names.get(id(x), "")


class TorchPassContext:
    ops = operations

    def __init__(
        self,
        replica: ReplicaContext,
        shard: Batch,
        plan: Pass,
        peers: Peers | None,
        fixed: Iterator[Tensor] | None = None,
    ) -> None:
        """While a graph is captured, the inputs are the ``fixed`` tensors, in turn."""
        self._replica, self._streams, self._fixed = replica, replica.slot.streams, fixed
        self.shard, self.plan = shard, plan
        self.peers = peers if plan.gathers else None
        self.sources: list[Input] = []
        self.divisor: Callable[[Pass], float] = lambda plan: plan.divisor or 1.0
        self._records = replica.slot.graphs.is_on
        self._tape: TermTape | None = None
        self._ties = Ties()
        self.is_in_loss = False

    def scope(self) -> AbstractContextManager[object]:
        """Set up what must hold in forward, in the loss, and in a forward that backward repeats."""
        replica, rng = self._replica, self._replica.slot.rng
        side_by_side = replica.setup.is_split and not (rng.takes_turns or rng.has_turn)
        randomness.this_thread.generator = rng.generator if side_by_side else None
        tables = []
        if side_by_side and (replica.habits.drops or any(map(_rate, replica.dropouts))):
            tables.append(intercept.own_dropout())
        if replica.recurrent and replica.setup.precision != "fp32":
            tables.append(intercept.recurrence_in_float32())
        # A function mode would keep attention off its fused path for inference.
        if replica.multiplies and self.plan.training:
            tables.append(intercept.onednn_linear())
        normalises = bool(self.peers and self.plan.training and replica.normalises)
        if normalises and not replica.convolves:
            tables.append({functional.batch_norm: batch_norm.batch_norm})
        if not (tables or replica.sync_layers or replica.encoders or replica.convolves):
            return NOTHING
        with ExitStack() as stack:
            stack.enter_context(self.as_plain_layers())
            if replica.encoders and not replica.setup.compile:
                stack.enter_context(intercept.sparing(replica.encoders))
            if normalises:
                stack.enter_context(batch_norm.normalising(self._normalise))
            if replica.convolves:
                stack.enter_context(layout.ChannelsLast())
            if tables:
                stack.enter_context(intercept.Intercept(intercept.combined(tables)))
            return stack.pop_all()

    def as_plain_layers(self) -> AbstractContextManager[object]:
        layers = self._replica.sync_layers
        return with_forward(layers, batch_norm.as_plain_layer) if layers else NOTHING

    def synchronises(self) -> bool:
        """Tell whether a BatchNorm that runs now is one of the whole batch."""
        by_default = self._replica.setup.sync_batch_norm and not self.is_in_loss
        return by_default or batch_norm.this_thread.is_in_sync_layer

    def put(self, make: Callable[[Batch], Any], dtype: Any = None) -> Tensor:
        return self._put((lambda shard, _: make(shard), dtype))

    def labels(self, batch: Batch | None, narrowed_to: Tensor | None) -> Tree:
        def dtype_of(y: Array) -> torch.dtype | None:
            if y.dtype.kind == "f":
                return None if narrowed_to is None else narrowed_to.dtype
            return None if y.dtype.kind == "b" else torch.int64

        on_device = partial(object_on, self._streams.device)
        if batch is not None:
            return unpacked(
                lambda y: own_copy(y, dtype_of(y), self._streams), batch.labels, on_device
            )
        put = self._putting("labels")
        return unpacked(lambda y: put(y, dtype_of(y)), self.shard.labels, on_device)

    def forward(self, with_terms: bool = False) -> Tree:
        replica, device = self._replica, self._streams.device
        put, on_device = self._putting("inputs"), partial(object_on, device)
        inputs = replica.types.map(put, self.shard.inputs, on_device)
        if not with_terms and replica.setup.precision == "fp32":
            return call_with(replica.call, inputs)
        with self._taping(with_terms):
            if not (dtype := _AUTOCAST.get(replica.setup.precision)):
                return call_with(replica.call, inputs)
            # The cache is the whole process's, and any thread clears it. Nor must a capture use it.
            cached = self._fixed is None and len(replica.slots) == 1
            with torch.autocast(device.type, dtype, cache_enabled=cached):
                output = call_with(replica.call, inputs)
            return map_tensors(operations.widened, output, operations.is_tensor)

    def call(self, function: Callable[..., Any], *arguments: Any, with_terms: bool = False) -> Any:
        self.is_in_loss = True
        try:
            with self._taping(with_terms), intercept.mixing_types():
                if not self._replica.has_cards:
                    return function(*arguments)
                with intercept.OnDevice(self._streams.device):
                    return function(*arguments)
        finally:
            self.is_in_loss = False

    def factors_of(self, x: object) -> Sequence[Factor]:
        return self._tape.factors_of(x) if self._tape else ()

    def set_factors(self, x: Tensor, factors: Sequence[Factor]) -> None:
        if self._tape:
            self._tape.set_factors(x, factors)

    def terms_of(self, scalar: Tensor) -> Sequence[Term]:
        terms = self._tape.terms_of(scalar) if self._tape else [Term(scalar)]
        if self._replica.setup.shards_weights:
            terms = [self._ties.tied(term, scalar) for term in terms]
        if not self._replica.has_cards:
            return terms

        def here(x: Any) -> Any:
            """A penalty that comes through a closure is computed on the first card."""
            return x.to(self._streams.device) if isinstance(x, Tensor) and x.is_cuda else x

        return [
            term._replace(
                core=here(term.core),
                factors=tuple(each._replace(value=here(each.value)) for each in term.factors),
            )
            for term in terms
        ]

    @property
    def seen_losses(self) -> Sequence[SeenLoss]:
        return ()

    def new_tape(self) -> TermTape:
        return TermTape(self._replica.setup.compile)

    def all_sum(self, topic: str, counts: Sequence[Any]) -> Sequence[Any]:
        if self.peers is None:
            return counts
        if any(isinstance(x, Tensor) and x.is_cuda for x in counts):
            like = torch.empty((), dtype=torch.float64, device=self._streams.device)
            each = [x.to(like) if isinstance(x, Tensor) else like.new_full((), x) for x in counts]
            return combined(self.peers, topic, torch.stack(each).detach()).float().unbind()
        doubles = torch.tensor([float(x) for x in counts], dtype=torch.float64, device="cpu")
        totals: list[float] = combined(self.peers, topic, doubles).tolist()
        return totals

    def backward(self, loss: Score) -> None:
        # A loss that reaches no parameter has zero gradients, which the step reports.
        self.plan.has_begun_backward = True
        seed = self.seed_for(loss, is_whole=self.shard.rows == self.plan.batch.rows)
        if seed is not None:
            compat.backward((loss.sum,), (seed,))

    def backward_from(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        self.plan.has_begun_backward = True
        pairs = [(x, g) for x, g in zip(outputs, gradients, strict=True) if x.requires_grad]
        self._streams.keep(gradients)
        compat.backward(tuple(x for x, _ in pairs), tuple(gradient for _, gradient in pairs))

    def seed_for(self, loss: Score, is_whole: bool) -> Tensor | None:
        weighed = Score(None, None if loss.weight is None else _without_tensor(loss.weight))
        divisor = self.divisor = lambda plan: divisor_of(weighed, plan, is_whole)
        if not (isinstance(loss.sum, Tensor) and loss.sum.requires_grad):
            return None
        scale_on_card, shape = self._replica.slot.loss_scale, tuple(loss.sum.shape)

        def on_host(plan: Pass) -> float:
            return ((plan.loss_scale or 1.0) if scale_on_card is None else 1.0) / divisor(plan)

        if self._records:
            seed = self._put((lambda _, plan: np.full(shape, on_host(plan)), loss.sum.dtype))
        else:  # Always a new one: it may end as a parameter's gradient, which the update writes.
            seed = torch.full_like(loss.sum, on_host(self.plan))
        return seed if scale_on_card is None else seed * scale_on_card.to(seed.device)

    @contextmanager
    def head(self) -> Iterator[TorchHead]:
        replica, generator = self._replica, randomness.this_thread.generator
        randomness.this_thread.generator = None
        try:
            head = TorchHead(self.seed_for, self._streams.device, replica.parameters)
            computing = [slot.streams.computing for slot in replica.slots]
            with together(computing), replica.slot.rng.own_turn(), head.guarding():
                yield head
        finally:
            randomness.this_thread.generator = generator

    def _taping(self, wanted: bool) -> AbstractContextManager[object]:
        if wanted and self._tape is None:
            self._tape = self.new_tape()
        return self._tape if wanted and self._tape else NOTHING

    def _normalise(self, mark: Tensor | None, *arguments: Any) -> Tensor | None:
        if not self.synchronises():
            return None
        if (name := self._replica.name_of(mark)) in self.plan.findings.norms_of_weights:
            return None
        return normalise(*arguments, self.peers, name)  # type: ignore[call-arg]

    def _put(self, source: Input) -> Tensor:
        if self._records:
            self.sources.append(source)
        if self._fixed is not None:
            return next(self._fixed)
        return make_input(source, self.shard, self.plan, self._streams)

    def _putting(self, side: str) -> Callable[[Any, torch.dtype | None], Tensor]:
        """Return what places each of the shard's inputs, or its labels, in turn."""
        positions = itertools.count()
        # Java's graphs make their own copies of what may be edited.
        place = own_copy if self._replica.types.real else upload

        def put(array: Any, dtype: torch.dtype | None) -> Tensor:
            at = next(positions)
            if self._records:
                x = self._put((lambda shard, _: arrays_of(getattr(shard, side))[at], dtype))
                x = x.clone() if x.device == getattr(array, "device", None) else x
            else:
                x = place(array, dtype, self._streams)
            # The model may differentiate by its input.
            return x.detach().requires_grad_() if getattr(array, "requires_grad", False) else x

        return put


def was_raised_by_autograd(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is torch.autograd.grad.__code__ for frame, _ in frames)


def _without_tensor(weight: Any) -> Any:
    """A weight on the device cannot be read here. It stands as any that is not known."""
    return () if isinstance(weight, Tensor) else weight
