"""One replica's part of a pass: what a program may ask of MXNet."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import autograd, nd

from trainbridge.engines.common.collectives import YieldingPeers, all_sum
from trainbridge.engines.common.numerics import divisor_of
from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.contract.program import Pass, Peers
from trainbridge.engines.contract.scores import Score, SeenLoss
from trainbridge.engines.contract.step import Setup
from trainbridge.engines.contract.terms import Factor, Term
from trainbridge.engines.mxnet import operations, sync_norm
from trainbridge.engines.mxnet.habits import Habits
from trainbridge.engines.mxnet.inputs import InputTypes, run_block
from trainbridge.engines.mxnet.interfaces import for_us, for_user
from trainbridge.engines.mxnet.parameter_index import ParameterIndex
from trainbridge.engines.mxnet.runtime import enqueueing
from trainbridge.engines.mxnet.sync_layers import SyncLayers
from trainbridge.engines.mxnet.term_tape import TermTape, following
from trainbridge.engines.mxnet.threads import ThreadState
from trainbridge.values.batch import Batch, unpacked
from trainbridge.values.outputs import map_tensors
from trainbridge.values.scopes import NOTHING
from trainbridge.values.trees import Array, Tree


@dataclass
class ReplicaContext:
    """What stays the same from one pass of a replica to the next."""

    setup: Setup
    thread: ThreadState
    parameter_index: ParameterIndex
    habits: Habits
    sync_layers: SyncLayers
    input_types: InputTypes
    sparse: dict[int, list[Tensor]]  # Where it leaves sparse gradients for the reducer.
    # Gluon has one set of arrays for a GPU, even if it is listed twice. So replicas that share one
    # copy their gradients out, and all but the first bring batch statistics of their own.
    shares_context: bool = False
    own_statistics: dict[Any, Tensor] = field(default_factory=dict)
    _seed: tuple[object, Tensor] = None, None

    @property
    def context(self) -> mx.Context:
        return self.thread.context

    def seed_like(self, head: Tensor, value: float) -> Tensor:
        """Return what backward starts from. Most often the last step's will do."""
        if (wanted := (value, head.shape, head.dtype)) != self._seed[0]:
            with autograd.pause():
                self._seed = wanted, nd.full(head.shape, value, self.context, head.dtype)
        return self._seed[1]

    @contextmanager
    def turn(self, wanted: bool = True) -> Iterator[None]:
        """Have the engine and the block to ourselves, or with ``wanted`` false give them up."""
        self._switch(wanted)
        try:
            yield
        finally:
            self._switch(not wanted)

    def _switch(self, on: bool) -> None:
        if on:
            enqueueing.acquire()
        for parameter, other in self.own_statistics.items():
            at = parameter._ctx_list.index(self.context)
            self.own_statistics[parameter], parameter._data[at] = parameter._data[at], other
        if not on:
            enqueueing.release()


