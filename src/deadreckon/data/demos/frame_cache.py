"""Decoded and resized video frames, kept on the disk so that each is decoded only once.

A frame at a random place in a video costs as much as all the frames back to its key frame. Blocks
of frames are made on first use, and shared by loader workers, ranks and later runs.
"""

import contextlib
import pickle
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import xxhash

from deadreckon import files
from deadreckon.data.demos import video
from deadreckon.data.demos.episodes import Column, Field
from deadreckon.version import __version__

_BLOCK_STEPS = 512


def is_video(column: Column) -> bool:
    return column.field.is_image and column.file.suffix.lower() in video.SUFFIXES


class CachedFrames:
    """One camera of an episode of `length` steps, in the form `field`."""

    def __init__(self, column: Column, length: int, field: Field) -> None:
        status, self._length = column.file.stat(), length
        origin = column.file.resolve(), status.st_size, status.st_mtime_ns, __version__
        self.key = xxhash.xxh3_128_hexdigest(pickle.dumps((origin, column, length, field)))
        self._folder, self._shape = files.cache_folder("frames"), field.shape

    def read(self, steps: np.ndarray, decode: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The frames at `steps`. `decode` gives them for rising steps that are not kept yet."""
        frames = np.empty((len(steps), *self._shape), np.uint8)
        blocks, places = np.divmod(steps, _BLOCK_STEPS)
        for block in np.unique(blocks).tolist():
            frames[blocks == block] = self._block(block, decode)[places[blocks == block]]
        return frames

    def _block(self, number: int, decode: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        path, start = self._folder / f"{self.key}-{number}.frames", number * _BLOCK_STEPS
        steps = np.arange(start, min(start + _BLOCK_STEPS, self._length))
        with contextlib.suppress(OSError, ValueError):  # It is absent or cut short.
            return np.memmap(path, np.uint8, "r", shape=(len(steps), *self._shape))
        frames = decode(steps)
        try:
            with files.replacing(path) as scratch:
                scratch.write_bytes(frames.tobytes())
        except OSError as error:
            raise CacheError(f"{self._folder}: {error.strerror}") from error
        return frames


class CacheError(Exception):
    """Frames cannot be written, as on a full disk."""


def make_room(kept: Iterable[CachedFrames], spare: int) -> None:
    """Delete other data's frames, oldest first, until they take no more than `spare` bytes."""
    keys = {each.key for each in kept}
    others: list[tuple[float, int, Path]] = []
    for path in files.cache_folder("frames").glob("*.frames*"):  # Half-written ones too.
        with contextlib.suppress(OSError):  # Another run may be making room too.
            if path.name.lstrip(".").partition("-")[0] not in keys:
                others.append((path.stat().st_mtime, path.stat().st_size, path))
    for _, size, path in sorted(others, reverse=True):
        if (spare := spare - size) < 0:
            with contextlib.suppress(OSError):
                path.unlink()
