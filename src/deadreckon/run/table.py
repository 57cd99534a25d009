"""metrics.csv, which is derived from the journal and can always be made again."""

import csv
import math
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, TextIO

from deadreckon import files
from deadreckon.run.journal import Row, one_row_per_step, read_metrics, read_rows

_BRIEF_SECONDS = 0.02


def cell(value: object) -> object:
    """A value for a spreadsheet. Text that would run as a formula gets a leading apostrophe."""
    if not isinstance(value, str):
        return value
    formula = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    return f"'{value}" if formula else value


class Table:
    """Follows a journal by appending, and is rewritten only when appending will not do."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / "metrics.csv"
        self._columns: dict[str, None] = {}
        self._last_step = -math.inf
        self._stale = False
        self._rest_until = 0.0

    def extend(self, rows: Sequence[Row]) -> None:
        """Add rows that have just been appended to the journal."""
        if any(not row.keys() <= self._columns.keys() for row in rows):
            # New names may keep coming, and rewriting must take only a small share of the time.
            self.invalidate()
            if (began := time.monotonic()) >= self._rest_until:
                self.rebuild()
                took = time.monotonic() - began
                self._rest_until = began + 20 * took if took > _BRIEF_SECONDS else 0
            return
        for row in rows:
            self._stale |= row["step"] <= self._last_step
            self._last_step = max(self._last_step, row["step"])
        try:
            with _open(self._path, "a") as file:
                self._write(file, rows)
        except PermissionError:
            self._stale = True  # On Windows, a spreadsheet that shows the file locks it.

    def rebuild(self) -> None:
        journal = self._folder / "metrics.jsonl"
        self._columns, self._last_step, ordered = {"step": None}, -math.inf, True
        for row in read_rows(journal):
            self._columns |= dict.fromkeys(row)
            ordered &= row["step"] >= self._last_step
            self._last_step = max(self._last_step, row["step"])
        rows = one_row_per_step(read_rows(journal)) if ordered else read_metrics(self._folder)
        try:
            with files.replacing(self._path) as scratch, _open(scratch, "w") as file:
                csv.writer(file).writerow(map(cell, self._columns))
                self._write(file, rows)
            self._stale = False
        except PermissionError:
            self._stale = True

    def invalidate(self) -> None:
        """Note that the file is out of step, so that no row is appended before a rebuild."""
        self._columns, self._stale = {}, True

    def refresh(self) -> None:
        """Make the file agree with the journal, if it may not."""
        if self._stale or not self._path.exists():
            self.rebuild()

    def _write(self, file: TextIO, rows: Iterable[Row]) -> None:
        csv.writer(file).writerows([cell(row.get(name)) for name in self._columns] for row in rows)


def _open(path: Path, mode: Literal["a", "w"]) -> TextIO:
    return path.open(mode, newline="", encoding="utf-8", errors="backslashreplace")
