"""The model on one MXNet context. The replicas run one block, whose parameters span contexts."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from mxnet import autograd, nd

from trainbridge.engines.common.read_back import measured_now, read_back, settled
from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.contract.program import Pass, Peers
from trainbridge.engines.contract.scores import Score
from trainbridge.engines.contract.step import Decision, Measurement, Rule, Update
from trainbridge.engines.mxnet import operations
from trainbridge.engines.mxnet.optimizer_shard import OptimizerShard
from trainbridge.engines.mxnet.pass_context import MxnetPassContext, ReplicaContext
from trainbridge.engines.mxnet.reducer import Reducer
from trainbridge.engines.mxnet.runtime import drain, enqueueing, wait_for
from trainbridge.values.batch import Batch
from trainbridge.values.scopes import NOTHING
from trainbridge.values.totals import Totals
from trainbridge.values.trees import leaves

# On the CPU, multi_sum_sq takes one element at a time.
_WORTH_A_DOT_PRODUCT = 1 << 17


class MxnetReplica:
    def __init__(self, context: ReplicaContext, reducer: Reducer, shard: OptimizerShard) -> None:
        self.context, self._reducer, self.shard = context, reducer, shard
        self._index, self._stream = context.thread.index, context.thread.stream
        self._scores: list[dict[str, Score]] = []
        # The first replica's. One NaN in a batch that is dropped must not spoil them for good.
        self._constants: dict[Any, Tensor] | None = None

    def upload(self, shard: Batch) -> Batch:
        return shard  # Never asked for: MXNet's own engine overlaps its copies.

    def train(self, shard: Batch, plan: Pass, overlaps: bool, peers: Peers) -> float:
        reducer, gradients = self._reducer, self._reducer.gradients[self._index]
        with self.context.turn():
            self._stream.begin_shard(self.context.thread.context)
            context = MxnetPassContext(self.context, shard, plan, peers, gradients)
            with self._recording():
                scores = plan.program.run(context)
            self._scores.append(settled(operations, scores, shard))
        for bucket in range(len(reducer.plan) if overlaps else 0):
            peers.bucket_ready(bucket, reducer.bucket_ready)
        wait_for([*filter(operations.is_tensor, leaves(scores)), *gradients.values()])
        with enqueueing:
            self._stream.end_shard()
        return context.divisor

    def evaluate(self, shard: Batch, plan: Pass, peers: Peers) -> Totals:
        with self.context.turn():
            with autograd.train_mode() if plan.training else NOTHING:
                scores = plan.program.run(MxnetPassContext(self.context, shard, plan, peers, {}))
            scores = settled(operations, scores, shard)
        return read_back(operations, [scores])()

    def pending_totals(self) -> Totals:
        return read_back(operations, self._scores)()

    def take_sums(self) -> dict[int, Tensor]:
        if not self.shard.has_gradients:
            self.shard.receive(self._reducer.owned_slices(self._index))
        return self.shard.gradients

    def measure(self) -> Measurement:
        sums = list(self.take_sums().values())
        gradients = [] if self.context.setup.world.rank else sums  # Every rank has them all.
        return measured_now(operations, self._scores, gradients, self._norms(gradients))

    def decide(self, measurement: Measurement, rule: Rule, peers: Peers) -> Decision:
        raise NotImplementedError("MXNet's steps are decided on the host")

    def apply(self, update: Update, decision: Decision, peers: Peers) -> None:
        if decision.is_blocked:
            self.discard()
            return
        self.shard.update(update, decision.scale * update.rescale, self._reducer.sparse_rows)
        self._end_step()

    def forget_failed_pass(self) -> bool:
        return False  # The error came at a later read, by when all had been added.

    def discard(self) -> None:
        parameters = self.context.parameter_index.parameters
        drain(array for p in parameters for array in (*(p._grad or ()), *(p._data or ())))
        drain([self.context.thread.anchor.grad])
        with enqueueing:
            for parameter, saved in (self._constants or {}).items():
                for array in parameter._data:
                    saved.copyto(array)
        self._end_step()

    def save_constants_once(self) -> None:
        if self._constants is None:
            with enqueueing:
                self._constants = {
                    p: p._data[0].copy() for p in self.context.parameter_index.constants()
                }

    def _recording(self) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = autograd.record()
        return scope

    def _norms(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        on_cpu = self.context.thread.context.device_type == "cpu"
        large, small = [], []
        with enqueueing:
            for gradient in gradients:
                if on_cpu and gradient.size >= _WORTH_A_DOT_PRODUCT:
                    large.append(gradient.reshape(-1))
                else:  # multi_sum_sq reads all its inputs as the first one's type.
                    small.append(gradient.astype(self.context.parameter_index.real, copy=False))
            squares = [nd.dot(flat, flat) for flat in large]
            if small:
                squares.append(nd.sum(nd.multi_sum_sq(*small, num_arrays=len(small))))
            return list(map(nd.sqrt, squares))

    def _end_step(self) -> None:
        self._scores.clear()
        self._constants = None
        self._reducer.gradients[self._index].clear()
        self.shard.release()
        if self._index == 0:
            self._reducer.end_step()
