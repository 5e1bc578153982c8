"""Metrics for MLflow."""

import os
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainbridge.errors import TrainBridgeError, how_to_get
from trainbridge.fitting.run_log import CurveLog

_SECONDS_BETWEEN, _MOST_AT_ONCE = 10.0, 1000
# Its names are paths, of few kinds of character.
_NOT_IN_A_NAME = re.compile(r"[^\w\-. /]|(?<=/)[/.]|/$")


def _import_mlflow() -> Any:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # Else it reports its use.
    try:
        import mlflow
    except ImportError as error:
        raise TrainBridgeError(f"{error}. {how_to_get('mlflow')}") from error
    return mlflow


class _TrackedRun:
    """A store that is down for a while ends no training: its metrics wait."""

    def __init__(self, uri: str | None, experiment: str | None, run: str | None) -> None:
        self._mlflow = mlflow = _import_mlflow()
        active = None if uri or experiment else mlflow.active_run()
        self._is_the_users = active is not None
        self._waiting: list[Any] = []
        self._sent_at, self._error_before = time.monotonic(), sys.exc_info()[1]
        try:
            self._client = mlflow.MlflowClient(uri)
            self.run: str = active.info.run_id if active else self._begin(experiment, run)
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
        with suppress(Exception):
            self._send()
        self._sent_at = time.monotonic()

    def close(self) -> None:
        has_failed = sys.exc_info()[1] is not self._error_before
        try:
            self._send()
            if not self._is_the_users:
                self._client.set_terminated(self.run, "FAILED" if has_failed else "FINISHED")
        except Exception as error:
            if not has_failed:  # The fit's own error matters more.
                raise _failure(f"lacks the last {len(self._waiting)} values", error) from None

    def _begin(self, name: str | None, run: str | None) -> str:
        client, name = self._client, name or os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
        if run is not None:
            try:
                client.update_run(run, "RUNNING")
                return run
            except self._mlflow.MlflowException as error:  # Deleted, or in another store.
                if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                    raise
        if client.get_experiment_by_name(name) is None:
            with suppress(self._mlflow.MlflowException):  # Another process may just have.
                client.create_experiment(name)
        return str(client.create_run(client.get_experiment_by_name(name).experiment_id).info.run_id)

    def _send(self) -> None:
        while self._waiting:
            self._client.log_batch(self.run, self._waiting[:_MOST_AT_ONCE], synchronous=True)
            del self._waiting[:_MOST_AT_ONCE]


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
        return _TrackedRun(*self._where, run)


def _failure(what: str, cause: Exception) -> TrainBridgeError:
    """It is raised without its cause, whose text may hold a password."""
    return TrainBridgeError(
        f"MLflow {what}: {type(cause).__name__}: {cause} Check the tracking URI, and that its "
        "store can be written."
    )
