"""What Python has read of counts, which is all that shows where a plain divisor came from."""

import operator
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple

from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.contract.terms import NEGLIGIBLE, PRODUCT, Factor, Term


class _Comparison(NamedTuple):
    answer: Tensor
    compared: Tensor
    bound: Any
    answer_for_zero: bool


class ReadCounts:
    """A count is a plain sum. Python has waited for each of these in any case."""

    def __init__(self, number: Callable[[Tensor], float]) -> None:
        self._number = number
        self._comparison: _Comparison | None = None
        self._read: set[float] = set()
        self._under: dict[float, float] = {}  # By its bound, a count that ``max`` has replaced.
        self._tested: set[float] = set()  # These were only told from zero.
        self._sizes: set[float] = set()
        self._has_sized_nothing = False

    def follow_comparison(self, name: str, count: Tensor, bound: Any, answer: Tensor) -> None:
        if isinstance(bound, Real):
            for_zero = getattr(operator, name)(0, bound)
            self._comparison = _Comparison(answer, count, bound, for_zero)

    def follow_read(self, x: Tensor, count: Any, result: Any) -> None:
        """``count`` is what ``x`` stands for, if it is one."""
        if (last := self._comparison) and last.answer is x:
            if bool(result) == last.answer_for_zero:
                value = self._number(last.compared)
                self._under[last.bound] = value
                (self._read if last.bound else self._tested).add(value)
        elif count is not None:
            (self._tested if isinstance(result, bool) else self._read).add(self._number(count))

    def follow_marks(self, x: Any) -> None:
        """Python may add up a mask's marks itself."""
        total = int(x.sum())
        (self._sizes if total or x.any() else self._read).add(total)

    def follow_size(self, sizes: Sequence[int], is_of_nothing: bool) -> None:
        self._has_sized_nothing |= is_of_nothing
        self._sizes.update(sizes)

    def described(self, factor: Factor, total: Tensor, terms: Sequence[Term]) -> Factor:
        """Add what is known of a plain number that is a factor of ``total``."""
        value, seen = float(factor.value), self._read | self._tested
        is_a_mean = any(f.is_inside and f.divides for term in terms for f in term.factors)
        if is_a_mean or not all(term.origin for term in terms):
            return factor
        under = self._under.get(value, value)
        if factor.divides and 0 <= under < value and (under or value > 1):
            factor = factor._replace(clamped_from=under)
        are_empty = [term.origin not in ("number", PRODUCT) and not term.size for term in terms]
        # Programs often test for what is not there. That says little of a divisor other than 1.
        has_read_zero = 0 in (seen if value == 1 else self._read)
        follows_zero = has_read_zero or self._has_sized_nothing or any(are_empty)
        return factor._replace(
            is_read=any(0 <= value - count <= NEGLIGIBLE for count in self._read),
            seen=frozenset(self._sizes | self._read) - {0},
            follows_zero=follows_zero,
            follows_one=1 in self._read and not follows_zero,
            is_of_nothing=all(are_empty) or (0 in seen and 1 not in seen and not total),
        )
