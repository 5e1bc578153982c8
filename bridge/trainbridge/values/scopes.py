"""Scopes that cost nothing where there is nothing to enter, as in most small steps."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext

NOTHING = nullcontext()


def all_of(scopes: Sequence[AbstractContextManager[object]]) -> AbstractContextManager[object]:
    """For a ``with`` statement alone: the scopes may be entered by the call itself."""
    if len(scopes) < 2:
        return scopes[0] if scopes else NOTHING
    with ExitStack() as stack:
        for scope in scopes:
            stack.enter_context(scope)
        return stack.pop_all()
