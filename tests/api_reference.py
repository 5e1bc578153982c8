"""Makes docs/api.md from the docstrings. Run it after changing one."""

import dataclasses
import inspect
import re
from pathlib import Path

import trainbridge as tb

PAGE = Path(__file__).parents[1] / "docs/api.md"
GROUPS = {
    "Training": "Trainer StepResult Timings ArrayDataset Shared RowWise read_state_dict",
    "Optimizers": "SGD Adam AdamW schedules",
    "Listeners": "Listener Progress EarlyStopping WeightAverage CsvLog TensorBoard MLflow Profiler",
    "Search": "tune Trial TrialResult SearchResult ReportToTrial",
    "Devices and engines": "list_gpus Gpu import_mxnet",
    "Errors": "TrainBridgeError DataError DeviceError WorkerError GradientError CheckpointError "
    "SplitWarning",
}


def page():
    assert sorted(" ".join(GROUPS.values()).split()) == sorted({*tb.__all__} - {"__version__"})
    blocks = ["# Python API", "Made from the docstrings, by `python tests/api_reference.py`."]
    for title, names in GROUPS.items():
        blocks.append(f"## {title}")
        for name in names.split():
            blocks += described(f"tb.{name}", getattr(tb, name), "###")
    return "\n\n".join(blocks) + "\n"


def described(name, value, level):
    yield f"{level} `{name}`"
    if callable(value) and not (inspect.isclass(value) and issubclass(value, Exception)):
        yield f"```text\n{call_of(name, value)}\n```"
    text = inspect.cleandoc(value.__doc__ or "")
    assert text.partition("(")[0] not in ("", name.rpartition(".")[2]), f"{name} has no docstring"
    yield as_markdown(text)
    for member, found in members_of(value):
        yield from described(f"{name.removeprefix('tb.')}.{member}", found, "####")


def members_of(value):
    """A listener's hooks are described once, on their base."""
    if inspect.ismodule(value):
        return [(name, getattr(value, name)) for name in value.__all__]
    hooks = dir(tb.Listener) if value is not tb.Listener else ()
    hidden = {
        *hooks,
        "trainBatch",
        *(["state_dict", "load_state_dict"] * (value is not tb.Trainer)),
    }
    own = vars(value).items() if inspect.isclass(value) else ()
    kept = (pair for pair in own if pair[0][0] != "_" and pair[0] not in hidden)
    return [(name, x) for name, x in kept if inspect.isfunction(x) or isinstance(x, property)]


def call_of(name, value):
    parts = []
    for each in inspect.signature(value).parameters.values():
        if each.name == "self" or each.name[0] == "_":
            continue
        if each.kind is each.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        is_made = dataclasses.is_dataclass(value) and repr(each.default) == "<factory>"
        default = "..." if is_made else repr(each.default)
        parts.append(each.name + ("" if each.default is each.empty else f"={default}"))
    return "\n    ".join(re.findall(r"\S.{0,90}(?=\s|$)", f"{name}({', '.join(parts)})"))


def as_markdown(text):
    text, *tables = re.split(r"\n\n(?:Args|Attributes):\n", text.replace("``", "`"))
    for table in tables:
        rows = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", table, re.M)
        text += "\n\n| Name | Meaning |\n| --- | --- |"
        text += "".join(f"\n| `{name}` | {' '.join(words.split())} |" for name, words in rows)
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
