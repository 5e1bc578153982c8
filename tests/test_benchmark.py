"""The benchmark runs, and refuses to compare unlike work. Nothing here judges a time."""

import sys

import pytest

from commands import ROOT, run
from report import Measurement, require_same_loss


def test_every_kind_of_contender_trains_to_the_same_loss():
    kinds = ["ours", "ddp", "ours-java", "djl", "ours-mxnet", "gluon"]
    options = ["--workloads", "mlp", "--rounds", 1, "--steps", 8, "--only", *kinds]
    table = run(sys.executable, ROOT / "benchmarks/compare.py", *options).stdout
    assert all(f"| {pair} |" in table for pair in ("ddp / ours", "djl / ours-java"))


def test_a_contender_that_does_not_learn_is_refused():
    results = {"a": Measurement(losses=[2.3, 2.29]), "b": Measurement(losses=[2.3, 2.3])}
    with pytest.raises(SystemExit, match="losses differ"):
        require_same_loss("mlp", results)
