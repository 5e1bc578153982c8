"""The errors and warnings of trainbridge. Each message names the cause and the remedy."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PASSWORD_IN_URL = re.compile(r"(://[^\s/:]*:)[^\s/]+(?=@)")
_PASSWORD_IN_QUERY = re.compile(r"(?i)([?&;](?:\w*password|passwd|pwd)=)[^\s&;'\"]+")
_NO_MEMORY = re.compile(
    "out of memory|MemoryError:|(can't|Failed to) allocate (CPU )?[Mm]emory|ALLOC_FAILED"
)
GRADIENTS_ARE_NOT_THERE = (
    "Between train_batch and step the trainer holds the gradients, so they cannot be clipped, "
    "read, zeroed or added to on the weights. Pass clip_norm, put a penalty in the loss, or give "
    "fit a listener with on_gradients. Each step zeroes them itself."
)
_FATAL = re.compile("device-side assert|illegal memory access|unspecified launch failure")


class TrainBridgeError(Exception):
    """The base of every error here. Raised as it is for a bad setting or a closed object."""

    def __init__(self, *args: object) -> None:
        # Messages quote the user's values and other libraries' errors.
        super().__init__(*(without_passwords(x) if isinstance(x, str) else x for x in args))


class DataError(TrainBridgeError, ValueError):
    """A batch or a data set cannot be used as it is."""


class DeviceError(TrainBridgeError):
    """A device that was asked for cannot be had."""


class WorkerError(TrainBridgeError):
    """The model, the loss or the engine failed on a device. ``__cause__`` is that failure."""


class GradientError(TrainBridgeError):
    """The check before a step failed. Weights, optimizer state and schedule are untouched."""


class CheckpointError(TrainBridgeError):
    """Stored state cannot be read or written."""


class UnsplittableError(TrainBridgeError):
    """A split would not give the whole batch's result. Its message is only the cause."""


class SplitWarning(UserWarning):
    """Passes run whole on one device, since a split might change the result. It says why."""


def is_out_of_memory(error: BaseException) -> bool:
    """Engines tell it by a type of their own, or only in words."""
    is_by_type = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_by_type or bool(_NO_MEMORY.search(str(error)))


def without_passwords(text: str) -> str:
    """Hide the password of each URL in a text that is to be shown or stored."""
    return _PASSWORD_IN_QUERY.sub(r"\1***", _PASSWORD_IN_URL.sub(r"\1***", text))


def is_fatal_to_card(error: BaseException) -> bool:
    """Tell whether CUDA can never use a card again in this process. It has only words for that."""
    return bool(_FATAL.search(str(error)))


def is_installed_by_the_jar() -> bool:
    """Remedies differ in an environment that Java has made for itself, where it left a receipt."""
    return Path(sys.prefix, "trainbridge-installed.txt").exists()


def how_to_get(extra: str) -> str:
    """Say how to add one of the package's extras to this environment."""
    if is_installed_by_the_jar():
        return f'Run with -Dtrainbridge.install=true, and add "{extra}" to -Dtrainbridge.extras.'
    return f'Install trainbridge with its "{extra}" extra.'


def describe(error: BaseException) -> dict[str, str]:
    """Return an error as plain values, for another process. Our own messages need no type."""
    kind = type(error).__name__
    ours = isinstance(error, TrainBridgeError)
    return {"kind": kind, "message": without_passwords(str(error) if ours else f"{kind}: {error}")}


@contextmanager
def unless_fatal() -> Iterator[None]:
    """Suppress any error that leaves the card usable."""
    try:
        yield
    except Exception as error:
        if is_fatal_to_card(error):
            raise
