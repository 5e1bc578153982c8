"""A TorchScript file, called as DJL's PyTorch engine calls it: its inputs' names group them."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from trainbridge import engines
from trainbridge.engines.contract.native import Run
from trainbridge.engines.contract.operations import Tensor
from trainbridge.errors import DataError
from trainbridge.java_graphs.python_block import Call, PythonBlock
from trainbridge.values.trees import Tree

_METHOD = "module_method:"
# Each finds the argument that an input belongs to, and its place there.
_FORMS = {
    "dict": re.compile(r"([^.]*)\.(.*)"),
    "list": re.compile(r"(\w+\[])()"),
    "tuple": re.compile(r"(\w+\(\))()"),
    "nested": re.compile(r"(\w+\(([\d,]+)\))"),
    "dicts": re.compile(r"(\w+)\[(\d+/\w+)]"),
}


class ScriptBlock(PythonBlock):
    def _factory(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        return partial(engines.by_name("PyTorch").load_script, self.source)

    def _arrange(self, call: Call, inputs: Sequence[Tensor]) -> tuple[Tree, Run | None]:
        return tuple(inputs), partial(self._run, call)

    def _run(self, call: Call, script: Any, inputs: Sequence[Tensor]) -> Tree:
        method = "forward"
        inputs = [inputs[i] for i in call.firsts] if call.firsts else inputs
        groups: dict[str | int, tuple[str, list[tuple[str, Tensor]]]] = {}
        for position, (name, x) in enumerate(zip(call.names, inputs, strict=True)):
            if name.startswith(_METHOD):
                method = name.removeprefix(_METHOD)
                continue
            matches = (
                (form, m) for form, pattern in _FORMS.items() if (m := pattern.fullmatch(name))
            )
            form, match = next(matches, ("tensor", None))
            argument, place = match.groups() if match else (position, "")
            groups.setdefault(argument, (form, []))[1].append((place, x))
        if not callable(function := getattr(script, method, None)):
            raise DataError(
                f'{self.source} has no method "{method}". Mark it with @torch.jit.export before '
                f"scripting, or name another in an array called {_METHOD}NAME."
            )
        return function(*(_argument(*group) for group in groups.values()))


def _argument(form: str, members: list[tuple[str, Tensor]]) -> Any:
    tensors = [x for _, x in members]
    if form == "dict":
        return dict(members)
    if form == "dicts":
        each = groupby(members, lambda member: member[0].partition("/")[0])
        return tuple({place.partition("/")[2]: x for place, x in own} for _, own in each)
    if form == "nested":
        sizes = list(map(int, members[0][0].split(",")))
        if math.prod(sizes) != len(tensors):
            raise DataError(
                f"{len(tensors)} inputs are named as a tuple of ({members[0][0]}). Give "
                f"{math.prod(sizes)} of them."
            )
        for size in reversed(sizes[1:]):
            tensors = [tuple(tensors[i : i + size]) for i in range(0, len(tensors), size)]
    return tensors[0] if form == "tensor" else tensors if form == "list" else tuple(tensors)
