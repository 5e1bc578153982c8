"""Runs that leave no trace, to give deferred weights their shapes and to try the inputs' types."""

from collections.abc import Hashable
from contextlib import suppress
from itertools import combinations, product
from typing import Any

from trainbridge.engines.mxnet.inputs import InputTypes, run_block
from trainbridge.engines.mxnet.operations import is_tensor
from trainbridge.engines.mxnet.parameter_index import ParameterIndex
from trainbridge.engines.mxnet.runtime import enqueueing, wait_for
from trainbridge.engines.mxnet.saved_state import SavedState, on_initialising
from trainbridge.values.batch import Batch
from trainbridge.values.trees import leaves


def dry_run(model: Any, batch: Batch, index: ParameterIndex, types: InputTypes) -> None:
    """Keep the types of as many inputs as the model takes. If nothing runs, raise the last error.

    It is for the first device's thread, so that the weights come from that thread's seed.
    """
    untried = types.untried(batch.inputs)
    types.keeps |= dict.fromkeys(untried, True)  # As in a plain loop, if there can be no run.
    with enqueueing:
        state = SavedState([model], (), index.parameters)
        state.keep(index.parameters)

    def run(sample: Batch, kept: tuple[Hashable, ...]) -> None:
        types.keeps |= {key: key in kept for key in untried}
        with enqueueing, on_initialising(state.keep_initialised), state.python.guarding():
            try:
                output = run_block(model, sample.inputs, index.contexts[0], types)
                wait_for(filter(is_tensor, leaves(output)))
            finally:
                state.restore()
                index.written |= state.written

    choices = [each for n in range(len(untried), -1, -1) for each in combinations(untried, n)]
    # A state that the model carries may have the batch's rows.
    *attempts, last = product((batch.first_rows(2), batch), choices)
    for attempt in attempts:
        with suppress(Exception):
            return run(*attempt)
    try:
        return run(*last)
    except Exception:
        for key in untried:  # The batch may be at fault.
            del types.keeps[key]
        raise
