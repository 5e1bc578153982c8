"""The benchmark runs, and refuses to compare unlike work. Nothing here judges a time."""

import sys

import pytest
import torch

from commands import ROOT, run
from networks import network
from report import Measurement, require_same_loss, tables


@pytest.mark.long
def test_every_kind_of_contender_trains_to_the_same_loss():
    kinds = ["ours", "ours-graphs", "ddp", "ours-java", "ours-mxnet", "gluon", "ours-ranks"]
    kinds += "djl-mxnet", "djl-on-ours-mxnet", "djl-pytorch", "djl-on-ours-pytorch"
    workloads = "mlp", "djl-train-mlp", "djl-predict-mlp", "djl-loose"
    options = ["--workloads", *workloads, "--rounds", 1, "--steps", 8, "--only", *kinds]
    table = run(sys.executable, ROOT / "benchmarks/compare.py", *options).stdout
    pairs = "ddp / ours", "djl-mxnet / djl-on-ours-mxnet", "djl-pytorch / djl-on-ours-pytorch"
    assert all(f"| {pair} |" in table for pair in pairs)


@pytest.mark.long
def test_the_gpu_contenders_and_the_replicas_train_to_the_same_loss_on_cpu_devices():
    kinds = ["tuned-loop", "bare-graph", "ours-fit", "one-replica", "two-replicas"]
    options = ["--workloads", "gpu-mlp", "launch", "--rounds", 1, "--steps", 4, "--only", *kinds]
    table = run(sys.executable, ROOT / "benchmarks/compare.py", *options).stdout
    assert "ours-fit / tuned-loop on gpu-mlp | at most 1.10 |" in table
    assert "two-replicas / one-replica on launch | at most 1.05 |" in table


@pytest.mark.long
def test_sharded_weights_and_a_loop_by_hand_train_to_the_same_loss():
    table = run(sys.executable, ROOT / "benchmarks/sharded_weights.py", "--rounds", 2).stdout
    assert "| Step, ms |" in table


def test_the_models_have_the_sizes_that_their_names_promise():
    with torch.device("meta"):
        assert len(list(network("tensors").parameters())) == 240
        # The published counts, with a head of ten classes, and without BERT's two segment vectors.
        for name, count in (("gpu-resnet50", 23_528_522), ("gpu-bert", 109_489_930 - 2 * 768)):
            assert sum(weight.numel() for weight in network(name).parameters()) == count


def test_a_target_is_judged_in_its_own_direction_and_only_on_all_its_workloads():
    column = {
        "ddp": Measurement([3.0]),
        "ours": Measurement([2.0]),
        "ours-ranks": Measurement([6.0]),
    }
    assert tables({"mlp": column}).split("\n\n")[0].splitlines()[2:] == [
        "| Two devices: ddp / ours on mlp | at least 1.00 | 1.500 | yes |",
        "| Two ranks: ours-ranks / ddp on mlp | at most 1.10 | 2.000 | no |",
    ]


def test_a_contender_that_does_not_learn_is_refused():
    results = {"a": Measurement(losses=[2.3, 2.29]), "b": Measurement(losses=[2.3, 2.3])}
    with pytest.raises(SystemExit, match="losses differ"):
        require_same_loss("mlp", results)
