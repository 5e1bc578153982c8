"""Which of a run's results is the best so far."""

import math
import re
from collections.abc import Mapping

from trainbridge.errors import TrainBridgeError

# With torchmetrics' names, such as MeanSquaredError and MulticlassF1Score.
_LOWER_IS_BETTER = re.compile(
    r"(train|validate)_(.*(loss|error)|loss_.*|mae|mse|rmse|perplexity)", re.I
)
_HIGHER_IS_BETTER = re.compile(
    r"(train|validate)_(.*(accuracy|precision|recall|auroc|f1score)|auc|top[_-]?\d+"
    r"|(f1|precision|recall)(_(macro|weighted|micro))?)",
    re.I,
)


def known_direction(monitor: str) -> bool | None:
    """Return True if more of a result is better, False if less is, and None if that is unknown."""
    if _LOWER_IS_BETTER.fullmatch(monitor):
        return False
    return True if _HIGHER_IS_BETTER.fullmatch(monitor) else None


class Best:
    def __init__(self, monitor: str, maximize: bool | None) -> None:
        direction = known_direction(monitor) if maximize is None else bool(maximize)
        if direction is None:
            raise TrainBridgeError(
                f'It is not known whether more of "{monitor}" is better. Pass maximize.'
            )
        self.monitor, self.maximize = monitor, direction
        self.least: float | None = None  # Of the values, or of their negatives.

    def is_bettered_by(self, results: Mapping[str, float]) -> bool:
        """Take in the next results."""
        value = float(results.get(self.monitor, math.nan))
        cost = math.inf if math.isnan(value) else -value if self.maximize else value
        if self.least is not None and cost >= self.least:
            return False
        self.least = cost
        return True
