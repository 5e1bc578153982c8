"""What a trainer trains and scores, in plain values, so that a later process can compare them."""

import inspect
import math
import re
import sys
import sysconfig
import zlib
from collections.abc import Container, Mapping
from contextlib import suppress
from functools import partial
from numbers import Real
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypedDict

from trainbridge import schedules
from trainbridge.fitting.data_marks import checksum
from trainbridge.optimizers import Optimizer
from trainbridge.values.batch import is_array

Description = dict[str, Any]

_ENGINES = ("torch.", "mxnet.")
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")
# Bytecode is comparable only within one version of Python.
_CODE = "code on Python {}.{}".format(*sys.version_info)
_MOST_ELEMENTS = 1 << 20  # A larger array is data, and too slow to read at every save.
_DEEPEST = 3  # As in config.loss.weights.first.
# A lazy layer learns these from its first batch, and the weights' shapes show them anyway.
_LEARNT_SIZES = ("in_features", "in_channels", "num_features", "in_units", "input_size")


class Definition(TypedDict):
    layers: list[str]
    numbers: Description  # The layers' own, such as a count of heads.
    scores: dict[str, Description]  # By the result's name, such as validate_loss.


def define(
    model: Any, training: Mapping[str, object], validation: Mapping[str, object]
) -> Definition:
    """Call it before any training, which may anneal a loss's numbers or swap a layer."""
    scores = _scores(training, validation)
    return {"layers": kinds_of_layer(model), "numbers": _numbers_of(model), "scores": scores}


def recipe_of(optimizer: object, **settings: object) -> Description:
    """Describe the settings that no checkpoint brings back, and that a run may therefore change."""
    ours = vars(optimizer) if isinstance(optimizer, Optimizer) else {}
    found: Description = {"name": ""}
    for name, x in (ours | settings).items():
        found[f".{name}"] = f"{float(x):.12g}" if isinstance(x, Real) else str(x)
    if callable(rate := ours.get("lr")):
        found |= {".lr": "a schedule"} | _settings({"lr": rate}, set())
    return found


def without_state(first: Definition, now: Definition) -> Definition:
    """A number that has moved since the first, such as a count of calls, is no setting."""

    def steady(then: Description, later: Description) -> Description:
        return {key: x for key, x in then.items() if later.get(key) == x}

    scores = {name: steady(then, now["scores"][name]) for name, then in first["scores"].items()}
    numbers = steady(first["numbers"], now["numbers"])
    return {"layers": first["layers"], "numbers": numbers, "scores": scores}


def change_in(then: Description, now: Description) -> str | None:
    """A key on one side alone is no change, since a library's next version may bring new ones."""
    if then["name"] != now["name"]:
        return f"was {then['name']}, and is {now['name']}"
    for key, value in now.items():
        if then.get(key, value) != value:
            is_checksum = key.endswith(_CODE) or isinstance(value, list)
            name = key.replace(_CODE, "code").strip("._")
            return f"had other {name}" if is_checksum else f"had {name}={then[key]}, not {value}"
    return None


def _scores(training: Mapping[str, object], validation: Mapping[str, object]) -> dict[str, Any]:
    return {
        f"{stage}_{name}": _describe(each, set())
        for stage, given in (("train", training), ("validate", validation))
        for name, each in given.items()
    }


def kinds_of_layer(model: Any) -> list[str]:
    """The weights' names and shapes do not tell a ReLU from a GELU."""
    layers: list[Any] = []
    if hasattr(model, "named_modules"):
        layers += model.modules()
    else:
        model.apply(layers.append)
    # fully_shard gives a layer a class of its own, on top of the one that it had.
    kinds = (k.__bases__[-1] if k.__name__.startswith("FSDP") else k for k in map(type, layers))
    stock = (kind.__name__ for kind in kinds if kind.__module__.startswith(_ENGINES))
    names = {re.sub(r"^Lazy|^Sync|(?<=BatchNorm)\dd$", "", name) for name in stock}
    wrappers = ("Sequential", "Parallel", "Module", "Block", "List", "Dict")
    return sorted(name for name in names if not name.endswith(wrappers))


def _numbers_of(model: Any) -> Description:
    """Switches are left out: most, such as activation checkpointing, change no result."""
    if not hasattr(model, "named_modules"):
        return {"name": ""} | _numbers_of_block(model, "")
    each = (_numbers_in(vars(layer), path) for path, layer in model.named_modules())
    return {"name": ""} | {key: x for numbers in each for key, x in numbers.items()}


def _numbers_of_block(block: Any, path: str) -> Description:
    """Gluon's own blocks keep their settings under private names, or in one dict."""
    held = vars(block)
    if type(block).__module__.startswith("mxnet."):
        held = {name.lstrip("_"): x for name, x in (held | held.get("_kwargs", {})).items()}
    found = _numbers_in(held, path)
    for name, child in block._children.items():
        found |= _numbers_of_block(child, f"{path}.{name}".lstrip("."))
    return found