class MxnetPassContext:
    """Used during the replica's turn."""

    ops = operations
    seen_losses: Sequence[SeenLoss] = ()

    def __init__(
        self,
        replica: ReplicaContext,
        shard: Batch,
        plan: Pass,
        peers: Peers,
        gradients: dict[int, Tensor],
    ) -> None:
        self._replica, self._gradients, self._peers = replica, gradients, peers
        self.shard, self.plan, self.tape = shard, plan, TermTape()
        self.divisor = plan.divisor or 1.0  # Of the summed loss, in backward.
        self.peers = YieldingPeers(peers, partial(replica.turn, False)) if plan.gathers else None
        self._holds_gluons = True  # Some of the sums may be the arrays that backward overwrites.

    def put(self, make: Callable[[Batch], Any], dtype: Any = None) -> Tensor:
        return operations.on_context(np.asarray(make(self.shard)), self._replica.context, dtype)

    def labels(self, batch: Batch | None, narrowed_to: Tensor | None) -> Tree:
        def place(y: Array) -> Tensor:
            if y.dtype.kind == "f" and narrowed_to is None:
                return operations.on_context(y, self._replica.context)
            real = (
                np.result_type(self._replica.parameter_index.real, "f4")
                if narrowed_to is None
                else narrowed_to.dtype
            )
            return operations.as_gluon_expects(y, self._replica.context, real)

        return unpacked(place, (batch or self.shard).labels)

    def forward(self, with_terms: bool = False) -> Tree:
        replica = self._replica
        self._copy_sums()  # The user's code may run a backward pass of its own.
        with self._beside_others(), following(self.tape if with_terms else None):
            output = run_block(
                replica.setup.model, self.shard.inputs, replica.context, replica.input_types
            )
        return self._for_us(output) if mx.npx.is_np_array() else output

    def call(self, function: Callable[..., Any], *arguments: Any, with_terms: bool = False) -> Any:
        with self._replica.context, following(self.tape if with_terms else None):
            if not mx.npx.is_np_array():
                return function(*arguments)
            originals = {}

            def convert(x: Tensor) -> Any:
                converted = self.tape.carry(x, for_user(x))
                originals[id(converted)] = x, converted
                return converted

            result = function(*map_tensors(convert, arguments, operations.is_tensor))
            if id(result) in originals:
                return originals[id(result)][0]
            return self._for_us(result)

    def factors_of(self, x: object) -> Sequence[Factor]:
        return self.tape.factors_of(x)

    def set_factors(self, x: Tensor, factors: Sequence[Factor]) -> None:
        self.tape.set_factors(x, factors)

    def terms_of(self, scalar: Tensor) -> Sequence[Term]:
        return self.tape.terms_of(scalar, not self.plan.batch.is_rowless)

    def all_sum(self, topic: str, counts: Sequence[float]) -> Sequence[float]:
        return (
            all_sum(self.peers, topic, np.array(counts, float)).tolist() if self.peers else counts
        )

    def backward(self, loss: Score) -> None:
        self.plan.has_begun_backward = True
        self._keep(self.gradients_of(loss, is_whole=self.shard.rows == self.plan.batch.rows))

    def backward_from(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        self.plan.has_begun_backward = True
        if outputs:
            heads = [nd.sum(x * gradient) for x, gradient in zip(outputs, gradients, strict=True)]
            self._keep(self._differentiate(heads, 1.0))

    def gradients_of(self, loss: Score, is_whole: bool = True) -> dict[int, Tensor]:
        """Gluon's loop runs a stock loss's backward from the sum, which also suits float16."""
        if loss.weight is not None and self.plan.program.has_own_loss:
            if is_whole and self.plan.divisor is None and operations.is_tensor(loss.weight):
                loss = Score(loss.sum, operations.to_numpy(loss.weight).item())
            self.divisor = divisor_of(loss, self.plan, is_whole)
        has_graph = operations.is_tensor(loss.sum)
        return self._differentiate([loss.sum], 1 / self.divisor) if has_graph else {}

    @contextmanager
    def head(self) -> Iterator["MxnetHead"]:
        with self._replica.turn():
            yield MxnetHead(self, self._replica, self._keep)

    def _beside_others(self) -> AbstractContextManager[None]:
        """The replicas share the block, and give it up to each other at a BatchNorm."""
        self._replica.habits.begin_forward()
        if not (self.peers and self.plan.training):
            return NOTHING
        return sync_norm.meeting(YieldingPeers(self._peers, self._meeting), self._peers)

    @contextmanager
    def _meeting(self) -> Iterator[None]:
        with self._replica.habits.set_aside(), self._replica.turn(False):
            yield

    def _for_us(self, tree: Tree) -> Tree:
        return map_tensors(lambda x: self.tape.carry(x, for_us(x)), tree, operations.is_tensor)

    def _differentiate(self, heads: list[Tensor], seed: float) -> dict[int, Tensor]:
        replica, context = self._replica, self._replica.context
        self._copy_sums()
        trained = {
            index: replica.parameter_index.parameters[index]
            for index in replica.parameter_index.trained()
        }
        weights = {index: parameter.data(context) for index, parameter in trained.items()}
        for weight in weights.values():
            weight._fresh_grad = False
        # MXNet refuses a graph with no variable in it. With one, the step can say what is wrong.
        heads = [head + replica.thread.anchor.astype(head.dtype, copy=False) for head in heads]
        autograd.backward(heads, [replica.seed_like(head, seed) for head in heads])
        return {i: for_us(trained[i].grad(context)) for i, w in weights.items() if w._fresh_grad}

    def _copy_sums(self) -> None:
        """Backward overwrites, which spares a pass of zeroing. So earlier sums step aside."""
        if self._holds_gluons:
            with autograd.pause():
                self._gradients.update({index: g.copy() for index, g in self._gradients.items()})
        self._holds_gluons = False

    def _keep(self, fresh: dict[int, Tensor]) -> None:
        self._holds_gluons = True
        with autograd.pause():
            for index, gradient in fresh.items():
                if index in self._replica.sparse:
                    self._replica.sparse[index].append(gradient.copy())
                dense = gradient if gradient.stype == "default" else gradient.tostype("default")
                dense = dense.copy() if self._replica.shares_context else dense
                if index in self._gradients:
                    dense += self._gradients[index]
                self._gradients[index] = dense


class MxnetHead:
    def __init__(
        self,
        context: MxnetPassContext,
        replica: ReplicaContext,
        keep: Callable[[dict[int, Tensor]], None],
    ) -> None:
        self._context, self._replica, self._keep = context, replica, keep
        self._homes: dict[int, mx.Context] = {}

    def take(self, x: Tensor | Array, like: Tensor) -> Tensor:
        context = self._replica.context
        with autograd.pause():
            is_ours = operations.is_tensor(x)
            source: Any = x if is_ours else operations.on_context(x, context, like.dtype)
            taken = source.detach().as_in_context(context)
            if self._context.plan.training and np.dtype(like.dtype).kind == "f":
                taken.attach_grad()
        self._homes[id(taken)] = source.context
        return taken

    def backward(self, loss: Score, taken: Sequence[Tensor], trains: bool) -> list[Tensor | None]:
        fresh = self._context.gradients_of(loss)
        if trains:
            self._keep(fresh)
        with autograd.pause():
            return [
                x.grad.as_in_context(self._homes[id(x)])
                if x.grad is not None and x._fresh_grad
                else None
                for x in taken
            ]

    def uses_a_shard(self, loss: Tensor) -> bool:
        return False  # There is no graph to look at.
