"""Copies of a model that belong to no thread, so that calls in turn find each other's state."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

Lent = TypeVar("Lent")
_present = threading.local()


class Borrowing:
    """While it is open, this thread keeps what it borrows. A backward pass may still need that."""

    def __enter__(self) -> None:
        _present.loans = {}

    def __exit__(self, *_: object) -> None:
        for idle, lent in vars(_present).pop("loans").values():
            idle.append(lent)


def is_borrowing() -> bool:
    return hasattr(_present, "loans")


def borrow(idle: list[Lent], make: Callable[[], Lent]) -> Lent:
    """Return the one that was used last, or a new one while all are in use."""
    loans: dict[int, tuple[list[Any], Lent]] = _present.loans
    if id(idle) not in loans:
        try:
            loans[id(idle)] = idle, idle.pop()
        except IndexError:
            loans[id(idle)] = idle, make()
    return loans[id(idle)][1]
