"""The model on one MXNet context. The replicas run one block, whose parameters span contexts."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import mxnet as mx
from mxnet import autograd, nd

from trainbridge.engines.contract import Pass, Peers, Reading, Update
from trainbridge.engines.mxnet import operations, roster
from trainbridge.engines.mxnet.randomness import Stream
from trainbridge.engines.mxnet.reducer import Reducer
from trainbridge.engines.mxnet.runtime import drain, enqueueing, set_compute_threads, wait_for
from trainbridge.engines.mxnet.share import Share
from trainbridge.engines.mxnet.work import Bench, MxnetWork
from trainbridge.engines.operations import Tensor
from trainbridge.engines.replica import checked_magnitude
from trainbridge.engines.scoring.scores import Score, read_back, settled
from trainbridge.errors import DeviceError
from trainbridge.values.batch import Batch
from trainbridge.values.outputs import map_tensors
from trainbridge.values.totals import Totals
from trainbridge.values.trees import Tree, leaves

# On the CPU, multi_sum_sq takes one element at a time.
_WORTH_A_DOT_PRODUCT = 1 << 17


class MxnetReplica:
    # The group gives it these, once the parameters have shapes.
    reducer: Reducer | None = None
    share: Share

    def __init__(self, bench: Bench, index: int, uses_numpy: bool) -> None:
        self.bench, self._index, self._uses_numpy = bench, index, uses_numpy
        self.seed = bench.setup.seeds[index]
        self.stream = Stream(self.seed)
        self._scores: list[dict[str, Score]] = []
        # The first replica's. One NaN in a batch that is dropped must not spoil them for good.
        self._constants: dict[Any, Tensor] | None = None

    def start(self) -> None:
        context, roster.ours.thread = self.bench.context, True
        mx.npx.set_np(self._uses_numpy, self._uses_numpy)  # An earlier trainer had this thread.
        try:
            with enqueueing:
                # Random state is per thread, and unseeded threads all draw the same dropout masks.
                mx.random.seed(self.seed)
                self.bench.anchor = nd.zeros(1, context) * 1
                self.bench.anchor.attach_grad()
            wait_for([self.bench.anchor])
        except mx.MXNetError as error:
            raise DeviceError(
                f"MXNet cannot run a kernel here: {error} Its wheels have no code for GPUs after "
                "Ada; use PyTorch on those."
            ) from error
        if context.device_type == "cpu":
            set_compute_threads(context, self.bench.setup.threads)

    def upload(self, shard: Batch) -> Batch:
        return shard  # Never asked for: MXNet's own engine overlaps its copies.

    def forward_backward(self, shard: Batch, plan: Pass, peers: Peers) -> float:
        assert self.reducer is not None
        reducer, gradients = self.reducer, self.reducer.gradients[self._index]
        with self.bench.turn():
            self.stream.begin_shard(self.bench.context)
            with self._recording():
                scores = plan.program.run(MxnetWork(self.bench, shard, plan, peers, gradients))
            self._scores.append(settled(operations, scores, shard))
        for bucket in range(len(reducer.plan) if reducer.overlaps else 0):
            peers.reduce(bucket, reducer.start_sum)
        wait_for([*filter(operations.is_tensor, leaves(scores)), *gradients.values()])
        with enqueueing:
            self.stream.end_shard()
        return plan.divisor or 1.0

    def evaluate(self, shard: Batch, plan: Pass, peers: Peers) -> Totals:
        with self.bench.turn():
            scores = plan.program.run(MxnetWork(self.bench, shard, plan, peers, {}))
            scores = settled(operations, scores, shard)
        return read_back(operations, [scores])[0]

    def predict(self, shard: Batch, plan: Pass, peers: Peers) -> Tree:
        with self.bench.turn():
            output = MxnetWork(self.bench, shard, plan, peers, {}).forward()
        return map_tensors(operations.to_numpy, output, operations.is_tensor)

    def pending_totals(self) -> Totals:
        return read_back(operations, self._scores)[0]

    def reduce(self) -> Reading:
        assert self.reducer is not None
        if not self.share.is_edited:
            self.share.receive(self.reducer.summed(self._index))
        gradients = list(self.share.gradients.values())
        totals, squares = read_back(operations, self._scores, self._squares(gradients))
        return Reading(totals, checked_magnitude(operations, math.sqrt(sum(squares)), gradients))

    def update(self, update: Update) -> None:
        assert self.reducer is not None
        self.share.update(update, self.reducer.sparse_rows)
        self._end_step()

    def discard(self) -> None:
        if self.reducer is None:
            return
        parameters = self.bench.roster.parameters
        drain(array for p in parameters for array in (*(p._grad or ()), *(p._data or ())))
        drain([self.bench.anchor.grad])
        with enqueueing:
            for parameter, saved in (self._constants or {}).items():
                for array in parameter._data:
                    saved.copyto(array)
        self._end_step()

    def save_constants_once(self) -> None:
        if self._constants is None:
            with enqueueing:
                self._constants = {p: p._data[0].copy() for p in self.bench.roster.constants()}

    def _recording(self) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = autograd.record()
        return scope

    def _squares(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        on_cpu = self.bench.context.device_type == "cpu"
        large, small = [], []
        with enqueueing:
            for gradient in gradients:
                if on_cpu and gradient.size >= _WORTH_A_DOT_PRODUCT:
                    large.append(gradient.reshape(-1))
                else:  # multi_sum_sq reads all its inputs as the first one's type.
                    small.append(gradient.astype(self.bench.real, copy=False))
            squares = [nd.dot(flat, flat) for flat in large]
            if small:
                squares.append(nd.sum(nd.multi_sum_sq(*small, num_arrays=len(small))))
        return squares

    def _end_step(self) -> None:
        assert self.reducer is not None
        self._scores.clear()
        self._constants = None
        self.reducer.gradients[self._index].clear()
        self.share.release()
        if self._index == 0:
            self.reducer.end_step()
