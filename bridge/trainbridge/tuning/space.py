"""Search spaces, from Optuna's distributions or from NNI's entries."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from trainbridge.errors import TrainBridgeError

_STRING = r'"(?:\\.|[^"\\])*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")
_RANGES = ("uniform", "loguniform", "randint")


class Space:
    def __init__(self, given: object) -> None:
        from_file = isinstance(given, (str, os.PathLike))
        origin = str(given) if from_file else "The search space"
        entries = _read(Path(origin).expanduser()) if from_file else given
        if not isinstance(entries, Mapping) or not entries:
            raise TrainBridgeError(
                f"{origin} has no entries. Map each parameter's name to its values."
            )
        # Optuna stores only plain choices, so any others are searched by their positions.
        self._positions: dict[str, list[Any]] = {}
        self.distributions: dict[str, BaseDistribution] = {}
        for name, entry in entries.items():
            try:
                self.distributions[name] = self._distribution(name, entry)
            except (TypeError, ValueError) as error:
                raise TrainBridgeError(
                    f'{origin} has a bad entry "{name}", {entry!r}: {error}'
                ) from error

    def values_of(self, sampled: Mapping[str, Any]) -> dict[str, Any]:
        listed = self._positions
        return {name: listed[name][v] if name in listed else v for name, v in sampled.items()}

    def grid(self) -> dict[str, list[Any]]:
        return {name: _points(name, each) for name, each in self.distributions.items()}

    def _distribution(self, name: str, entry: object) -> BaseDistribution:
        if isinstance(entry, BaseDistribution):
            return entry
        if not isinstance(entry, Mapping) or not {"_type", "_value"} <= entry.keys():
            raise ValueError('give an Optuna distribution, or {"_type": ..., "_value": [...]}.')
        kind, values = str(entry["_type"]).strip().lower(), entry["_value"]
        if not isinstance(values, (list, tuple, range)) or not values:
            raise ValueError('"_value" must be a list with something in it.')
        if kind in _RANGES:
            return _range(kind, list(values))
        if kind != "choice":
            raise ValueError(f"the types are choice, {', '.join(_RANGES)}.")
        if "'_type':" in repr(values):
            raise ValueError(
                "a space inside a choice is not supported. Move its entries to the top."
            )
        if all(value is None or isinstance(value, (int, float, str)) for value in values):
            return CategoricalDistribution(values)
        self._positions[name] = list(values)
        return CategoricalDistribution(range(len(values)))


def _range(kind: str, values: list[Any]) -> BaseDistribution:
    bounds = [float(value) for value in values]
    if len(bounds) != 2 or not all(map(math.isfinite, bounds)):
        raise ValueError('"_value" must be two finite numbers, [low, high].')
    low, high = bounds
    if low > high or (kind == "loguniform" and low <= 0):
        raise ValueError("low must not be above high, and for loguniform must be above 0.")
    if kind != "randint":
        return FloatDistribution(low, high, log=kind == "loguniform")
    if not (low.is_integer() and high.is_integer() and low < high):
        raise ValueError("randint takes whole numbers, from low up to but not including high.")
    return IntDistribution(int(low), int(high) - 1)


def _points(name: str, distribution: BaseDistribution) -> list[Any]:
    if isinstance(distribution, CategoricalDistribution):
        return list(distribution.choices)
    if isinstance(distribution, (IntDistribution, FloatDistribution)) and (
        distribution.step or distribution.single()
    ):
        low, high, step = distribution.low, distribution.high, distribution.step or 1
        return [min(low + index * step, high) for index in range(round((high - low) / step) + 1)]
    raise TrainBridgeError(f'A grid cannot cover the range of "{name}". Give it choices or a step.')


def _read(path: Path) -> object:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
        for tolerated in (_COMMENT, _TRAILING_COMMA):
            # Blanked and not removed, so that an error's line and column stay true.
            text = tolerated.sub(lambda match: match[1] or re.sub(r"\S", " ", match[0]), text)
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (OSError, ValueError) as error:
        raise TrainBridgeError(
            f"{path} cannot be read as JSON: {error}. Mend the file, or its path."
        ) from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f'"{repeated}" is there twice')
    return dict(pairs)
