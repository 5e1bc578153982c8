"""Replacing a module's function for a while, for one thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_replacing = threading.RLock()


@contextmanager
def replaced(owner: object, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Other threads, such as a data loader's, still get the original."""
    with _replacing:
        original, thread = getattr(owner, name), [threading.get_ident()]

        def call(*arguments: Any, **named: Any) -> Any:
            return (function if threading.get_ident() in thread else original)(*arguments, **named)

        setattr(owner, name, call)
        try:
            yield
        finally:
            thread.clear()  # A module that was imported meanwhile may have kept it.
            setattr(owner, name, original)
