"""A copy of a model's layers, with places where a call puts the weights. Those are not copied."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainbridge.audit.object_graph import ObjectGraph
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.copies import scripts
from trainbridge.engines.torch.copies.aliases import Aliases
from trainbridge.engines.torch.copies.block_state import CopyState, State
from trainbridge.engines.torch.copies.deep_copy import copy_with, tensor_for
from trainbridge.engines.torch.modes import batch_norm, layout
from trainbridge.engines.torch.ops import onednn

_HOST = torch.device("cpu")
Slot = tuple[Any, str, int]  # A layer's table, a name in it, and the index of that weight.


class BlockCopy:
    def __init__(self, model: nn.Module, weights: Sequence[Tensor], device: torch.device) -> None:
        positions = {id(x): index for index, x in enumerate(weights)}

        def convert(x: Tensor) -> Tensor:
            return x if id(x) in positions else tensor_for(x, _HOST, device, shared=False)

        original = scripts.object_graph_of(model)
        memo = copy_with(model, original, convert)
        self.device, self._own = device, weights
        self.module: nn.Module = memo[id(model)]
        self.modules = list(self.module.modules())
        for layer in self.modules:
            if not hasattr(layer, "training"):  # torch.jit.freeze has removed it.
                layer.training = False
            if isinstance(layer, torch.jit.ScriptModule):
                getattr(layer, "forward", None)  # It keeps the method, which is no state.
            if isinstance(layer, nn.SyncBatchNorm):
                vars(layer)["forward"] = partial(batch_norm.as_plain_layer, layer)
        self.encoders = [x for x in self.modules if isinstance(x, nn.TransformerEncoder)]
        self.convolves = layout.can_change_layout(self.module)
        self.multiplies = device == _HOST and onednn.would_gain(self.modules)
        self.slots: list[Slot] = [
            (table, name, positions[id(tensor)])
            for ours, theirs in zip(self.modules, model.modules(), strict=True)
            for table, source in (
                (compat.own_parameters(ours), compat.own_parameters(theirs)),
                (compat.own_buffers(ours), compat.own_buffers(theirs)),
            )
            for name, tensor in source.items()
            if id(tensor) in positions
        ]
        self._aliases = Aliases.of(self.module, positions)
        self._bound: Sequence[Tensor] | None = None
        self._watched_slots = [slot for slot in self.slots if isinstance(slot[0], dict)]
        recurrent = (vars(x) for x in self.modules if isinstance(x, nn.RNNBase))
        self._caches = [(x, name, x[name]) for x in recurrent for name in compat.RNN_CACHES]
        self._state = CopyState(self.module, original, memo, positions, device)
        self._has_run = False  # Since its state was last read or written.

    @property
    def has_state(self) -> bool:
        return self._state.state is not None

    def graph(self) -> ObjectGraph:
        return self._state.graph()

    def bind(self, weights: Sequence[Tensor]) -> None:
        self._has_run = True
        self._put(self.slots, weights)

    def unbind(self) -> Sequence[Tensor]:
        """Leave it as if no call had given it weights, and return those that it had."""
        bound = self._bound or self._own
        self._put(self.slots, None)
        self._swap_caches(self._caches)
        return bound

    def state(self, hides_writes: bool) -> State | None:
        """If the model ``hides_writes``, as through ``.data``, any call may have changed it."""
        bound = self._bound or ()
        with self._unbound():
            if self._has_changed(hides_writes):
                state = self._state.read(dict(zip(map(id, bound), self._own, strict=False)))
                if state.has_aliases:
                    self._write(state)
        return self._state.state

    def take_up(self, state: State | None, hides_writes: bool) -> None:
        if self._has_run or state is not self._state.state:
            with self._unbound():
                if self._has_changed(hides_writes) or state is not self._state.state:
                    self._write(state)

    def _has_changed(self, hides_writes: bool) -> bool:
        has_run, self._has_run = self._has_run, False
        return has_run and (hides_writes or self._state.has_changed())

    def _write(self, state: State | None) -> None:
        has_aliases = any(each and each.has_aliases for each in (state, self._state.state))
        self._state.write(state)
        if has_aliases:
            self._aliases = Aliases.of(self.module, self._aliases.positions)

    @contextmanager
    def _unbound(self) -> Iterator[None]:
        """The weights go back afterwards, since backward may run a checkpointed layer again."""
        bound = self._bound
        self._put(self._watched_slots, None)
        caches = self._swap_caches(self._caches)
        try:
            yield
        finally:
            self._swap_caches(caches)
            self._put(self._watched_slots, bound)

    def _put(self, slots: Sequence[Slot], weights: Sequence[Tensor] | None) -> None:
        self._bound, tensors = weights, weights or self._own
        for table, name, index in slots:
            table[name] = tensors[index]
        self._aliases.bind(weights) if weights else self._aliases.unbind()

    @staticmethod
    def _swap_caches(caches: Sequence[tuple[Any, str, Any]]) -> list[tuple[Any, str, Any]]:
        """An RNN notes which weights it has last seen. Without that it lays them out again."""
        before = [(table, name, table[name]) for table, name, _ in caches]
        for table, name, value in caches:
            table[name] = value
        return before
