"""Holding the draws of Python's and NumPy's global generators still, on one thread."""

import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from trainbridge.audit.replacing import replaced

_PYTHONS = "random uniform randint randrange choice choices sample shuffle gauss betavariate"
_NUMPYS = "rand randn random random_sample uniform normal randint choice permutation shuffle beta"


class _Ordered(random.Random):
    """Its whole numbers have the quantiles of its reals."""

    def _randbelow(self, n: int) -> int:
        return int(self.random() * n)


@contextmanager
def still_host_draws(quantile: Callable[[], float]) -> Iterator[None]:
    """Start each call afresh, so that a row's draws do not depend on the rows before it."""

    def draw(make: Callable[[int], Any], name: str, *arguments: Any, **named: Any) -> Any:
        return getattr(make(_seed_for(make, quantile())), name)(*arguments, **named)

    with ExitStack() as stack:
        for module, make, names in (
            (random, _Ordered, _PYTHONS),
            (np.random, np.random.RandomState, _NUMPYS),
        ):
            for name in names.split():
                stack.enter_context(replaced(module, name, partial(draw, make, name)))
        yield


@cache
def _seed_for(make: Callable[[int], Any], quantile: float) -> int:
    def fits(seed: int) -> bool:
        if abs(make(seed).random() - quantile) > 0.03:
            return False
        # NumPy's whole numbers come from other bits than its reals.
        return make is _Ordered or make(seed).randint(2) == round(quantile)

    return next(filter(fits, itertools.count()))
