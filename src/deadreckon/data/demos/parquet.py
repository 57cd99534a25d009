"""Columns of Parquet files, read one row group at a time."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from deadreckon.data.demos.episodes import Field
from deadreckon.data.demos.hdf5 import decode_image
from deadreckon.errors import InputError, require


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The file, with damage reported by its name."""
    arrow, parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")
    try:
        with parquet.ParquetFile(path, pre_buffer=False) as file:
            yield file
    except (OSError, arrow.ArrowException) as error:
        raise InputError(f"{path} is damaged, cut short or not Parquet: {error}") from error


class Table:
    """Where a file's row groups begin, and which columns it has."""

    def __init__(self, path: Path, file: Any) -> None:
        self.path, self.names = path, file.schema_arrow.names
        sizes = [file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)]
        self.starts = np.cumsum([0, *sizes])

    def rows(self, column: str, rows: np.ndarray) -> np.ndarray:
        groups = np.searchsorted(self.starts, rows, side="right") - 1
        parts = [
            _values(_row_group(self, group, column), rows[groups == group] - self.starts[group])
            for group in np.unique(groups).tolist()
        ]
        return np.concatenate(parts)


@dataclass(frozen=True, slots=True)
class Rows:
    """One episode's share of a column."""

    table: Table
    column: str
    field: Field
    start: int

    @property
    def file(self) -> Path:
        return self.table.path

    def read(self, steps: np.ndarray) -> np.ndarray:
        values = self.table.rows(self.column, steps + self.start)
        if values.shape[1:] != self.field.shape:
            raise ValueError(f"a step has shape {values.shape[1:]}, not {self.field.shape}")
        return values.astype(self.field.dtype, copy=False)


@functools.lru_cache(maxsize=16)
def _row_group(table: Table, group: int, column: str) -> Any:
    with opened(table.path) as file:
        # Arrow's threads do not survive the fork of a loader worker.
        return file.read_row_group(group, [column], use_threads=False)[0].combine_chunks()


def _values(array: Any, rows: np.ndarray) -> np.ndarray:
    """Rows of numbers, of nested lists of them, or of image files, as one array."""
    array = getattr(array, "storage", array).take(rows)
    if array.null_count:
        raise ValueError("a row is empty")
    if hasattr(array, "field"):
        contents = array.field("bytes").to_pylist()
        if None in contents:
            raise ValueError("its images are not stored in the file")
        return np.stack([decode_image(content) for content in contents])
    shape = [len(array)]
    while hasattr(array, "value_lengths"):
        if len(widths := np.unique(array.value_lengths())) > 1:
            raise ValueError(f"its rows have unequal lengths: {widths.tolist()}")
        shape.append(int(widths[0]))
        array = array.flatten()
    return np.array(array.to_numpy(zero_copy_only=False)).reshape(shape)
