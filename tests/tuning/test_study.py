"""What a search stores, and resumes from. These trials need no process of their own."""

import shutil
import traceback
from contextlib import closing
from pathlib import Path

import pytest

import trainbridge as tb
from trainbridge.tuning.space import Space
from trainbridge.tuning.study import Study


def sitting(storage, entries, total, sampler="grid", seed=None, value=0.0):
    with closing(Study(Space(entries), sampler, "minimize", storage, seed, True)) as study:
        while trial := study.next_trial(total):
            study.finish(trial, {"state": "complete", "value": value})
        return study.results()


def test_the_database_is_in_the_folder_whatever_that_is_called(tmp_path):
    for value, name in enumerate(["deeper? v1", "deeper? v2", "a%2Fb", "my%20run", "{x} #é"]):
        (trial,) = sitting(tmp_path / name, {"x": [1]}, 1, value=value)
        assert (trial.value, (tmp_path / name / "study.db").is_file()) == (value, True)


def test_two_searches_in_memory_do_not_report_each_others_trials(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for value in 1, 2:
        assert sitting("sqlite:///:memory:", {"x": [1]}, 1, value=value)[0].value == value


def test_the_folders_of_trials_that_the_database_lacks_are_not_used_again(tmp_path):
    (tmp_path / "trial-0000").mkdir()
    with pytest.raises(tb.TrainBridgeError, match="trials that its database does not know"):
        sitting(tmp_path, {"x": [1]}, 1)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([[64, 64], [8]], [[512], [1024, 1024]]),
        ([min, max], [max, min]),
        ([lambda x: x + 1], [lambda x: x + 2]),
        ([lambda width=64: width], [lambda width=512: width]),
        ([(lambda width: lambda: width)(64)], [(lambda width: lambda: width)(512)]),
        ("adam", "sgd"),
        ({"_type": "normal", "_value": [0, 1]}, {"_type": "normal", "_value": [5, 1]}),
    ],
)
def test_old_trials_are_never_reported_under_edited_values(tmp_path, before, after):
    first = sitting(tmp_path, {"x": before}, 1, "tpe")
    with pytest.raises(tb.TrainBridgeError, match="other values for x"):
        sitting(tmp_path, {"x": after}, 2, "tpe")
    assert sitting(tmp_path, {"x": before}, 2, "tpe")[:1] == first


def test_a_grid_tries_each_point_once_over_kills_and_other_seeds(tmp_path):
    space = {"x": [1, 2, 3, {"_type": "choice", "_value": [4, 5]}]}
    sitting(tmp_path, space, 2, seed=1)
    with closing(Study(Space(space), "grid", "minimize", tmp_path, 2, True)) as killed:
        killed.next_trial(5)
        killed.optuna.ask()  # Killed before it had drawn.
    assert sorted(trial.params["x"] for trial in sitting(tmp_path, space, 5, seed=3)) == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_a_trial_that_runs_again_after_a_kill_keeps_its_seed(tmp_path):
    for offered in 7, 8:
        with closing(Study(Space({"x": [1]}), "grid", "minimize", tmp_path, None, True)) as killed:
            assert killed.seed_of(killed.next_trial(1), offered) == 7


def test_a_search_that_stored_only_its_choices_positions_resumes(tmp_path):
    shutil.copy(Path(__file__).with_name("positions-only.db"), tmp_path / "study.db")
    with pytest.raises(tb.TrainBridgeError, match="other values for x"):
        sitting(tmp_path, {"x": [[1], [2]]}, 2)
    with pytest.warns(RuntimeWarning, match="only the positions"):
        trials = sitting(tmp_path, {"x": [[1], [2], [3]]}, 3)
    assert all(trial.params["x"] == [trial.value] for trial in trials[:2])
    assert sorted(trial.params["x"] for trial in trials) == [[1], [2], [3]]


