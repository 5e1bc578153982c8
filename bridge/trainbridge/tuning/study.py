"""A search's Optuna study, its folder, and the trials that a kill left unfinished."""

import math
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from trainbridge.errors import TrainBridgeError
from trainbridge.storage.folder import lock_folder
from trainbridge.tuning.process import Message
from trainbridge.tuning.space import Space
from trainbridge.tuning.trial import TrialResult

_NAME = "trainbridge"
_STATES: dict[TrialState, Any] = {
    TrialState.COMPLETE: "complete",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
}


class _Grid(optuna.samplers.GridSampler):
    def after_trial(self, *arguments: Any, **options: Any) -> None:
        """Optuna's would stop a loop of Study.optimize, and raises where there is none."""


class Study:
    """Thread-safe."""

    def __init__(
        self,
        space: Space,
        sampler: str,
        direction: Any,
        storage: object,
        seed: int | None,
        prune: bool,
    ) -> None:
        self._space = space
        self._turn = threading.RLock()
        url, self.folder = _locate(storage)
        self._lock = lock_folder(self.folder)
        try:
            self._storage = optuna.storages.get_storage(url)
            with _quiet():
                pruner = None if prune else optuna.pruners.NopPruner()
                self.optuna = optuna.create_study(
                    storage=self._storage,
                    study_name=_NAME,
                    direction=direction,
                    pruner=pruner,
                    load_if_exists=True,
                )
            earlier = self.optuna.get_trials(deepcopy=False)
            self._require_same_search(earlier, direction)
        except Exception as error:
            self.close()
            raise TrainBridgeError(
                f"{storage} cannot hold this search: {error} Name another place."
            ) from error
        self.optuna.sampler = _sampler(sampler, space, seed, len(earlier))
        self._unfinished = [trial.number for trial in earlier if trial.state == TrialState.RUNNING]
        self._count = len(earlier)

    def next_trial(self, total: int) -> optuna.Trial | None:
        with self._turn:
            if self._unfinished:
                return self._take_up(self._unfinished.pop(0))
            if self._count >= total:
                return None
            self._count += 1
            return self.optuna.ask(self._space.distributions)

    def should_prune(self, trial: optuna.Trial, value: float, step: int) -> bool:
        with self._turn:
            if step not in self._frozen(trial.number).intermediate_values:
                trial.report(value, step)
            return bool(trial.should_prune())

    def finish(self, trial: optuna.Trial, outcome: Message) -> TrialResult:
        state = next(state for state, name in _STATES.items() if name == outcome["state"])
        with self._turn, _quiet():
            trial.set_user_attr("cause", outcome.get("cause"))
            return self._result(self.optuna.tell(trial, outcome.get("value"), state))

    def results(self) -> list[TrialResult]:
        with self._turn:
            return [self._result(t) for t in self.optuna.get_trials(False, tuple(_STATES))]

    def folder_of(self, number: int) -> Path:
        return self.folder / f"trial-{number:04d}"

    def close(self) -> None:
        self._lock.release()

    def _id_of(self, number: int) -> int:
        study = self._storage.get_study_id_from_name(_NAME)
        return self._storage.get_trial_id_from_study_id_trial_number(study, number)

    def _frozen(self, number: int) -> FrozenTrial:
        return self._storage.get_trial(self._id_of(number))

    def _take_up(self, number: int) -> optuna.Trial:
        """Run it again, in the same folder, where a checkpoint may be waiting."""
        trial = optuna.Trial(self.optuna, self._id_of(number))
        for name, distribution in self._space.distributions.items():
            trial._suggest(name, distribution)  # Keeps what was drawn before the kill.
        return trial

    def _result(self, trial: FrozenTrial) -> TrialResult:
        value = math.nan if trial.value is None else float(trial.value)
        params = self._space.values_of(trial.params)
        return TrialResult(
            trial.number,
            params,
            value,
            _STATES[trial.state],
            self.folder_of(trial.number),
            trial.user_attrs.get("cause"),
        )

    def _require_same_search(self, earlier: list[FrozenTrial], direction: str) -> None:
        if self.optuna.direction.name.lower() != direction:
            raise ValueError("it has one in the other direction.")
        ours = self._space.distributions
        for trial in (trial for trial in earlier if trial.state.is_finished()):
            theirs = trial.distributions
            if changed := [name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name)]:
                raise ValueError(f"it has one with other values for {', '.join(sorted(changed))}.")


def _locate(storage: Any) -> tuple[str | None, Path]:
    """Return the database's URL, and the folder for the trials."""
    if storage is None:
        return None, Path(tempfile.mkdtemp(prefix="trainbridge-search-"))
    text = os.fspath(storage)
    if "://" in text and not text.startswith("sqlite:///"):
        return text, Path("trainbridge-trials").resolve()
    path = Path(text.removeprefix("sqlite:///")).expanduser().resolve()
    if text.startswith("sqlite:///") or path.suffix in (".db", ".sqlite", ".sqlite3"):
        return f"sqlite:///{path}", path.with_name(f"{path.stem}-trials")
    return f"sqlite:///{path / 'study.db'}", path


def _sampler(name: str, space: Space, seed: int | None, earlier_trials: int) -> Any:
    if name == "grid":
        return _Grid(space.grid(), seed)
    # A resumed search must not draw its first trials again.
    seed = None if seed is None else (seed + 1_000_003 * earlier_trials) % (1 << 32)
    if name == "random":
        return optuna.samplers.RandomSampler(seed)
    return optuna.samplers.TPESampler(seed=seed)


@contextmanager
def _quiet() -> Iterator[None]:
    """The search prints its own progress."""
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)
