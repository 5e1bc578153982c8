"""The gradients that one replica has added up in the pending step, and their buckets."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, repeat
from operator import attrgetter, is_not

import torch
from torch import Tensor

from trainbridge.engines.torch.lanes import Lane

_ALIGNMENT = 64  # In elements. The fused kernels are slower on memory that is not aligned.
_grad = attrgetter("grad")


class Bucket:
    """One flat buffer, with a view for each of some parameters that is laid out as its weight."""

    def __init__(self, weights: dict[int, Tensor], device: torch.device) -> None:
        sizes = (-(-weight.numel() // _ALIGNMENT) * _ALIGNMENT for weight in weights.values())
        *starts, total = accumulate(sizes, initial=0)
        self.flat = torch.zeros(total, dtype=next(iter(weights.values())).dtype, device=device)
        self.views = {
            index: self.flat.as_strided(weight.shape, weight.stride(), start)
            for (index, weight), start in zip(weights.items(), starts, strict=True)
        }

    def write(self, gradients: dict[int, Tensor]) -> None:
        """Take these gradients, and zeros for the rest."""
        if missing := [view for index, view in self.views.items() if index not in gradients]:
            torch._foreach_zero_(missing)
        if gradients:
            torch._foreach_copy_([self.views[i] for i in gradients], list(gradients.values()))

    def add(self, gradients: dict[int, Tensor]) -> None:
        if gradients:
            torch._foreach_add_([self.views[i] for i in gradients], list(gradients.values()))


class Gradients:
    """On a GPU they lie in fixed buckets. On the CPU we keep autograd's own, and save a pass."""

    def __init__(
        self, parameters: Sequence[Tensor], lane: Lane, plan: Sequence[Sequence[int]], fixed: bool
    ) -> None:
        self._parameters = parameters
        self._lane = lane
        self._plan = plan
        members = [{index: parameters[index] for index in bucket} for bucket in plan]
        self.buckets = [Bucket(each, lane.device) for each in members] if fixed else []
        self._views = {i: view for bucket in self.buckets for i, view in bucket.views.items()}
        self.filled = [lane.new_event() for _ in plan]
        self.trained: Sequence[bool] = []
        self.arrives_late = False  # Whether a gradient has ever come after its bucket was sent.
        self._expected: Sequence[bool] | None = None
        self.clear()

    def clear(self) -> None:
        # None records a parameter that no shard has reached.
        self.held: list[Tensor | None] = [None] * len(self._parameters)
        self.sparse_rows: dict[int, Tensor] = {}  # Which rows a sparse gradient has touched.
        self.dense: set[int] = set()
        self.written = [False] * len(self._plan)

    def clear_grads(self) -> None:
        for parameter in self._parameters:
            if parameter.grad is not None:
                parameter.grad = None

    def any_left(self) -> bool:
        return any(map(is_not, map(_grad, self._parameters), repeat(None)))

    def take_all(self) -> None:
        """Move what autograd has left on the parameters into the pending step."""
        for bucket in range(len(self._plan)):
            self._take_bucket(bucket)
        self._hold(self._fresh(range(len(self._parameters))))

    @contextmanager
    def filling(self, on_filled: Callable[[int], None]) -> Iterator[None]:
        """Take each bucket as soon as backward has ended it, in order, and say so."""
        expected, sent = self._expected or self.trained, 0
        awaited = [
            [self._parameters[i] for i in each if expected[i] and self.trained[i]]
            for each in self._plan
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
        late = (p.grad is not None for each in self._plan[:sent] for p in self._trained_in(each))
        self.arrives_late |= any(late)
        while sent < len(awaited):
            send_next()
        if self.any_left():
            self.take_all()
        self._expected = [gradient is not None for gradient in self.held]

    def members(self, bucket: int) -> dict[int, Tensor]:
        return {i: held for i in self._plan[bucket] if (held := self.held[i]) is not None}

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

    def note_replayed(self, reached: Iterable[int], marks: bool) -> None:
        """``marks`` is for graphs that cannot say themselves when each bucket is filled."""
        for index in reached:
            self.held[index] = self._views[index]
        self.written = [True] * len(self._plan)
        for event in self.filled if marks else ():
            self._lane.mark(event)

    def _trained_in(self, indices: Iterable[int]) -> Iterator[Tensor]:
        return (self._parameters[index] for index in indices if self.trained[index])

    def _take_bucket(self, bucket: int) -> None:
        fresh = self._fresh(self._plan[bucket])
        if not self.buckets:
            self._hold(fresh)
            return
        fixed = self.buckets[bucket]
        with self._lane.computing():
            (fixed.add if self.written[bucket] else fixed.write)(fresh)
        self.written[bucket] = True
        for index in fresh:
            self.held[index] = fixed.views[index]
        self._lane.mark(self.filled[bucket])

    def _fresh(self, indices: Iterable[int]) -> dict[int, Tensor]:
        fresh = {}
        for index in indices:
            parameter = self._parameters[index]
            if (gradient := parameter.grad) is None:
                continue
            parameter.grad = None
            if not self.trained[index]:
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
        self.sparse_rows[index][gradient._indices()[0]] = 1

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
