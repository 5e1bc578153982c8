"""A user's ``torch.optim`` optimizer, and its state as arrays and JSON."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainbridge.engines.contract.checkpoint import OptimizerState
from trainbridge.engines.torch.optim.torch_state import TorchStateView
from trainbridge.errors import CheckpointError
from trainbridge.values.sources import Source
from trainbridge.values.trees import Array

Read = Callable[[Sequence[str], Tensor], Source]  # It is given the weight's name and the key.
Place = Callable[[Tensor, Array], Tensor]  # It is given the weight.


def copied(weight: Tensor, array: Array) -> Tensor:
    return torch.tensor(array)


def move_state_to_weights(optimizer: Any) -> None:
    """A count of steps that is on the host belongs there."""
    for parameter, entries in getattr(optimizer, "state", {}).items():
        for key, value in entries.items() if isinstance(parameter, Tensor) else ():
            if isinstance(value, Tensor) and not (key == "step" and value.is_cpu):
                entries[key] = value.to(parameter.device)


def kind_of(optimizer: torch.optim.Optimizer) -> str:
    return f"PyTorch's {type(optimizer).__name__}"


def export(
    optimizer: torch.optim.Optimizer,
    names: Mapping[Tensor, str],
    view: TorchStateView | None,
    read: Read,
) -> OptimizerState[Source]:
    state = OptimizerState[Source](kind_of(optimizer), {}, None)
    owners, described = _owners(optimizer, names), {}
    with nullcontext() if view is None else view.unread():
        whole = optimizer.state_dict()
    for index, entries in whole["state"].items():
        arrays = {key: x for key, x in entries.items() if isinstance(x, (Tensor, Source))}
        state.arrays[owners[index]] = [
            x if isinstance(x, Source) else read((owners[index], key), x)
            for key, x in arrays.items()
        ]
        plain = {key: value for key, value in entries.items() if key not in arrays}
        described[index] = {"tensors": list(arrays), "plain": plain}
    try:
        text = json.dumps({"state": described, "groups": whole["param_groups"]}, default=float)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(
            f"{state.kind} keeps state that is neither a tensor nor a plain value: {error}. Save "
            "state_dict() yourself."
        ) from error
    return replace(state, settings=json.loads(text) | {"owners": owners})


def load(
    optimizers: Sequence[torch.optim.Optimizer],
    names: Mapping[Tensor, str],
    settings: Sequence[Any],
    arrays: Mapping[str, list[Array]],
    place: Place,
) -> None:
    """None is changed unless all fit."""
    pairs = list(zip(optimizers, settings, strict=True))
    to_add = [_added_groups(optimizer, names, own) for optimizer, own in pairs]
    renumbered = [_in_own_order(optimizer, names, own) for optimizer, own in pairs]
    for (optimizer, own), added, groups in zip(pairs, to_add, renumbered, strict=True):
        before = [dict(group) for group in optimizer.param_groups]
        for parameters in added:
            optimizer.add_param_group({"params": parameters})
        both = zip(groups, optimizer.param_groups, strict=True)
        weights = {i: x for a, b in both for i, x in zip(a["params"], b["params"], strict=True)}
        entries = {}
        for index, described in own["state"].items():
            weight = weights[int(index)]
            tensors = (place(weight, x) for x in arrays.get(names.get(weight, ""), []))
            placed = dict(zip(described["tensors"], tensors, strict=True))
            entries[int(index)] = described["plain"] | placed
        optimizer.load_state_dict({"state": entries, "param_groups": groups})
        _restore_types(optimizer.param_groups, before)


def _restore_types(groups: Sequence[dict[str, Any]], before: Sequence[dict[str, Any]]) -> None:
    """JSON has no tuples and no tensors, and the user may hold a tensor to set the rate by."""
    filled: dict[Tensor, float] = {}  # Groups may share one.

    def restored(own: Any, stored: Any) -> Any:
        if isinstance(own, tuple) and isinstance(stored, list) and len(own) == len(stored):
            return tuple(map(restored, own, stored))
        if isinstance(own, Tensor) and isinstance(stored, float):
            is_exact = own.new_tensor(stored).item() == stored
            if is_exact and filled.setdefault(own, stored) == stored:
                own.detach().fill_(stored)
                return own
        return stored

    for group, had in zip(groups, before, strict=False):
        group.update({key: restored(had[key], group[key]) for key in had.keys() & group})


def _added_groups(
    optimizer: torch.optim.Optimizer, names: Mapping[Tensor, str], settings: Any
) -> list[list[Tensor | None]]:
    """A run may have added groups as it went. Format 1 does not say what was in them."""
    groups, had = settings["groups"], len(optimizer.param_groups)
    stored_owners = dict(enumerate(settings.get("owners", ())))
    grouped = set(_owners(optimizer, names))
    free = {name: parameter for parameter, name in names.items() if name not in grouped}
    added = [[free.get(stored_owners.get(i, "")) for i in g["params"]] for g in groups[had:]]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    sizes += [sum(parameter is not None for parameter in group) for group in added]
    if sizes != [len(group["params"]) for group in groups]:
        raise CheckpointError(
            "The checkpoint's optimizer has other groups of parameters than this one. Build it "
            "the same way, or load the weights only."
        )
    return added


def _in_own_order(
    optimizer: torch.optim.Optimizer, names: Mapping[Tensor, str], settings: Any
) -> list[dict[str, Any]]:
    """Return the stored groups with their numbers in this optimizer's order of the parameters.

    PyTorch goes by position, which gives a reordered group the rate and the decay of another.
    """
    groups, owners = list(settings["groups"]), settings.get("owners", ())
    if not owners or not set(owners) <= set(names.values()):  # Format 1, or other names.
        return groups
    for place, (stored, own) in enumerate(zip(groups, optimizer.param_groups, strict=False)):
        numbers = {owners[number]: number for number in stored["params"]}
        here = [names.get(x, "") for x in own["params"]]
        if unlike := sorted(numbers.keys() ^ set(here)):
            raise CheckpointError(
                f"Group {place} of {kind_of(optimizer)} has other parameters in the checkpoint "
                f"than here: only one of them has {', '.join(unlike[:4])}. Build it the same way, "
                "or load the weights only."
            )
        groups[place] = stored | {"params": [numbers[name] for name in here]}
    return groups


def _owners(optimizer: torch.optim.Optimizer, names: Mapping[Tensor, str]) -> list[str]:
    """Name the parameters in the order by which the optimizer numbers them."""
    return [names.get(p, "") for group in optimizer.param_groups for p in group["params"]]
