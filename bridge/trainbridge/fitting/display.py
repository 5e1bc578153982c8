"""A progress bar on standard error, or plain lines where that is not a terminal."""

import sys
from datetime import timedelta
from time import monotonic
from typing import Any

from trainbridge.fitting.listeners import Listener, Progress

REDRAW_SECONDS, LINE_SECONDS = 0.1, 10.0


class Display(Listener):
    def __init__(self) -> None:
        self._bar: Any = None

    def on_training_begin(self, progress: Progress) -> None:
        self._terminal = sys.stderr is not None and sys.stderr.isatty()
        self._began = self._shown = monotonic()
        self._rows = self._batches = 0

    def on_training_batch(self, progress: Progress) -> None:
        self._rows += progress.step.rows if progress.step else 0
        self._batches += 1
        if monotonic() - self._shown < (REDRAW_SECONDS if self._terminal else LINE_SECONDS):
            return
        title = f"Epoch {progress.epoch + 1}/{progress.epochs}"
        status = self._status(progress, progress.results)
        if not self._terminal:
            self._print(f"{title}, batch {progress.batch}/{progress.batches or '?'}: {status}")
            return
        if self._bar is None:
            from tqdm import tqdm

            layout = "{desc} {percentage:3.0f}% |{bar:20}|" if progress.batches else "{desc} {n}"
            self._bar = tqdm(
                desc=title, total=progress.batches, leave=False, bar_format=layout + "{postfix}"
            )
        self._bar.n = progress.batch
        self._bar.set_postfix_str(status)
        self._shown = monotonic()

    def on_epoch(self, progress: Progress) -> None:
        self.on_training_end(progress)
        status = self._status(progress, progress.history[-1])
        self._print(f"Epoch {progress.epoch}/{progress.epochs}: {status}")

    def on_training_end(self, progress: Progress) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _status(self, progress: Progress, results: dict[str, float]) -> str:
        elapsed = max(monotonic() - self._began, 1e-9)
        parts = [f"{name} {value:.4g}" for name, value in results.items()]
        parts.append(f"{self._rows / elapsed:,.0f} rows/s")
        if progress.batches and self._batches and progress.epoch < progress.epochs:
            left = (progress.epochs - progress.epoch) * progress.batches - progress.batch
            parts.append(f"{timedelta(seconds=round(left * elapsed / self._batches))} left")
        return ", ".join(parts)

    def _print(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)
        self._shown = monotonic()
