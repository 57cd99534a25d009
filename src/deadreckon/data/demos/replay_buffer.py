"""Diffusion Policy's zarr layout: arrays under data/ with all episodes end to end.

meta/episode_ends has the row after each episode's last.
"""

import functools
import itertools
import math
import os
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from deadreckon.data.demos import limits
from deadreckon.data.demos.episodes import Demonstrations, Episode, Field, reported_as
from deadreckon.data.demos.labels import is_label
from deadreckon.errors import InputError, require
from deadreckon.wording import some

if TYPE_CHECKING:
    import zarr

_ENDS = "meta/episode_ends"
_MOST_CHUNK_BYTES = 2**31
_MARGIN = 4  # Rows of the fill value beside absent chunks that show those to be no damage.
_DAMAGE = (OSError, RuntimeError, LookupError, TypeError, ValueError, zipfile.BadZipFile)


def recognises(path: Path) -> bool:
    return path.name.lower().endswith((".zarr", ".zarr.zip")) or (path / _ENDS).is_dir()


def read_replay_buffer(path: Path) -> Demonstrations:
    with reported_as(f"{path} is damaged, or not zarr that can be read", *_DAMAGE):
        library = require("zarr", "data")
        root = library.open_group(_store(path), mode="r", use_consolidated=False)
        data, ends = root.get("data"), root.get(_ENDS)
        if not (isinstance(data, library.Group) and isinstance(ends, library.Array)):
            raise InputError(f"{path} needs data/ and {_ENDS}, as Diffusion Policy stores them.")
        members = sorted(data.members(max_depth=None))
        arrays = {
            name.replace("/", "."): _checked(path, array)
            for name, array in members
            if isinstance(array, library.Array) and array.shape and array.dtype.kind in "biuf"
        }
        if _lost(path, _checked(path, ends)):
            raise InputError(f"{path}: {_ENDS} has lost a chunk. Copy the data set again.")
        bounds = _bounds(path, ends)
        holed = [name for name, each in arrays.items() if each.nchunks_initialized < each.nchunks]
        # Rewards and flags are often zero throughout.
        dense = [name for name in holed if name.startswith("action") or not is_label(name)]
        lost = {name: _lost(path, arrays[name]) for name in dense}
    if not arrays.keys() - {"action", "reward"}:
        raise InputError(f"{path} has no observations under data/.")
    for name, array in arrays.items():
        if (rows := array.shape[0]) != bounds[-1]:
            raise InputError(f"{path}: {name!r} has {rows} rows, and {_ENDS} has {bounds[-1]}.")
    fields = {name: Field(array.shape[1:], array.dtype.name) for name, array in arrays.items()}
    episodes = []
    for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
        columns = {}
        for name, array in arrays.items():
            chunks = (key for a, b, key in lost.get(name, ()) if a < stop and start < b)
            columns[name] = _Rows(path, array.path, fields[name], start, next(chunks, None))
        episodes.append(Episode(path, str(number), stop - start, columns))
    notes = []
    if damaged := [name for name in holed if lost.get(name)]:
        notes.append(f"{path} has lost chunks of {some(damaged)}, which cannot be read there.")
    if blank := [name for name in holed if name not in damaged]:
        advice = "They read as zeros, which is wrong if the copy is incomplete."
        notes.append(f"{path} lacks some chunks of {some(blank)}. {advice}")
    return Demonstrations("zarr", [episode for episode in episodes if episode.length], notes)


@dataclass(frozen=True, slots=True)
class _Rows:
    """One episode's share of an array."""

    file: Path
    key: str
    field: Field
    start: int
    lost: str | None  # A chunk that it needs.

    def read(self, steps: np.ndarray) -> np.ndarray:
        if self.lost:
            raise ValueError(
                f"the chunk {self.key}/{self.lost} is missing. Copy the data set again. If that "
                "chunk really is all zeros, save the array with zarr's write_empty_chunks=True"
            )
        try:
            stamp = os.getpid(), self.file.stat().st_mtime_ns
            array = _array(self.file.absolute(), self.key, stamp)
            return np.asarray(array.oindex[steps + self.start])
        except _DAMAGE as error:
            raise ValueError(error) from error


@functools.lru_cache(maxsize=64)
def _array(path: Path, key: str, stamp: tuple[int, int]) -> "zarr.Array":
    """The `stamp` has each process open a store for itself, and again once it is rewritten."""
    return require("zarr", "data").open_array(_store(path), path=key, mode="r")


def _lost(path: Path, array: "zarr.Array") -> list[tuple[int, int, str]]:
    """The first row, the end and the first chunk of each gap that looks like damage.

    Zarr need not store a chunk that holds only the fill value. A true run of that value seldom
    keeps to a chunk's bounds, so it shows in the stored rows next to the gap.
    """
    if not array.shape or array.nchunks_initialized == array.nchunks:
        return []
    folder = (zipfile.Path(path) if path.is_file() else path) / array.path
    size, *widths = array.shards or array.chunks
    count, *others = (-(-n // each) for n, each in zip(array.shape, (size, *widths), strict=True))
    margin, gaps = max(1, min(_MARGIN, size - 1)), []
    for lane in np.ndindex(*others):
        keys = [array.metadata.encode_chunk_key((number, *lane)) for number in range(count)]
        is_absent = [not (folder / key).exists() for key in keys]
        across = [slice(n * width, (n + 1) * width) for n, width in zip(lane, widths, strict=True)]
        if count > 1 and all(is_absent) and array.nchunks_initialized:
            continue  # Some of its columns are zero from the first row to the last.
        edges = np.flatnonzero(np.diff([0, *is_absent, 0])).reshape(-1, 2) * size
        for start, stop in edges.tolist():
            sides = slice(max(0, start - margin), start), slice(stop, stop + margin)
            beside = (np.asarray(array[side, *across]) for side in sides)
            if not any(rows.size and (rows == (array.fill_value or 0)).all() for rows in beside):
                gaps.append((start, stop, keys[start // size]))
    return gaps


def _store(path: Path) -> "zarr.storage.StoreLike":
    return require("zarr", "data").storage.ZipStore(path, mode="r") if path.is_file() else path


def _checked(path: Path, array: "zarr.Array") -> "zarr.Array":
    if array.nchunks > limits.MOST_STEPS:
        raise InputError(f"{path}: {array.path!r} claims the shape {array.shape}: too large.")
    if math.prod(array.chunks) * array.dtype.itemsize > _MOST_CHUNK_BYTES:
        raise InputError(f"{path}: {array.path!r} claims chunks of {array.chunks}: too large.")
    return array


def _bounds(path: Path, ends: "zarr.Array") -> list[int]:
    if ends.ndim == 1 and ends.dtype.kind in "iu" and ends.shape[0] <= limits.MOST_STEPS:
        bounds = [0, *np.asarray(ends[:]).tolist()]
        if bounds == sorted(bounds):
            return bounds
    raise InputError(f"{path}: {_ENDS} must be a list of whole numbers that rise.")
