"""The gradients that one replica has added up in the pending step."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import repeat
from operator import attrgetter, is_not

import torch
from torch import Tensor

from trainbridge.engines.common.sharding import BucketLayout
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.copies.parameter_index import ParameterIndex
from trainbridge.engines.torch.device.streams import DeviceStreams, on
from trainbridge.engines.torch.gradients.buckets import Bucket
from trainbridge.engines.torch.gradients.tripwires import clear_grad

_grad = attrgetter("grad")


class Accumulator:
    """They lie in buckets with these layouts. With none, it keeps autograd's own tensors."""

    def __init__(
        self,
        index: ParameterIndex,
        parameters: Sequence[Tensor],
        streams: DeviceStreams,
        layouts: Sequence[BucketLayout],
    ) -> None:
        self._index, self._parameters, self._streams = index, parameters, streams
        self._members = [list(layout.places) for layout in layouts]
        with on(streams.computing):
            self.buckets = [Bucket(layout, parameters) for layout in layouts]
        streams.keep(bucket.flat for bucket in self.buckets)
        self._views = {i: view for bucket in self.buckets for i, view in bucket.views.items()}
        self.filled = [streams.new_event() for _ in layouts]
        self.arrives_late = False  # Whether a gradient has ever come after its bucket was taken.
        self.has_taken = False  # Anything of the present pass.
        self._expected: Sequence[bool] | None = None
        self.clear()

    def clear(self) -> None:
        # None records a parameter that no shard has reached.
        self.held: list[Tensor | None] = [None] * len(self._parameters)
        self.sparse_rows: dict[int, Tensor] = {}  # Which rows a sparse gradient has touched.
        self.dense: set[int] = set()
        self.written = [False] * len(self._members)

    def clear_grads(self) -> None:
        for parameter in self._parameters:
            if parameter.grad is not None:
                clear_grad(parameter)

    def any_left(self) -> bool:
        return any(map(is_not, map(_grad, self._parameters), repeat(None)))

    def take_all(self) -> None:
        """Move what autograd has left on the parameters into the pending step."""
        for bucket in range(len(self._members)):
            self._take_bucket(bucket)
        self._hold(self._fresh(range(len(self._parameters))))

    def take_over(self, earlier: "Accumulator", positions: Mapping[int, int]) -> None:
        """Go on with another's pending step. ``positions`` maps its parameters' to ours."""
        self.clear_grads()
        for old, new in positions.items():
            self._parameters[new].grad = earlier.held[old]
        if self.any_left():
            self.take_all()
        self.sparse_rows = {
            positions[i]: x for i, x in earlier.sparse_rows.items() if i in positions
        }
        self.dense = {positions[i] for i in earlier.dense if i in positions}

    @contextmanager
    def filling(self, on_filled: Callable[[int], None]) -> Iterator[None]:
        """Take each bucket as soon as backward has ended it, in order, and say so.

        That also frees autograd's own tensors, so that the gradients are never held twice.
        """
        expected, sent = self._expected or self._index.trained, 0
        awaited = [
            [self._parameters[i] for i in each if expected[i] and self._index.trained[i]]
            for each in self._members
        ]

        def send_next() -> None:
            nonlocal sent
            self._take_bucket(sent)
            on_filled(sent)
            sent += 1

        def send_ready(_: Tensor) -> None:
            while sent < len(awaited) - 1 and all(p.grad is not None for p in awaited[sent]):
                send_next()

        # A hook takes the GIL, so only the weight and bias that a bucket should end with get one.
        hooks = [
            parameter.register_post_accumulate_grad_hook(send_ready)
            for members in awaited[:-1]
            for parameter in members[-2:]
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        late = (p.grad is not None for each in self._members[:sent] for p in self._trained_in(each))
        if any(late):
            self.arrives_late = True
            self._streams.wait_for_collectives()  # They may be reading the bucket.
        while sent < len(awaited):
            send_next()
        if self.any_left():
            self.take_all()
        self._expected = [gradient is not None for gradient in self.held]

    @contextmanager
    def rehearsal(self) -> Iterator[list[int]]:
        """Forget what a capture seems to add. The list then holds the parameters it reached."""
        held, written = self.held, list(self.written)
        reached: list[int] = []
        self.held = [None] * len(held)
        try:
            yield reached
            reached += (index for index, view in enumerate(self.held) if view is not None)
            if self.sparse_rows:
                raise RuntimeError("the rows of a sparse gradient differ from batch to batch")
        finally:
            self.held, self.written = held, written
            self.clear_grads()

    def note_replayed(self, reached: Iterable[int]) -> None:
        for index in reached:
            self.held[index] = self._views[index]
        self.written = [True] * len(self._members)
        # Without external events, a graph cannot say by itself when each bucket is filled.
        for event in () if compat.HAS_EXTERNAL_EVENTS else self.filled:
            self._streams.mark(event)

    def _trained_in(self, indices: Iterable[int]) -> Iterator[Tensor]:
        return (self._parameters[index] for index in indices if self._index.trained[index])

    def _take_bucket(self, bucket: int) -> None:
        fresh = self._fresh(self._members[bucket])
        fixed = self.buckets[bucket]
        with self._streams.back_on_own_stream():
            (fixed.add if self.written[bucket] else fixed.write)(fresh)
        self.written[bucket] = True
        for index in fresh:
            self.held[index] = fixed.views[index]
        self._streams.mark(self.filled[bucket])

    def _fresh(self, indices: Iterable[int]) -> dict[int, Tensor]:
        fresh, self.has_taken = {}, True
        for index in indices:
            parameter = self._parameters[index]
            if (gradient := parameter.grad) is None:
                continue
            parameter.grad = None
            if not self._index.trained[index]:
                continue
            if gradient.is_sparse:
                self._note_rows(index, gradient)
                gradient = gradient.to_dense()
            elif index in self.sparse_rows:
                self.dense.add(index)
            fresh[index] = gradient
        return fresh

    def _note_rows(self, index: int, gradient: Tensor) -> None:
        if index not in self.sparse_rows:
            if self.held[index] is not None:
                self.dense.add(index)
            self.sparse_rows[index] = torch.zeros(len(gradient), device=gradient.device)
        self.sparse_rows[index][compat.sparse_indices(gradient)[0]] = 1

    def _hold(self, fresh: dict[int, Tensor]) -> None:
        """Make autograd's tensors our own, so that the rest of the step can work in place."""
        seen = set()
        for index, gradient in fresh.items():
            if (held := self.held[index]) is not None:
                held.add_(gradient)
                continue
            # Autograd can give two parameters one gradient's memory.
            parameter = self._parameters[index]
            memory = gradient.data_ptr() - gradient.storage_offset() * gradient.itemsize
            if memory in seen or gradient.stride() != parameter.stride() or gradient.requires_grad:
                gradient = torch.empty_like(parameter).copy_(gradient.detach())
            seen.add(memory)
            self.held[index] = gradient
