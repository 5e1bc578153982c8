"""Runs of the user's own model that can be taken back. Nothing is copied until it is written."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trainbridge.audit.host_draws import still_host_draws
from trainbridge.audit.joins import Sketch, weights
from trainbridge.audit.object_graph import ObjectGraph, is_led_back_to, outside
from trainbridge.engines.contract.audit import Findings, Manner, Trace, Written
from trainbridge.engines.contract.program import Pass
from trainbridge.engines.contract.scores import SeenLoss
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.copies.model_state import ModelState
from trainbridge.engines.torch.modes import backends, batch_norm, intercept, lineage, randomness
from trainbridge.engines.torch.modes.memory import has_plain_memory, memory_of
from trainbridge.engines.torch.modes.term_tape import TermTape
from trainbridge.engines.torch.ops.operations import NARROW, to_numpy
from trainbridge.engines.torch.pass_context import (
    ReplicaContext,
    TorchPassContext,
    was_raised_by_autograd,
)
from trainbridge.values.batch import Batch, arrays_of
from trainbridge.values.scopes import NOTHING
from trainbridge.values.trees import Array

_DATA, _NODE = (inspect.getattr_static(Tensor, name).__get__ for name in ("data", "grad_fn"))
_DIVERSIONS = Tensor.register_hook, Tensor.detach_, _DATA, _NODE  # No operation shows them.
_WAYS_OUT = Tensor.numpy, Tensor.__array__, Tensor.__dlpack__  # Each shares a tensor's memory.


@contextmanager
def rehearsing(
    replica: ReplicaContext, manner: Manner, kind: "type[TorchRehearsal] | None" = None
) -> Iterator["TorchRehearsal"]:
    setup, rng = replica.setup, replica.slot.rng
    precision = setup.precision if manner.in_own_precision else "fp32"
    plain = replace(replica, setup=replace(setup, compile=False, precision=precision))
    drawn_so_far, generator = rng.generator.get_state(), randomness.this_thread.generator
    with ExitStack() as stack:
        stack.callback(rng.generator.set_state, drawn_so_far)
        stack.callback(setattr, randomness.this_thread, "generator", generator)
        randomness.this_thread.generator = None
        if replica.slot.streams.is_async or rng.has_turn:
            stack.enter_context(torch.random.fork_rng([]))  # It may draw on the host too.
        if replica.slot.streams.is_async:
            stack.enter_context(backends.without_tf32())
        stack.enter_context(rng.own_turn())
        if manner.training and not (setup.sync_batch_norm or manner.is_live):
            stack.enter_context(_scripted_batch_norm_aside(replica.module))
        rehearsal = (kind or TorchRehearsal)(plain, manner)
        if manner.is_inside_a_pass:
            stack.enter_context(rehearsal.keeping_versions())
        stack.callback(rehearsal.close)
        if not manner.is_live:
            stack.enter_context(still_host_draws(rehearsal.draw_on_host))
        yield rehearsal


class TorchRehearsal:
    def __init__(self, replica: ReplicaContext, manner: Manner) -> None:
        self._replica, self._habits = replica, replica.habits
        self._training, self._with_gradients = manner.training, manner.with_gradients
        self._is_live = manner.is_live
        setup = replica.setup
        self._parts: list[Any] = []
        self._state = ModelState(replica.module, self._parts, setup.callables)
        self._habits.leaks |= is_led_back_to(self._state.python.own, self._state.python.around)
        reached = outside(ObjectGraph(), setup.callables).tensors
        self._habits.loss_has_weights |= any(x.requires_grad for x in reached)
        has_narrow_weights = any(x.dtype in NARROW for x in replica.parameters)
        self.is_rough = has_narrow_weights or setup.precision != "fp32"
        self.collectives: list[str] = []
        self._drew_on_host, self._coin = False, 0.5
        self._sizes: dict[str, float] = {}  # Of the whole sample, at each call of a BatchNorm.
        self._sums: dict[str, Written] = {}
        self._is_sketching = False
        handlers: dict[Any, Any] = dict.fromkeys(_WAYS_OUT, self._expose)
        handlers |= dict.fromkeys(_DIVERSIONS, self._divert) | {Tensor.tolist: self._hand_out}
        if not manner.is_live:
            handlers |= dict.fromkeys(intercept.DROPOUTS, self._dropout)
            handlers |= dict.fromkeys(intercept.RECURRENT, self._recur)
            handlers[functional.batch_norm] = batch_norm.batch_norm
        self._intercept = intercept.Intercept(handlers)

    @property
    def drew(self) -> bool:
        return self._drew_on_host or self._state.stillness.drew

    def draw_on_host(self) -> float:
        self._drew_on_host = True
        return self._coin

    def include(self, part: object) -> None:
        if not any(part is known for known in self._parts):
            self._parts.append(part)
            if isinstance(part, nn.Module):  # Java holds its weights in 32 bits in any case.
                self.is_rough |= any(x.dtype in NARROW for x in part.parameters())
            self._state.restore()
            self._state = ModelState(
                self._replica.module, self._parts, self._replica.setup.callables
            )

    @contextmanager
    def running(
        self, sample: Batch, rows: range, coin: float, meddle: Callable[[], None] | None = None
    ) -> Iterator[TorchPassContext]:
        replica, stillness = self._replica, self._state.stillness
        is_whole = len(rows) == sample.rows
        shard = sample if is_whole else sample.take(slice(rows.start, rows.stop))
        shard = shard if shard.is_divisible else deepcopy(shard)  # The model may edit an object.
        none: Any = None
        plan = Pass(none, none, sample, self._training, Findings(), replica.setup.notices)
        context = _Context(replica, shard, plan, None)
        stillness.begin(rows, sample.rows, coin, self._is_live)
        stillness.meddle, self._coin, self._is_sketching = meddle, coin, False
        self.collectives, self._sums, calls = [], {}, Counter[str]()
        takes_gradients = any(getattr(x, "requires_grad", False) for x in arrays_of(shard.inputs))
        records = self._with_gradients or self._habits.differentiates or takes_gradients
        offloads = self._habits.runs_out_of_memory and replica.has_cards
        try:
            with (
                torch.set_grad_enabled(records),
                torch.autograd.graph.save_on_cpu() if offloads else NOTHING,
                self._state.python.guarding(),
                context.as_plain_layers(),
                batch_norm.normalising(partial(self._batch_norm, context, is_whole, calls)),
                lineage.following_lineage(only_sites=False) if sample.is_rowless else NOTHING,
                self._intercept,
                stillness,
            ):
                yield context
        except RuntimeError as error:
            self._habits.differentiates |= was_raised_by_autograd(error)
            raise
        finally:
            stillness.meddle = None
            self._habits.draws |= stillness.used_default_generator

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Under the modes, a small operation takes ten times as long."""
        with ExitStack() as stack:
            for mode in (self._state.stillness, self._intercept):
                mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]
                stack.callback(mode.__enter__)
            yield

    def gradient_sketch(self, scalar: Any) -> dict[str, Array]:
        """Each gradient is freed at once. Even a small one keeps malloc from reusing the large."""
        sketches: dict[str, Tensor] = {}
        self._is_sketching = True

        def take(name: str, parameter: Tensor) -> None:
            with compat.without_dispatch_modes(), compat.without_function_modes():
                if (gradient := parameter.grad) is not None:
                    parameter.grad = None
                    sketches[name] = sketch_of(gradient) + sketches.get(name, 0)

        if not (isinstance(scalar, Tensor) and scalar.requires_grad):
            return {}
        with ExitStack() as stack:
            with self.unwatched():
                for name, x in self._replica.module.named_parameters():
                    if x.requires_grad:
                        hook = x.register_post_accumulate_grad_hook(partial(take, name))
                        stack.callback(hook.remove)
                self._state.set_gradients_aside()
                seed = torch.ones_like(scalar)
            compat.backward((scalar,), (seed,))
        with self.unwatched():
            return {name: to_numpy(sketch) for name, sketch in sketches.items()}

    def trace(self) -> Trace:
        with compat.without_dispatch_modes(), compat.without_function_modes():
            self._state.stillness.find_unseen_writes()
            trace = self._state.trace(_read, self._habits)
        stillness, written = self._state.stillness, {**trace.written, **self._sums}
        norms = None if self.drew else copy(stillness.norms.values)
        trace = trace._replace(largest=stillness.largest, reads_values=stillness.has_read)
        return trace._replace(written=written, norms=norms, route=stillness.route.mark)

    def keeping_versions(self) -> AbstractContextManager[object]:
        return self._state.keeping_versions()

    def restore(self) -> None:
        self._state.restore()

    def close(self) -> None:
        del (
            self._intercept
        )  # Its handlers make a cycle, which would keep the weights on their card.
        self.restore()

    def _expose(self, function: Any, x: Tensor, *arguments: Any, **named: Any) -> Any:
        if x.is_cpu:
            with compat.without_dispatch_modes():
                self._state.stillness.expose(x)
        return self._hand_out(function, x, *arguments, **named)

    def _hand_out(self, function: Any, *arguments: Any, **named: Any) -> Any:
        """Python gets these values with no operation that a dispatch mode would see."""
        self._state.stillness.norms.give_up()
        self._state.stillness.has_read = True
        return self._divert(function, *arguments, **named)

    def _divert(self, function: Any, input: Tensor, *rest: Any, **named: Any) -> Any:
        """Backward may then do what no output shows."""
        if input.requires_grad:
            self._state.stillness.route.give_up()
        return function(input, *rest, **named)

    def _dropout(
        self, _: Any, input: Tensor, p: float = 0.5, training: bool = True, **__: Any
    ) -> Any:
        if training and p:
            self._habits.drops = True
            self._habits.draws |= compat.is_in_backward()  # Checkpointing repeats global draws.
        return input * input.new_ones(())  # With something saved, it is recomputed as dropout is.

    def _recur(self, function: Any, *arguments: Any) -> Any:
        """The only float is the rate of dropout, which cuDNN must be told before it sets up."""
        self._habits.draws |= self._training and any(type(x) is float and x for x in arguments)
        return function(*(0.0 if type(x) is float else x for x in arguments))

    def _batch_norm(
        self, context: "_Context", is_whole: bool, calls: Counter[str], mark: Any, *given: Any
    ) -> Any:
        """Divide by the size that the whole sample has there, which keeps the rows apart.

        Its own statistics would too, but would blow rounding up in a deep network.
        """
        x, weight, bias, epsilon, _ = given
        if context.is_in_loss or self._is_live or not self._training:
            return None
        with compat.without_dispatch_modes(), compat.without_function_modes():
            wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))
            wide = wide if x.numel() else wide.new_zeros(1, x.shape[1])
            variance, mean = torch.var_mean(wide, [0, *range(2, wide.ndim)], correction=0)
            own = to_numpy(torch.stack([torch.ones_like(mean), mean, variance + mean.square()]))
        layer = self._replica.name_of(mark)
        name = f"{layer or 'call'} of {len(mean)} channels"
        size = float(np.sqrt(own[2].mean() + epsilon))
        # A checkpoint runs a layer again in backward. That is taken for its last call.
        calls[name] += not compat.is_in_backward()
        call = f"{name} (use {calls[name]})"
        if is_whole and not compat.is_in_backward():
            self._sizes[call] = size
        shape, output = (-1,) + (1,) * (x.ndim - 2), x * (1 / self._sizes.get(call, size))
        if context.synchronises() and not compat.is_in_backward():
            self._habits.normalises = True
            self.collectives.append(call)
            sums = own * (x.numel() // len(mean))
            self._sums[f"the statistics of the BatchNorm {call}"] = Written(sums, "pooled", layer)
            if output.requires_grad:
                with compat.without_function_modes():
                    output.register_hook(partial(self._note_gradient, call))
        output = output if weight is None else output * weight.view(shape)
        return (output if bias is None else output + bias.view(shape)).to(x.dtype)

    def _note_gradient(self, call: str, gradient: Tensor) -> None:
        """One that the user's code takes is pooled too, so all shards must scale it alike."""
        if self._is_sketching:
            return
        with compat.without_dispatch_modes(), compat.without_function_modes():
            square = to_numpy(gradient.detach().double().square().sum().view(1))
        earlier = self._sums.get(name := f"the BatchNorm {call}")
        self._sums[name] = Written(square + (earlier.values if earlier else 0), "gradient")


class _Context(TorchPassContext):
    def new_tape(self) -> TermTape:
        return TermTape(keeps_losses=True)

    @property
    def seen_losses(self) -> Sequence[SeenLoss]:
        return self._tape.seen_losses if self._tape else ()


@contextmanager
def _scripted_batch_norm_aside(model: nn.Module) -> Iterator[None]:
    """Each device is to have its own statistics, and TorchScript cannot be intercepted."""
    scripted = (m for m in model.modules() if "BatchNorm" in getattr(m, "original_name", ""))
    layers = [layer for layer in scripted if layer.training]
    for layer in layers:
        layer.eval()
    try:
        yield
    finally:
        for layer in layers:
            layer.train()


def sketch_of(gradient: Tensor) -> Tensor:
    dense = gradient.detach().to_dense()
    rows = torch.view_as_real(dense) if dense.is_complex() else dense
    rows = rows.reshape(len(rows) if rows.ndim else 1, -1).float()
    return rows @ torch.from_numpy(weights(rows.shape[1], 0)).to(rows)


def _read(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return Sketch.of(x) if isinstance(x, np.ndarray) and x.dtype.kind in "biufc" else repr(x)
    if has_plain_memory(x) and not memory_of(x):  # As a gathered weight has, once it is freed.
        return tuple(x.shape)
    try:
        return Sketch.of(to_numpy(x.detach().to_dense().clone()))
    except (TypeError, RuntimeError):  # NumPy cannot hold it, and the audit must go on.
        return tuple(x.shape)
