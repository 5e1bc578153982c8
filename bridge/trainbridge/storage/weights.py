"""Matching a file's weights with a model's, and saying every way in which they differ."""

import zlib
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np

from trainbridge.engines.contract.checkpoint import BESIDE_THE_MODEL, Store, WeightSpec
from trainbridge.errors import CheckpointError
from trainbridge.storage.file import OURS, Contents
from trainbridge.values.sources import Source
from trainbridge.values.trees import Array

Specs = dict[str, WeightSpec]  # By the names that are stored.
_MOST_NAMED, _SAMPLED = 8, 1024
_WRAPPER = "module."  # DataParallel and DDP put it before every name.


def weights_in(contents: Contents) -> dict[str, Array]:
    return {name: array for name, array in contents.arrays.items() if not name.startswith(OURS)}


def left_out_of(contents: Contents) -> dict[str, int]:
    """Return the mark of each frozen weight that a checkpoint of trained weights goes with."""
    return dict((contents.record or {}).get("left_out", {}))


def mark_of(source: Source) -> int:
    """Tell weights apart by their first values. Reading a frozen model whole would take long."""
    sample = next(source.blocks(_SAMPLED))[:_SAMPLED]
    return zlib.crc32(sample.real.astype(np.float32).tobytes())


def renamer(contents: Contents, specs: Specs) -> Callable[[str], str]:
    """Return what turns a stored name into this model's."""
    stored = weights_in(contents).keys() | left_out_of(contents).keys()
    own = [name for name in specs if not name.startswith(OURS)]
    if not stored & specs.keys():
        if all(name.startswith(_WRAPPER) for name in stored):
            return lambda name: name.removeprefix(_WRAPPER)
        if all(name.startswith(_WRAPPER) for name in own):
            return lambda name: name if name.startswith(OURS) else _WRAPPER + name
    return lambda name: name


def matched_weights(
    contents: Contents, specs: Specs, extras_there: Collection[str], extras_here: Collection[str]
) -> dict[str, Array]:
    """Return the weights by the group's keys. Extra state may be a tensor on one side alone."""
    rename = renamer(contents, specs)
    stored = {rename(name): array for name, array in weights_in(contents).items()}
    left_out = set(map(rename, left_out_of(contents)))
    # A loss's own weights are taken where both sides have them.
    beside = {name for name in specs if name.startswith(BESIDE_THE_MODEL)}
    stored |= {name: contents.arrays[name] for name in beside & contents.arrays.keys()}
    weights: dict[str, Array] = {}
    misshapen, untied = [], []
    for name, spec in specs.items():
        if (array := stored.get(name)) is None:
            continue
        if not spec.admits(array.shape):
            misshapen.append(f"{name} is {array.shape} there and {spec.shape} here")
        elif spec.key in weights and not np.array_equal(weights[spec.key], array, equal_nan=True):
            untied.append(name)
        weights[spec.key] = array
    excused = {specs[name].key for name in {*beside, *left_out, *extras_there} & specs.keys()}
    if contents.record is not None:  # Before the first batch, some weights have no shape yet.
        excused |= {spec.key for spec in specs.values() if spec.is_deferred}
    covered, known = excused | weights.keys(), {*specs, *extras_here}
    _require_no_fault(
        contents.origin,
        {
            "it lacks": [name for name, spec in specs.items() if spec.key not in covered],
            "the model has no": {*stored, *left_out, *extras_there} - known,
            "the shapes differ:": misshapen,
            "it has different values for the tied": untied,
        },
    )
    return weights


def unlike_weights(contents: Contents, specs: Specs, store: Store) -> list[str]:
    """Return the names of the stored weights for which the model has other values."""
    rename, own = renamer(contents, specs), store.weights()
    stored = {rename(name): array for name, array in weights_in(contents).items()}

    def is_alike(name: str, spec: WeightSpec) -> bool:
        ours, theirs = own[spec.key].whole()[spec.own], stored[name][spec.own]
        return np.array_equal(ours.ravel(), theirs.ravel(), equal_nan=True)

    known = ((name, spec) for name, spec in specs.items() if name in stored and spec.key in own)
    return [name for name, spec in known if not is_alike(name, spec)]


def some(names: Iterable[str]) -> str:
    listed = sorted(names)
    more = f" and {len(listed) - _MOST_NAMED} more" if len(listed) > _MOST_NAMED else ""
    return ", ".join(listed[:_MOST_NAMED]) + more


def _require_no_fault(origin: str, faults: Mapping[str, Collection[str]]) -> None:
    if any(faults.values()):
        listed = "; ".join(f"{fault} {some(names)}" for fault, names in faults.items() if names)
        raise CheckpointError(
            f"{origin} does not fit this model: {listed}. Build the model that it was saved from."
        )
