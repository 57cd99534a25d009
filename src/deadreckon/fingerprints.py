"""Short records of content, by which a later launch can tell whether that has changed.

A fingerprint is a dict. Its values are hashes of what must be the same to the bit, and
sketches of what another processor or renderer would compute a little differently.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from deadreckon.types import Record

FORMER = "digest"
"""The entry for what releases up to 0.2 kept instead. It is compared, and never stored."""

_PROJECTIONS, _BLOCKS, _BLOCK_BYTES = 4, 16, 4096


def hashed(items: Iterable[object]) -> str:
    """Of arrays, and of plain values by their `repr`."""
    state = xxhash.xxh3_64()
    for item in items:
        if isinstance(item, np.ndarray):
            state.update(f"{item.dtype.str}{item.shape}".encode())
            state.update(np.ascontiguousarray(item).data)
        else:
            state.update(repr(item).encode())
    return state.hexdigest()


def sketch(arrays: Iterable[np.ndarray], tolerance: float = 1e-4) -> list[float]:
    """How far a projection may move, and then the values' projections on random signs.

    A change moves each projection by about its own norm, so one above `tolerance` times the norm
    of the values shows, and rounding does not.
    """
    signs = np.random.RandomState(0)  # Unlike a Generator's, its stream is fixed for ever.
    squares, projections = 0.0, np.zeros(_PROJECTIONS)
    for array in arrays:
        values = np.nan_to_num(np.asarray(array, float).ravel(), posinf=0, neginf=0)
        squares += np.square(values).sum()
        for number in range(_PROJECTIONS):
            projections[number] += np.where(signs.rand(len(values)) < 0.5, values, -values).sum()
    return np.nan_to_num([tolerance * squares**0.5, *projections]).tolist()


def sampled(file: Path) -> str:
    """The hash of a file's size and of 64 kB from all over it. Any new encoding changes those."""
    size = file.stat().st_size
    starts = np.linspace(0, max(0, size - _BLOCK_BYTES), _BLOCKS).astype(np.int64).tolist()
    with file.open("rb", buffering=0) as stream:
        blocks = [(stream.seek(start), stream.read(_BLOCK_BYTES)) for start in starts]
    return hashed([size, *blocks])


def stamp(paths: Iterable[Path]) -> str:
    """The hash of the names, sizes and times of all files at `paths`, which reads none of them."""
    seen: set[tuple[int, int]] = set()

    def entries(path: Path) -> Iterator[object]:
        try:
            status = path.stat()
            if not path.is_dir():
                yield os.fspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
            elif (folder := (status.st_dev, status.st_ino)) not in seen:  # Links may make a loop.
                seen.add(folder)
                for child in sorted(path.iterdir()):
                    yield from entries(child)
        except OSError:
            yield os.fspath(path)

    return hashed(entry for path in paths for entry in entries(path))


def changes(before: Record, now: Record) -> list[str]:
    """The names of the entries that both have, and that differ."""
    return [name for name in before if name in now and not _alike(before[name], now[name])]


def _alike(before: Any, now: Any) -> bool:
    match before, now:
        case [float(slack), *old], [float(), *new] if len(old) == len(new):
            return bool(np.allclose(old, new, rtol=0, atol=slack))
    return before == now
