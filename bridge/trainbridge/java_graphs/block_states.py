"""What the Python blocks of one run keep besides their weights, such as a count of steps.

Each thread has a copy of a block. Every shard starts from the block's one state, and what the
first leaves becomes that state once the run has ended well. So a second try counts for nothing.
"""

import threading
from collections.abc import Iterable, Mapping
from operator import is_not

from trainbridge.engines.contract.operations import Tensor
from trainbridge.java_graphs.python_block import PythonBlock

_keeping = threading.Lock()


class BlockStates:
    def __init__(
        self, blocks: Mapping[int, PythonBlock], called: Iterable[int], is_a_look: bool = False
    ) -> None:
        self._blocks, self._is_a_look = [blocks[handle] for handle in called], is_a_look
        self._before = self._after = [block.state for block in self._blocks]
        self.versions = tuple(block.version for block in self._blocks)

    def begin(self, like: Tensor) -> None:
        """On a shard's thread, with a tensor of its device."""
        for block, state in zip(self._blocks, self._before, strict=True):
            block.function.take_up(state, like, self._is_a_look)

    def end(self, like: Tensor) -> None:
        """On the first shard's, after any backward pass."""
        if not self._is_a_look:
            self._after = [block.function.state_beside(like) for block in self._blocks]

    def have_changed(self, training: bool) -> bool:
        """Besides the statistics. A block that is known to write is taken to do so in training."""
        functions = (block.function for block in self._blocks)
        writes = training and any(x.written or x.writes_shared for x in functions)
        return writes or any(map(is_not, self._after, self._before))

    def keep(self, gives_way: bool = False) -> None:
        """A predictor ``gives_way``, so that it takes back no step of a trainer's beside it."""
        for block, before, after in zip(self._blocks, self._before, self._after, strict=True):
            if after is not before:
                with _keeping:
                    if block.state is before or not gives_way:
                        block.state, block.version = after, block.version + 1
