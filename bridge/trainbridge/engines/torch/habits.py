"""What audits have seen a model do, which its replicas must allow for."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class Habits:
    """None is ever taken back."""

    drops: bool = False  # It calls dropout, which a replica's own generator can serve.
    draws: bool = False  # It needs the global generator.
    writes: bool = False  # Its forward pass writes weights or buffers, statistics aside.
    leaks: bool = False  # A copy of it leaves gradients with the original, by way of a global.
    loss_has_weights: bool = False  # The loss's code leads to weights, which are the original's.
    normalises: bool = False  # It calls BatchNorm, perhaps with no such layer.
    differentiates: bool = False  # It takes a derivative by its input, in inference too.
    runs_out_of_memory: bool = False  # So an audit keeps what backward needs on the host.
    # What forward changes, by id, for when a pass has to be taken back.
    holders: dict[int, Any] = field(default_factory=dict)
    tensors: dict[int, Tensor] = field(default_factory=dict)
    # For an input's name and type, the type that the model is given.
    input_types: dict[Hashable, torch.dtype] = field(default_factory=dict)
