"""A jar that sets itself up, with real venv, pip and uv, from a folder of small wheels."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import zipfile
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

import pytest
import transformers
from packaging.requirements import Requirement

from commands import (
    DJL_OFFLINE,
    PROJECT,
    ROOT,
    compile_java,
    final_accuracy,
    readme_example,
    run,
    trainbridge,
)
from trainbridge import __version__
from trainbridge.jvm.installation import jar_path

JAVA = shutil.which("java")
UV = shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv")
INSTALL = "-Dtrainbridge.install=true"
LEARNT = "[0, 1, 1, 0]\n"


def make_wheels(folder, packages, *extras):
    """Make a wheel for each requirement, which only leads to the real ones in ``packages``."""
    folder.mkdir()
    optional = (line for extra in extras for line in PROJECT["optional-dependencies"][extra])
    for name in {Requirement(line).name for line in (*PROJECT["dependencies"], *optional)}:
        make_wheel(folder, name, metadata.version(name), packages)
    return folder


def make_wheel(folder, name, version, packages):
    about = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}-elsewhere.pth", str(packages))
        wheel.writestr(
            f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{about}/RECORD", "")


@pytest.fixture(scope="module")
def class_path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    (folder / "Xor.java").write_text(readme_example("java"))
    compile_java([folder / "Xor.java", ROOT / "examples/DigitsSearch.java"], folder)
    return f"{folder}:{shutil.copy(jar_path(), folder)}"


class Newcomer:
    """Has the jar, a JDK that is on no PATH, a Python, an empty home, and no package index."""

    def __init__(self, folder, class_path):
        self.home, self.programs = folder / "a home", folder / "bin"
        self.home.mkdir()
        self.programs.mkdir()
        (self.programs / "python3").symlink_to(Path(sys.executable).resolve())
        self.cache = self.home / ".cache/trainbridge"
        self.variables = {"HOME": self.home, "PATH": self.programs, "PIP_CONFIG_FILE": os.devnull}
        self.variables |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "OMP_WAIT_POLICY": "passive"}
        self.variables |= {"PIP_NO_INDEX": "1", "UV_OFFLINE": "1", "UV_NO_CONFIG": "1"}
        self.java = [JAVA, "-XX:TieredStopAtLevel=1", "-cp", class_path]

    def run(self, *words, **options):
        return run(*self.java, *words, env=self.variables, cwd=self.home, **options)

    def start(self, *words):
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            [*self.java, *words], env=self.variables, cwd=self.home, text=True, **pipes
        )

    def environments(self):
        return list(self.cache.glob("*/env-*"))


@pytest.fixture
def user(tmp_path, class_path):
    return Newcomer(tmp_path, class_path)


def test_without_the_setting_nothing_is_made_and_the_error_offers_it(user):
    assert INSTALL in user.run("Xor", status=1).stderr
    assert not list(user.home.iterdir())


@pytest.mark.parametrize(
    ("option", "remedy"),
    [
        ("-Dtrainbridge.install=please", 'is "please". Use true or false'),
        (
            "-Dtrainbridge.extras=tuning",
            'names "tuning". Choose from [huggingface, mlflow, mxnet, ',
        ),
        ("-Dtrainbridge.python=/dev/null", "/dev/null does not run as one. Install one"),
        ("-Dtrainbridge.cache=/dev/null/cache", "name another folder in TRAINBRIDGE_CACHE"),
    ],
)
def test_a_bad_setting_is_named(user, option, remedy):
    assert remedy in user.run(INSTALL, option, "Xor", status=1).stderr


def test_a_python_that_is_missing_or_too_old_is_named(user):
    (python := user.programs / "python3").unlink()
    assert "there is none on the PATH. Install one" in user.run(INSTALL, "Xor", status=1).stderr
    python.write_text("#!/bin/sh\necho python 9 64 /old/python3\n")
    python.chmod(0o755)
    assert "only Python 3.9 at /old/python3" in user.run(INSTALL, "Xor", status=1).stderr


def test_an_index_that_cannot_be_reached_is_named_and_nothing_is_left(user):
    del user.variables["PIP_NO_INDEX"]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        index = f"http://me:hunter2@127.0.0.1:{deaf.getsockname()[1]}"
        user.variables |= {"PIP_INDEX_URL": index, "PIP_RETRIES": "1"}
        errors = user.run(INSTALL, "Xor", status=1).stderr
    assert "cannot be reached. Connect to the network" in errors
    assert "hunter2" not in errors
    assert not user.environments()


def test_a_full_disk_is_named(user):
    mounting = 'mount -t tmpfs -o size=300k none "$0" && PATH=$1 && shift && exec "$@"'
    cramped = ["unshare", "--mount", "--map-root-user", "sh", "-c", mounting, user.home]
    if not shutil.which("unshare") or run(*cramped, "", "/bin/true", status=None).returncode:
        pytest.skip("No small file system can be mounted")
    user.java = [*cramped, user.programs, *user.java]
    user.variables["PATH"] = os.environ["PATH"]
    assert "The disk is full" in user.run(INSTALL, "Xor", status=1).stderr


def test_a_killed_install_is_redone_once_for_two_jvms_and_later_runs_need_nothing(
    user, tmp_path, default_packages
):
    user.variables["PIP_FIND_LINKS"] = make_wheels(tmp_path / "wheels", default_packages)
    if UV:  # It would not heed pip's settings, so it must be left alone.
        (user.programs / "uv").symlink_to(UV)
    with user.start(INSTALL, "Xor") as killed:
        while not list(user.cache.glob("*/env-*/pyvenv.cfg")):
            assert killed.poll() is None, killed.stderr.read()
            time.sleep(0.01)
        killed.kill()

    with ExitStack() as running:
        both = [running.enter_context(user.start(INSTALL, "Xor")) for _ in range(2)]
        outputs, errors = zip(*(jvm.communicate() for jvm in both), strict=True)
    assert all(output.endswith(LEARNT) for output in outputs), errors
    for news in ("Waiting for another", "GB are free", "Installing collected", "Ready."):
        assert "".join(errors).count(news) == 1, errors
    (python,) = (
        path.with_name("bin") / "python" for path in user.cache.glob("*/*/*-installed.txt")
    )
    assert python.is_relative_to(user.cache / f"{__version__}-pytorch")

    # With no Python, no wheels and no setting. A jar that was built anew brings its own package.
    shutil.rmtree(user.programs)
    shutil.rmtree(tmp_path / "wheels")
    (pointer,) = user.cache.glob("*/*/lib/*/site-packages/trainbridge.pth")
    pointer.with_name(pointer.read_text().strip()).rename(pointer.with_name("trainbridge-old"))
    pointer.write_text("trainbridge-old")
    (pointer.parent / "trainbridge-old/trainbridge/__init__.py").write_text("raise SystemExit(1)")
    later = user.run("DigitsSearch", "PyTorch", tmp_path / "search", 1, status=1).stderr
    assert 'add "tune" to -Dtrainbridge.extras' in later
    assert "Setting up" not in later


@pytest.mark.long
def test_the_libraries_of_a_pretrained_model_are_added_when_it_first_needs_them(
    user, tmp_path, default_packages
):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(tmp_path / "model")
    (program := tmp_path / "Load.java").write_text(
        "class Load { public static void main(String[] a) throws Exception {"
        ' ai.djl.Model.newInstance("m").load(java.nio.file.Path.of(a[0])); } }'
    )
    djl = f"{ROOT}/build/djl/*"
    jars = trainbridge("classpath", "--djl", env=os.environ | {"CLASSPATH": djl}).stdout.strip()
    user.java[-1] += f":{jars}:{djl}"
    load = "-Dai.djl.default_engine=Trainbridge", program, tmp_path / "model"
    wheels = make_wheels(tmp_path / "wheels", default_packages)
    for name in ("transformers", "peft"):
        make_wheel(wheels, name, metadata.version(name), sysconfig.get_path("purelib"))
    user.variables |= DJL_OFFLINE | {"PIP_FIND_LINKS": wheels, "HF_HUB_OFFLINE": "1"}

    assert "Adding" not in user.run(INSTALL, "Xor").stderr
    assert f"Run once with {INSTALL}" in user.run(*load, status=1).stderr
    assert "Adding huggingface" in user.run(INSTALL, *load).stderr
    shutil.rmtree(wheels)
    assert "Adding" not in user.run(INSTALL, *load).stderr
    assert len(user.environments()) == 1


def test_the_jar_installs_the_pytorch_that_the_driver_can_use(user, tmp_path, stand_in_library):
    """Its wheels are empty, so no program gets far."""
    wheels = make_wheels(tmp_path / "wheels", tmp_path / "packages")
    make_wheel(wheels, "torch", "2.10.0", tmp_path / "packages")
    (tmp_path / "packages").mkdir()
    for name in "numpy", "numpy.libs":
        (tmp_path / "packages" / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    user.variables |= {"PIP_FIND_LINKS": wheels, "LD_LIBRARY_PATH": stand_in_library}
    user.variables["STAND_IN"] = "volta"
    assert (
        "export in a run" in user.run(INSTALL, "-Dtrainbridge.extras=onnx", "Xor", status=1).stderr
    )
    assert "Ready." in user.run(INSTALL, "Xor", status=1).stderr
    (installed,) = user.cache.glob("*/env-*/lib/*/site-packages/torch-*.dist-info")
    assert installed.name == "torch-2.10.0.dist-info"
    assert installed.is_relative_to(user.cache / f"{__version__}-pytorch-cu128")

    for machine in {"STAND_IN": "cuda12"}, {"CUDA_VISIBLE_DEVICES": ""}:
        user.variables |= machine
        errors = user.run(INSTALL, "Xor", status=1).stderr
        assert "The PyTorch engine cannot be loaded" in errors
        assert "Setting up" not in errors


@pytest.mark.long
@pytest.mark.skipif(not UV, reason="pip install uv")
def test_uv_installs_mxnet_and_an_extra_and_a_searchs_trials_find_the_jar(user, tmp_path):
    wheels = make_wheels(tmp_path / "wheels", sysconfig.get_path("purelib"), "mxnet", "tune")
    (tmp_path / "uv.toml").write_text(f'no-index = true\nfind-links = ["{wheels}"]\n')
    (user.programs / "uv").symlink_to(UV)
    del user.variables["PIP_NO_INDEX"], user.variables["UV_NO_CONFIG"]
    user.variables |= {
        "PIP_REQUIRE_HASHES": "1",  # So that pip, were it chosen, would stop before any index.
        "UV_CONFIG_FILE": tmp_path / "uv.toml",
        "TRAINBRIDGE_INSTALL": "true",
        "TRAINBRIDGE_EXTRAS": "tune",
        "TRAINBRIDGE_CACHE": tmp_path / "cache",
    }
    done = user.run("-Dtrainbridge.engine=MXNet", "DigitsSearch", "MXNet", tmp_path / "search", 1)
    assert final_accuracy(done) > 0.5
    (installer,) = tmp_path.glob(f"cache/{__version__}-mxnet-tune/*/lib/*/*/optuna-*/INSTALLER")
    assert installer.read_text().strip() == "uv"
