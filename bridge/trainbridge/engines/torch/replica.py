"""The model on one PyTorch device: its passes, and its part of the step."""

import math
import traceback
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from trainbridge.devices.cores import (
    available_cores,
    keep_to_cores,
    keep_to_share_of_cores,
    threads_per_device,
)
from trainbridge.engines.contract import Pass, Peers, Reading, Setup, Update
from trainbridge.engines.reach import inside
from trainbridge.engines.replica import checked_magnitude
from trainbridge.engines.scoring.scores import Score, read_back, settled
from trainbridge.engines.torch import operations
from trainbridge.engines.torch.capture import Captured, Graphs
from trainbridge.engines.torch.lanes import HAS_EXTERNAL_EVENTS, Lane
from trainbridge.engines.torch.reducer import Reducer
from trainbridge.engines.torch.share import Share
from trainbridge.engines.torch.statistics import Rollback
from trainbridge.engines.torch.work import Bench, Source, TorchWork, make_input
from trainbridge.engines.watch import generator_states, restore_generators
from trainbridge.errors import TrainBridgeError
from trainbridge.values.batch import Batch, arrays_of, is_array
from trainbridge.values.outputs import map_tensors
from trainbridge.values.scopes import NOTHING
from trainbridge.values.totals import Totals
from trainbridge.values.trees import Tree, map_leaves

Result = TypeVar("Result")
_WORTH_THREADS = 1 << 19  # Bytes.
_WORTH_STACKING = 8