@pytest.mark.parametrize(
    ("direction", "watching", "pruned"),
    [
        ("maximize", {}, 9),
        ("minimize", {}, 9),
        ("minimize", {"monitor": "validate_accuracy"}, 1),
        ("maximize", {"monitor": "validate_own"}, 1),
        ("maximize", {"monitor": "validate_own", "maximize": False}, 9),
    ],
)
def test_pruning_ends_the_worse_trial_by_the_watched_results_own_direction(
    tmp_path, direction, watching, pruned
):
    verdicts = {}
    with closing(Study(Space({"x": [1]}), "random", direction, tmp_path, 0, True)) as study:
        for value in (5, 5, 5, 5, 5, 1, 9):
            drawn = study.next_trial(7)

            def ask(*report, drawn=drawn):
                verdicts[report[0]] = study.should_prune(drawn, *report)

            results = {watching.get("monitor", "validate_loss"): value}
            listener = tb.ReportToTrial(tb.Trial(0, {}, [], tmp_path, 0, ask), **watching)
            listener.on_epoch(tb.Progress(None, 1, 1, epoch=1, history=[results]))
            study.finish(drawn, {"state": "complete", "value": value})
    assert [value for value, verdict in verdicts.items() if verdict] == [pruned]


def by_url(file):
    """Such a URL is treated as a server's would be."""
    return f"sqlite+pysqlite:///{file}"


def test_searches_in_two_databases_have_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(Study(Space({"x": [1]}), "grid", "minimize", by_url("a"), 0, True)) as live:
        (other,) = sitting(by_url("b"), {"x": [1]}, 1)
        assert other.dir != live.folder_of(0)
        with pytest.raises(tb.TrainBridgeError, match="in use by another live run"):
            sitting(by_url(tmp_path / "a"), {"x": [1]}, 1)
    assert sitting(by_url(tmp_path / "b"), {"x": [1]}, 1) == [other]


def test_a_search_that_had_no_folder_of_its_own_keeps_its_trials_and_gains_one(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).with_name("positions-only.db"), "old")
    with pytest.warns(RuntimeWarning, match="only the positions"):
        trials = sitting(by_url("old"), {"x": [[1], [2], [3]]}, 3)
    outer = tmp_path / "trainbridge-trials"
    assert [trial.dir.parent == outer for trial in trials] == [True, True, False]
    assert sitting(by_url("old"), {"x": [[1], [2], [3]]}, 3) == trials


def test_a_copy_of_a_database_does_not_take_the_originals_later_trials(tmp_path):
    sitting(tmp_path / "a.db", {"x": [1, 2]}, 1)
    shutil.copy(tmp_path / "a.db", tmp_path / "a.sqlite")
    sitting(tmp_path / "a.db", {"x": [1, 2]}, 2)[1].dir.mkdir()
    with pytest.raises(tb.TrainBridgeError, match="trials that its database does not know"):
        sitting(tmp_path / "a.sqlite", {"x": [1, 2]}, 2)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql+absent://me:hunter2@/searches",
        "postgresql+absent://me:a /hunter2@/searches",
        "postgresql+absent://me:a@hunter2@/searches",
        "postgresql+absent://me:hunter2/searches",
        "postgresql+absent:///searches?user=me&password=hunter2",
        "mssql+absent:///?odbc_connect=UID%3Dme%3BPWD%3Dhunter2",
        "no such://me:hunter2@/searches",
        "sqlite+pysqlite://me:hunter2@/searches",
    ],
)
def test_an_error_does_not_repeat_the_storages_password(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tb.TrainBridgeError, match=r"cannot hold this|URL cannot be read") as raised:
        sitting(url, {"x": [1]}, 1)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_a_search_neither_shows_nor_stores_the_password_of_a_parameter(tmp_path, capsys):
    def objective(trial):
        raise OSError(f"{trial.params['data']} is away")

    url = "postgresql://me:hunter2@/rows"
    with pytest.raises(tb.TrainBridgeError, match='A choice of "data" is a URL with a password'):
        tb.tune(objective, {"data": [url, "other"]}, 1, storage=tmp_path)
    (trial,) = tb.tune(objective, {"data": url, "x": [1]}, 1, storage=tmp_path).trials
    assert trial.params["data"] == url
    assert trial.cause == "OSError: postgresql://me:***@/rows is away"
    assert "hunter2" not in capsys.readouterr().err
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and b"hunter2" in f.read_bytes()]
