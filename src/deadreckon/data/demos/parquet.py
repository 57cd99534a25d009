"""Columns of Parquet files, read one row group at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from deadreckon.data.demos import limits
from deadreckon.data.demos.episodes import Field, reported_as
from deadreckon.data.demos.hdf5 import decode_image
from deadreckon.errors import InputError, require
from deadreckon.types import Record

if TYPE_CHECKING:
    import pyarrow
    from pyarrow.parquet import ParquetFile


@contextlib.contextmanager
def opened(path: Path) -> Iterator["ParquetFile"]:
    """The file, with damage reported by its name."""
    arrow, parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")
    damage = OSError, ValueError, LookupError, OverflowError, arrow.ArrowException
    reporting = reported_as(f"{path} is damaged, cut short or not Parquet", *damage)
    with reporting, parquet.ParquetFile(path, pre_buffer=False) as file:
        yield file


def records(path: Path, wanted: Callable[[str], bool]) -> list[Record]:
    """The rows of a small table, with the columns whose names are `wanted`."""
    with opened(path) as file:
        keys = list(filter(wanted, ParquetTable(path, file).names))
        return list(file.read(keys, use_threads=False).to_pylist())


def per_row(path: Path, file: "ParquetFile", column: str) -> np.ndarray:
    """A whole column that has one number in each row."""
    array = file.read([column], use_threads=False)[0].combine_chunks()
    with reported_as(f"{path}: the field {column!r} cannot be read", ValueError):
        values = _values(array, np.arange(len(array)))
        if values.size != file.metadata.num_rows or not np.isfinite(values).all():
            raise ValueError("it needs one finite number in each row")
    return values.ravel()


class ParquetTable:
    """Where a file's row groups begin, and which columns it has."""

    def __init__(self, path: Path, file: "ParquetFile") -> None:
        self.path, self.names = path, file.schema_arrow.names
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        sizes = [group.num_rows for group in groups]
        if min(sizes, default=0) < 0 or sum(sizes) != file.metadata.num_rows:
            raise ValueError("its counts of rows disagree")
        # Not by each column's own counts: where those are damaged, asking Arrow aborts the process.
        if max([8 * sum(sizes), *(group.total_byte_size for group in groups)]) > limits.room(path):
            raise InputError(f"{path} claims far more values than a file of its size holds.")
        self.starts = np.cumsum([0, *sizes])

    def rows(self, column: str, rows: np.ndarray) -> np.ndarray:
        groups = np.searchsorted(self.starts, rows, side="right") - 1
        parts = [
            _values(_row_group(self, group, column), rows[groups == group] - self.starts[group])
            for group in np.unique(groups).tolist()
        ]
        return np.concatenate(parts)


@dataclass(frozen=True, slots=True)
class ParquetColumn:
    """One episode's share of a column."""

    table: ParquetTable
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
        if values.dtype.kind == "f" and not self.field.dtype.startswith("float"):
            raise ValueError(f"it is {values.dtype}, and {self.field.dtype} in earlier episodes")
        return values.astype(self.field.dtype, copy=False)


@functools.lru_cache(maxsize=16)
def _row_group(table: ParquetTable, group: int, column: str) -> "pyarrow.Array":
    with opened(table.path) as file:
        # Arrow's threads do not survive the fork of a loader worker.
        return file.read_row_group(group, [column], use_threads=False)[0].combine_chunks()


def _values(array: "pyarrow.Array", rows: np.ndarray) -> np.ndarray:
    """Rows of numbers, of nested lists of them, or of image files, as one array."""
    if len(rows) and rows.max() >= len(array):
        raise ValueError("it has too few rows")
    array = getattr(array, "storage", array).take(rows)
    if array.null_count:
        raise ValueError("a row is empty")
    if hasattr(array, "field"):
        contents = [row.get("bytes") for row in array.to_pylist()]
        if not all(isinstance(content, bytes) for content in contents):
            raise ValueError("its images are not stored in the file")
        first = decode_image(contents[0])
        return np.stack([first, *(decode_image(each, first.shape) for each in contents[1:])])
    shape = [len(array)]
    while hasattr(array, "value_lengths"):
        if len(widths := np.unique(array.value_lengths())) > 1:
            raise ValueError(f"its rows have unequal lengths: {widths.tolist()}")
        shape.append(int(widths.max(initial=0)))
        if (array := array.flatten()).null_count:
            raise ValueError("a row has an empty place")
    values = np.array(array.to_numpy(zero_copy_only=False))
    if values.dtype.kind not in "biuf":
        raise ValueError(f"it holds {array.type}, and not numbers")
    return values.reshape(shape)
