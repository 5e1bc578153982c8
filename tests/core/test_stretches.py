"""A recurring graph gives the same bits once its stretches are traced."""

import json

import numpy as np
import torch

from trainbridge.engines.torch import compat
from trainbridge.engines.torch.ops import operations
from trainbridge.java_graphs.nodes import Graph
from trainbridge.java_graphs.replay import Replay
from trainbridge.java_graphs.split import Split
from trainbridge.java_graphs.stretches import run

NODES = [
    ["input", [], {"index": 0}, [256, 128], "float32"],
    ["parameter", [], {"index": 0}, [128, 128], "float32"],
    ["parameter", [], {"index": 1}, [128, 128], "float32"],
    ["scalar", [], {"index": 0}, [], "float32"],
    ["linear", [0, 1], {}, [256, 128], "float32"],
    ["tanh", [4], {}, [256, 128], "float32"],
    ["linear", [5, 2], {}, [256, 128], "float32"],
    ["sum", [6], {"axes": [0, 1]}, [], "float32"],
    ["div", [7, 3], {}, [], "float32"],
]


def test_values_and_gradients_stay_the_same_whatever_the_scalars(monkeypatch):
    calls, traced = [], compat.traced

    def counted(*given):
        function = traced(*given)
        return lambda *tensors: calls.append(1) or function(*tensors)

    monkeypatch.setattr(compat, "traced", counted)
    graph = Graph.parse(json.dumps({"nodes": NODES, "kept": [5], "goal": [8, None]}))
    replay = Replay(operations, graph, Split.whole(graph), range(1), {})
    torch.manual_seed(0)
    for number, scalar in enumerate([0.3] * 10 + [0.7, 0.3]):
        x, first = torch.randn(256, 128), torch.randn(128, 128, requires_grad=True)
        # While it is traced, one tensor stands in two places.
        second = first if number < 9 else torch.randn(128, 128, requires_grad=True)
        found = []
        for go in (replay.run_body, lambda values: run(replay.body, values)):
            values = [x, first, second, scalar, *[None] * 5, x]
            go(values)
            results = values[5], values[8], *torch.autograd.grad(values[8], (first, second))
            found.append([each.detach().numpy() for each in results])
            assert values[4] is values[6] is None
        for ours, plain in zip(*found, strict=True):
            np.testing.assert_array_equal(ours, plain, strict=True)
    assert len(calls) == 4


def test_an_input_that_a_stretch_writes_over_is_left_alone_while_it_is_traced():
    settings = {"momentum": 0.9, "epsilon": 1e-5, "training": True, "unbiased_over": 0}
    nodes = [
        ["input", [], {"index": 0}, [4, 3], "float32"],
        *(["input", [], {"index": index}, [3], "float32"] for index in range(1, 5)),
        ["batch_norm", [0, 1, 2, 3, 4], settings, [4, 3], "float32"],
        ["add", [5, 0], {}, [4, 3], "float32"],
        ["relu", [6], {}, [4, 3], "float32"],
        ["neg", [7], {}, [4, 3], "float32"],
    ]
    graph = Graph.parse(json.dumps({"nodes": nodes, "outputs": [8]}))
    replay = Replay(operations, graph, Split.whole(graph), range(1), {})
    x = torch.arange(12.0).view(4, 3)
    expected = -(torch.nn.functional.batch_norm(x, None, None, training=True) + x).relu()
    for _ in range(10):
        values = [x, torch.ones(3), torch.zeros(3), torch.zeros(3), torch.ones(3), *[None] * 4, x]
        replay.run_body(values)
        torch.testing.assert_close(values[8], expected)
