"""Finding out which inputs a model can take in the precision that the user gave them."""

from collections.abc import Hashable
from contextlib import ExitStack

import torch

from trainbridge.engines.contract.audit import Manner
from trainbridge.engines.torch.pass_context import ReplicaContext
from trainbridge.engines.torch.rehearsal import TorchRehearsal, rehearsing
from trainbridge.errors import is_fatal_to_card
from trainbridge.values.batch import Batch


def try_input_types(
    replica: ReplicaContext,
    batch: Batch,
    training: bool,
    given: dict[Hashable, torch.dtype],
    kind: type[TorchRehearsal] = TorchRehearsal,
) -> None:
    """Timesteps must not be rounded to bfloat16 only because the images beside them are."""
    chosen, narrow = replica.habits.input_types, dict.fromkeys(given, replica.types.real)
    sample = batch.first_rows(2)

    def runs(types: dict[Hashable, torch.dtype]) -> bool:
        chosen.update(types)
        try:
            with rehearsal.running(sample, range(sample.rows), 0.5) as context:
                context.forward()
        except Exception as error:
            if is_fatal_to_card(error):
                raise
            return False
        finally:
            rehearsal.restore()
        return True

    manner = Manner(training, with_gradients=training, in_own_precision=True)
    with ExitStack() as stack:
        try:
            rehearsal = stack.enter_context(rehearsing(replica, manner, kind))
        except ValueError:  # The model cannot be tried.
            chosen.update(narrow)  # type: ignore[arg-type]
            return
        if runs(given):
            return
        if not runs(narrow):  # type: ignore[arg-type]
            for key in given:  # The real pass reports what is wrong, and the next tries again.
                del chosen[key]
            return
        for key in given if len(given) > 1 else ():
            if not runs({key: given[key]}):
                chosen[key] = narrow[key]  # type: ignore[assignment]
