"""Writing a module as ONNX, with a free number of rows."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainbridge.engines.torch.copies.deep_copy import copy_model
from trainbridge.engines.torch.device.inputs import InputTypes
from trainbridge.errors import TrainBridgeError, how_to_get
from trainbridge.values.trees import Tree, call_with, leaves, map_leaves

_HOST = torch.device("cpu")
_MOST_ROWS_OF_SOME_KERNELS = 65535
_OPSET = 18  # The exporter's oldest, and so the one that most runtimes read.


class _Flat(nn.Module):
    def __init__(self, model: nn.Module, structure: Tree) -> None:
        super().__init__()
        self.model = model
        self._structure = structure

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        arranged = map_leaves(lambda index: inputs[index], self._structure)
        return tuple(leaves(call_with(self.model, arranged)))


def export(
    model: nn.Module, example: Tree, file: Path, names: Sequence[str] = (), free: Sequence[int] = ()
) -> None:
    """The example needs two rows or more, since a size of 1 is taken for a fixed one."""
    on_host = copy_model(model, _HOST).eval()
    placed = InputTypes(on_host).on(_HOST, example)
    inputs, positions = tuple(leaves(placed)), iter(range(len(leaves(placed))))
    flat = _Flat(on_host, map_leaves(lambda _: next(positions), placed)).eval()
    rows, length = torch.export.Dim("rows"), torch.export.Dim("length")
    axes = [{axis: length} | {0: rows} for axis in free or [0] * len(inputs)]
    try:
        with _quiet(), torch.no_grad():
            program = torch.onnx.export(
                flat,
                inputs,
                dynamo=True,
                dynamic_shapes=(tuple(axes),),
                input_names=list(names) or _names_in(example, "input"),
                output_names=_names_in(call_with(on_host, placed), "output"),
                opset_version=_OPSET,
                verbose=False,
            )
    except ImportError as error:
        raise TrainBridgeError(f"{error}. {how_to_get('onnx')}") from error
    except Exception as error:
        raise _refusal(str(error.__cause__ or error).strip().splitlines()[0]) from error
    assert program is not None
    assert program.exported_program is not None
    if any(isinstance(value.shape[0], int) for value in program.model.graph.inputs if value.shape):
        raise _refusal("it fixes the number of rows")
    if not any(free) and (limits := _limits_on_rows(program)):
        raise _refusal(f"it holds only for {limits} rows")
    if any(free) and _fixes_length(program, free):
        raise _refusal("it fixes the length")
    if _differs_on_one_row(flat, program.exported_program.module(), inputs):
        raise _refusal("it gives another result for exactly one row")
    _drop_metadata(program.model)
    file.write_bytes(program.model_proto.SerializeToString())


def _drop_metadata(model: Any) -> None:
    """The exporter notes each node's stack trace, with the user's paths and lines of source."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    ClearMetadataAndDocStringPass()(model)


def _limits_on_rows(program: Any) -> str | None:
    """A branch on the number of rows narrows its range, which the ONNX file would not know."""
    for symbol, span in program.exported_program.range_constraints.items():
        is_narrow = span.lower > 2 or span.upper < _MOST_ROWS_OF_SOME_KERNELS
        if str(symbol).startswith("s") and is_narrow:  # The others are sizes found from values.
            return f"{span.lower} to {span.upper}"
    return None


def _differs_on_one_row(model: nn.Module, exported: nn.Module, inputs: Sequence[Tensor]) -> bool:
    """The exporter takes every free size for two or more, and so never sees that branch."""

    def values(module: nn.Module) -> Tensor:
        with torch.no_grad(), torch.random.fork_rng([]):  # So both draw the same.
            outputs = module(*(x[:1].clone() for x in inputs))
        return torch.cat([x.flatten().double() for x in outputs if isinstance(x, Tensor)])

    try:
        wanted, found = values(model), values(exported)
    except Exception:  # One that fails on one row gives no wrong result.
        return False
    bound = 0.01 * float(wanted.nan_to_num(0, 0, 0).abs().max()) if len(wanted) else 0.0
    return found.shape != wanted.shape or not torch.allclose(found, wanted, 0, bound, True)


def _fixes_length(program: Any, free: Sequence[int]) -> bool:
    """The exporter fixes the length of PyTorch's own recurrent layers, and does not say so."""
    calls = (str(node.target) for node in program.exported_program.graph.nodes)
    inputs = zip(program.model.graph.inputs, free, strict=False)
    return any(call.startswith(("aten.lstm", "aten.gru", "aten.rnn_")) for call in calls) or any(
        isinstance(value.shape[axis], int) for value, axis in inputs
    )


def _names_in(tree: Tree, stem: str) -> list[str]:
    count = len(leaves(tree))
    if isinstance(tree, dict) and sum(value is not None for value in tree.values()) == count:
        return [name for name, value in tree.items() if value is not None]
    return [stem] if count == 1 else [f"{stem}{index}" for index in range(count)]


def _refusal(reason: str) -> TrainBridgeError:
    return TrainBridgeError(
        f"The model cannot be exported: {reason}. Its forward pass must not branch on values, or "
        "on the number of rows."
    )


@contextmanager
def _quiet() -> Iterator[Any]:
    """The exporter's remarks are about its own insides, and about packages that we do not need."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
