"""What is changed in PyTorch, as soon as it has been imported."""

import sys
from functools import partial

import torch
from torch.cuda import nccl

from cards import kernels, pinned
from cards.machine import machine

# Their entries in the journal are read at once, and by the thread that made them.
_IN_TURN = {
    torch.cuda: ("empty_cache", "synchronize"),
    torch.cuda.CUDAGraph: ("capture_end", "replay"),
    torch.cuda.Event: ("query", "synchronize"),
    torch.cuda.Stream: ("synchronize",),
    nccl: ("all_gather", "all_reduce", "broadcast", "reduce", "reduce_scatter"),
}
_libraries = []


def apply():
    _libraries.append(kernels.replace_all())
    pinned.watch()
    for owner, names in _IN_TURN.items():
        for name in names:
            setattr(owner, name, machine.turn()(getattr(owner, name)))
    torch.cuda._sleep = lambda cycles: None  # Simulated cards are always as late as they may be.
    torch.cuda._device_count_nvml = lambda: -1  # It would count the machine's real cards.
    torch.distributed.is_nccl_available = lambda: False  # That is, between processes.
    torch.backends.cudnn.enabled = False
    for kind in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)
    sys.setprofile = partial(_set_profile, sys.setprofile)


def _set_profile(set_profile, function):
    """A real card's kernels are not Python, so a profiling function must not see ours."""
    inside = None

    def outside_the_cards(frame, event, argument):
        nonlocal inside
        if inside is None and frame.f_globals.get("__package__") == __package__:
            inside = frame
        if inside is None:
            function(frame, event, argument)
        elif frame is inside and event == "return":
            inside = None

    set_profile(function and outside_the_cards)
