"""What a user finds in the ``state`` of a PyTorch optimizer whose moments we have sharded."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trainbridge.engines.torch.optim.state import Moments, ShardedState

Entries = dict[str, Any]  # One parameter's.
_MOMENTS = ("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class TorchStateView(MutableMapping[Tensor, Entries]):
    """The first look at it puts the moments together. They go back, edits and all, at the step.

    So ``state_dict``, ``load_state_dict`` and code that reads or resets moments all work as usual.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        state: ShardedState,
        names: Callable[[], Mapping[Tensor, str]],
    ) -> None:
        self._optimizer, self._state, self._names = optimizer, state, names
        self._gathered: defaultdict[Tensor, Entries] | None = None
        self._others: dict[Tensor, Entries] = {}  # Whatever else the user keeps there.
        self._known: Mapping[Tensor, str] = {}  # The names that the moments are held under.

    def follow_names(self) -> None:
        """PyTorch's state belongs to a tensor, which pruning renames and a new one may displace."""
        names = self._names()
        if self._optimizer.state is self and any(
            names.get(x) != name for x, name in self._known.items()
        ):
            self._entries()
        self._known = names

    def is_with_user(self) -> bool:
        return self._optimizer.state is not self or self._gathered is not None

    def take_back(self) -> None:
        if not self.is_with_user():
            return
        names, moments, others = self._names(), {}, {}
        for parameter, entries in self._optimizer.state.items():
            tensors = {k: x for k, x in entries.items() if k in _MOMENTS and x is not None}
            if tensors and parameter in names:
                moments[names[parameter]] = Moments(tensors, int(entries.get("step", 1)))
                entries = {k: x for k, x in entries.items() if k not in (*_MOMENTS, "step")}
            if entries:
                others[parameter] = entries
        self._state.load(moments)
        self._known = names
        self._optimizer.state, self._gathered, self._others = self, None, others  # type: ignore[assignment]

    def give_back(self) -> None:
        """Leave the optimizer with a plain, whole state."""
        if self._optimizer.state is self:
            self._optimizer.state = self._entries()
            self._state.load({})

    @contextmanager
    def unread(self) -> Iterator[None]:
        """Show each moment as a ``Source``, so that a save need not put them together."""
        if self.is_with_user():
            yield
            return
        described = self._described(lambda name, key, _: self._state.source(name, key))
        self._gathered = defaultdict(dict, described)
        try:
            yield
        finally:
            self._gathered = None

    def _described(self, read: Callable[[str, str, Tensor], Any]) -> dict[Tensor, Entries]:
        """Return the state, with ``read(name, key, parameter)`` in place of each moment."""
        state, names = self._state, self._known
        found = {parameter: dict(entries) for parameter, entries in self._others.items()}
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                name = names.get(parameter, "")
                if (keys := state.keys_of(name)) and state.updates.get(name):
                    step = {"step": _step(state.updates[name], parameter, group)}
                    moments = {key: read(name, key, parameter) for key in keys}
                    counted = step if "exp_avg" in keys else {}
                    found[parameter] = counted | moments | found.get(parameter, {})
        return found

    def __getitem__(self, parameter: Tensor) -> Entries:
        return self._entries()[parameter]

    def __setitem__(self, parameter: Tensor, entries: Entries) -> None:
        self._entries()[parameter] = entries

    def __delitem__(self, parameter: Tensor) -> None:
        del self._entries()[parameter]

    def __contains__(self, parameter: object) -> bool:
        return parameter in self._entries()

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._entries())

    def __len__(self) -> int:
        return len(self._entries())

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self._entries().get(parameter, default)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._entries().__reduce__()  # type: ignore[return-value]

    def __repr__(self) -> str:
        return repr(self._entries())

    def _entries(self) -> defaultdict[Tensor, Entries]:
        if self._gathered is None:
            whole = self._state.whole
            self._gathered = defaultdict(
                dict, self._described(lambda n, k, x: whole(n, k, x.device))
            )
        return self._gathered


def _step(count: int, parameter: Tensor, group: Mapping[str, Any]) -> Tensor:
    is_on_device = group.get("fused") or group.get("capturable")
    return torch.tensor(float(count), device=parameter.device if is_on_device else "cpu")
