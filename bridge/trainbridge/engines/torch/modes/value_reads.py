"""Telling whether more than its inputs' shapes may have decided the shapes that a model gives."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from trainbridge.audit.watch import generator_states, have_moved
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.modes import intercept
from trainbridge.engines.torch.modes.saved_writes import SavedWrites

# These reach a tensor's memory with no kernel, or take their sizes from it without a tag to say so.
_UNDISPATCHED = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
_UNDISPATCHED += (Tensor.tensor_split, torch.tensor_split)  # type: ignore[assignment]
_UNTAGGED = ("_pack_padded_sequence", "_pad_packed_sequence", "_to_sparse", "unique_dim")
_UNDISPATCHED_IN_SCRIPTS = ("prim::tolist", "aten::tensor_split", "_packed_sequence")
_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class ValueReads(compat.DispatchMode):
    def __init__(self, model: nn.Module, writes: SavedWrites) -> None:
        """It tells ``writes`` of each operation, since a second mode would double the cost."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._writes = writes
        self.were_seen = any(map(_reads_unseen, _outermost_scripts(model)))

    @contextmanager
    def watching(self) -> Iterator[None]:
        on_host = generator_states(())
        with intercept.Intercept(dict.fromkeys(_UNDISPATCHED, self._note)), self:
            yield
        self.were_seen |= have_moved((), on_host)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if op is torch.ops.aten.index.Tensor:  # Only a mask leaves the size open.
            masks = (torch.bool, torch.uint8)
            self.were_seen |= any(x is not None and x.dtype in masks for x in args[1])
        else:
            self.were_seen |= _may_read(op)
        self._writes.before(op, args, kwargs)
        return op(*args, **(kwargs or {}))

    def _note(self, function: Any, *arguments: Any, **named: Any) -> Any:
        self.were_seen = True
        return function(*arguments, **named)


@cache
def _may_read(op: Any) -> bool:
    """Other libraries' kernels, such as torchvision's nms, have no tags."""
    is_known = op.namespace in ("aten", "prim")
    return not is_known or bool(_TAGS.intersection(op.tags)) or compat.schema_of(op)[0] in _UNTAGGED


def _outermost_scripts(module: nn.Module) -> Iterator[torch.jit.ScriptModule]:
    if isinstance(module, torch.jit.ScriptModule):
        yield module
    else:
        for child in module.children():
            yield from _outermost_scripts(child)


def _reads_unseen(script: torch.jit.ScriptModule) -> bool:
    code = "".join(str(method.inlined_graph) for method in compat.methods_of(script))
    return any(name in code for name in _UNDISPATCHED_IN_SCRIPTS)
