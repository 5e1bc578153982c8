"""Searches, and the ways in which their trials and their parents end."""

import math
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import optuna
import pytest

import trainbridge as tb
from commands import ROOT, await_end, compile_java, final_accuracy, run, trainbridge


def choice(*values):
    return {"x": {"_type": "choice", "_value": list(values)}}


def test_a_grid_runs_each_point_once_with_its_own_seed_and_cores(tmp_path, capsys):
    def objective(trial):
        (trial.dir / "seen").write_text(f"{random.random()} {os.environ['OMP_NUM_THREADS']}")
        return sum(trial.params["x"]) * trial.params["n"]

    space = choice([1, 2], [4]) | {"n": {"_type": "randint", "_value": [1, 3]}}
    options = {"sampler": "grid", "direction": "maximize", "parallel": 2, "storage": tmp_path}
    result = tb.tune(objective, space, **options)
    assert sorted(trial.value for trial in result.trials) == [3, 4, 6, 8]
    assert (result.best.params, result.study.best_value) == ({"x": [4], "n": 2}, 8)
    draws, threads = zip(
        *((t.dir / "seen").read_text().split() for t in result.trials), strict=True
    )
    assert len(set(draws)) == 4
    assert set(threads) == {str(max(1, len(os.sched_getaffinity(0)) // 2))}
    assert "[4/4] trial" in capsys.readouterr().err
    with pytest.raises(tb.TrainBridgeError, match="other values for x"):
        tb.tune(objective, space | choice(1, 2, 3), **options)


def test_each_kind_of_failure_is_recorded_and_the_search_goes_on(tmp_path):
    def objective(trial):
        print("began", trial.params["x"])
        return {
            "raise": lambda: 1 / 0,
            "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "hang": lambda: time.sleep(600),
            "nan": lambda: math.nan,
            "none": lambda: None,
            "fine": lambda: 1,
        }[trial.params["x"]]()

    causes = {
        "raise": "ZeroDivisionError",
        "kill": "SIGKILL",
        "hang": "out of time",
        "nan": "NaN",
        "none": "one number",
    }
    result = tb.tune(
        objective, choice(*causes, "fine"), sampler="grid", parallel=2, timeout=10, storage=tmp_path
    )
    assert result.best.params == {"x": "fine"}
    failed = {trial.params["x"]: trial for trial in result.trials if trial.state == "failed"}
    assert failed.keys() == causes.keys()
    for kind, trial in failed.items():
        assert causes[kind] in trial.cause
        assert f"began {kind}" in (trial.dir / "trial.log").read_text()


def test_a_search_whose_first_trials_fail_alike_stops_and_shows_why(tmp_path):
    with pytest.raises(tb.TrainBridgeError, match=r"(?s)failed alike.*KeyError: 'lr'.*Traceback"):
        tb.tune(lambda trial: trial.params["lr"], choice(1, 2), 50, storage=tmp_path)
    assert len(list(tmp_path.glob("trial-*"))) == 3


def test_an_objective_that_cannot_travel_is_refused_at_once():
    lock = threading.Lock()
    with pytest.raises(tb.TrainBridgeError, match=r"cannot be sent.*lock"):
        tb.tune(lambda _: lock.locked(), choice(1))


def test_a_trial_that_reports_poorly_is_pruned(tmp_path):
    def objective(trial):
        for step in range(3):
            trial.report(trial.number, step)
        return trial.number

    result = tb.tune(objective, choice(1), 6, storage=tmp_path / "search.db")
    assert [(trial.state, trial.value) for trial in result.trials[4:]] == [
        ("complete", 4),
        ("pruned", 5),
    ]
    assert result.study.trials[5].intermediate_values == {0: 5}


# It has no guard for __main__. Its second trial starts a process and waits, the first time.
SCRIPT = """
import os, signal, subprocess, sys, trainbridge as tb
signal.signal(signal.SIGINT, signal.default_int_handler)

def objective(trial):
    if trial.number == 1 and not (trial.dir / "ids").exists():
        sleeper = subprocess.Popen(["sleep", "600"])
        (trial.dir / "ids").write_text(f"{os.getpid()} {sleeper.pid} {trial.params['x']} .")
        sleeper.wait()
    return trial.params["x"]

space = {"x": {"_type": "uniform", "_value": [0, 1]}}
result = tb.tune(objective, space, 3, sampler="random", storage=sys.argv[1], seed=0)
print(*(trial.value for trial in result.trials))
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_search_that_dies_leaves_no_trial_running_and_resumes(tmp_path, number):
    (tmp_path / "script.py").write_text(SCRIPT)
    command, ids = [sys.executable, tmp_path / "script.py", tmp_path], tmp_path / "trial-0001/ids"
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as search:
        while search.poll() is None and not (ids.exists() and ids.read_text().endswith(" .")):
            time.sleep(0.02)
        search.send_signal(number)
    trial, sleeper, drawn, _ = ids.read_text().split()
    for process in (trial, sleeper):
        await_end(Path("/proc", process))
    values = run(*command).stdout.split()
    assert values[1] == drawn
    assert len(set(values)) == 3


@pytest.mark.long
def test_the_python_example_finds_a_classifier_and_loads_it_in_the_parent(tmp_path):
    assert (
        final_accuracy(run(sys.executable, ROOT / "examples/digits_search.py", tmp_path, 2)) > 0.8
    )


def test_the_java_example_finds_a_classifier_and_loads_it_in_the_parent(tmp_path):
    classes = compile_java([ROOT / "examples/DigitsSearch.java"], tmp_path)
    done = trainbridge("java", "-cp", classes, "DigitsSearch", "MXNet", tmp_path / "search", 2)
    assert final_accuracy(done) > 0.8
    assert float(done.stdout.splitlines()[-2].split()[-1]) == pytest.approx(final_accuracy(done))
    assert len(list(tmp_path.glob("search/trial-*/model-0000.params"))) == 2

    # Beside trials that no model can match, one more is pruned after its first epoch.
    study = optuna.load_study(
        study_name="trainbridge", storage=f"sqlite:///{tmp_path}/search/study.db"
    )
    real = study.trials[0]
    assert list(real.intermediate_values) == list(range(1, 8))
    assert "[tanh]" in study.user_attrs["trainbridge:space"]["digits/activation"]
    unmatched = optuna.trial.create_trial(
        params=real.params, distributions=real.distributions, value=9, intermediate_values={1: 0}
    )
    study.add_trials([unmatched] * 3)
    trainbridge("java", "-cp", classes, "DigitsSearch", "MXNet", tmp_path / "search", 6)
    assert (study.trials[5].state.name, study.trials[5].last_step) == ("PRUNED", 1)
