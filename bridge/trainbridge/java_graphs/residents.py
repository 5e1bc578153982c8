"""The tensors that stay on their devices between Java's calls."""

import threading
from collections.abc import Iterable, Mapping, Sequence

from trainbridge.engines.contract.native import BareDevice
from trainbridge.engines.contract.operations import Tensor
from trainbridge.values.trees import Array


class Residents:
    """Java chooses their handles, and says when each can go. None is ever changed."""

    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}
        self._unwanted: set[int] = set()  # Of a call that Java has stopped waiting for.
        self._lock = threading.Lock()

    def __getitem__(self, handle: int) -> Tensor:
        return self._tensors[handle]

    def gather(
        self, device: BareDevice, sources: Sequence[int], arrays: Iterable[Array]
    ) -> tuple[list[Tensor | Array], dict[int, Tensor]]:
        """Return a graph's inputs, and those of them to ``add`` once it has run.

        A source above 0 is a handle. Any other is the next array, which stays under the negated
        number unless that is 0.
        """
        tensors, remaining, inputs, new = self._tensors, iter(arrays), [], {}
        for source in sources:
            if source > 0:
                inputs.append(tensors[source])
            elif source:
                new[-source] = device.put(next(remaining), lasts=True)
                inputs.append(new[-source])
            else:
                inputs.append(next(remaining))
        return inputs, new

    def add(self, tensors: Mapping[int, Tensor]) -> None:
        with self._lock:
            self._tensors.update(tensors)
            for handle in self._unwanted.intersection(tensors) if self._unwanted else ():
                self._unwanted.remove(handle)
                del self._tensors[handle]

    def forget(self, handles: Iterable[int]) -> None:
        with self._lock:
            for handle in handles:
                if self._tensors.pop(handle, None) is None:
                    self._unwanted.add(handle)
