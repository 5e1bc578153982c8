"""Going on from where a user's ``gluon.Trainer`` is, and letting it go on from where we end."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from trainbridge.engines.mxnet.parameter_index import ParameterIndex
from trainbridge.errors import TrainBridgeError
from trainbridge.values.trees import Array, leaves


class BorrowedTrainer:
    """Its optimizer knows the parameters by the trainer's numbers, and meanwhile by ours."""

    def __init__(self, trainer: Any, index: ParameterIndex) -> None:
        self.optimizer, self._updaters = trainer._optimizer, trainer._updaters
        ours = {parameter: i for i, parameter in enumerate(index.parameters)}
        self._numbers = {ours[p]: number for number, p in enumerate(trainer._params) if p in ours}
        self._parameters, self._trainer = index.parameters, trainer
        self._counts = dict(self.optimizer._index_update_count)
        if not self._numbers:
            raise TrainBridgeError(
                "The optimizer has none of this model's parameters, so nothing would train. Make "
                "it again, after the model."
            )
        if (self._counts.keys() & self._numbers.values()) - self._updaters[0].states.keys():
            raise TrainBridgeError(
                "The gluon.Trainer has stepped, but does not hold its optimizer's state. Make a "
                "new one. Or make it with update_on_kvstore=False, and close each trainer that "
                "has used it."
            )

    def take_over(self) -> dict[int, tuple[Sequence[Array], int]]:
        """Return the state and the count of updates of each parameter that has had any."""
        optimizer, states = self.optimizer, self._updaters[0].states
        optimizer.rescale_grad = self._trainer._scale  # Its last step has divided that by the rows.
        optimizer.param_dict = {i: self._parameters[i] for i in self._numbers}
        counts = {i: self._counts[n] for i, n in self._numbers.items() if n in self._counts}
        _refill(optimizer._index_update_count, counts)
        return {
            i: ([x.asnumpy() for x in leaves(states[self._numbers[i]])], count)
            for i, count in counts.items()
        }

    def give_back(self, states: Mapping[int, Any]) -> None:
        optimizer, numbers = self.optimizer, self._numbers
        optimizer.param_dict = dict(enumerate(self._trainer._params))
        counts = {numbers[i]: n for i, n in optimizer._index_update_count.items() if i in numbers}
        for each in optimizer._all_index_update_counts.values():  # One for each context.
            _refill(each, self._counts | counts)
        for updater in self._updaters:
            for i in states.keys() & numbers.keys():
                updater.states[numbers[i]] = deepcopy(states[i])
                updater.states_synced[numbers[i]] = False  # So it moves them to its context.


def _refill(counts: dict[int, int], others: Mapping[int, int]) -> None:
    counts.clear()
    counts.update(others)
