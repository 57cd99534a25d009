"""Arrays in HDF5 files, as columns that loader workers can read."""

import collections
import contextlib
import io
import os
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from deadreckon.data.demos.episodes import Episode, Field, fault
from deadreckon.errors import InputError, require

_MOST_OPEN = 64
_CACHE_BYTES = 2**18  # As stored. In memory it is many times that.
_opened: collections.deque[weakref.ref["File"]] = collections.deque()


class File:
    """An HDF5 file, which each process opens for itself, and only to read."""

    def __init__(self, path: Path) -> None:
        self.path, self._absolute = path, path.absolute()
        self._handle: Any = None
        self._process = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_handle": None}

    @property
    def root(self) -> Any:
        if self._handle is None or self._process != os.getpid():
            self._handle = require("h5py", "data").File(self._absolute, "r", locking=False)
            self._process = os.getpid()
            # HDF5's cache of the file's structure would otherwise grow with the data set.
            cache = self._handle.id.get_mdc_config()
            cache.min_size = cache.initial_size = cache.max_size = _CACHE_BYTES
            self._handle.id.set_mdc_config(cache)
            _opened.append(weakref.ref(self))
            oldest = _opened.popleft()() if len(_opened) > _MOST_OPEN else None
            if oldest is not None and oldest is not self:
                oldest._handle = None
        return self._handle

    @contextlib.contextmanager
    def indexing(self) -> Iterator[Any]:
        """The root group, with damage reported by the file's name, and closed afterwards."""
        try:
            yield self.root
        except (OSError, RuntimeError, KeyError) as error:
            raise InputError(f"{self.path} is damaged, cut short or not HDF5: {error}.") from error
        finally:
            self._handle = None


@dataclass(frozen=True, slots=True)
class Array:
    """A dataset with a row for each step."""

    source: File
    key: str
    field: Field
    skip: int = 0  # Rows before the first step's.
    upside_down: bool = False
    encoded: bool = False  # Whether a row is the bytes of an image file.

    @property
    def file(self) -> Path:
        return self.source.path

    def read(self, steps: np.ndarray) -> np.ndarray:
        rows, dataset = steps + self.skip, self.source.root[self.key]
        if rows[-1] - rows[0] + 1 == len(rows):
            values = dataset[rows[0] : rows[-1] + 1]
        else:  # HDF5's own scattered selection is far slower.
            values = [dataset[row] for row in rows.tolist()]
        if self.encoded:
            values = [decode_image(row.tobytes()).reshape(self.field.shape) for row in values]
        values = np.asarray(values, self.field.dtype)
        return np.ascontiguousarray(values[:, ::-1]) if self.upside_down else values


def decode_image(content: bytes) -> np.ndarray:
    return np.atleast_3d(np.asarray(PIL.Image.open(io.BytesIO(content))))


def numbered(group: Any, stem: str) -> list[str]:
    """The members named STEM_N, in numeric order."""
    names = [name for name in group if re.fullmatch(rf"{stem}_\d+", name)]
    return sorted(names, key=lambda name: int(name.rpartition("_")[2]))


def datasets(node: Any, name: str = "") -> dict[str, Any]:
    """Every dataset at or below `node`, under its keys joined by dots."""
    if not hasattr(node, "keys"):
        return {name or "state": node}
    found: dict[str, Any] = {}
    for key in node:
        part = key.removeprefix("_index_")  # Minari's name for an item of a tuple.
        found |= datasets(node[key], f"{name}.{part}" if name else part)
    return found


def field_of(dataset: Any) -> Field:
    return Field(dataset.shape[1:], dataset.dtype.name)


def text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def check_rows(file: Path, episode: str, rows: Mapping[str, int], expected: int, by: str) -> None:
    for name, count in rows.items():
        if count != expected:
            raise fault(file, episode, name, f"has {count} rows, and {by!r} calls for {expected}")


def check_alike(episodes: Sequence[Episode]) -> None:
    """Within one file, a field that some episodes lack is damage."""
    names = {name: episode.name for episode in episodes for name in episode.columns}
    for episode in episodes:
        for name in sorted(names.keys() - episode.columns.keys() - {"reward"}):
            raise fault(episode.source, episode.name, name, f"is missing, and {names[name]} has it")