class TorchReplica:
    # The rigging gives it these, once the parameters have shapes.
    bench: Bench
    reducer: Reducer | None = None
    share: Share
    rollback: Rollback | None = None  # The first replica's. The others follow it.
    marked: Callable[[], Sequence[Tensor]] = list
    after_update: Callable[[], None] = staticmethod(lambda: None)

    def __init__(self, setup: Setup, index: int, lane: Lane) -> None:
        self._setup, self._index, self.lane = setup, index, lane
        self.graphs = Graphs(lane, setup.notices, setup.graphs)
        self.leaves_gradients = False  # For the group to take, once no thread can add to them.
        self.key: Hashable | None = None  # Of the coming pass's graph.
        self._scores: list[dict[str, Score]] = []
        self._waited = 0.0
        self._accumulators: list[Any] = []
        self._infers_with_gradients = False
        self._threads, self._in_turns = 0, False

    def start(self) -> None:
        torch.set_grad_enabled(False)
        # Backward stays on this thread. Two replicas on one card would else share autograd's.
        torch.autograd.set_multithreading_enabled(False)
        # Asking first settles this thread's count, which another thread could else override.
        torch.get_num_threads()
        self._all_cores = available_cores()
        self._use_cores()
        self.lane.start()

    def upload(self, shard: Batch) -> Batch:
        def place(leaf: Any) -> Any:
            return self.bench.types.place(leaf, self.lane, ahead=True) if is_array(leaf) else leaf

        inputs = shard.inputs
        # Labels are weighed on the host.
        kept = (
            {"labels": inputs["labels"]} if isinstance(inputs, dict) and "labels" in inputs else {}
        )
        placed = map_leaves(place, inputs)
        return Batch(placed | kept if kept else placed, shard.labels, shard.rows)

    def forward_backward(self, shard: Batch, plan: Pass, peers: Peers) -> float:
        assert self.reducer is not None
        reducer, gradients = self.reducer, self.reducer.gradients[self._index]
        on_filled = partial(peers.reduce, start_sum=reducer.start_sum) if reducer.overlaps else None
        if self.rollback:
            self.rollback.save_once()
        with self._pass():
            if (captured := self.graphs.find(self.key)) is not None:
                scores, divisor = captured.replay(shard, plan, self.lane), captured.divisor
                gradients.note_replayed(captured.reached, marks=not HAS_EXTERNAL_EVENTS)
                for bucket in range(len(gradients.buckets) if on_filled else 0):
                    peers.reduce(bucket, reducer.start_sum)
            else:
                work = TorchWork(self.bench, shard, plan, peers)
                scores, divisor = self._train(work, on_filled, self.leaves_gradients), work.divisor
                self.graphs.note_eager(self.key, work.sources)
        self.lane.end_pass()
        self._scores.append(settled(operations, scores, shard))
        return divisor(plan)

    def evaluate(self, shard: Batch, plan: Pass, peers: Peers) -> Totals:
        scores = self._infer(plan.program.run, shard, plan, peers)
        return read_back(operations, [settled(operations, scores, shard)])[0]

    def predict(self, shard: Batch, plan: Pass, peers: Peers) -> Tree:
        output = self._infer(TorchWork.forward, shard, plan, peers)
        return map_tensors(operations.to_numpy, output, operations.is_tensor)

    def pending_totals(self) -> Totals:
        self._waited += self.lane.wait_for_pass()
        return read_back(operations, self._scores)[0]

    def reduce(self) -> Reading:
        assert self.reducer is not None
        if self.share.is_edited:
            measured = [g for g in self.share.gradients if g is not None]
            measured = [] if self.reducer.all_update and self._index else measured
        else:
            sums, measured = self.reducer.summed(self._index)
            self.share.receive(sums)
        marks = _norms(marked, threads=1) if (marked := self.marked()) else ()
        norms = _norms(measured, self._threads)
        waited, self._waited = self._waited + self.lane.wait_for_pass(), 0.0
        totals, values = read_back(operations, self._scores, [*marks, *norms])
        magnitude = checked_magnitude(operations, math.hypot(*values[len(marks) :]), measured)
        mark = math.hypot(*values[: len(marks)]) if marks else math.nan
        return Reading(totals, magnitude, waited, mark if math.isfinite(mark) else None)

    def update(self, update: Update) -> None:
        assert self.reducer is not None
        self.share.update(update, self.reducer.sparse_rows)
        self.after_update()
        self._end_step(restore=False)

    def discard(self) -> None:
        if self.reducer is not None:
            self.lane.after_sums()
            self.reducer.gradients[self._index].clear_grads()  # Left by a backward that failed.
            self._end_step(restore=True)

    def hold_accumulators(self) -> None:
        """Have all that other threads add to our gradients added on our own stream."""
        with torch.enable_grad():
            trained = (parameter for parameter in self.bench.parameters if parameter.requires_grad)
            self._accumulators = [get_gradient_edge(parameter).node for parameter in trained]

    def due_captures(self, shard: Batch, plan: Pass, generators: Sequence[Any]) -> Any:
        """Return what must be captured before this pass, as one task, or None."""
        sources = self.graphs.due(self.key)
        if not (sources is not None or (self.graphs.is_on and self.share.wants_capture())):
            return None
        return partial(self._capture, shard, plan, sources, generators)

    def _train(
        self, work: TorchWork, on_filled: Callable[[int], None] | None, leaves: bool
    ) -> dict[str, Score]:
        assert self.reducer is not None
        gradients = self.reducer.gradients[self._index]
        filling = gradients.filling(on_filled) if on_filled else NOTHING
        with filling, self._recording(), work.scope():
            scores = work.plan.program.run(work)
        if not (on_filled or leaves):
            gradients.take_all()
        return scores

    def _recording(self) -> AbstractContextManager[Any]:
        return torch.enable_grad()

    def _capture(
        self, shard: Batch, plan: Pass, sources: Sequence[Source] | None, generators: Sequence[Any]
    ) -> None:
        """A capture runs nothing, so the step, the statistics and the generator are untouched."""
        assert self.reducer is not None
        try:
            if self.share.wants_capture():
                self.share.capture(self.reducer.places(self._index))
            if sources is not None:
                self.graphs.add(self.key, self._capture_pass(shard, plan, sources, generators))
        except Exception as error:
            self.share.forget_capture()
            # An error of the batch's own comes again, from the eager pass.
            if not isinstance(error, TrainBridgeError):
                first_line = str(error.__context__ or error).strip().partition("\n")[0]
                self.graphs.give_up(f"a capture failed: {first_line}")

    def _capture_pass(
        self, shard: Batch, plan: Pass, sources: Sequence[Source], generators: Sequence[Any]
    ) -> Captured:
        assert self.reducer is not None
        gradients, can_overlap = self.reducer.gradients[self._index], self.reducer.can_overlap
        self.lane.begin_pass()
        captured = Captured(
            sources, [make_input(s, shard, plan, self.lane).clone() for s in sources]
        )
        peers: Any = None  # A pass that meets is never captured.
        work = TorchWork(self.bench, shard, plan, peers, iter(captured.inputs))

        def run() -> None:
            scores = self._train(work, (lambda _: None) if can_overlap else None, leaves=False)
            captured.scores = {
                name: Score(*map(_detached, score)) for name, score in scores.items()
            }

        host = [
            *inside(self.bench.module).generators,
            *generators,
            *([torch.default_generator] if self.lane.device.type != "cpu" else []),
        ]
        states = generator_states(host)
        try:
            with gradients.rehearsal() as reached:
                captured.launch = self.lane.capture(run)
        finally:
            drew = restore_generators(host, states)
        if drew:
            raise RuntimeError(
                "the pass draws random numbers on the host, which a graph would freeze"
            )
        if self.reducer.gradients[0].any_left():
            self.reducer.gradients[0].clear_grads()
            raise RuntimeError("the pass uses the first device's weights, through a closure")
        if len(work.sources) != len(sources):
            raise RuntimeError("the pass does not take the same path every time")
        captured.sources, captured.divisor, captured.reached = work.sources, work.divisor, reached
        return captured

    def _infer(
        self, run: Callable[[TorchWork], Result], shard: Batch, plan: Pass, peers: Peers
    ) -> Result:
        def attempt(with_gradients: bool) -> Result:
            work = TorchWork(self.bench, shard, plan, peers)
            with self._pass(), torch.set_grad_enabled(with_gradients), work.scope():
                return run(work)

        inputs = arrays_of(shard.inputs)
        if self._infers_with_gradients or any(getattr(x, "requires_grad", False) for x in inputs):
            return attempt(True)
        try:
            return attempt(False)
        except RuntimeError as error:
            if not _was_raised_by_autograd(error):
                raise
        self._infers_with_gradients = True  # The model differentiates its input.
        return attempt(True)

    def _pass(self) -> AbstractContextManager[None]:
        if self._shares_cpus and self.lane.takes_turns != self._in_turns:
            self._use_cores()
        self.lane.begin_pass()
        return self.lane.own_turn() if self.lane.takes_turns else NOTHING

    def _use_cores(self) -> None:
        """CPU replicas side by side keep to their own cores. In turns, each has them all."""
        setup = self._setup
        cpus, threads = sum(not device.is_gpu for device in setup.devices), setup.threads
        self._shares_cpus = cpus > 1 and not setup.devices[self._index].is_gpu
        in_turns = self._shares_cpus and self.lane.takes_turns
        if in_turns:
            keep_to_cores(self._all_cores)
            threads = max(threads, min(cpus * threads, threads_per_device([setup.devices[0]])))
        elif self._shares_cpus:
            keep_to_share_of_cores(self._index, len(setup.devices), threads)
        torch.set_num_threads(threads)
        self._threads, self._in_turns = threads, in_turns

    def _end_step(self, restore: bool) -> None:
        assert self.reducer is not None
        self._scores.clear()
        self._accumulators.clear()
        self.reducer.gradients[self._index].clear()
        self.share.release()
        if self.rollback:  # The first replica.
            self.rollback.end_step(restore=restore)
            self.reducer.end_step()


def _norms(tensors: Sequence[Tensor], threads: int) -> Sequence[Tensor]:
    """Return a few scalars whose own norm is that of all the tensors."""
    large: list[Tensor] = []
    small = list(tensors)
    if threads > 1 and small and small[0].is_cpu:
        # A norm runs on one thread, and a dot product on all.
        small = []
        for x in tensors:
            (large if x.nbytes >= _WORTH_THREADS and x.itemsize > 2 else small).append(x)
    norms = torch._foreach_norm(small) if small else ()
    if len(norms) > _WORTH_STACKING:
        norms = (torch.stack(norms).double().norm(),)
    if not large:
        return norms
    return [*(flat.dot(flat).sqrt() for flat in map(Tensor.flatten, large)), *norms]


def _detached(part: Any) -> Any:
    return part.detach() if isinstance(part, Tensor) else part


def _was_raised_by_autograd(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is torch.autograd.grad.__code__ for frame, _ in frames)
