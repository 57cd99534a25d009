"""The newest rows of an append-only table, stored so that a checkpoint costs only what is new."""

import os
from typing import Any

import numpy as np

from deadreckon.errors import InputError
from deadreckon.run.codec import Sealed

_CHUNK_BYTES = 2**21


class Ring:
    """Columns of equal length. Row number n lives in slot n % capacity until it is overwritten.

    The rows fall into chunks of fixed length. A full chunk never changes, so it goes into a
    checkpoint as `Sealed`. The capacity is a whole number of chunks, and the oldest chunk goes
    all at once, when the first row of a new one needs its place.
    """

    def __init__(self, at_least: int, example: dict[str, np.ndarray]) -> None:
        """`example` has one row, or several, of each column."""
        row_bytes = sum(column[0].nbytes for column in example.values())
        self.chunk = max(1, min(_CHUNK_BYTES // row_bytes, at_least // 16))
        self.capacity = (-(-at_least // self.chunk) + 1) * self.chunk
        _check_memory(self.capacity * row_bytes, at_least)
        self.columns = {
            name: np.zeros((self.capacity, *column.shape[1:]), column.dtype)
            for name, column in example.items()
        }
        self.end = 0
        """The number that the next row will get."""
        self._sealed: dict[int, Sealed] = {}

    @property
    def start(self) -> int:
        """The number of the oldest row that is still here."""
        return max(0, -(-self.end // self.chunk) * self.chunk - self.capacity)

    def append(self, rows: dict[str, np.ndarray], count: int) -> np.ndarray:
        """Add `count` rows, with zeros in the columns left out, and return their numbers."""
        numbers = np.arange(self.end, self.end + count)
        slots = numbers % self.capacity
        for name, column in self.columns.items():
            column[slots] = rows.get(name, 0)
        self.end += count
        return numbers

    def state_dict(self) -> dict[str, Any]:
        full = range(self.start, self.end - self.chunk + 1, self.chunk)
        self._sealed = {
            first: self._sealed.get(first) or Sealed(self._rows(first, self.chunk))
            for first in full
        }
        rest = self.end % self.chunk
        chunks = [*self._sealed.values(), self._rows(self.end - rest, rest)]
        return {"start": self.start, "chunk": self.chunk, "chunks": chunks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.end, self._sealed = state["start"], {}
        for rows in state["chunks"]:
            first, count = self.end, len(next(iter(rows.values())))
            self.append(rows, count)
            if isinstance(rows, Sealed) and state["chunk"] == self.chunk:
                self._sealed[first] = Sealed(self._rows(first, count))
                self._sealed[first].checksum = rows.checksum

    def _rows(self, first: int, count: int) -> dict[str, np.ndarray]:
        """Views of rows within one chunk."""
        slot = first % self.capacity
        return {name: column[slot : slot + count] for name, column in self.columns.items()}


def _check_memory(needed: int, rows: int) -> None:
    """Zeroed memory is handed out lazily, so without this the run would die hours later."""
    if not hasattr(os, "sysconf"):
        return  # Windows commits memory at once, and raises by itself.
    have = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > have:
        raise InputError(
            f"A replay of {rows:,} steps needs {needed / 1e9:,.1f} GB, and this machine has "
            f"{have / 1e9:,.1f} GB of memory. Choose a smaller replay."
        )
