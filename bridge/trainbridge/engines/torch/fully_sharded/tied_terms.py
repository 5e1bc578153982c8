"""A sharded layer begins its backward in a hook on its output, which a loss's terms would miss."""

from typing import Any

import torch
from torch import Tensor

from trainbridge.engines.contract.terms import Term


class Ties:
    """One pass's. Terms that share a core still do."""

    def __init__(self) -> None:
        self._tied: dict[Tensor, Tensor] = {}

    def tied(self, term: Term, scalar: Tensor) -> Term:
        """Backward from the result runs the scalar's hooks too, and takes nothing from it."""
        if (core := term.core) is scalar or not (isinstance(core, Tensor) and core.requires_grad):
            return term
        if core not in self._tied:
            self._tied[core] = _Tie.apply(core, scalar)  # type: ignore[no-untyped-call]
        return term._replace(core=self._tied[core])


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, core: Tensor, __: Tensor) -> Tensor:
        return core.clone()

    @staticmethod
    def backward(_: Any, *gradients: Any) -> tuple[Tensor, None]:
        return gradients[0], None  # A zero would become NaN where the count is zero.
