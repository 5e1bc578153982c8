"""Metrics for MLflow."""

import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from trainbridge.errors import TrainBridgeError, how_to_get
from trainbridge.fitting.run_log import CurveLog

_SECONDS_BETWEEN, _MOST_AT_ONCE = 10.0, 1000
# How long a fit waits for the store. MLflow's own client would try again for many minutes.
_SECONDS_TO_BEGIN, _SECONDS_TO_FLUSH, _SECONDS_TO_END = 60.0, 1.0, 30.0
# Its names are paths, of few kinds of character.
_NOT_IN_A_NAME = re.compile(r"[^\w\-. /]|(?<=/)[/.]|/$")
Result = TypeVar("Result")


def _import_mlflow() -> Any:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # Else it reports its use.
    try:
        import mlflow
    except ImportError as error:
        raise TrainBridgeError(f"{error}. {how_to_get('mlflow')}") from error
    return mlflow


class _Call(threading.Thread, Generic[Result]):
    """A call to the store, which keeps neither the fit nor the process waiting."""

    def __init__(self, function: Callable[[], Result]) -> None:
        super().__init__(name="trainbridge-mlflow", daemon=True)
        self._function, self._outcome = function, Future[Result]()
        self.start()

    def run(self) -> None:
        try:
            self._outcome.set_result(self._function())
        except Exception as error:
            self._outcome.set_exception(error)

    def result(self, seconds: float) -> Result:
        self.join(seconds)
        if not self._outcome.done():
            raise TimeoutError("The store has not answered in time.")
        return self._outcome.result()


class _TrackedRun:
    """A store that is down for a while neither ends training nor holds it up: its metrics wait."""

    def __init__(
        self, uri: str | None, experiment: str | None, run: str | None, steps_so_far: int
    ) -> None:
        self._mlflow = mlflow = _import_mlflow()
        active = None if uri or experiment else mlflow.active_run()
        self._is_the_users = active is not None
        self._waiting: list[Any] = []
        self._sending: _Call[None] | None = None
        self._sent_at, self._error_before = time.monotonic(), sys.exc_info()[1]
        try:
            self._client = _Call(partial(mlflow.MlflowClient, uri)).result(_SECONDS_TO_BEGIN)
            begin = partial(self._begin, experiment, run, steps_so_far)
            self.run: str = active.info.run_id if active else _Call(begin).result(_SECONDS_TO_BEGIN)
        except Exception as error:
            raise _failure("cannot begin the run", error) from None

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        now, metric = int(time.time() * 1000), self._mlflow.entities.Metric
        for name, value in scalars.items():
            key = _NOT_IN_A_NAME.sub(lambda found: f"_{ord(found[0]):02x}", name)
            self._waiting.append(metric(key, value, now, step))
        if time.monotonic() - self._sent_at > _SECONDS_BETWEEN:
            self.flush()

    def flush(self) -> None:
        if not (self._sending and self._sending.is_alive()):
            self._sending = _Call(self._send)
            self._sending.join(_SECONDS_TO_FLUSH)
        self._sent_at = time.monotonic()

    def close(self) -> None:
        has_failed = sys.exc_info()[1] is not self._error_before
        try:
            ending, left = _Call(partial(self._end, has_failed)), math.inf
            while len(self._waiting) < left and ending.is_alive():  # For as long as it gets on.
                left = len(self._waiting)
                ending.join(_SECONDS_TO_END)
            ending.result(0)
        except Exception as error:
            if not has_failed:  # The fit's own error matters more.
                raise _failure(f"lacks the last {len(self._waiting)} values", error) from None

    def _begin(self, name: str | None, run: str | None, steps_so_far: int) -> str:
        client, name = self._client, name or os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
        if run is not None:
            try:
                if not self._has_gone_on(run, steps_so_far):
                    client.update_run(run, "RUNNING")
                    return run
            except self._mlflow.MlflowException as error:  # Deleted, or in another store.
                if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                    raise
        if client.get_experiment_by_name(name) is None:
            with suppress(self._mlflow.MlflowException):  # Another process may just have.
                client.create_experiment(name)
        return str(client.create_run(client.get_experiment_by_name(name).experiment_id).info.run_id)

    def _has_gone_on(self, run: str, steps_so_far: int) -> bool:
        """Then this is a copy of its checkpoints. A kill leaves at most one epoch unsaved."""
        is_cut_short = self._client.get_run(run).info.status != "FINISHED"
        points = self._client.get_metric_history(run, "epoch/train_loss")
        return len({x.step for x in points if x.step > steps_so_far}) > int(is_cut_short)

    def _end(self, has_failed: bool) -> None:
        if self._sending:
            self._sending.join()
        self._send()
        if not self._is_the_users:
            self._client.set_terminated(self.run, "FAILED" if has_failed else "FINISHED")

    def _send(self) -> None:
        """The fit adds to the end of the list meanwhile."""
        while some := self._waiting[:_MOST_AT_ONCE]:
            self._client.log_batch(self.run, some, synchronous=True)
            del self._waiting[: len(some)]


class MLflow(CurveLog):
    """Logs what ``TensorBoard`` does to MLflow. A resumed run goes on in its own.

    With no arguments, inside ``mlflow.start_run``, it logs to that run and leaves it open.

    Args:
        experiment: The name of the experiment, which is made if need be.
        tracking_uri: Such as ``"sqlite:///mlflow.db"``. The default is MLflow's own.
        every: The steps between two points of a batch's curves.
    """

    def __init__(
        self, experiment: str | None = None, tracking_uri: str | None = None, every: int = 10
    ) -> None:
        _import_mlflow()
        uri = tracking_uri and re.sub(
            r"^(sqlite:///)?~(?=/)",
            lambda found: (found[1] or "") + str(Path.home()),
            os.fspath(tracking_uri),
        )
        self._where = uri, experiment
        super().__init__(self._where, every)

    def _open(self, run: str | None, steps_so_far: int) -> _TrackedRun:
        return _TrackedRun(*self._where, run, steps_so_far)


def _failure(what: str, cause: Exception) -> TrainBridgeError:
    """It is raised without its cause, whose text may hold a password."""
    return TrainBridgeError(
        f"MLflow {what}: {type(cause).__name__}: {cause} Check the tracking URI, and that its "
        "store can be written."
    )
