"""Following a count through the clamp, or Python's ``max``, that keeps it from being zero."""

import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from trainbridge.engines.contract.terms import PRODUCT, Factor, Term


class RaisedCounts:
    """A count is a plain sum. The kinds of operation are those of ``TermTape``."""

    def __init__(self) -> None:
        self._clamped: dict[int, tuple[Tensor, Tensor]] = {}  # A count after and before its clamp.
        self._compared: tuple[Tensor, Tensor, bool] | None = None  # Answer, count, answer for 0.
        self._last_read: float | None = None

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

    def follow_read(
        self, func: Any, kind: str, x: Tensor, is_count: bool, other: Any, result: Any
    ) -> None:
        """Note a count that Python has looked at, and for which it has waited in any case."""
        if kind == "compare":
            if isinstance(other, Real) and is_count:
                self._compared = result, x, getattr(operator, func.__name__)(0, other)
        elif self._compared and self._compared[0] is x:
            _, count, for_zero = self._compared
            self._last_read = float(count.detach()) if bool(result) == for_zero else None
        elif id(x) in self._clamped:
            self._last_read = float(self._clamped[id(x)][1].detach())
        elif is_count:
            self._last_read = None if result is True else float(result)

    def described(
        self, factor: Factor, given: Any, total: Tensor, terms: Sequence[Term] | None
    ) -> Factor:
        """Add what is known of a factor of ``total``, which the user's code had as ``given``."""
        if factor.divides and id(given) in self._clamped:
            both = torch.stack([self._clamped[id(given)][1].to(given.device), given])
            count, clamped = map(float, both.tolist())  # One wait for the two.
            if count == clamped or not (count or total):  # The clamp has changed nothing.
                return factor._replace(value=count, is_unclamped=True)
            return factor._replace(is_clamped=True)
        if factor.is_computed or not terms or not (factor.divides or given == 1):
            return factor
        items = self._items_in(total, terms)
        return factor._replace(may_be_raised=items == 0, may_count_one=items == 1)

    def _items_in(self, total: Tensor, terms: Sequence[Term]) -> int | None:
        """Return 0 or 1 for a sum that may have so few items, by its size or by a count's."""
        if any(not term.origin or any(f.is_inside for f in term.factors) for term in terms):
            return None
        if all(term.origin not in ("number", PRODUCT) and not term.size for term in terms):
            return 0
        if self._last_read == 0 and not total:
            return 0
        return 1 if self._last_read == 1 or all(term.length == 1 for term in terms) else None
