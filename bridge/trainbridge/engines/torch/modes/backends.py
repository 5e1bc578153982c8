"""PyTorch's switches for cuDNN and TF32, which are the whole process's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

_cudnn: Any = torch.backends.cudnn


@contextmanager
def keeping_cudnn(deterministic: bool) -> Iterator[None]:
    """Replicas that enter ``cudnn.flags`` at once, as CTC's do, restore each other's settings."""
    before = {name: getattr(_cudnn, name) for name in ("enabled", "benchmark", "deterministic")}
    with suppress(RuntimeError):  # The user has set the newer switches.
        before["allow_tf32"] = _cudnn.allow_tf32
    if deterministic:
        _cudnn.deterministic, _cudnn.benchmark = True, False
    try:
        yield
    finally:
        for name, value in before.items():
            if getattr(_cudnn, name) != value:
                setattr(_cudnn, name, value)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Since PyTorch 2.9 there are two sets of switches. Reading the old fails if they disagree."""
    backends: Any = torch.backends
    is_new = hasattr(_cudnn, "conv")
    owners = (backends.cuda.matmul, _cudnn.conv, _cudnn.rnn) if is_new else ()
    with ExitStack() as stack:
        for owner in (*owners, backends.mkldnn.matmul) if is_new else ():
            stack.callback(_restore, owner, owner.fp32_precision)
        with suppress(RuntimeError):
            stack.callback(setattr, _cudnn, "allow_tf32", _cudnn.allow_tf32)
            _cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        for owner in owners:
            owner.fp32_precision = "ieee"
        yield


def _restore(owner: Any, precision: str) -> None:
    """Reading does not tell a switch's own value from one that it inherits."""
    owner.fp32_precision = "none"
    if owner.fp32_precision != precision:
        owner.fp32_precision = precision
