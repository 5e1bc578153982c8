"""The average of the weights, the logs and the profiler."""

import contextlib
import csv
import http.server
import json
import shutil
import signal
import socket
import sys
import threading
from collections import Counter
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import trainbridge as tb
from kits import MxnetKit, TorchKit
from oracle import batch
from reference import assert_close, assert_identical, classifier, rows
from storage.test_same_run import THREE, KillAt, KilledError

DATA = [batch(7, seed) for seed in range(3)]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 4))


def reals(state):
    return {name: np.asarray(x) for name, x in state.items() if "num_batches" not in name}


def test_the_average_is_pytorchs_and_is_what_is_validated_and_saved_as_the_best(
    tmp_path, torch_kit
):
    plain = network()
    wanted = AveragedModel(plain, multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=True)
    for x, y in DATA * 2:
        plain.zero_grad()
        nn.functional.cross_entropy(plain(x), y).backward()
        torch.optim.SGD(plain.parameters(), 0.1).step()
        wanted.update_parameters(plain)
    x, y = DATA[0]
    average = tb.WeightAverage(0.7)
    with tb.Trainer(network(), "cross_entropy", tb.SGD(0.1), torch_kit.devices(2)) as trainer:
        history = trainer.fit(DATA, DATA[:1], 2, listeners=[average], checkpoint_dir=tmp_path)
        with average.applied():
            assert_close(reals(trainer.state_dict()), reals(wanted.module.state_dict()))
        assert_close(reals(trainer.state_dict()), reals(plain.state_dict()))
    loss = nn.functional.cross_entropy(wanted.eval()(x), y).item()
    assert history[-1]["validate_loss"] == pytest.approx(loss, 1e-5)
    for name, model in ("best", wanted.module), ("batch-000000006", plain):
        stored = tb.read_state_dict(tmp_path / f"{name}.safetensors")
        assert_close(reals(stored), reals(model.state_dict()))


@pytest.mark.parametrize("engine", [TorchKit, MxnetKit])
def test_a_signal_in_validation_saves_the_models_own_weights_and_the_average_resumes(
    tmp_path, engine, request
):
    # A shell starts its background jobs with this signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def run(folder, is_interrupted):
        def metric(p, _):
            if is_interrupted and trainer.steps == 6 and len(p) == 9:
                signal.raise_signal(signal.SIGINT)
            return p.mean()

        average, validation = tb.WeightAverage(0.5), [rows(9), rows(4), rows(4)]
        with classifier(engine(None), 1, metrics=[metric]) as trainer:
            trainer.fit(THREE, validation, 3, listeners=[average], checkpoint_dir=folder)
            own = trainer.state_dict()
            with average.applied():
                return own | {f"average {n}": x for n, x in trainer.state_dict().items()}

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, True)
    assert_identical(found := run(tmp_path, False), run(None, False))
    assert not np.allclose(found["first"], found["average first"])


def test_an_average_moves_under_sixteen_bits_and_copies_no_frozen_weight():
    model, average = nn.Linear(8, 4).bfloat16(), tb.WeightAverage(0.999)
    model.bias.requires_grad_(False)
    with tb.Trainer(model, "cross_entropy", tb.SGD(0.1), "cpu:0") as trainer:
        trainer.fit(DATA[:1], listeners=[average], progress=False)
        first = model.weight.detach().float()
        trainer.fit(DATA[1:2], listeners=[average], progress=False)
    wanted = {"weight": torch.lerp(first, model.weight.detach().float(), 0.001)}
    torch.testing.assert_close(average.state_dict()["averages"], wanted, rtol=0, atol=1e-7)


def test_an_average_has_the_weights_of_a_layer_that_is_wrapped_for_checkpointing():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def averaged(model):
        average = tb.WeightAverage(0.9)
        with tb.Trainer(model, "cross_entropy", tb.SGD(0.1), "cpu:0") as trainer:
            trainer.fit(DATA, listeners=[average], progress=False)
            with average.applied():
                return reals(trainer.state_dict())

    wrapped = network()
    wrapped[0] = checkpoint_wrapper(wrapped[0])
    assert_close(averaged(wrapped), averaged(network()))


def test_a_load_begins_the_average_again_and_is_not_undone_after_applied(tmp_path):
    average, start = tb.WeightAverage(0.9), tmp_path / "start.safetensors"
    with tb.Trainer(network(), "cross_entropy", tb.SGD(0.1), "cpu:0") as trainer:
        trainer.save(start)
        first = trainer.fit(DATA, DATA, listeners=[average], progress=False)
        with average.applied():
            trainer.load(start, weights_only=True)  # The count of steps stays as it is.
        assert_identical(reals(trainer.state_dict()), reals(network().state_dict()))
        second = trainer.fit(DATA, DATA, listeners=[average], progress=False)
    assert second[0] == pytest.approx(first[0], 1e-6)
    with pytest.raises(tb.TrainBridgeError, match="before closing it"), average.applied():
        pass


