import json
import os
import shutil

import pytest

from commands import FASHION, ROOT, final_accuracy, needs_fashion, trainbridge, with_replays


@pytest.mark.parametrize("engine", ["pytorch", "mxnet"])
def test_the_demo_learns_the_digits_on_two_devices(engine):
    demo = trainbridge("demo", "--engine", engine, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert "[cpu(0), cpu(1)]" in demo.stdout
    assert "100% |####" in demo.stdout
    assert final_accuracy(demo) >= 0.95


@pytest.mark.long
@needs_fashion
@pytest.mark.parametrize("engine", ["pytorch", "mxnet"])
def test_the_mlp_reaches_0_875_on_fashion_mnist(engine):
    demo = trainbridge("demo", "--engine", engine, "--devices", "cpu:0,cpu:1", "--data", FASHION)
    assert final_accuracy(demo) >= 0.875


@pytest.mark.gpu
def test_replayed_graphs_heed_new_scalars_and_keep_earlier_results(gpus, classes):
    done, replays = with_replays("java", "-cp", classes, "Captured", *gpus(2))
    eager, replayed, by_default = map(json.loads, done.stdout.splitlines())
    assert by_default == pytest.approx(eager, abs=1e-5)
    assert replayed == pytest.approx(eager, abs=1e-5)
    assert replays == 4 * (32 - 3 * 2)  # Three kinds of pass, each of which first runs twice.


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("data", "accuracy"),
    [((), 0.95), pytest.param(("--data", FASHION), 0.875, marks=[pytest.mark.long, needs_fashion])],
)
def test_the_demo_learns_as_well_on_replayed_graphs(gpus, data, accuracy):
    demo, replays = with_replays("demo", "--graphs", "--devices", ",".join(gpus(4)), *data)
    assert final_accuracy(demo) >= accuracy
    assert replays > 1000


@needs_fashion
def test_a_cut_off_download_is_named(tmp_path):
    shutil.copytree(FASHION, tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / "t10k-images-idx3-ubyte.gz", 100_000)
    errors = trainbridge("demo", "--data", tmp_path, status=1).stderr
    assert "t10k-images-idx3-ubyte.gz is cut off" in errors


@pytest.mark.parametrize(("device", "message"), [("gpu:99", "asked for"), ("tpu", "not a device")])
def test_a_bad_device_is_named(device, message):
    errors = trainbridge("demo", "--devices", "cpu:0", device, status=1).stderr
    assert errors.startswith("DeviceException")
    assert message in errors


def test_a_missing_engine_is_named(tmp_path):
    (tmp_path / "mxnet.py").write_text("raise ModuleNotFoundError(\"No module named 'mxnet'\")")
    hidden = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}/bridge"}
    assert '"mxnet" extra' in trainbridge("demo", "--engine", "mxnet", status=1, env=hidden).stderr
