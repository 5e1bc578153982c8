"""Watching an eager pass for what a replay, which runs no Python, would leave out or freeze."""

import dis
import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch

from trainbridge.audit.object_graph import is_the_users_code
from trainbridge.engines.torch.modes import intercept

# Their functions compute from their arguments and the model, and leave nothing else behind.
_PURE = {
    *("torch", "torchvision", "numpy", "einops", "trainbridge"),
    *("transformers", "kernels", "peft", "diffusers", "timm"),
    *("abc", "builtins", "collections", "contextlib", "copy", "dataclasses", "enum"),
    *("functools", "itertools", "math", "operator", "typing"),
}
_IMPURE_BUILTINS = print, open, input
_REWINDS = "set_state", "manual_seed"  # Of a generator, as in activation checkpointing.
_CALL_THE_MODEL = "torch", "trainbridge"


class Screening:
    """A graph is safe unasked only if the pass calls nothing but what is pure or watched."""

    def __init__(self, watched: Container[CodeType]) -> None:
        self._watched = watched
        self.is_pure = True

    @contextmanager
    def running(self) -> Iterator[None]:
        earlier = sys.getprofile()
        sys.setprofile(self._see)
        try:
            # Hugging Face's models read a mask back, and in a capture take a slower path instead.
            with intercept.Intercept(intercept.on_read_backs(self._fail)):
                yield
        finally:
            # Before Python 3.12 that is cProfile's object, which cannot be set as a function.
            getattr(earlier, "enable", lambda: sys.setprofile(earlier))()

    def _fail(self, _: str) -> None:
        self.is_pure = False

    def _see(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "call":
            self.is_pure &= self._allows(frame)
        elif event == "c_call" and isinstance(called.__self__, torch.Generator):
            self.is_pure &= called.__name__ not in _REWINDS
        elif event == "c_call" and is_the_users_code(frame.f_code):
            self.is_pure &= _package_of_builtin(called) in _PURE and called not in _IMPURE_BUILTINS

    def _allows(self, frame: FrameType) -> bool:
        code, caller, package = frame.f_code, frame.f_back, _package_of(frame)
        if package in _PURE or package.startswith("namedtuple_") or caller is None:
            return True
        if is_the_users_code(code):
            return code in self._watched and dis.opmap["IMPORT_NAME"] not in code.co_code[::2]
        if is_the_users_code(caller.f_code):
            return False
        # Else it is a library's own helper, unless it runs as a layer, a hook or a loss.
        return package in sys.stdlib_module_names or _package_of(caller) not in _CALL_THE_MODEL


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _package_of_builtin(function: Any) -> str:
    owner = function.__self__ if isinstance(function.__self__, type) else type(function.__self__)
    return str(function.__module__ or owner.__module__).partition(".")[0].lstrip("_")