def test_an_average_outlasts_an_interrupt_and_a_pruning_and_can_be_given_by_hand():
    def fit(average, *before):
        trainer.fit(DATA, listeners=[*before, average], progress=False)
        return deepcopy(average.state_dict())

    def is_kept(state):
        return torch.allclose(state["averages"]["2.weight"], first["averages"]["2.weight"], 0, 1e-4)

    average, model = tb.WeightAverage(1 - 1e-6), network()
    with tb.Trainer(model, "cross_entropy", tb.SGD(0.1), "cpu:0") as trainer:
        first = fit(average)
        with pytest.raises(KilledError):
            fit(average, KillAt(2))  # The average does not hear of that step.
        prune.l1_unstructured(model[0], "weight", 0.3)
        assert is_kept(fit(average))
        with average.applied():
            assert torch.equal(model[2].weight, average.state_dict()["averages"]["2.weight"])
    average = tb.WeightAverage(1 - 1e-6)
    average.load_state_dict(deepcopy(first))
    for is_given in True, False:
        with tb.Trainer(model, "cross_entropy", tb.SGD(0.1), "cpu:0") as trainer:
            assert is_kept(fit(average)) == is_given


class Remarking(tb.Listener):
    def on_epoch(self, progress):
        if progress.epoch > 1:
            progress.history[-1] |= {"=note": '=1+1, "so"\n', "step": np.str_("007"), "cold": -1}


class KillAfterEpoch(tb.Listener):
    def on_epoch(self, progress):
        if progress.epoch == 3:
            raise KilledError


def logged_run(folder, listeners, epochs=3, **options):
    with classifier(TorchKit(None), 1, **options) as trainer:
        return trainer.fit(THREE, None, epochs, listeners=listeners, checkpoint_dir=folder)


def test_a_csv_log_resumes_keeps_text_as_text_and_leaves_an_earlier_run_alone(tmp_path):
    logs = tmp_path / "logs"
    with pytest.raises(KilledError):
        logged_run(tmp_path / "run", [Remarking(), tb.CsvLog(logs), KillAfterEpoch()])
    history = logged_run(tmp_path / "run", [Remarking(), tb.CsvLog(logs)])
    (file,) = logs.iterdir()
    with file.open(newline="") as opened:
        header, *found = csv.reader(opened, quoting=csv.QUOTE_NONNUMERIC)
    assert header == ["epoch", "step", "train_loss", "'=note", "result_step", "cold"]
    remarks = [["", "", ""], *[['\'=1+1, "so"\n', "007", -1]] * 2]
    assert found == [[i + 1, 3 * i + 3, history[i]["train_loss"], *remarks[i]] for i in range(3)]

    before = file.read_bytes()
    logged_run(None, [tb.CsvLog(logs)])
    assert (file.read_bytes(), len(list(logs.iterdir()))) == (before, 2)


def test_a_copy_of_a_runs_folder_takes_no_row_from_the_original_in_a_csv_log(tmp_path):
    def go(name, epochs, *others):
        logged_run(tmp_path / name, [*others, tb.CsvLog(tmp_path / "logs")], epochs)
        return {file: file.read_text() for file in (tmp_path / "logs").iterdir()}

    go("run", 1)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    ((file, text),) = go("run", 3).items()
    go("copy", 2, Remarking())
    tables = go("copy", 3, Remarking())
    assert tables.pop(file) == text
    (own,) = tables.values()
    assert [row[:2] for row in csv.reader(own.splitlines(True))][1:] == [
        [str(i), str(3 * i)] for i in (1, 2, 3)
    ]


