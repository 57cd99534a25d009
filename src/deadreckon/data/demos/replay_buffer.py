"""Diffusion Policy's zarr layout: arrays under data/ with all episodes end to end.

meta/episode_ends has the row after each episode's last.
"""

import contextlib
import functools
import itertools
import math
import os
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from deadreckon.data.demos import limits
from deadreckon.data.demos.episodes import Demonstrations, Episode, Field, listing
from deadreckon.errors import InputError, require

if TYPE_CHECKING:
    import zarr

_ENDS = "meta/episode_ends"
_MOST_CHUNK_BYTES = 2**31
_DAMAGE = (OSError, RuntimeError, LookupError, TypeError, ValueError, zipfile.BadZipFile)


def recognises(path: Path) -> bool:
    return path.name.lower().endswith((".zarr", ".zarr.zip")) or (path / _ENDS).is_dir()


def read_replay_buffer(path: Path) -> Demonstrations:
    with _reporting(path):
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
        bounds = _bounds(path, _checked(path, ends))
        # Zarr gives its fill value for a chunk that is absent, and need not store one of only that.
        holed = [name for name, each in arrays.items() if each.nchunks_initialized < each.nchunks]
    if not arrays.keys() - {"action", "reward"}:
        raise InputError(f"{path} has no observations under data/.")
    for name, array in arrays.items():
        if (rows := array.shape[0]) != bounds[-1]:
            raise InputError(f"{path}: {name!r} has {rows} rows, and {_ENDS} has {bounds[-1]}.")
    fields = {name: Field(array.shape[1:], array.dtype.name) for name, array in arrays.items()}
    episodes = []
    for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
        columns = {name: _Rows(path, arrays[name].path, fields[name], start) for name in arrays}
        episodes.append(Episode(path, str(number), stop - start, columns))
    advice = "They read as zeros, which is wrong if the copy is incomplete."
    notes = [f"{path} lacks some chunks of {listing(holed)}. {advice}"] if holed else []
    return Demonstrations("zarr", [episode for episode in episodes if episode.length], notes)


@dataclass(frozen=True, slots=True)
class _Rows:
    """One episode's share of an array."""

    file: Path
    key: str
    field: Field
    start: int

    def read(self, steps: np.ndarray) -> np.ndarray:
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


def _store(path: Path) -> "zarr.storage.StoreLike":
    return require("zarr", "data").storage.ZipStore(path, mode="r") if path.is_file() else path


def _checked(path: Path, array: "zarr.Array") -> "zarr.Array":
    if math.prod(array.chunks) * array.dtype.itemsize > _MOST_CHUNK_BYTES:
        raise InputError(f"{path}: {array.path!r} claims chunks of {array.chunks}: too large.")
    return array


def _bounds(path: Path, ends: "zarr.Array") -> list[int]:
    if ends.ndim == 1 and ends.dtype.kind in "iu" and ends.shape[0] <= limits.MOST_STEPS:
        bounds = [0, *np.asarray(ends[:]).tolist()]
        if bounds == sorted(bounds):
            return bounds
    raise InputError(f"{path}: {_ENDS} must be a list of whole numbers that rise.")


@contextlib.contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged, or not zarr that can be read: {error}.") from error
