"""Sharing the cores out among CPU devices."""

import os
from contextlib import suppress

from trainbridge.devices.names import Device


def available_cores() -> list[int]:
    known = hasattr(os, "sched_getaffinity")
    return sorted(os.sched_getaffinity(0)) if known else list(range(os.cpu_count() or 1))


def share_of_cores(index: int, shares: int) -> list[int]:
    cores = available_cores()
    return cores[len(cores) * index // shares : len(cores) * (index + 1) // shares]


def threads_per_device(devices: list[Device]) -> int:
    """Share the cores out among the CPU devices. ``OMP_NUM_THREADS`` caps their total."""
    budget = len(available_cores())
    cap = os.environ.get("OMP_NUM_THREADS", "")
    if cap.isdecimal():
        budget = min(budget, int(cap))
    return max(1, budget // len(devices))


def has_own_cores(shares: int, threads: int) -> bool:
    return len(available_cores()) >= shares * threads


def keep_to_share_of_cores(index: int, shares: int, threads: int) -> None:
    """Confine this thread, and those it starts, to its own part of the cores, if that is enough.

    Threads that are woken together otherwise often start on one core, and wait there for a
    millisecond before the kernel parts them.
    """
    if has_own_cores(shares, threads):
        keep_to_cores(share_of_cores(index, shares))


def keep_to_cores(cores: list[int]) -> None:
    with suppress(AttributeError, OSError):  # Not every system allows it.
        os.sched_setaffinity(0, cores)
