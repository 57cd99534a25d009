"""metrics.csv, which is derived from the journal and can always be made again."""

import csv
import itertools
import math
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

from deadreckon import files
from deadreckon.errors import naming_file
from deadreckon.run.journal import Row, one_row_per_step, read_metrics, read_rows
from deadreckon.types import StateDict

_BRIEF_SECONDS = 0.02


def cell(value: object) -> object:
    """A value for a spreadsheet. Text that would run as a formula gets a leading apostrophe."""
    if not isinstance(value, str):
        return value
    formula = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    return f"'{value}" if formula else value


class CsvTable:
    """Follows a journal by appending, and is rewritten only when appending will not do."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / "metrics.csv"
        self._columns: dict[str, None] = {}
        # The last row, which more values may yet join, and the rows and bytes before it.
        self._last: Row = {}
        self._count = self._start = 0
        self._stale = False
        self._rest_until = 0.0

    def extend(self, rows: Sequence[Row]) -> None:
        """Add rows that have just been appended to the journal."""
        if any(not row.keys() <= self._columns.keys() for row in rows):
            # New names may keep coming, and rewriting must take only a small share of the time.
            self.rewind(None)
            if (began := time.monotonic()) >= self._rest_until:
                self.rebuild()
                took = time.monotonic() - began
                self._rest_until = began + 20 * took if took > _BRIEF_SECONDS else 0
            return
        rows = [self._last, *rows] if self._last else rows
        self._stale |= any(b["step"] < a["step"] for a, b in itertools.pairwise(rows))
        try:
            with naming_file(self._path), self._path.open("r+b") as file:
                file.seek(self._start)
                self._write(file, one_row_per_step(rows))
                file.truncate()
        except (PermissionError, FileNotFoundError):
            self._stale = True  # On Windows, a spreadsheet that shows the file locks it.

    def rebuild(self) -> None:
        journal = self._folder / "metrics.jsonl"
        self._columns, last_step, ordered = {"step": None}, -math.inf, True
        for row in read_rows(journal):
            self._columns |= dict.fromkeys(row)
            ordered &= row["step"] >= last_step
            last_step = max(last_step, row["step"])
        rows = one_row_per_step(read_rows(journal)) if ordered else read_metrics(self._folder)
        try:
            with files.replacing(self._path) as scratch, scratch.open("wb") as file:
                file.write(_line(self._columns))
                self._last, self._count, self._start = {}, 0, file.tell()
                self._write(file, rows)
            self._stale = False
        except PermissionError:
            self.rewind(None)

    def mark(self) -> StateDict | None:
        """What `rewind` needs to come back here."""
        if self._stale or not self._last:
            return None
        before = self._start - len(_line(self._columns))
        return {
            "columns": [*self._columns],
            "last": self._last,
            "rows": self._count,
            "bytes": before,
        }

    def rewind(self, mark: StateDict | None) -> None:
        """Cut the file back to a mark. Without one that fits, it is out of step until a rebuild."""
        self._columns, self._stale = {}, True
        if not mark or not self._path.exists():
            return
        with self._path.open("rb") as file:
            header, known = file.readline(), _line(mark["columns"]).rstrip(b"\r\n")
            if not header.startswith((known + b",", known + b"\r")):
                return
            # Columns that came after the mark stay, and have added a comma to each earlier row.
            later = next(csv.reader([header[len(known) :].decode(errors="replace")]), [])[1:]
            start = len(header) + mark["bytes"] + len(later) * mark["rows"]
            file.seek(start - 1)
            fits = file.read(32).startswith(b"\n%d," % mark["last"]["step"])
            if fits and header == _line(mark["columns"] + later):
                self._columns, self._stale = dict.fromkeys(mark["columns"] + later), False
                self._last, self._count, self._start = mark["last"], mark["rows"], start
                self.extend([])

    def refresh(self) -> None:
        """Make the file agree with the journal, if it may not."""
        if self._stale or not self._path.exists():
            self.rebuild()

    def _write(self, file: BinaryIO, rows: Iterable[Row]) -> None:
        """Write from the start of the last row."""
        line = b""
        for row in rows:
            self._count, self._start = self._count + bool(line), self._start + len(line)
            self._last, line = row, _line(map(row.get, self._columns))
            file.write(line)


class _Echo:
    def write(self, text: str) -> str:
        return text


_format = csv.writer(_Echo()).writerow  # It returns what `write` does.


def _line(values: Iterable[object]) -> bytes:
    return _format(map(cell, values)).encode(errors="backslashreplace")
