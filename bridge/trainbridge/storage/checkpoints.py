"""Saving and loading all that a trainer knows. Rank 0 alone touches the files."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from trainbridge import engines
from trainbridge.errors import CheckpointError, WorkerError
from trainbridge.ranks.world import World
from trainbridge.step.core import Core
from trainbridge.step.gradient_check import LossScale
from trainbridge.storage import file, snapshot
from trainbridge.storage.atomic import replacing
from trainbridge.storage.folder import way_back_from
from trainbridge.storage.scattering import scattered
from trainbridge.storage.weights import Specs, some, unlike_weights, weights_in
from trainbridge.values.settings import a_path


def save(
    core: Core,
    path: Path,
    position: dict[str, Any] | None = None,
    specs: Specs | None = None,
    *,
    states: Mapping[str, object] | None = None,
    trained_only: bool = False,
) -> None:
    """``specs`` give the weights other names and shapes than the model's own.

    ``position`` is JSON. ``states`` may hold arrays too, and come back from ``snapshot.state_in``.
    """
    if core.world.rank > 0:
        return
    core.settle()
    store, record = core.group.store, counts_of(core) | {"position": position}

    def write(draft: Path) -> Exception | None:
        try:
            taken = snapshot.capture(store, specs or store.specs(), trained_only)
            for section, value in (states or {}).items():
                taken.add_state(section, value)
            file.write(draft, taken.sources, taken.record | record)
        except (OSError, CheckpointError, WorkerError) as error:
            return error  # If it were raised here, it would be blamed on the device.
        return None

    with replacing(path) as draft:
        if failure := core.on_model(partial(write, draft)):
            raise failure


def load(
    core: Core, contents: file.Contents, weights_only: bool = False, specs: Specs | None = None
) -> None:
    store = core.group.store
    restorer = snapshot.Restorer(store, contents, specs or store.specs(), weights_only)
    core.settle()
    if other_base := core.on_model(restorer.unlike_frozen_weights):
        raise CheckpointError(
            f"{contents.origin} holds only the trained weights, and the frozen {some(other_base)} "
            "had other values then. Load the base model that it was trained with. To use this one "
            "all the same, call model.load_state_dict(read_state_dict(path), strict=False)."
        )
    core.drop_pending_step()
    # The other ranks must not repeat rank 0's dropout masks.
    doubts = core.on_model(partial(restorer.apply, with_streams=core.world.rank == 0))
    core.counters.loads += 1
    if contents.record and not weights_only:
        restore_counts(core, contents.record)
    for doubt in doubts:
        core.notices.warn(doubt)


def require_no_rollback(core: Core, contents: file.Contents, specs: Specs | None = None) -> None:
    if undone := rollback_by(core, contents, specs):
        raise CheckpointError(
            f"{contents.origin} {undone}, so going on from it would undo what the trainer has done "
            "since. To go on from the trainer, name a new folder. To go back, load that file first."
        )


def rollback_by(core: Core, contents: file.Contents, specs: Specs | None = None) -> str | None:
    """Say how a trainer has moved away from a run's checkpoint, if it has.

    A program that is started again may have made the steps that came before the run.
    """
    core.settle()
    record, counters, store = contents.record or {}, core.counters, core.group.store
    position, steps = record["position"], counters.steps
    if "steps" in position:
        is_at_start = steps == record["steps"] - position["steps"]
    else:
        attempts = record["steps"] + record["skipped_steps"]
        is_at_start = steps + counters.skipped_steps == attempts - position["batches_ever"]
    if not steps or is_at_start:
        return None
    if steps != record["steps"]:
        return f"is of step {record['steps']}, but this trainer is at step {steps}"
    if unlike := core.on_model(lambda: unlike_weights(contents, specs or store.specs(), store)):
        return f"has other values for {some(unlike)} than this trainer has at the same step"
    return None


def counts_of(core: Core) -> dict[str, Any]:
    scale = core.check.loss_scale
    return {
        "steps": core.counters.steps,
        "skipped_steps": core.counters.skipped_steps,
        "seen_non_zero": core.check.seen_non_zero,
        "shuffling": core.shuffling.bit_generator.state,
        "divisor": core.counters.common_divisor,
        "loss_scale": scale and asdict(scale),
    }


def restore_counts(core: Core, record: Mapping[str, Any]) -> None:
    core.counters.steps, core.counters.skipped_steps = record["steps"], record["skipped_steps"]
    core.check.seen_non_zero = record["seen_non_zero"]
    core.shuffling.bit_generator.state = record["shuffling"]
    core.counters.common_divisor = record.get("divisor", 1.0)
    if core.check.loss_scale and record.get("loss_scale"):
        core.check.loss_scale = LossScale(**record["loss_scale"])


def read(path: Path, world: World) -> file.Contents:
    def notes_of() -> dict[str, str]:
        with _showing_the_way_back(path):
            return file.notes_of(path)

    notes = world.from_first("a load", notes_of)
    data = world.bytes_from_first("a load", partial(file.bytes_of, path))
    with _showing_the_way_back(path):
        return file.decode(data, notes, str(path))


def read_for(core: Core, path: Path, specs: Specs | None = None) -> file.Contents:
    """Of sharded weights and their optimizer's state, a rank gets only its own part."""
    world = core.world
    if not core.setup.shards_weights or world.size == 1:
        return read(path, world)
    with world.announcing():
        contents = None if world.rank else _mapped(path)
    return scattered(path, contents, world, specs or core.group.store.specs())


def read_position(path: Path, world: World) -> dict[str, Any]:
    """No array goes to the other ranks."""
    position = world.from_first("a load", lambda: (_mapped(path).record or {}).get("position"))
    return position or {}


def read_state_dict(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return any checkpoint's weights as PyTorch's tensors, for a module's ``load_state_dict``.

    Pass ``strict=False`` there if the checkpoint holds only the trained weights.
    """
    contents, engine = read(a_path(path), World()), engines.by_name("PyTorch")
    state = {
        name: engine.operations.from_stored(x, x.dtype.name)
        for name, x in weights_in(contents).items()
    }
    tied = (contents.record or {}).get("tied", {})
    state |= {name: state[first] for name, first in tied.items() if first in state}
    return state | dict(snapshot.state_in(contents, "extra_state") or {})


def position_in(contents: file.Contents) -> dict[str, Any]:
    position: dict[str, Any] = (contents.record or {}).get("position") or {}
    if position.get("loop") != "Python":
        raise CheckpointError(
            f"{contents.origin} was not written by a fit in Python. "
            "Load it yourself, and name a new folder."
        )
    return position


def _mapped(path: Path) -> file.Contents:
    with _showing_the_way_back(path):
        return file.mapped(path, file.notes_of(path))


@contextmanager
def _showing_the_way_back(path: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        if advice := way_back_from(path):
            raise CheckpointError(f"{error} {advice}") from error
        raise
