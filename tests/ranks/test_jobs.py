"""Real jobs: under torchrun on loopback, between network namespaces, and in Ray Train."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from commands import FASHION, ROOT, compile_java, needs_fashion, run, run_with_ray, torchrun
from ranks import faults, job
from ranks.hosts import agents, joined_by_a_cable

LONG_JOB = Path(__file__).with_name("long_job.py")


@pytest.fixture(autouse=True, scope="module")
def quiet_network():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield


def numbers(output, label):
    (line,) = (line for line in output.splitlines() if line.startswith(label))
    return [float(word) for word in line.split()[1:]]


@pytest.fixture(scope="module")
def one_job(tmp_path_factory):
    """Run every case, in one job if all goes well. Return why any failed, and the error output."""
    failures, errors, waiting = {}, "", list(job.CASES)
    while waiting and len(failures) < 3:
        folder = tmp_path_factory.mktemp("job")
        done = torchrun(job.__file__, folder, *waiting, status=None)
        errors += done.stderr
        waiting = [case for case in waiting if len(list(folder.glob(f"{case}.kept-by-*"))) < 2]
        assert waiting or done.returncode == 0, done.stderr
        if waiting:
            failures[waiting.pop(0)] = done.stdout + done.stderr
    return failures | dict.fromkeys(waiting, "Not tried, after three other failures."), errors


@pytest.mark.parametrize("case", job.CASES)
def test_two_ranks_keep_their_promise(one_job, case):
    failures, _ = one_job
    if case in failures:
        pytest.fail(failures[case], pytrace=False)


def test_rank_0_alone_shows_progress(one_job):
    _, errors = one_job
    assert errors.count("Epoch 2/2") == 3  # Once for each kit.


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    alone = run(sys.executable, LONG_JOB, tmp_path_factory.mktemp("alone"), 3, "").stdout
    return pytest.approx(numbers(alone, "weights"), abs=1e-5)


def test_a_restarted_job_resumes_and_then_goes_on_with_another_number_of_ranks(tmp_path, unbroken):
    restarted = torchrun("--max-restarts=1", LONG_JOB, tmp_path / "job", 2, "1:7").stdout
    starts = [int(line.split()[-1]) for line in restarted.splitlines() if line.startswith("from")]
    assert starts in ([0, 6], [0, 7])  # Rank 0 may hear torchrun's SIGTERM in time to save.
    max((tmp_path / "job").glob("batch-*")).unlink()  # Back to the middle of the second epoch.
    resumed = run(sys.executable, LONG_JOB, tmp_path / "job", 3, "").stdout
    assert resumed.startswith("from step 8")
    assert numbers(resumed, "weights") == unbroken


def compile_job(folder):
    for name in ("Fixture", "Optimizers"):
        source = (ROOT / f"tests/jvm/djl-programs/{name}.java").read_text()
        (folder / f"{name}.java").write_text(source.replace("ai.djl.", "dev.trainbridge."))
    compile_java([*folder.glob("*.java"), *ROOT.glob("tests/jvm/programs/*Job.java")], folder)


def test_java_runs_unchanged_under_torchrun(tmp_path):
    compile_job(tmp_path)
    logs = ["--redirects=1", f"--log-dir={tmp_path}/logs"]
    torchrun(*logs, "-m", "trainbridge", "java", "-cp", tmp_path, "Job", tmp_path / "run")
    first, second = (file.read_text() for file in sorted(tmp_path.glob("logs/**/stdout.log")))
    expected = (ROOT / "tests/jvm/djl-programs/expected.txt").read_text().replace("result ", "")
    alone = run(
        sys.executable, "-m", "trainbridge", "java", "-cp", tmp_path, "Job", tmp_path / "alone"
    ).stdout
    for output in (first, second):
        for name in ("default-adam", "sgd-momentum-schedule"):
            assert numbers(output.replace("result ", ""), name) == pytest.approx(
                numbers(expected, name), abs=1e-4
            )
        for name in ("fitted", "whole-PyTorch", "whole-MXNet", "across-PyTorch", "across-MXNet"):
            assert numbers(output, name) == pytest.approx(numbers(alone, name), abs=1e-5)
        printed = dict(line.split(" ", 1) for line in output.splitlines() if "exact-" in line)
        assert len(printed) == 48
        assert "use gather" in printed["inexact-taken"]
        for name, result in printed.items():
            if name.startswith("exact"):
                assert [float(result)] == pytest.approx(numbers(alone, name), abs=1e-4), name
            else:
                assert 'split="always"' in result, name
        for name in ("block-normalised", "block-synchronised"):
            assert numbers(output, name) == pytest.approx(numbers(alone, name), abs=1e-4)
        for name in ("block-counting", "block-spectral"):
            assert f"{name} The ranks cannot give one device's result, because a rank has" in output
    assert (numbers(first, "rank"), numbers(second, "rank")) == ([0, 2], [1, 2])
    assert ("Epoch" in first, "Epoch" in second) == (True, False)
    assert "failed On rank 1: " in first
    assert all("out of range" in output for output in (first, second))


@pytest.fixture
def hosts():
    with joined_by_a_cable() as names:
        yield names or pytest.skip("Making network namespaces needs root and iproute2")


def test_a_job_of_two_agents_resumes_after_either_ones_worker_dies(hosts, tmp_path, unbroken):
    log = tmp_path / "log"
    with agents(hosts, log, 2, LONG_JOB, tmp_path / "job", 3, "1:3,0:7") as both:
        assert [agent.wait(timeout=240) for agent in both] == [0, 0], log.read_text()
    output = log.read_text()
    starts = [int(line.split()[-1]) for line in output.splitlines() if line.startswith("from")]
    assert starts in ([0, 2, 6], [0, 3, 6])  # Rank 0 may hear torchrun's SIGTERM in time to save.
    assert numbers(output, "weights") == unbroken


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_job_of_two_agents_comes_back_from_kills_at_random_moments(hosts, tmp_path):
    faults.inject(hosts, 10, 0, tmp_path)


def test_spawned_processes_and_sruns_tasks_join_and_divide_the_gpus_or_are_refused():
    output = run(sys.executable, Path(__file__).with_name("spawned.py")).stdout
    assert sorted(output.splitlines()) == [
        f"{way} {rank}: gpu:{2 * rank} and 1 more" for way in ("group", "srun") for rank in (0, 1)
    ]


@pytest.mark.parametrize("mishap", ["killed", pytest.param("cut off", marks=pytest.mark.long)])
def test_a_host_that_is_lost_is_an_error_on_the_other_and_never_a_hang(hosts, tmp_path, mishap):
    place = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "10.9.0.1",
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": "cable",
        "TIMEOUT": "8",
    }
    with ExitStack() as started:
        ranks = []
        for rank, host in enumerate(hosts):
            command = [
                "ip",
                "netns",
                "exec",
                host,
                sys.executable,
                LONG_JOB,
                tmp_path,
                "99999",
                "",
            ]
            pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
            environment = os.environ | place | {"RANK": str(rank)}
            ranks.append(
                started.enter_context(
                    subprocess.Popen(command, env=environment, text=True, **pipes)
                )
            )
            started.callback(ranks[-1].kill)
        assert ranks[0].stdout.readline() == "from step 0\n"
        if mishap == "killed":
            ranks.pop().kill()
        else:
            run("ip", "-n", hosts[1], "link", "set", "cable", "down")
        for survivor in ranks:
            assert "has lost another rank" in survivor.communicate(timeout=90)[1]
            assert survivor.returncode == 1


@pytest.mark.long
@needs_fashion
def test_an_mlp_learns_fashion_mnist_in_ray_train(tmp_path):
    start = "ray.init(num_cpus=2, include_dashboard=False, object_store_memory=80 << 20)"
    example = str(ROOT / "examples/ray_train.py")
    code = f"import ray, runpy; {start}; runpy.run_path({example!r}, run_name='__main__')"
    output = run_with_ray(tmp_path, sys.executable, "-c", code, FASHION, tmp_path / "run").stdout
    report = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    assert (report["ranks"], report["steps"]) == (2, 235)
    assert report["validate_accuracy"] > 0.8


JAVA_ON_RAY = """
import subprocess, sys, ray, ray.train, ray.train.torch
ray.init(num_cpus=2, include_dashboard=False, object_store_memory=80 << 20)
folder = sys.argv[1]

def work():
    with open(f"{folder}/rank-{ray.train.get_context().get_world_rank()}", "w") as output:
        java = ["-m", "trainbridge", "java", "-cp", folder, "Job", f"{folder}/run"]
        subprocess.run([sys.executable, *java], stdout=output, check=True)

ray.train.torch.TorchTrainer(work, scaling_config=ray.train.ScalingConfig(num_workers=2)).fit()
"""


@pytest.mark.long
def test_java_runs_unchanged_in_ray_train(tmp_path):
    compile_job(tmp_path)
    run_with_ray(tmp_path, sys.executable, "-c", JAVA_ON_RAY, tmp_path)
    first, second = ((tmp_path / f"rank-{rank}").read_text() for rank in range(2))
    assert (numbers(first, "rank"), numbers(second, "rank")) == ([0, 2], [1, 2])
    assert numbers(first, "fitted") == numbers(second, "fitted")
