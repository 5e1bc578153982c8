"""Watching Python's ``max`` on one thread, and telling which of its calls take a count."""

import builtins
import math
import sys
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any, NamedTuple

from trainbridge.audit.replacing import replaced
from trainbridge.engines.contract.terms import NEGLIGIBLE

Calls = dict[Hashable, tuple[float, float]]  # By the line, and by how often it has called before.
_stock_max = max


class Floored(NamedTuple):
    """A call that takes a constant, and a number that grows with the rows."""

    call: Hashable
    items: float
    floor: float
    adds_up: bool  # Items that are drawn do so only roughly.


@contextmanager
def watching_max(doubled: Hashable = None) -> Iterator[Calls]:
    """Collect the calls on two numbers. The one that is ``doubled`` shows where its result goes."""
    calls: Calls = {}
    before = Counter[Hashable]()

    def watched(*arguments: Any, **named: Any) -> Any:
        result = _stock_max(*arguments, **named)
        caller = sys._getframe(2)  # Past the frame of ``replaced``.
        pair = arguments[0] if len(arguments) == 1 else arguments
        is_ours = caller.f_globals.get("__name__", "").startswith("trainbridge.")
        if is_ours or named or not _is_pair_of_numbers(pair):
            return result
        line = caller.f_code, caller.f_lineno
        before[line] += 1
        calls[line, before[line]] = float(pair[0]), float(pair[1])
        return 2 * result if (line, before[line]) == doubled else result

    with replaced(builtins, "max", watched):
        yield calls


def floored(once: Calls, twice: Calls) -> Iterator[Floored]:
    """Compare the calls on some rows with those on two copies of them. The last comes first."""
    for call in reversed([call for call in once if call in twice]):
        for count, floor in (0, 1), (1, 0):
            items, more = once[call][count], twice[call][count]
            adds_up = math.isclose(more, 2 * items, rel_tol=1e-4)
            # A zero may be any setting, such as the first step.
            if 0 < items < more and twice[call][floor] == once[call][floor] > NEGLIGIBLE:
                yield Floored(call, items, once[call][floor], adds_up)


def _is_pair_of_numbers(x: object) -> bool:
    return isinstance(x, (tuple, list)) and len(x) == 2 and all(isinstance(y, Real) for y in x)
