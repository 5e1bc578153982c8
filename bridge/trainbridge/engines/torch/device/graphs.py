"""A replica's passes as CUDA graphs, one for each shape that keeps coming."""

import threading
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from trainbridge.engines.contract.program import Pass
from trainbridge.engines.contract.scores import Score
from trainbridge.engines.contract.terms import Weighed
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.device.inputs import Input, make_input
from trainbridge.engines.torch.device.rng import ReplicaRng
from trainbridge.engines.torch.device.screening import Screening
from trainbridge.engines.torch.device.streams import CudaStreams, DeviceStreams
from trainbridge.engines.torch.modes import intercept
from trainbridge.values.batch import Batch, outline
from trainbridge.values.notices import Notices

WARM_UPS = 2  # Real passes, run eagerly, in which cuDNN and the allocator make their choices.
MOST_GRAPHS = 16
_MOST_WARMING = 256
_MOST_FRUITLESS = 12  # Changes in a row that come before the graphs have paid for themselves.
_REPLAYS_THAT_PAY = 20
_ROOM = 4
_capturing = threading.Lock()
_failed: list[object] = []  # Captures to which the allocator may still refer.


@dataclass(frozen=True)
class Captured:
    sources: Sequence[Input]
    inputs: Sequence[Tensor]  # Where the graph reads them.
    scores: dict[str, Score]  # Where it leaves them.
    reached: Sequence[int]
    divisor: Callable[[Pass], float]
    launch: Callable[[], None]
    weighed: Weighed | None

    def replay(self, shard: Batch, plan: Pass, streams: DeviceStreams) -> dict[str, Score]:
        fresh = [make_input(source, shard, plan, streams) for source in self.sources]
        compat.foreach_copy_(list(self.inputs), fresh)
        self.launch()
        # The next replay of any graph may write over them.
        scores = {
            name: Score(*(x.clone() if isinstance(x, Tensor) else x for x in score))
            for name, score in self.scores.items()
        }
        if self.weighed:
            plan.weighed[id(shard)] = self.weighed._replace(weight=scores["loss"].weight)
        return scores


def _refuse(function: str) -> None:
    """Raise before CUDA would, which ruins a capture. The debug mode for this is process-wide."""
    raise RuntimeError(f"the pass reads a value back, with {function}")


class GraphCache:
    def __init__(
        self, streams: DeviceStreams, rng: ReplicaRng, notices: Notices, wanted: bool | None
    ) -> None:
        """If ``wanted`` is None, it captures only what is sure to replay exactly, and is silent."""
        self._streams, self._rng, self._notices = streams, rng, notices
        self.is_on, self._is_unasked = wanted is not False and streams.is_async, wanted is None
        self.has_screened = False
        self._captured: dict[Hashable, Captured] = {}
        self._warming: dict[Hashable, tuple[int, Sequence[Input]]] = {}
        self._fruitless = self._replays = 0
        self._pool: Any = None
        # Dropping any graph frees cuBLAS's workspace under the others, so all go at once.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        if self.is_on and isinstance(streams, CudaStreams) and not streams.has_own_stream:
            self.give_up("the card has more replicas than streams")

    def key(self, shard: Batch, plan: Pass, *more: Hashable) -> Hashable | None:
        if not self.is_on or self._rng.reseeds_cudnn:
            return None
        if plan.gathers and plan.traits.graph_key is not None:
            self.explain(
                "the loss, a metric or BatchNorm needs all the devices' rows. RowWise and "
                "sync_batch_norm=False keep each device to its own"
            )
        if plan.gathers or plan.traits.graph_key is None or not shard.is_divisible:
            return None
        how = plan.is_split, plan.findings.loss_on_shards
        return plan.traits.graph_key, how, outline(shard.inputs), outline(shard.labels), *more

    def find(self, key: Hashable | None) -> Captured | None:
        if (captured := self._captured.get(key)) is not None:
            self._replays += 1
        return captured

    @contextmanager
    def screening(self, key: Hashable | None, watched: Container[CodeType]) -> Iterator[None]:
        """Run an eager pass inside. The last one before a capture must show that to be safe."""
        is_last = self._warming.get(key, (0,))[0] == WARM_UPS - 1
        if not (self._is_unasked and is_last and len(self._captured) < MOST_GRAPHS):
            yield
            return
        screening, self.has_screened = Screening(watched), True
        with screening.running():
            yield
        if not screening.is_pure:
            self.give_up("the pass needs Python")

    def note_eager(self, key: Hashable | None, sources: Sequence[Input]) -> None:
        if key is not None and self.is_on:
            self._warming[key] = self._warming.pop(key, (0,))[0] + 1, sources
            if len(self._warming) > _MOST_WARMING:
                del self._warming[next(iter(self._warming))]
                self.explain("hardly any two batches have the same shapes and plain values")

    def due(self, key: Hashable | None) -> Sequence[Input] | None:
        """Return the inputs of a pass that has warmed up and has no graph yet."""
        passes, sources = self._warming.get(key, (0, ()))
        if passes < WARM_UPS:
            return None
        if len(self._captured) >= MOST_GRAPHS:
            self.explain(f"there are over {MOST_GRAPHS} shapes of batch. Pad them to a few lengths")
            return None
        if self._is_unasked and not self._has_room():
            self.give_up("the card is short of memory")
            return None
        return sources

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Record what ``run`` launches, without running it, and return what replays that."""
        device, rng = self._streams.device, self._rng
        graph, state = torch.cuda.CUDAGraph(), rng.generator.get_state()
        if not self._graphs:  # A pool ends with its last graph.
            self._pool = torch.cuda.graph_pool_handle()
        try:
            with _capturing, rng.own_turn(), ExitStack() as ending:
                torch.cuda.synchronize(device)
                torch.cuda.empty_cache()  # A capture cannot free the eager passes' memory itself.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                ending.callback(graph.capture_end)
                with intercept.Intercept(intercept.on_read_backs(_refuse)):
                    run()
        except BaseException:
            # A failed capture leaves its generator unusable, and the allocator still capturing.
            rng.generator = torch.Generator(device).set_state(state)
            compat.end_allocating_to_pool(device, self._pool)
            _failed.append(graph)
            self.forget()
            raise
        self._graphs.append(graph)
        return graph.replay

    def add(self, key: Hashable, captured: Captured) -> None:
        self._captured[key] = captured
        del self._warming[key]

    def forget(self, change: str | None = None) -> None:
        self._captured.clear()
        self._warming.clear()
        self._graphs.clear()
        has_paid, self._replays = self._replays >= _REPLAYS_THAT_PAY, 0
        self._fruitless = 0 if has_paid else self._fruitless + (change is not None)
        if self.is_on and self._fruitless >= _MOST_FRUITLESS:
            self.explain(f"the model or its loss keeps changing, most recently in {change}")
            self.is_on = not self._is_unasked

    def give_up(self, cause: str) -> None:
        self.is_on = False
        self.forget()
        self.explain(cause)

    def explain(self, cause: str) -> None:
        if not self._is_unasked:
            message = f"Some passes run eagerly, and not as graphs, because {cause.rstrip('.')}."
            self._notices.note("graphs", RuntimeWarning(message))

    def _has_room(self) -> bool:
        """Graphs keep their memory beside the eager passes'. A pass that large gains little."""
        free, _ = torch.cuda.mem_get_info(self._streams.device)
        return free >= _ROOM * torch.cuda.memory_reserved(self._streams.device)
