"""A trace of a few steps."""

import json
import os
import threading
from contextlib import ExitStack
from typing import Any

from trainbridge import engines
from trainbridge.fitting.listeners import Listener, Progress
from trainbridge.fitting.run_log import name_for_a_run
from trainbridge.storage.atomic import replacing
from trainbridge.values.settings import a_path, whole_number

_OF_THIS_MACHINE = "host_name", "traceName"


class Profiler(Listener):
    """Writes PyTorch's Chrome trace of a few steps, with every device's thread in it.

    Each ``fit``, and each rank, writes a file of its own. Open it in Perfetto or Chrome.

    Args:
        folder: Where the traces go.
        skip: The steps to let pass first, which audits and warming up slow down.
        steps: How many steps to trace.
    """

    def __init__(self, folder: str | os.PathLike[str], *, skip: int = 10, steps: int = 5) -> None:
        self._folder = a_path(folder)
        self._skip = whole_number("skip", skip, least=0)
        self._steps = whole_number("steps", steps, least=1)
        self._span, self._is_on = ExitStack(), False

    def on_training_begin(self, progress: Progress) -> None:
        setup = progress._core.setup
        self._tracer, self._passed = engines.for_model(setup.model).tracer(setup.devices), 0
        self._turn_over(progress)

    def on_training_batch(self, progress: Progress) -> None:
        self._passed += 1
        self._turn_over(progress)

    def on_training_end(self, progress: Progress) -> None:
        if self._is_on:
            self._write(progress)
        elif 0 < self._passed < self._skip:
            progress._core.notices.warn(
                f"The Profiler wrote nothing: fit ended after {self._passed} steps, and it skips "
                f"{self._skip}. Pass a smaller skip."
            )

    def _turn_over(self, progress: Progress) -> None:
        if self._passed == self._skip:
            self._tracer.start()
            self._is_on = True
        if self._passed == self._skip + self._steps:
            self._write(progress)
        elif self._is_on:
            self._span.close()
            self._span.enter_context(self._tracer.span(f"step {progress.trainer.steps + 1}"))

    def _write(self, progress: Progress) -> None:
        self._is_on = False
        self._span.close()
        trace = {key: x for key, x in self._tracer.stop().items() if key not in _OF_THIS_MACHINE}
        _name_threads(trace["traceEvents"])
        name = f"{name_for_a_run()}-rank-{progress.trainer.rank}.json"
        with replacing(self._folder / name) as draft:
            draft.write_text(json.dumps(trace))


def _name_threads(events: list[dict[str, Any]]) -> None:
    """PyTorch calls them all "python"."""
    names = {thread.native_id: thread.name for thread in threading.enumerate()}
    for event in events:
        is_ours = event.get("pid") == os.getpid() and event.get("tid") in names
        if is_ours and event.get("name") == "thread_name":
            event["args"]["name"] = names[event["tid"]]
