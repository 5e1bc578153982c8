"""Following a count through the clamp, or Python's ``max``, that keeps it from being zero."""

import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainbridge.engines.contract.terms import PRODUCT, Factor, Term


class _Compared(NamedTuple):
    answer: Tensor
    compared: Tensor
    bound: Real
    answer_for_zero: bool


class RaisedCounts:
    """A count is a plain sum. The kinds of operation are those of ``TermTape``."""

    def __init__(self) -> None:
        self._clamped: dict[int, tuple[Tensor, Tensor]] = {}  # A count after and before its clamp.
        self._has_sized_nothing = False
        self._compared: _Compared | None = None
        self._read: set[float] = set()  # The counts that Python has had.
        self._tested: set[float] = set()  # And those that it has only told from zero.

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
                for_zero = getattr(operator, func.__name__)(0, other)
                self._compared = _Compared(result, x, other, for_zero)
        elif (last := self._compared) and last.answer is x:
            if bool(result) == last.answer_for_zero:
                (self._read if last.bound else self._tested).add(float(last.compared.detach()))
        elif id(x) in self._clamped:
            self._read.add(float(self._clamped[id(x)][1].detach()))
        elif is_count:
            (self._tested if isinstance(result, bool) else self._read).add(float(result))

    def follow_size(self, x: Tensor) -> None:
        """An empty vector of reals is only a placeholder, as in a cache that is yet to fill."""
        self._has_sized_nothing |= not x.numel() and (x.ndim > 1 or not x.is_floating_point())

    def described(
        self, factor: Factor, given: Any, total: Tensor, terms: Sequence[Term] | None
    ) -> Factor:
        """Add what is known of a factor of ``total``, which the user's code had as ``given``."""
        if factor.divides and id(given) in self._clamped:
            both = torch.stack([self._clamped[id(given)][1].to(given.device), given])
            count, clamped = map(float, both.tolist())  # One wait for the two.
            if count == clamped or not (count or total):  # The clamp has changed nothing.
                return factor._replace(value=count, is_unclamped=True)
            return factor._replace(clamped_from=count)
        if factor.is_computed or not terms or not (factor.divides or given == 1):
            return factor
        if any(not term.origin or any(f.is_inside for f in term.factors) for term in terms):
            return factor
        are_empty = [term.origin not in ("number", PRODUCT) and not term.size for term in terms]
        seen = self._read | self._tested
        # Programs often test for what is not there. That says little of a divisor other than 1.
        has_read_zero = 0 in (seen if given == 1 else self._read)
        follows_zero = has_read_zero or self._has_sized_nothing or any(are_empty)
        is_of_nothing = all(are_empty) or (0 in seen and 1 not in seen and not total)
        factor = factor._replace(follows_one=1 in self._read and not follows_zero)
        return factor._replace(follows_zero=follows_zero, is_of_nothing=is_of_nothing)
