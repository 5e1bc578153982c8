"""A Java run is stopped, resumed, watched, exported and served."""

import json
import os
import signal
import subprocess

import numpy as np
import onnxruntime
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from commands import DJL_OFFLINE, MXNET_WHEN_LONG, ROOT, TRAINBRIDGE, run, trainbridge


@pytest.mark.parametrize("engine", MXNET_WHEN_LONG)
def test_sigterm_saves_that_step_and_the_resumed_run_is_served_by_stock_djl(
    classes, tmp_path, engine
):
    program = ["java", "-cp", classes, "LongRun", engine]
    unbroken = trainbridge(*program, tmp_path / "unbroken").stdout.splitlines()
    assert "rows/s" in unbroken[0]
    folder = tmp_path / "run"
    with subprocess.Popen(
        [*TRAINBRIDGE, *program, folder, "11"], stdout=subprocess.PIPE
    ) as process:
        assert b"paused\n" in process.stdout
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 143
    assert max(folder.glob("batch-*")).name == "batch-000000011.safetensors"
    at_home = {"env": os.environ | {"HOME": str(tmp_path)}, "cwd": tmp_path}
    resumed = trainbridge(*program, "~/run", "export", **at_home).stdout.splitlines()
    assert not (tmp_path / "~").exists()
    assert resumed[0].startswith("Epoch  2")
    assert resumed[-2:] == unbroken[-2:]

    (logged,) = (folder / "events").iterdir()
    events = EventAccumulator(str(logged)).Reload()
    assert [event.value for event in events.Scalars("batch/rate")] == pytest.approx([0.001] * 2)
    assert [event.step for event in events.Scalars("batch_metrics/rate")] == [10, 20]
    assert [event.step for event in events.Scalars("batch/loss")] == [10, 20]
    assert [event.step for event in events.Scalars("batch/gradient_norm")] == [10, 20]
    assert [event.step for event in events.Scalars("epoch/validate_loss")] == [8, 16, 24]

    assert b".py" not in (folder / "model.onnx").read_bytes()
    serving = ["java", "-cp", ROOT / "build/djl/onnx/*", ROOT / "tests/jvm/serving/Serve.java"]
    served = run(*serving, folder, env=os.environ | DJL_OFFLINE | {"DJL_CACHE_DIR": str(tmp_path)})
    assert json.loads(served.stdout) == pytest.approx(json.loads(resumed[-1]), abs=1e-5)


def test_an_export_takes_sequences_of_another_length(classes, tmp_path):
    printed = trainbridge("java", "-cp", classes, "Sequences", tmp_path).stdout.splitlines()
    x = np.sin(np.arange(66, dtype=np.float32)).reshape(3, 11, 2)
    for name, line in zip(("attention", "recurrent"), printed, strict=True):
        (served,) = onnxruntime.InferenceSession(tmp_path / f"{name}.onnx").run(None, {"input": x})
        assert served.ravel() == pytest.approx(json.loads(line), abs=1e-5)


def test_a_listener_that_exits_in_mid_step_does_not_hang_the_save(classes, tmp_path):
    trainbridge("java", "-cp", classes, "LongRun", "MXNet", tmp_path, "exit", status=7, timeout=120)
    assert not list(tmp_path.glob("*.safetensors"))