def _numbers_in(held: Mapping[str, Any], path: str) -> Description:
    return {
        f".{path}.{name}": x
        for name, x in held.items()
        if type(x) in (int, float) and x == x and name[0] != "_" and name not in _LEARNT_SIZES
    }


def _describe(given: Any, seen: set[int]) -> Description:
    if given is None or isinstance(given, str):
        return {"name": given or "the model's own"}
    if isinstance(given, partial):
        bound = {f"argument {index + 1}": x for index, x in enumerate(given.args)}
        return _describe(given.func, seen) | _settings(bound | given.keywords, seen)
    if inspect.isroutine(given):
        return {"name": given.__name__} | _of_function(given, seen)
    kind = type(given)
    call = getattr(kind, "forward", None) or kind.__call__
    # Only Gluon keeps its settings under private names.
    shows_all = kind.__module__.startswith("mxnet.")
    held = getattr(given, "__dict__", {})
    settings = {name: x for name, x in held.items() if shows_all or not name.startswith("_")}
    for mode in "training", "_active":
        settings.pop(mode, None)
    if hasattr(given, "named_modules"):
        settings |= {name: part for name, part in given.named_modules() if name}
    found = {"name": kind.__name__} | _of_function(call, seen) | _settings(settings, seen)
    if kind.__module__ == "torch.nn.modules.loss":
        found[".weights"] = [checksum(given.buffers())]  # Of the classes.
    return found


def _of_function(given: Any, seen: set[int]) -> Description:
    function = inspect.unwrap(getattr(given, "__func__", given))
    if not isinstance(function, FunctionType) or _is_of_a_library(function):
        return {}
    code = function.__code__
    used = {name: function.__globals__.get(name) for name in code.co_names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            used[name] = cell.cell_contents
    parameters = inspect.signature(function).parameters.items()
    used |= {name: parameter.default for name, parameter in parameters}
    used["self"] = getattr(given, "__self__", None)
    if function.__module__ == schedules.__name__:
        return _settings(used, seen)
    return {_CODE: _checksum_of(code, function.__doc__)} | _settings(used, seen, _words_of(code))


def _checksum_of(code: CodeType, docstring: str | None = None) -> int:
    constants = [
        _checksum_of(x) if isinstance(x, CodeType) else x
        for x in code.co_consts
        if isinstance(x, CodeType | int | float | str | tuple) and x is not docstring
    ]
    return zlib.crc32(code.co_code + repr((code.co_names, constants)).encode())


def _words_of(code: CodeType) -> set[str]:
    """Return all by which it could name an attribute or a key."""
    inner = (_words_of(x) for x in code.co_consts if isinstance(x, CodeType))
    return {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}.union(*inner)


def _settings(
    values: Mapping[str, Any], seen: set[int], words: Container[str] = (), depth: int = 0
) -> Description:
    """Other text is left out: it may be a path or a secret, and seldom changes a score.

    Of a dict or an object, such as a program's arguments, only what the code names counts.
    """
    found: Description = {}
    for name, x in values.items():
        is_number = isinstance(x, int | float) and not math.isnan(x)
        if is_number or (isinstance(x, str) and name in ("reduction", "average")):
            found[f".{name}"] = x
        elif is_array(x):
            if math.prod(x.shape) <= _MOST_ELEMENTS and _is_constant(x):
                found[f".{name}"] = [checksum([x])]
        elif isinstance(x, list | tuple):
            if x and len(x) <= _MOST_ELEMENTS and all(type(y) in (int, float) for y in x):
                found[f".{name}"] = [zlib.crc32(repr(list(x)).encode())]
        elif _is_part_of_a_score(x) and id(x) not in seen:
            seen.add(id(x))
            parts = _describe(x, seen).items()
            found |= {f".{name}.{key.lstrip('.')}": value for key, value in parts}
        elif words and depth < _DEEPEST and not isinstance(x, ModuleType):
            held = x if isinstance(x, dict) else getattr(x, "__dict__", {})
            named = {key: y for key, y in held.items() if key in words and key != "training"}
            found |= {f".{name}{k}": y for k, y in _settings(named, seen, words, depth + 1).items()}
    return found


def _is_constant(array: Any) -> bool:
    """A weight is no setting, even while it is frozen."""
    kind = type(array).__name__
    return "Parameter" not in kind and kind != "DTensor" and not getattr(array, "requires_grad", 0)


def _is_part_of_a_score(x: object) -> bool:
    is_stock_loss = type(x).__module__ in ("torch.nn.modules.loss", "mxnet.gluon.loss")
    return is_stock_loss or (isinstance(x, FunctionType) and not _is_of_a_library(x))


def _is_of_a_library(function: FunctionType) -> bool:
    """Its code changes with its version, and still means the same."""
    file = function.__code__.co_filename
    is_installed = "-packages" in file or file.startswith(_STANDARD_LIBRARY)
    return is_installed and function.__module__ != schedules.__name__  # Its numbers are the user's.
