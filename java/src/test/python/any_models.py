"""Models whose outputs, randomness or way of being called are out of the ordinary."""

import random
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn


class Scaled(nn.Module):
    def __init__(self, size=1):
        super().__init__()
        self.w = nn.Parameter(torch.ones(size))

    @classmethod
    def made_by_a_method(cls):
        return cls()

    def forward(self, x):
        return x * self.w

    @torch.jit.export
    def encode(self, x):
        return x * self.w + 100


class Detector(Scaled):
    """For each row with any score over a half, those scores."""

    def forward(self, x):
        found = [{"scores": row[row > 0.5] * self.w, "note": "text"} for row in x]
        return [each for each in found if len(each["scores"])], 3, None, object()


class Confident(Scaled):
    def forward(self, x):
        return x[x > 0.5] * self.w


class Listing(Scaled):
    """No kernel reads its input."""

    def forward(self, x):
        sizes: list[list[float]] = x.tolist()
        return x[:, : int(sizes[0][0])] * self.w


class Noting(Scaled):
    """Notes the rows of each call outside an audit, and each copy. It counts its steps."""

    def __init__(self, log):
        super().__init__()
        self.log, self.steps = log, 0

    def __setstate__(self, state):
        super().__setstate__(state)
        self.note("copy")

    def note(self, line):
        with Path(self.log).open("a") as file:
            print(line, file=file)

    def forward(self, x):
        self.note(f"call {len(x)}")
        self.steps += 1
        return x * self.w * self.steps


def remembering():
    """With as many layers as a test has rows, its state's shape does not show their axis."""
    return nn.LSTM(2, 3, num_layers=6, batch_first=True)


class Dropping(Scaled):
    def __init__(self, how):
        super().__init__(64)
        self.how, self.own = how, np.random.default_rng(0)

    def forward(self, x):
        y = x * self.w
        if self.how == "dropout":
            return nn.functional.dropout(y, 0.5, self.training)
        if self.how == "noise":
            return y * torch.rand_like(y)
        return y * (random.random() if self.how == "python" else self.own.random())


class Projecting(nn.LazyLinear):
    cls_to_become = None

    def __init__(self, seeded=True):
        super().__init__(2)
        noise = np.random.rand(4) + random.random() if seeded else np.random.default_rng().random(4)
        self.register_buffer("unsaved", torch.rand(4) + torch.tensor(noise).float(), False)

    def forward(self, x):
        return super().forward(x * self.unsaved)


class Grouped(nn.Module):
    def forward(
        self,
        first: dict[str, Tensor],
        plain: Tensor,
        several: list[Tensor],
        pair: tuple[Tensor, Tensor],
        nested: tuple[tuple[Tensor], tuple[Tensor]],
        dicts: tuple[dict[str, Tensor], dict[str, Tensor]],
    ):
        parts = [first["a"], first["b.c"], plain, several[0], several[1], pair[0], pair[1]]
        parts += [nested[0][0], nested[1][0], dicts[0]["k"], dicts[1]["k"]]
        return torch.cat(parts)


class Aliased(Scaled):
    """It reaches its weight through a list, a tuple and a closure."""

    def __init__(self):
        super().__init__()
        w = self.w
        self.listed, self.paired, self.scale = [w], (w, None), lambda x: x * w

    def forward(self, x):
        return x * self.listed[0] + x * self.paired[0] + self.scale(x)


class Streaming(Scaled):
    """It counts its calls, in an attribute and in its second input."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x, count):
        self.calls += 1
        count.add_(1)
        return x * self.w * self.calls


class Editing(Scaled):
    """Each method edits its first input."""

    def forward(self, x):
        return x.relu_() * self.w

    @torch.jit.export
    def carry(self, state, x):
        state.mul_(2)
        return (state + x) * self.w

    @torch.jit.export
    def widen(self, x):
        return x.unsqueeze_(1) * self.w

    @torch.jit.export
    def share(self, x):
        return {"same": x.relu_(), "flat": x.view(-1), "column": x[:, 0]}


class Hiding(Scaled):
    def forward(self, x):
        x.data.clamp_(min=0)
        return x * self.w


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 2)

    def forward(self, x):
        return self.lstm(x[None])[0][0]


def scripts(folder):
    stack = nn.Sequential(Recurrent(), nn.Linear(2, 1))
    torch.jit.script(stack).save(f"{folder}/stack.pt")
    torch.jit.freeze(torch.jit.script(Scaled().eval())).save(f"{folder}/frozen.pt")
    torch.jit.script(Streaming()).save(f"{folder}/streaming.pt")
    torch.jit.script(Editing()).save(f"{folder}/editing.pt")
    torch.jit.script(Hiding()).save(f"{folder}/hiding.pt")
    fixed = nn.Sequential(Scaled(), nn.BatchNorm1d(1).eval()).requires_grad_(False)
    torch.jit.script(fixed).save(f"{folder}/fixed.pt")
    models = {"scaled.pt": Scaled(), "half.bin": Scaled().half(), "brain": Scaled().bfloat16()}
    for name, model in (models | {"grouped.pt": Grouped(), "listing.pt": Listing()}).items():
        torch.jit.script(model).save(f"{folder}/{name}", _extra_files={"note.txt": "héllo"})
    return nn.Identity()
