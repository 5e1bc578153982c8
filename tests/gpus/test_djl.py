"""A DJL program whose trainer has other GPUs than its model, and whose arrays are on cards."""

import json
import os
from pathlib import Path

import pytest

from commands import DJL_OFFLINE, ROOT, run, trainbridge


@pytest.mark.gpu
@pytest.mark.simulated_cards
def test_it_trains_as_on_the_models_own_gpu_and_its_arrays_stay_where_they_say(tmp_path):
    assert (ROOT / "build/djl").is_dir(), "Run: make build/djl"
    class_path = f"{ROOT}/build/djl/*:{tmp_path}"
    caches = {"DJL_CACHE_DIR": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    offline = os.environ | DJL_OFFLINE | caches | {"CLASSPATH": class_path}
    jars = trainbridge("classpath", "--djl", env=offline).stdout.strip()
    source = Path(__file__).with_name("OnAnotherGpu.java")
    run("javac", "-cp", f"{class_path}:{jars}", "-d", tmp_path, source)
    models = [ROOT / "java/src/test/python", os.environ.get("PYTHONPATH")]
    offline["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, models)))
    java = "java", "-Dai.djl.default_engine=Trainbridge", "-cp", f"{class_path}:{jars}"
    lines = trainbridge(*java, "OnAnotherGpu", tmp_path, env=offline).stdout.splitlines()

    def printed(label):
        return [line.removeprefix(f"{label} ") for line in lines if line.startswith(label)]

    assert printed("log") == ["1 GPUs", "2 GPUs"]
    assert printed("accuracy") == ["1.0", "1.0"]
    alone, elsewhere = map(json.loads, printed("weights"))
    assert elsewhere == pytest.approx(alone, abs=1e-5)

    assert printed("value") == ["311.0 cpu()"]
    # The array, its product and its gradient, and then what was computed after each move.
    assert printed("resident").count("cuda:1 5929") >= 3
    assert {"cuda:1 847", "cuda:2 847", "cpu 539"} <= set(printed("resident"))
    in_an_epoch, in_predictions, from_the_host = (line.split() for line in printed("sent"))
    assert set(in_an_epoch) == {"8"}  # The rows' numbers.
    assert not in_predictions
    assert from_the_host == ["5400"] * 3  # It takes up no room on the card.

    through_the_host, on_cards = (line.split() for line in printed("carried"))
    assert {"4550", "fetch"} <= set(through_the_host)
    assert not on_cards
    expected, found = map(json.loads, printed("state"))
    assert found == pytest.approx(expected, abs=1e-5)
    assert min(map(abs, expected)) > 1e-5
