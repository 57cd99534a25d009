"""Append-only JSON Lines files that a resume can cut back, and reading them."""

import contextlib
import io
import json
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from deadreckon import files
from deadreckon.errors import InputError, naming_file
from deadreckon.run.config import plain_value
from deadreckon.types import Record

Row = Record

_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_strict_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
# The second is slower, and also takes a bare NaN or a lone surrogate.
_LOADERS: tuple[Callable[[str], object], ...] = msgspec.json.decode, json.loads
_log = logging.getLogger("deadreckon")


class Journal:
    """One JSON object a line. Its length in bytes is all that a checkpoint needs to know."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("a+b", buffering=0)
        self.cut(self.size)

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def append(self, rows: Iterable[Row]) -> None:
        pending = memoryview("".join(map(to_line, rows)).encode())
        before = self.size
        try:
            with naming_file(self.path):
                while pending:
                    pending = pending[self._file.write(pending) :]
        except OSError:
            self._file.truncate(before)  # A full disk must not leave half a line.
            raise

    def cut(self, size: int) -> None:
        """Keep the whole lines within the first `size` bytes."""
        end = min(size, self.size)
        while end:
            start = max(0, end - 65536)
            self._file.seek(start)
            kept = self._file.read(end - start).rfind(b"\n") + 1
            end = start + kept
            if kept:
                break
        if end != self.size:
            self._file.truncate(end)

    def sync(self) -> None:
        with naming_file(self.path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def to_line(row: Row) -> str:
    try:
        return _strict_json(row) + "\n"
    except ValueError:
        return _strict_json(plain_value(row)) + "\n"


def read_rows(
    path: Path, start: int = 0, on_damage: Callable[[int], object] | None = None
) -> Iterator[Row]:
    """A journal's rows from byte `start`. It is safe to read while a run is writing.

    A damaged line is skipped with a warning, or else its number is passed to `on_damage`.
    """
    with path.open("rb") as file, contextlib.ExitStack() as closing:
        encoding = json.detect_encoding(file.peek().lstrip(b"\0"))  # A crash can leave zeros.
        file.seek(start)
        lines = closing.enter_context(io.TextIOWrapper(file, encoding, "replace"))
        for number, line in enumerate(lines, 1):
            if row := _parse(line):
                yield row
            elif not (line.endswith("\n") and line.strip()):
                continue  # A torn last line is no surprise.
            elif on_damage:
                on_damage(number)
            else:
                _log.warning("Skipped line %d of %s, which is damaged.", number, path)


def _parse(line: str) -> Row | None:
    for loads in _LOADERS:
        try:
            row = loads(line)
        except (ValueError, RecursionError, msgspec.DecodeError):
            continue
        if type(row) is not dict or type(row.get("step")) is not int:
            return None
        if 'NaN"' in line or 'Infinity"' in line:
            return {k: _NON_FINITE.get(v, v) if isinstance(v, str) else v for k, v in row.items()}
        return row
    return None


def one_row_per_step(rows: Iterable[Row]) -> Iterator[Row]:
    """Merge neighbouring rows of the same step. A value logged again replaces the earlier one."""
    merged: Row = {}
    for row in rows:
        if merged and merged["step"] != row["step"]:
            yield merged
            merged = {}
        merged |= row
    if merged:
        yield merged


def read_metrics(folder: files.PathLike) -> list[Row]:
    """A run's metrics: one dict for each logged step, in order of "step".

    `pandas.DataFrame(read_metrics(folder))` makes a table of them.
    """
    path = Path(folder, "metrics.jsonl")
    if not path.is_file():
        raise InputError(f"{folder} is not a deadreckon run: it has no metrics.jsonl.")
    return list(one_row_per_step(sorted(read_rows(path), key=lambda row: row["step"])))
