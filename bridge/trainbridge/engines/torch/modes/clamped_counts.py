"""Following a count through the clamp that keeps it from being zero."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from trainbridge.engines.contract.terms import Factor


class ClampedCounts:
    """A count is a plain sum. The kinds of operation are those of ``TermTape``."""

    def __init__(self) -> None:
        self._clamped: dict[int, tuple[Tensor, Tensor]] = {}  # A count after and before its clamp.

    def unclamped(
        self, kind: str, func: Any, args: Sequence[Any], kwargs: Any, clamps_a_count: bool
    ) -> Tensor | None:
        """Return what the result would be if the count that it is made of had not been clamped."""
        x, *others = args
        if clamps_a_count:
            return x.clone() if func.__name__.endswith("_") else x  # type: ignore[no-any-return]
        if id(x) not in self._clamped:
            return None
        is_scaled = kind in ("mul", "div") and len(others) == 1 and isinstance(others[0], Real)
        if kind == "same" or is_scaled:
            return func(self._clamped[id(x)][1].clone(), *others, **kwargs)  # type: ignore[no-any-return]
        return self._clamped[id(x)][1] if kind == "clamp" else None

    def note_clamp(self, result: Tensor, unclamped: Tensor | None) -> None:
        if unclamped is not None and not result.ndim:
            self._clamped[id(result)] = result, unclamped
        else:  # It may have been changed in place.
            self._clamped.pop(id(result), None)

    def before_clamp(self, x: Tensor) -> Tensor | None:
        return self._clamped[id(x)][1].detach() if id(x) in self._clamped else None

    def described(self, factor: Factor, given: Tensor, total: Tensor) -> Factor:
        """Add what is known of a divisor of ``total``, which the user's code had as ``given``."""
        if (before := self.before_clamp(given)) is None:
            return factor
        both = torch.stack([before.to(given.device), given])
        count, clamped = map(float, both.tolist())  # One wait for the two.
        if count == clamped or not (count or total):  # The clamp has changed nothing.
            return factor._replace(value=count, is_unclamped=True)
        return factor._replace(clamped_from=count)
