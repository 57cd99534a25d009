"""Arrays in HDF5 files, as columns that loader workers can read."""

import collections
import contextlib
import functools
import io
import math
import os
import re
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import PIL.Image

from deadreckon.data.demos import cameras, limits
from deadreckon.data.demos.episodes import Column, Episode, Field, fault, reported_as
from deadreckon.data.demos.views import Concatenated
from deadreckon.errors import InputError, require

if TYPE_CHECKING:
    import h5py

_MOST_OPEN = 64
_CACHE_BYTES = 2**18  # As stored. In memory it is many times that.
_MOST_MEMBERS = 1_000  # Of an observation's groups, which links can make endless.
_PICTURES = ("PNG", "JPEG", "TIFF", "WEBP", "BMP")  # For some others, Pillow starts a program.
# What h5py raises for damage, and what follows from a group where an array belongs.
_DAMAGE = (OSError, RuntimeError, LookupError, TypeError, ValueError, AttributeError, OverflowError)
_opened: collections.deque[weakref.ref["File"]] = collections.deque()


class File:
    """An HDF5 file, which each process opens for itself, and only to read."""

    def __init__(self, path: Path) -> None:
        self.path, self._absolute = path, path.absolute()
        self._handle: h5py.File | None = None
        self._process = 0

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_handle": None}

    @property
    def root(self) -> "h5py.File":
        if self._handle is None or self._process != os.getpid():
            self._handle = self._open()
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

    def _open(self) -> "h5py.File":
        """Within a process, HDF5 opens a file twice only with the same locking.

        The default matches the user's own handle. No locking is for a handle that has none, a file
        that another process writes, and a file system without locks.
        """
        h5py = require("h5py", "data")
        try:
            return h5py.File(self._absolute, "r")
        except OSError:
            return h5py.File(self._absolute, "r", locking=False)

    @contextlib.contextmanager
    def indexing(self) -> Iterator["h5py.File"]:
        """The root group, with damage reported by the file's name, and closed afterwards."""
        problem = f"{self.path} is damaged, cut short, still being written or not HDF5"
        try:
            with reported_as(problem, *_DAMAGE):
                self._check_links()
                yield self.root
        finally:
            self._handle = None

    def array(self, node: "h5py.HLObject") -> "h5py.Dataset":
        """`node`, once it is known to be a dataset that lies in this file and fits there."""
        if not hasattr(node, "dtype"):
            raise InputError(f"{self.path}: {node.name!r} is a group, and must be one array.")
        if node.is_virtual or node.external:
            raise self._elsewhere(node.name)
        for shape in node.shape or (), node.chunks or ():
            if math.prod(shape) * node.dtype.itemsize > self._room:
                raise InputError(
                    f"{self.path} is too small to hold {node.name!r}, of shape {shape}."
                )
        return node

    def arrays(self, node: "h5py.HLObject") -> dict[str, "h5py.Dataset"]:
        """Every dataset at or below `node`, under its keys joined by dots."""
        found, waiting = {}, [("", node)]
        for _ in range(_MOST_MEMBERS):
            name, member = waiting.pop()
            if hasattr(member, "keys"):
                for key in reversed(list(member)[:_MOST_MEMBERS]):
                    part = key.removeprefix("_index_")  # Minari's name for an item of a tuple.
                    waiting.append((f"{name}.{part}" if name else part, member[key]))
            else:
                found[name or "state"] = self.array(member)
            if not waiting:
                return found
            if len(waiting) > _MOST_MEMBERS:
                break
        raise InputError(f"{self.path}: {node.name!r} contains itself, or too many members.")

    @functools.cached_property
    def _room(self) -> int:
        return limits.room(self._absolute)

    def _check_links(self) -> None:
        """All of them, because a soft link can lead through any other."""
        kinds = require("h5py", "data").h5l

        def foreign(name: bytes, link: "h5py.h5l.LinkInfo") -> bytes | None:
            return None if link.type in (kinds.TYPE_HARD, kinds.TYPE_SOFT) else name

        if name := self.root.id.links.visit(foreign, info=True):
            raise self._elsewhere(text(name))

    def _elsewhere(self, name: str) -> InputError:
        return InputError(
            f"{self.path} keeps {name!r} in another file, and such links are not followed. "
            "Give the files that hold the data, or copy the data into this one."
        )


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
        rows = steps + self.skip
        try:
            dataset = self.source.root[self.key]
            if rows[-1] - rows[0] + 1 == len(rows):
                values = dataset[rows[0] : rows[-1] + 1]
            else:  # HDF5's own scattered selection is far slower.
                values = [dataset[row] for row in rows.tolist()]
        except _DAMAGE as error:
            raise ValueError(error) from error
        if self.encoded:
            values = [decode_image(row.tobytes(), self.field.shape) for row in values]
        values = np.asarray(values, self.field.dtype)
        if self.upside_down:
            values = np.flip(values, 1 + cameras.height_axis(self.field.shape))
        return np.ascontiguousarray(values)


def decode_image(content: bytes, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """An image file as [height, width, channels], which must be `shape` if that is given."""
    try:
        image: PIL.Image.Image = PIL.Image.open(io.BytesIO(content), formats=_PICTURES)
        size = image.height, image.width
        if 4 * math.prod(size) > limits.MOST_STEP_BYTES or (shape and size != shape[:2]):
            raise ValueError(f"an image has the unexpected size {size}")
        values = np.atleast_3d(np.asarray(image.convert("RGB") if image.mode == "P" else image))
    except PIL.UnidentifiedImageError as error:
        raise ValueError(f"an image is none of {', '.join(_PICTURES)}") from error
    except (OSError, SyntaxError, TypeError, PIL.Image.DecompressionBombError) as error:
        raise ValueError(error) from error
    if shape and values.shape != shape:
        raise ValueError(f"a step has shape {values.shape}, not {shape}")
    return values


def numbered(group: "h5py.Group", stem: str) -> list[str]:
    """The members named STEM_N, in numeric order."""
    names = [name for name in group if re.fullmatch(rf"{stem}_\d+", name)]
    return sorted(names, key=lambda name: int(name.rpartition("_")[2]))


def results(file: File, episode: str, group: "h5py.Group") -> dict[str, "h5py.Dataset"]:
    """An episode's "action", or the parts of it as "action.NAME", and its "reward"."""
    found = {key: group[f"{key}s"] for key in ("action", "reward") if f"{key}s" in group}
    if hasattr(found.get("action"), "keys") and (parts := file.arrays(found["action"])):
        del found["action"]
        # Minari numbers the items of a tuple, and HDF5 would list 10 before 2.
        names = sorted(parts, key=lambda name: int(name) if name.isdecimal() else 0)
        found = {f"action.{name}": parts[name] for name in names} | found
    for key, data in found.items():
        if hasattr(data, "keys") or not file.array(data).shape or data.dtype.kind not in "biuf":
            raise fault(file.path, episode, key, "is not one array of numbers")
    return found


def with_action(columns: Mapping[str, Column], results: Iterable[str]) -> dict[str, Column]:
    """`columns`, with any parts of the action among `results` joined."""
    parts = {key: columns[key] for key in results if key.startswith("action.")}
    others = {key: column for key, column in columns.items() if key not in parts}
    return others | {"action": Concatenated([*parts.values()])} if parts else others


def field_of(dataset: "h5py.Dataset") -> Field:
    return Field(dataset.shape[1:], dataset.dtype.name)


def text(value: object) -> str:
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
