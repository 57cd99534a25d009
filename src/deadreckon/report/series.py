"""A journal as one short series for each metric, so that memory holds one long run at a time.

`run.journal.read_rows` gives a dict for each row, which takes five times as long as these columns.
"""

import codecs
import collections
import contextlib
import io
import itertools
import json
import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import orjson

from deadreckon import files
from deadreckon.run.journal import Row
from deadreckon.types import Json

OUTLINE_POINTS, TREND_POINTS = 600, 200
LARGEST = 1e300
"""Anything larger counts as not finite, because sums and ranges of such values overflow."""

_BLOCK_BYTES = 2**16
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_TEXT = -1.2345678987654321e308  # Stands in a table of numbers for a value that is none.


@dataclass(frozen=True)
class Series:
    outline: np.ndarray  # [2, points]: steps and values. Logged points, with every extreme.
    trend: np.ndarray  # [2, points]: the means of neighbouring points.
    last: float  # Perhaps not finite.
    last_step: float
    first_not_finite: float | None  # A step.


def thin(line: np.ndarray, points: int) -> np.ndarray:
    """At most `points` of a line [2, length]: its ends, and each stretch's highest and lowest."""
    length = line.shape[1]
    if length <= points:
        return line
    width = -(-length // max(1, (points - 2) // 2))
    stretches = np.pad(line[1], (0, -length % width), mode="edge").reshape(-1, width)
    starts = np.arange(0, length, width)
    kept = [0, length - 1], starts + stretches.argmin(1), starts + stretches.argmax(1)
    return line[:, np.unique(np.concatenate(kept))]


def read_series(path: Path) -> tuple[dict[str, Series], int]:
    """Each numeric metric of a journal, and the number of its lines that are damaged."""
    columns, damaged = read_columns(path)
    return {name: _shorten(line) for name, line in columns.items()}, damaged


def read_columns(path: Path) -> tuple[dict[str, np.ndarray], int]:
    """Like `read_series`, with each metric in full as [2, length], in order of step."""
    pieces: dict[str, list[tuple[np.ndarray, ...]]] = collections.defaultdict(list)
    damaged = 0
    for names, table, lines in _tables(path):
        steps = table[:, names.index("step")] if "step" in names else np.full(len(lines), np.nan)
        if not (usable := np.abs(steps) <= LARGEST).all():
            damaged += int((~usable).sum())
            table, steps, lines = table[usable], steps[usable], lines[usable]
        steps = steps.copy()  # Contiguous, since every column reads it.
        for name, values in zip(names, table.T, strict=True):
            pieces[name].append((steps, values, lines))
    columns = {name: _by_step(some) for name, some in pieces.items() if name != "step"}
    return {name: line for name, line in columns.items() if line.size}, damaged


def _tables(path: Path) -> Iterator[tuple[tuple[str, ...], np.ndarray, np.ndarray]]:
    """For the rows that have the same names: those names, values [rows, names], line numbers.

    Taking such rows together spares a Python step for every value.
    """
    values: dict[tuple[str, ...], bytearray] = collections.defaultdict(bytearray)
    lines: dict[tuple[str, ...], list[np.ndarray]] = collections.defaultdict(list)
    first = 0
    for rows in _blocks(path):
        alike = collections.defaultdict(list)
        for index, names in enumerate(map(tuple, rows)):
            alike[names].append(index)
        for names, indices in alike.items():
            values[names] += _packed(map(rows.__getitem__, indices))
            lines[names].append(np.add(indices, first))
        first += len(rows)
    for names, packed in values.items():
        numbers = np.concatenate(lines[names])
        yield names, np.frombuffer(packed).reshape(len(numbers), len(names)), numbers


def _blocks(path: Path) -> Iterator[list[Row]]:
    """The rows, many at a time. A damaged line becomes an empty row."""
    with path.open("rb") as stored:
        head = stored.peek()
        resaved = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"}\r{" in head
        file = io.BytesIO(files.read_text(path).encode()) if resaved else stored
        while block := file.read(_BLOCK_BYTES) + file.readline():
            try:
                rows = orjson.loads(b"[%b]" % block.rstrip().replace(b"\n", b","))
            except orjson.JSONDecodeError:
                rows = [_parse(line) for line in block.split(b"\n") if line.strip()]
                if rows and rows[-1] is None and not block.endswith(b"\n"):
                    rows.pop()  # A run that is writing, or was killed, leaves half a line.
            yield [row if type(row) is dict else {} for row in rows]


def _parse(line: bytes) -> Json:
    """The standard parser also takes what orjson refuses: a byte order mark, a bare NaN."""
    for loads in (orjson.loads, json.loads):
        with contextlib.suppress(ValueError, RecursionError):
            return loads(line)
    return None


def _packed(rows: Iterable[Row]) -> bytes:
    values = tuple(itertools.chain.from_iterable(map(dict.values, rows)))
    pack = struct.Struct(f"{len(values)}d").pack
    try:
        return pack(*values)
    except struct.error:
        return pack(*[value if type(value) is float else _number(value) for value in values])


def _number(value: Json) -> float:
    if isinstance(value, int):
        return float(value) if abs(value) <= LARGEST else math.inf
    return float(value) if isinstance(value, str) and value in _NOT_FINITE else _TEXT


def _by_step(pieces: list[tuple[np.ndarray, ...]]) -> np.ndarray:
    """Pieces of (steps, values, line numbers) -> [2, length], with each step's latest number."""
    steps, values, lines = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)
    line = np.stack([steps, values])
    is_number = line[1] != _TEXT
    if is_number.all() and (steps[1:] > steps[:-1]).all():
        return line
    order = np.lexsort((lines, steps))
    line = line.take(order[is_number[order]], axis=1)
    return line.compress(np.diff(line[0], append=np.inf) > 0, axis=1)


def _shorten(line: np.ndarray) -> Series:
    finite = np.abs(line[1]) <= LARGEST
    good = trend = line if finite.all() else line.compress(finite, axis=1)
    if (length := good.shape[1]) > TREND_POINTS:
        edges = np.linspace(0, length, TREND_POINTS + 1).astype(int)
        trend = np.add.reduceat(good, edges[:-1], axis=1) / np.diff(edges)
    return Series(
        outline=thin(good, OUTLINE_POINTS),
        trend=trend,
        last=float(line[1, -1]) if finite[-1] else math.nan,
        last_step=float(line[0, -1]),
        first_not_finite=None if finite.all() else float(line[0, finite.argmin()]),
    )
