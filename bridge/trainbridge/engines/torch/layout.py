"""Images with their channels last in memory, where CPU convolutions and pools are fastest.

Only activations change layout, so the user's weights stay as they are. The layers after a
convolution keep the layout that it gives them.
"""

import re
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Result = TypeVar("Result")


class _ThreadState(threading.local):
    channels_last = False
    converted = False


this_thread = _ThreadState()


def for_convolution(images: Tensor) -> Tensor:
    if not this_thread.channels_last or images.ndim != 4:
        return images
    this_thread.converted = True
    return images.to(memory_format=torch.channels_last)


def redirect_convolutions(model_copy: nn.Module) -> None:
    for module in model_copy.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_pre_hook(_convert_input)


def attempt(run: Callable[[], Result], start_again: Callable[[], object] = int) -> Result:
    """Go back to the usual layout, for good, if the model relies on it, as ``view`` does."""
    try:
        return run()
    except RuntimeError as error:
        if not (this_thread.converted and re.search("view|contiguous|stride", str(error))):
            raise
    this_thread.channels_last = this_thread.converted = False
    start_again()
    return run()


def _convert_input(_module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*map(for_convolution, inputs[:1]), *inputs[1:])
