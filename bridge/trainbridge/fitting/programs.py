"""What a Python trainer's loops run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from trainbridge.fitting.definition import Definition, Description, define, recipe_of, without_state
from trainbridge.fitting.samplers import Samplers
from trainbridge.scoring.objective import Objective
from trainbridge.step.options import Options


class LastFit(NamedTuple):
    """How a trainer left its last fit that had a folder."""

    folder: Path
    steps: int
    has_failed: bool
    settings: dict[str, float]
    train: object
    validation: object


@dataclass
class Programs:
    training: Objective
    validation: Objective
    definition: Definition
    recipe: Description
    samplers: Samplers = field(default_factory=Samplers)
    last_fit: LastFit | None = None

    @classmethod
    def of(cls, options: Options, training: Objective, validation: Objective) -> "Programs":
        definition = define(options.model, _by_name(training), _by_name(validation))
        settings = {name: getattr(options, name) for name in ("seed", "precision", "clip_norm")}
        return cls(training, validation, definition, recipe_of(options.optimizer, **settings))

    def steady_definition(self) -> Definition:
        return without_state(self.definition, _by_name(self.training), _by_name(self.validation))


def _by_name(objective: Objective) -> dict[str, object]:
    return dict(zip(objective.names, objective.callables, strict=True))
