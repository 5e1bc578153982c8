"""A user's schedulers: those of ``torch.optim.lr_scheduler``, and timm's."""

from collections.abc import Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainbridge.errors import TrainBridgeError

_UPDATES = "updates made"  # timm leaves the count to its caller.


class TorchSchedulers:
    def __init__(self, given: Any, optimizers: Sequence[Any]) -> None:
        """A function is called for each optimizer, or in a list for the one at its place."""
        if not isinstance(given, (list, tuple)):
            given = [given] * (len(optimizers) if _is_a_function(given) else 1)
        if not given or (any(map(_is_a_function, given)) and len(given) != len(optimizers)):
            raise TrainBridgeError(
                f"There are {len(given)} schedulers for {len(optimizers)} optimizers. Give one "
                "function for each, or schedulers that you have made from them."
            )
        self._each = [
            _checked(each(optimizers[place]) if _is_a_function(each) else each, optimizers)
            for place, each in enumerate(given)
        ]
        self._updates = 0
        self._left_at: list[tuple[LRScheduler, int]] = []  # By the last update.
        names = (f"{_library_of(each)}'s {type(each).__name__}" for each in self._each)
        self.kind = " and ".join(names)
        modes = {each.mode for each in self._each if isinstance(each, ReduceLROnPlateau)}
        if len(modes) > 1:
            raise TrainBridgeError("The schedulers all watch one result. Give them the same mode.")
        self.maximizes = modes.pop() == "max" if modes else None

    def after_update(self) -> None:
        self._updates += 1
        for each in self._each:
            if not isinstance(each, LRScheduler):
                each.step_update(self._updates)
            elif not isinstance(each, ReduceLROnPlateau):
                each.step()
                self._left_at.append((each, getattr(each, "last_epoch", 0)))

    def require_no_step_by_hand(self) -> None:
        left_at, self._left_at = self._left_at, []
        if any(getattr(each, "last_epoch", 0) == at + 1 for each, at in left_at):
            raise TrainBridgeError(
                "This step was dropped, because your code has stepped the scheduler, which the "
                "trainer steps too. Remove your scheduler.step(), or keep it and do not pass the "
                "scheduler to the trainer."
            )

    def after_result(self, value: float) -> None:
        for each in self._each:
            if isinstance(each, ReduceLROnPlateau):
                each.step(value)

    def state(self) -> dict[str, Any]:
        """It is flat, so that a resume can compare its numbers."""
        state = {
            self._prefix(place) + key: value
            for place, each in enumerate(self._each)
            for key, value in each.state_dict().items()
        }
        counts = not all(isinstance(each, LRScheduler) for each in self._each)
        return state | ({_UPDATES: self._updates} if counts else {})

    def load(self, state: dict[str, Any]) -> None:
        state, self._left_at = dict(state), []
        self._updates = state.pop(_UPDATES, 0)
        for place, each in enumerate(self._each):
            own = (key for key in state if key.startswith(self._prefix(place)))
            each.load_state_dict({key.removeprefix(self._prefix(place)): state[key] for key in own})

    def _prefix(self, place: int) -> str:
        return f"[{place}]." if len(self._each) > 1 else ""


def _is_a_function(given: object) -> bool:
    return callable(given) and not isinstance(given, type)


def _library_of(scheduler: object) -> str:
    return "PyTorch" if isinstance(scheduler, LRScheduler) else "timm"


def _checked(scheduler: Any, optimizers: Sequence[Any]) -> Any:
    is_timms = hasattr(scheduler, "step_update") and hasattr(scheduler, "t_in_epochs")
    if not (is_timms or isinstance(scheduler, LRScheduler)):
        raise TrainBridgeError(
            f"The scheduler is {scheduler!r}. Give an instance from torch.optim.lr_scheduler or "
            "timm.scheduler, or a function from the optimizer to one."
        )
    if is_timms and scheduler.t_in_epochs:
        raise TrainBridgeError(
            f"timm's {type(scheduler).__name__} counts epochs, and a scheduler here moves with "
            "each update. Make it with t_in_epochs=False, or with create_scheduler_v2's "
            "step_on_epochs=False and updates_per_epoch. For a plateau, use ReduceLROnPlateau."
        )
    if not any(scheduler.optimizer is optimizer for optimizer in optimizers):
        raise TrainBridgeError(
            "The scheduler belongs to another optimizer, so it would not move this trainer's "
            "rate. Pass the trainer the optimizer that the scheduler was made from."
        )
    return scheduler
