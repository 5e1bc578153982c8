"""Several of PyTorch's optimizers as one, such as Muon for the matrices and AdamW for the rest."""

from collections.abc import Sequence
from operator import is_
from typing import Any

import torch

from trainbridge.errors import TrainBridgeError


class SeveralOptimizers(torch.optim.Optimizer):
    """It shows their groups and steps them in turn. Each keeps its own state."""

    def __init__(self, members: Sequence[torch.optim.Optimizer]) -> None:
        self.__setstate__({"defaults": {}, "state": {}})  # Its __init__ would make groups.
        self.members = list(members)
        self._groups: list[dict[str, Any]] = []
        weights = [x for group in self.param_groups for x in group["params"]]
        if len(set(weights)) < len(weights):
            raise TrainBridgeError(
                "Two of the optimizers have the same parameter, which would be updated twice. Give "
                "each parameter to one."
            )

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The same list for as long as the groups are, since a new one means a new structure."""
        now = [group for member in self.members for group in member.param_groups]
        if len(now) != len(self._groups) or not all(map(is_, now, self._groups)):
            self._groups = now
        return self._groups

    def step(self, closure: Any = None) -> Any:
        for member in self.members:
            member.step()


def members_of(optimizer: Any) -> list[Any]:
    return optimizer.members if isinstance(optimizer, SeveralOptimizers) else [optimizer]
