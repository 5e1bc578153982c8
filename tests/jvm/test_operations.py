"""Java's array operations against NumPy, on both engines."""

import json
import os
import sys

import numpy as np
import pytest

from commands import ENGINES, TRAINBRIDGE, compile_java, run
from jvm.operations_table import DIFFERENTIABLE, INPUTS, OTHERS, in_numpy

TABLE = DIFFERENTIABLE | OTHERS
PROGRAM = """
import dev.trainbridge.internal.array.*;
import dev.trainbridge.internal.ops.*;
import dev.trainbridge.ndarray.*;
import dev.trainbridge.ndarray.types.*;
import dev.trainbridge.nn.Activation;
import dev.trainbridge.nn.pooling.Pool;
import dev.trainbridge.training.loss.Loss;

public class Table {{
    static NDArray set(NDArray a, String index, float value) {{
        return Operations.set(a, index, value);
    }}

    public static void main(String[] args) {{
        NDManager manager = NDManager.newBaseManager(args[0]);
        NDList inputs = new NDList({inputs});
        {calls}
    }}
}}
"""
# On zeros, so that a value which has slipped into a trace shows.
TRACING_AT_ONCE = """
import os, runpy, torch
from trainbridge.engines.torch import compat
from trainbridge.java_graphs import stretches
stretches._LEAST_STEPS = stretches._RUNS_BEFORE_TRACING = 1
def on_zeros(function, examples, traced=compat.traced):
    os.write(2, b"traced\\n")
    return traced(function, [torch.zeros_like(x) for x in examples])
compat.traced = on_zeros
runpy.run_module("trainbridge", run_name="__main__")
"""


def in_java(array):
    kind, suffix = ("float", "f") if array.dtype.kind == "f" else ("int", "")
    values = ", ".join(f"{value}{suffix}" for value in array.ravel().tolist())
    return f"manager.create(new {kind}[] {{{values}}}, new Shape{array.shape})"


@pytest.fixture(scope="module")
def class_path(classes, tmp_path_factory):
    source = tmp_path_factory.mktemp("table") / "Table.java"
    calls = "\n".join(
        f"Operations.run((a, b, m, n) -> {java}, inputs, {json.dumps(java in DIFFERENTIABLE)});"
        for java in TABLE
    )
    source.write_text(PROGRAM.format(inputs=", ".join(map(in_java, INPUTS.values())), calls=calls))
    return os.pathsep.join(map(str, [compile_java([source], source.parent, classes), classes]))


@pytest.fixture(scope="module", params=[*ENGINES, "PyTorch, traced"])
def printed(class_path, request):
    """By operation, three lines: its result on the host and in a block, and its gradient."""
    engine, _, is_traced = request.param.partition(", ")
    command = [sys.executable, "-c", TRACING_AT_ONCE] if is_traced else TRAINBRIDGE
    done = run(*command, "java", "-cp", class_path, "Table", engine)
    assert "Warning" not in done.stderr
    assert done.stderr.count("traced") >= (len(TABLE) if is_traced else 0)
    lines = done.stdout.splitlines()
    return dict(zip(TABLE, zip(*3 * [iter(lines)], strict=True), strict=True))


def array_of(line):
    assert line.startswith("["), line
    kind, shape, values = json.loads(line)
    return np.array(values, kind.replace("boolean", "bool")).reshape(shape)


@pytest.mark.parametrize("java", TABLE)
def test_an_operation_gives_numpys_result_on_the_host_and_in_a_block(printed, java):
    expected = in_numpy(TABLE[java])
    for actual in map(array_of, printed[java][:2]):
        assert actual.shape == expected.shape
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual.astype(float), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("java", DIFFERENTIABLE)
def test_an_operations_gradient_matches_finite_differences(printed, java):
    a = INPUTS["a"].astype(float)
    nudges = 1e-6 * np.eye(a.size).reshape(-1, *a.shape)
    losses = [[np.sin(in_numpy(TABLE[java], a=x)).sum() for x in (a + h, a - h)] for h in nudges]
    expected = np.reshape([(above - below) / 2e-6 for above, below in losses], a.shape)
    np.testing.assert_allclose(array_of(printed[java][2]), expected, rtol=1e-4, atol=1e-4)
