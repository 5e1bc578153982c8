"""What a Python trainer's loops run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from trainbridge.errors import TrainBridgeError
from trainbridge.fitting.definition import Definition, Description, define, recipe_of, without_state
from trainbridge.fitting.detectors import Detector
from trainbridge.fitting.samplers import Samplers
from trainbridge.scoring.objective import Objective
from trainbridge.step.options import Options
from trainbridge.values.batch import Batch
from trainbridge.values.reading import read_batch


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
    define: Callable[[], Definition]
    definition: Definition  # As it was when the trainer was made.
    recipe: Description
    detector: Detector | None
    samplers: Samplers = field(default_factory=Samplers)
    last_fit: LastFit | None = None

    @classmethod
    def of(cls, options: Options, training: Objective, validation: Objective) -> "Programs":
        defining = partial(define, options.model, _by_name(training), _by_name(validation))
        settings = {name: getattr(options, name) for name in ("seed", "precision", "clip_norm")}
        recipe = recipe_of(options.optimizer, **settings)
        detector = Detector.of(options.model, options.split == "always")
        return cls(training, validation, defining, defining(), recipe, detector)

    def read(self, x: object, y: object) -> Batch:
        return self.detector.read(x, y) if self.detector else read_batch(x, y)

    def require_a_validation_loss(self) -> None:
        """Say so now, and not after an epoch's work."""
        is_stock = self.detector and not self.detector.has_its_own_forward
        if is_stock and self.validation is self.training:
            raise TrainBridgeError(
                "In evaluation a torchvision detector returns its detections, and no loss. Give "
                "the trainer a validation_loss: a function of (detections, targets) that returns "
                "(sum, weight), such as the objects that were missed and all that there were."
            )

    def steady_definition(self) -> Definition:
        return without_state(self.definition, self.define())


def _by_name(objective: Objective) -> dict[str, object]:
    return dict(zip(objective.names, objective.callables, strict=True))
