"""The private names of PyTorch are all in one file, and this PyTorch has each."""

import ast
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from torch import nn

from trainbridge.engines.torch import compat

ENGINE = Path(compat.__file__).parent
TREE = ast.parse(Path(compat.__file__).read_text())
NOT_PYTORCHS = {
    "_replace",
    "_asdict",
    "_fields",
    "_reductions",
}  # Named tuples', and torchmetrics'.


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_every_function_and_class_that_it_names_exists():
    named = {ast.unparse(node) for node in ast.walk(TREE) if isinstance(node, ast.Attribute)}
    paths = {name.removeprefix("torch.") for name in named if name.startswith("torch.")}
    assert len(paths) > 15
    for path in paths:
        if torch.version.cuda or "_cuda_" not in path:
            attrgetter(path)(torch)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_every_attribute_that_it_reads_exists():
    module = nn.BatchNorm1d(2)
    optimizer = torch.optim.SGD(module.parameters())
    owners = {
        "own_modules own_parameters own_buffers unsaved_buffers forward_hooks": module,
        "version base_of gradient_hooks accumulation_hooks": module.weight,
        "step_hooks": optimizer,
        "compiled": torch.jit.script(nn.Linear(2, 2)) if hasattr(torch.jit, "script") else None,
    }
    getters = {name for name, value in vars(compat).items() if isinstance(value, attrgetter)}
    assert getters == set(" ".join(owners).split())
    for names, owner in owners.items():
        for name in () if owner is None else names.split():
            getattr(compat, name)(owner)


def test_a_process_group_can_be_aborted():
    """The link between ranks serves both engines, so it cannot take this from the file."""
    assert callable(torch.distributed.distributed_c10d._abort_process_group)


@pytest.mark.filterwarnings("error")
def test_a_scheduler_marks_its_optimizer_as_it_expects():
    optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert not compat.has_own_step(optimizer)
    compat.note_step(optimizer)
    scheduler.step()
    optimizer.step = lambda: None
    assert compat.has_own_step(optimizer)


def private_names_in(file):
    nodes = list(ast.walk(ast.parse(file.read_text())))
    ours = {"self", "cls", "super()", *(x.name for x in nodes if isinstance(x, ast.ClassDef))}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            if ast.unparse(node.value) not in ours:
                yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            modules = [getattr(node, "module", None) or "", *(each.name for each in node.names)]
            yield from ".".join(modules).split(".")
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("attr", "attrgetter")):
            yield from (x.value for x in node.args if isinstance(getattr(x, "value", 0), str))


def test_no_other_file_of_the_engine_uses_a_private_name():
    used = {
        (str(file.relative_to(ENGINE)), name)
        for file in ENGINE.rglob("*.py")
        for name in private_names_in(file)
        if is_private(name) and name not in NOT_PYTORCHS
    }
    assert ("compat.py", "_BatchNorm") in used
    assert {(file, name) for file, name in used if file != "compat.py"} == set()
