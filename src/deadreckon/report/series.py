"""A journal as one short series for each metric, so that memory holds one long run at a time."""

import array
import codecs
import collections
import contextlib
import io
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from deadreckon import files

OUTLINE_POINTS, TREND_POINTS = 600, 200
LARGEST = 1e300
"""Anything larger counts as not finite, because sums and ranges of such values overflow."""

_BLOCK_BYTES = 2**19
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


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
    pieces: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    damaged = 0
    for first, rows in _blocks(path):
        # Rows with the same names become one array, which spares a Python step for every value.
        alike: dict[tuple[str, ...], list[int]] = collections.defaultdict(list)
        for index, row in enumerate(rows):
            if type(row) is dict and type(row.get("step")) is int:
                alike[tuple(row)].append(index)
            else:
                damaged += 1
        for names, indices in alike.items():
            table, is_number = _table([rows[index] for index in indices])
            steps, order = table[:, names.index("step")], np.add(indices, first)
            for column, name in enumerate(names):
                if name != "step":
                    piece = np.stack([steps, table[:, column], order])
                    pieces[name].append(piece if is_number is None else piece[:, is_number[column]])
    columns = {name: _by_step(np.concatenate(pieces.pop(name), axis=1)) for name in list(pieces)}
    return {name: line for name, line in columns.items() if line.size}, damaged


def _blocks(path: Path) -> Iterator[tuple[int, list[Any]]]:
    """The parsed lines, None for one that is damaged, and the number of each block's first."""
    first = 0
    with path.open("rb") as stored:
        head = stored.peek()
        resaved = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"}\r{" in head
        file = io.BytesIO(files.read_text(path).encode()) if resaved else stored
        while lines := file.readlines(_BLOCK_BYTES):
            try:
                rows = list(map(orjson.loads, lines))
            except orjson.JSONDecodeError:
                rows = [_parse(line) for line in lines if line.strip()]
                if rows and rows[-1] is None and not lines[-1].endswith(b"\n"):
                    rows.pop()  # A run that is writing, or was killed, leaves half a line.
            yield first, rows
            first += len(rows)


def _parse(line: bytes) -> Any:
    """The standard parser also takes what orjson refuses: a byte order mark, a bare NaN."""
    for loads in (orjson.loads, json.loads):
        with contextlib.suppress(ValueError, RecursionError):
            return loads(line)
    return None


def _table(rows: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray | None]:
    """Values [rows, names], and which are numbers [names, rows] unless all of them are."""
    values = list(itertools.chain.from_iterable(map(dict.values, rows)))
    with contextlib.suppress(TypeError, OverflowError):
        return np.frombuffer(array.array("d", values)).reshape(len(rows), -1), None
    numbers = [value if type(value) is float else _number(value) for value in values]
    is_number = np.array([number is not None for number in numbers]).reshape(len(rows), -1)
    return np.array(numbers, dtype=np.float64).reshape(len(rows), -1), is_number.T


def _number(value: Any) -> float | None:
    if isinstance(value, int):
        return float(value) if abs(value) <= LARGEST else math.inf
    return float(value) if value in _NOT_FINITE else None


def _by_step(line: np.ndarray) -> np.ndarray:
    """[steps, values, line numbers] -> [steps, values], with the latest value of each step."""
    if not (line[0, 1:] > line[0, :-1]).all():
        line = line[:, np.lexsort((line[2], line[0]))]
        line = line[:, np.append(line[0, 1:] != line[0, :-1], True)]
    return line[:2, np.isfinite(line[0])]


def _shorten(line: np.ndarray) -> Series:
    finite = np.abs(line[1]) <= LARGEST
    good = trend = line[:, finite]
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
