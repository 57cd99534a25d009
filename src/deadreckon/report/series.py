"""A journal as one short series for each metric, so that memory holds one long run at a time."""

import collections
import math
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeGuard

import numpy as np

from deadreckon.run.journal import Row, read_rows
from deadreckon.types import Json

OUTLINE_POINTS, TREND_POINTS = 600, 200
LARGEST = 1e300
"""Anything larger counts as not finite, because sums and ranges of such values overflow."""

_TEXT = -1.2345678987654321e308  # Stands in a table of numbers for a value that is none.


@dataclass(frozen=True)
class Series:
    outline: np.ndarray  # [2, points]: steps and values. Logged points, with every extreme.
    trend: np.ndarray  # [2, points]: the means of neighbouring points.
    last: float  # Perhaps not finite.
    last_step: float
    first_not_finite: float | None  # A step.


def is_finite(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and abs(value) <= LARGEST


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
    damaged: list[int] = []
    for names, table, places in _tables(read_rows(path, on_damage=damaged.append)):
        steps = table[:, names.index("step")].copy()  # Contiguous, since every column reads it.
        for name, values in zip(names, table.T, strict=True):
            pieces[name].append((steps, values, places))
    columns = {name: _by_step(some) for name, some in pieces.items() if name != "step"}
    return {name: line for name, line in columns.items() if line.size}, len(damaged)


def _tables(rows: Iterable[Row]) -> Iterator[tuple[tuple[str, ...], np.ndarray, np.ndarray]]:
    """For the rows that have the same names: those names, values [rows, names], row numbers.

    Taking such rows together spares a Python step for every value.
    """
    tables: dict[tuple[str, ...], array[float]] = collections.defaultdict(lambda: array("d"))
    for number, row in enumerate(rows):
        values = tables[tuple(row)]
        try:
            values.fromlist([*row.values(), number])
        except (TypeError, OverflowError):
            values.fromlist([*map(_number, row.values()), number])
    for names, values in tables.items():
        table = np.frombuffer(values).reshape(-1, len(names) + 1)
        table = table[np.abs(table[:, names.index("step")]) <= LARGEST]
        yield names, table[:, :-1], table[:, -1]


def _number(value: Json) -> float:
    if isinstance(value, int):
        return float(value) if abs(value) <= LARGEST else math.inf
    return value if isinstance(value, float) else _TEXT


def _by_step(pieces: list[tuple[np.ndarray, ...]]) -> np.ndarray:
    """Pieces of (steps, values, row numbers) -> [2, length], with each step's latest number."""
    steps, values, places = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)
    line = np.stack([steps, values])
    is_number = line[1] != _TEXT
    if is_number.all() and (steps[1:] > steps[:-1]).all():
        return line
    order = np.lexsort((places, steps))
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
