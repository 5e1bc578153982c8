"""The Python blocks of tests/jvm/programs/BlockJob.java."""

from torch import nn


class Counting(nn.Linear):
    steps = 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x) * self.steps


def made(kind):
    if kind == "counting":
        return Counting(4, 4)
    if kind == "spectral":  # Its state is in its buffers.
        return nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    norm = nn.SyncBatchNorm if kind == "synchronised" else nn.BatchNorm1d
    return nn.Sequential(nn.Linear(4, 4), norm(4, momentum=None))  # So its count of batches shows.
