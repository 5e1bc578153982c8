"""Event files for TensorBoard."""

import os
import time
from collections.abc import Mapping
from typing import Any

from trainbridge.errors import TrainBridgeError, how_to_get
from trainbridge.fitting.run_log import CurveLog, name_for_a_run


class EventFile:
    """TensorBoard shows one run for a folder, and drops any steps that a later file repeats.

    So each run has a subfolder. ``run`` names the one to go on with, or is None for a new one.
    """

    def __init__(self, folder: str, run: str | None, steps_so_far: int) -> None:
        self.run = run or name_for_a_run()
        try:
            from tensorboard.compat.proto import event_pb2
            from tensorboard.summary.writer.event_file_writer import EventFileWriter

            self._writer = EventFileWriter(f"{folder}/{self.run}", flush_secs=5)
        except ImportError as error:
            raise TrainBridgeError(f"{error}. {how_to_get('tensorboard')}") from error
        except OSError as error:
            raise TrainBridgeError(
                f"{folder} cannot hold events: {error}. Name another."
            ) from error
        self._event: Any = event_pb2.Event
        # Has TensorBoard drop what a killed run logged after its last checkpoint.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._writer.add_event(
            self._event(wall_time=time.time(), step=steps_so_far + 1, session_log=restart)
        )

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        event = self._event(wall_time=time.time(), step=step)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._writer.add_event(event)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class TensorBoard(CurveLog):
    """Logs ``batch/loss`` and the like every few steps, and ``epoch/train_loss`` and the like.

    Args:
        folder: Each run has a subfolder of it, and a resumed run goes on in its own.
        every: The steps between two points of a batch's curves.
    """

    def __init__(self, folder: str | os.PathLike[str], every: int = 10) -> None:
        self._folder = os.path.expanduser(folder)  # noqa: PTH111 (A Path would spoil a URL.)
        super().__init__(self._folder, every)

    def _open(self, run: str | None, steps_so_far: int) -> EventFile:
        return EventFile(self._folder, run, steps_so_far)