def test_mlflow_has_one_run_for_a_resumed_fit_and_outlasts_a_store_that_is_down(
    tmp_path, monkeypatch
):
    import mlflow

    monkeypatch.chdir(tmp_path)
    uri, metrics = f"sqlite:///{tmp_path}/mlflow.db", {"top@1": "accuracy"}
    client = mlflow.MlflowClient(uri)

    def the_run():
        (run,) = client.search_runs([client.get_experiment_by_name("digits").experiment_id])
        return run.info

    with pytest.raises(KilledError):
        logged_run("run", [tb.MLflow("digits", uri, every=2), KillAt(4)], metrics=metrics)
    assert the_run().status == "FAILED"
    shutil.copytree("run", "copy")

    def down_once(*_, **__):
        monkeypatch.setattr(mlflow.MlflowClient, "log_batch", log_batch)
        raise OSError("no route to the store")

    log_batch = mlflow.MlflowClient.log_batch
    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", down_once)
    history = logged_run("run", [Remarking(), tb.MLflow("digits", uri, every=2)], metrics=metrics)
    assert the_run().status == "FINISHED"
    for key, name in ("epoch/train_loss", "train_loss"), ("epoch/train_top_401", "train_top@1"):
        points = sorted((x.step, x.value) for x in client.get_metric_history(the_run().run_id, key))
        assert points == [(3 * i + 3, each[name]) for i, each in enumerate(history)]
    steps = {x.step for x in client.get_metric_history(the_run().run_id, "batch/loss")}
    assert steps == {2, 4, 6, 8}

    original = the_run()
    logged_run("copy", [tb.MLflow("digits", uri)], metrics=metrics)
    assert len(client.search_runs([original.experiment_id])) == 2
    assert len(client.get_metric_history(original.run_id, "epoch/train_loss")) == 3

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with mlflow.start_run() as users:
        logged_run(None, [tb.MLflow()])
        assert client.get_run(users.info.run_id).info.status == "RUNNING"
    assert "epoch/train_loss" in client.get_run(users.info.run_id).data.metrics


def test_mlflow_that_is_absent_or_unreachable_is_named_without_a_password(monkeypatch):
    with pytest.raises(tb.TrainBridgeError, match="cannot begin the run") as caught:
        logged_run(None, [tb.MLflow(tracking_uri="absent://me:hunter2@/runs")])
    assert "hunter2" not in str(caught.value)
    assert caught.value.__suppress_context__
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(tb.TrainBridgeError, match='"mlflow" extra'):
        tb.MLflow()


class _StoreThatHangs(http.server.BaseHTTPRequestHandler):
    """It begins a run, and answers a batch of metrics only once its server is awake."""

    def do_GET(self):
        self.answer({"experiment": {"experiment_id": "1", "name": "digits"}})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.endswith("log-batch"):
            self.server.awake.wait(60)
            self.server.metrics += request["metrics"]
        info = {"run_id": "a" * 32, "run_uuid": "a" * 32}
        self.answer({"run": {"info": info}, "run_info": info})

    def answer(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@pytest.mark.parametrize("comes_back", [True, False])
def test_an_mlflow_server_that_hangs_holds_up_no_epoch(monkeypatch, comes_back):
    class Waking(tb.Listener):
        def on_epoch(self, progress):
            heard.append(len(server.metrics))
            if comes_back and progress.epoch == progress.epochs:
                server.awake.set()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("trainbridge.fitting.mlflow._SECONDS_TO_FLUSH", 0.01)
    monkeypatch.setattr("trainbridge.fitting.mlflow._SECONDS_TO_END", 30 if comes_back else 0.1)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _StoreThatHangs) as server:
        server.awake, server.metrics, heard = threading.Event(), [], []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        listeners = [tb.MLflow("digits", f"http://127.0.0.1:{server.server_port}"), Waking()]
        lost = pytest.raises(tb.TrainBridgeError, match=r"lacks the last .* not answered")
        with contextlib.nullcontext() if comes_back else lost:
            logged_run(None, listeners)
        steps = [int(x["step"]) for x in server.metrics if x["key"] == "epoch/train_loss"]
        server.awake.set()
        for thread in threading.enumerate():
            if thread.name == "trainbridge-mlflow":
                thread.join()
        server.shutdown()
    assert heard == [0, 0, 0]
    assert steps == ([3, 6, 9] if comes_back else [])


def test_a_trace_has_the_chosen_steps_of_every_devices_thread(tmp_path, torch_kit):
    with classifier(torch_kit, 2) as trainer:
        trainer.fit(THREE * 3, listeners=[tb.Profiler(tmp_path, skip=4, steps=2)])
        threads = [f"trainbridge-{device}" for device in trainer.devices]
        with pytest.warns(RuntimeWarning, match="wrote nothing"):
            trainer.fit(THREE, listeners=[tb.Profiler(tmp_path)])
    (file,) = tmp_path.iterdir()
    trace = json.loads(file.read_text())
    events = trace.pop("traceEvents")
    assert not {socket.gethostname(), str(file)} & {*map(str, trace.values())}
    spans = [each["name"] for each in events if each.get("cat") == "user_annotation"]
    assert sorted(spans) == ["step 5", "step 6"]
    names = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    passes = Counter(names[each["tid"]] for each in events if each["name"] == "TanhBackward0")
    assert passes == Counter(2 * threads)  # One card may be listed twice.
