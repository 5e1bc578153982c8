"""A fused graph gives the values and the gradients of the graph as Java has recorded it."""

import math

import pytest
import torch

from trainbridge.engines.torch.ops import onednn, operations
from trainbridge.java_graphs.fusion import fused
from trainbridge.java_graphs.nodes import Graph, Node
from trainbridge.java_graphs.replay import Replay
from trainbridge.java_graphs.rules import HEAD, PARTIAL
from trainbridge.java_graphs.split import Split, split

FUSED = {"attention", "linear_relu", "cross_entropy"}
LEAVES = {"x": [4, 2, 3, 5], "keys": [4, 2, 5, 6], "values": [4, 2, 6, 5], "weight": [5, 5]}
LEAVES |= {"scale": [], "classes": [4, 2, 3]}


def network(scaling="mul", softmax_axis=3, kept=()):
    """Attention, a layer, a residual and a loss, with the reshapes that Java records."""
    nodes, at = [], {}

    def add(name, operation, operands, size, **attributes):
        attributes |= {"shape": size} if operation == "reshape" else {}
        dtype = "int64" if name == "classes" else "float32"
        at[name] = len(nodes)
        nodes.append(Node(operation, [at[x] for x in operands.split()], attributes, size, dtype))

    for index, (name, shape) in enumerate(LEAVES.items()):
        add(name, "input", "", shape, index=index)
    for name in ("x", "keys", "values"):
        add(f"stacked_{name}", "reshape", name, [8, *LEAVES[name][2:]])
    add("products", "matmul", "stacked_x stacked_keys", [8, 3, 6])
    add("scores", "reshape", "products", [4, 2, 3, 6])
    add("scaled", scaling, "scores scale", [4, 2, 3, 6])
    add("shares", "softmax", "scaled", [4, 2, 3, 6], axis=softmax_axis)
    add("stacked_shares", "reshape", "shares", [8, 3, 6])
    add("mixed", "matmul", "stacked_shares stacked_values", [8, 3, 5])
    add("attended", "reshape", "mixed", [4, 2, 3, 5])
    add("linear", "linear", "attended weight", [4, 2, 3, 5])
    add("hidden", "relu", "linear", [4, 2, 3, 5])
    add("residual", "add", "hidden x", [4, 2, 3, 5])
    add("twice", "add", "residual attended", [4, 2, 3, 5])
    add("logits", "relu", "twice", [4, 2, 3, 5])
    add("logarithms", "log_softmax", "logits", [4, 2, 3, 5], axis=3)
    add("picked", "pick", "logarithms classes", [4, 2, 3], axis=3)
    add("column", "reshape", "picked", [24, 1])
    add("losses", "neg", "column", [24, 1])
    add("loss", "sum", "losses", [], axes=[0, 1])
    rows = [at[name] for name in ("x", "keys", "values", "classes")]
    kept = [at[name] for name in ("logits", *kept)]
    return Graph(nodes, kept=kept, goal=[at["loss"], None], rows=rows)


def assert_same_once_fused(graph, edit=lambda leaves: None, runs=1):
    """An export's replay runs each operation as it was recorded."""
    plain = Replay(operations, graph, Split.whole(graph), range(1), {}, exported=True)
    faster = fused(graph, operations)
    ours = Replay(operations, faster, Split.whole(faster), range(1), {})
    torch.manual_seed(0)
    for _ in range(runs):
        leaves = {name: torch.randn(shape, requires_grad=True) for name, shape in LEAVES.items()}
        leaves |= {"scale": torch.rand(()) + 0.5, "classes": torch.randint(5, LEAVES["classes"])}
        with torch.no_grad():
            edit(leaves)
        learning = [x for x in leaves.values() if x.requires_grad]
        found = []
        for replay in (ours, plain):
            values = [*leaves.values(), *[None] * (len(graph.nodes) - len(leaves) + 1)]
            replay.run_body(values)
            results = [values[i] for i in (*graph.kept, graph.target)]
            found.append([*results, *torch.autograd.grad(values[graph.target], learning)])
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4, equal_nan=True)
    return FUSED & {node.operation for node in faster.nodes}


@pytest.fixture(autouse=True, params=[False, True], ids=["stock", "oneDNN"])
def _linear_layers(request, monkeypatch):
    monkeypatch.setattr(onednn, "IS_FASTER", request.param and torch.backends.mkldnn.is_available())
    monkeypatch.setattr(onednn, "_LEAST_PRODUCTS", 1)


@pytest.mark.parametrize("scaling", ["mul", "div"])
def test_each_pattern_is_found_and_changes_no_result_before_or_after_tracing(scaling):
    assert assert_same_once_fused(network(scaling), runs=10) == FUSED


@pytest.mark.parametrize(
    ("kept", "spared"),
    [
        ("shares", {"attention"}),
        ("linear", {"linear_relu"}),
        ("picked", {"cross_entropy"}),
        ("residual", set()),
        ("twice", set()),
    ],
)
def test_a_value_that_java_may_ask_for_is_not_fused_away_or_written_over(kept, spared):
    assert assert_same_once_fused(network(kept=[kept])) == FUSED - spared


def test_a_softmax_along_another_axis_is_no_attention():
    assert "attention" not in assert_same_once_fused(network(softmax_axis=2))


@pytest.mark.parametrize(
    "edit",
    [
        lambda leaves: leaves["x"][0, 0, 0].fill_(math.nan),
        lambda leaves: leaves["keys"][0, 0].fill_(math.nan),
        lambda leaves: leaves["weight"][0].fill_(math.nan),
        lambda leaves: leaves["scale"].requires_grad_(),
        lambda leaves: leaves["scale"].neg_(),
    ],
    ids=["NaN in a query", "NaN in keys", "NaN in a weight", "a learnt scale", "a negative scale"],
)
def test_what_a_fused_kernel_would_get_wrong_is_computed_without_it(edit):
    assert_same_once_fused(network(), edit)


def test_fused_operations_carry_rows():
    graph = fused(network(), operations)
    layouts = split(graph, {}).layouts
    assert HEAD not in layouts
    assert layouts[graph.target] is PARTIAL
