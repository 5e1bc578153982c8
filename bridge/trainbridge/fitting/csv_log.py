"""A run's results as a table."""

import csv
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainbridge.errors import CheckpointError
from trainbridge.fitting.listeners import Progress
from trainbridge.fitting.run_log import RunLog, is_a_number, name_for_a_run
from trainbridge.storage.atomic import replacing
from trainbridge.values.settings import a_path

_COUNTS = "epoch", "step"
_FORMULA_MARKS = "=", "+", "-", "@", "\t", "\r"
Row = dict[str, Any]


class _Table:
    """It is written whole each time, since a column may be new and a kill must cut no row.

    The file may have rows that this run lacks: from before a kill, or of a copy of its checkpoints.
    They are never written over. Where its own differ, the run goes on in a new file.
    """

    def __init__(self, folder: Path, run: str | None, steps_so_far: int) -> None:
        self._folder, self.run = folder, run or name_for_a_run()
        self._rows = [row for row in self._stored() or () if row["step"] <= steps_so_far]
        self._written: list[Row] = []
        self._write()

    def add(self, epoch: int, step: int, results: Mapping[str, object]) -> None:
        row: Row = {"epoch": epoch, "step": step}
        for name, value in results.items():
            column = _as_text(f"result_{name}" if name in _COUNTS else name)
            row[column] = float(value) if is_a_number(value) else _as_text(value)  # type: ignore[arg-type]
        others = (each for each in self._rows if (each["epoch"], each["step"]) != (epoch, step))
        self._rows = [*others, row]
        self._write()

    def close(self) -> None:
        pass

    @property
    def _path(self) -> Path:
        return self._folder / f"{self.run}.csv"

    def _stored(self) -> list[Row] | None:
        try:
            return _read(self._path) if self._path.exists() else []
        except (ValueError, KeyError, TypeError, csv.Error):  # Someone has saved it another way.
            return None
        except OSError as error:
            raise CheckpointError(f"{self._path} cannot be read: {error}. Move it.") from error

    def _write(self) -> None:
        stored = self._stored()
        if stored and _begins_with(stored, self._rows):
            return
        if stored is None or not any(_begins_with(x, stored) for x in (self._written, self._rows)):
            self.run = name_for_a_run()
        self._written = self._rows
        columns = dict.fromkeys([*_COUNTS, *(name for row in self._rows for name in row)])
        with replacing(self._path) as draft, _opened(draft, "w") as file:
            writer = csv.DictWriter(file, columns, quoting=csv.QUOTE_NONNUMERIC)
            writer.writeheader()
            writer.writerows(self._rows)


class CsvLog(RunLog[_Table]):
    """Writes each epoch's results as a row, after its ``epoch`` and ``step``.

    Text is quoted, and gets an apostrophe before it if a spreadsheet would take it for a formula.

    Args:
        folder: Each run has a file of its own there, and a resumed run goes on in its own.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = a_path(folder)
        super().__init__(self._folder)

    def on_epoch(self, progress: Progress) -> None:
        if table := self._opened(progress):
            table.add(progress.epoch, progress.trainer.steps, progress.history[-1])

    def _open(self, run: str | None, steps_so_far: int) -> _Table:
        return _Table(self._folder, run, steps_so_far)


def _opened(path: Path, mode: str) -> Any:
    return path.open(mode, newline="", encoding="utf-8", errors="surrogateescape")


def _read(path: Path) -> list[Row]:
    with _opened(path, "r") as file:
        rows = list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))
    return [row | {name: int(row[name]) for name in _COUNTS} for row in rows]


def _begins_with(rows: list[Row], first: list[Row]) -> bool:
    return len(rows) >= len(first) and all(map(_are_alike, rows, first))


def _are_alike(row: Row, other: Row) -> bool:
    """As text, since NaN equals nothing."""
    return row == other or all(str(row.get(x, "")) == str(other.get(x, "")) for x in row | other)


def _as_text(value: object) -> str:
    text = "" if value is None else str(value)
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_MARKS) else text
