"""Noticing that the GPUs spend their time waiting for the host to launch kernels."""

import sys
from collections import deque
from statistics import median

from trainbridge.engines.contract.step import Setup

_STEPS = 50
# A card that has this little left when the last kernel is launched has kept up with the host.
_LEAST_BACKLOG = 0.05


class HostBoundDetector:
    def __init__(self, setup: Setup) -> None:
        self._has_graphs = setup.graphs
        self._gpus = sum(device.is_gpu for device in setup.devices)
        self._backlogs: deque[float] = deque(maxlen=_STEPS)
        self._said = False

    def note(self, launching: float, waiting: float) -> None:
        """Take a step's seconds in its passes, and then in waiting for them to end on the cards."""
        if waiting > 0 and launching > 0:  # Only a device that runs behind is waited for.
            self._backlogs.append(waiting / launching)

    def advice(self) -> str | None:
        """Return the remedy once, if most of the recent steps were bound by the host."""
        if self._said or len(self._backlogs) < _STEPS:
            return None
        backlog = median(self._backlogs)
        self._backlogs.clear()
        if backlog >= _LEAST_BACKLOG:
            return None
        self._said = True
        remedies = (
            [] if self._has_graphs else ["pass graphs=True (which says what is not captured)"]
        )
        if self._gpus > 1 and getattr(sys, "_is_gil_enabled", lambda: True)():
            remedies += ["use free-threaded Python", "start a rank for each GPU with torchrun"]
        return (
            "The GPUs finish their kernels as fast as Python launches them, so they are idle for "
            f"much of each step. For more speed, {', or '.join([*remedies, 'use larger batches'])}."
        )
