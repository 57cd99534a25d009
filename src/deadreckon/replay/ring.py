"""The newest rows of an append-only table, stored so that a checkpoint costs only what is new."""

import math
from collections.abc import Mapping

import numpy as np

from deadreckon.errors import InputError
from deadreckon.run.codec import Sealed, SealedFile
from deadreckon.runtime import launchers
from deadreckon.runtime.capacity import host_memory
from deadreckon.types import StateDict

_LARGEST_CHUNK_BYTES = 2**25
_LINK_BYTES = 2**14  # Linking a file into a checkpoint costs about as much as writing this many.


class Ring:
    """Columns of equal length. Row number n lives in slot n % slots until it is overwritten.

    A save cuts the rows that are new into chunks. Those never change, so they go into that and
    later checkpoints as `Sealed`. There are spare slots for one chunk, so that the oldest stays
    whole for as long as any of its rows is held.
    """

    def __init__(self, capacity: int, example: dict[str, np.ndarray]) -> None:
        """`example` has any number of rows of each column."""
        row_bytes = sum(c.itemsize * math.prod(c.shape[1:]) for c in example.values())
        check_memory(capacity, row_bytes)
        self._capacity = capacity
        self._largest = max(1, min(_LARGEST_CHUNK_BYTES // row_bytes, capacity // 8))
        # Every save links each chunk, and rewrites the rows too few to be one. This balances them.
        balanced = math.isqrt(2 * capacity * _LINK_BYTES // row_bytes)
        self._smallest = max(1, min(balanced, self._largest))
        self.slots = capacity + self._largest
        self.columns = {
            name: np.zeros((self.slots, *column.shape[1:]), column.dtype)
            for name, column in example.items()
        }
        self.end = 0
        """The number that the next row will get."""
        self._chunks: dict[range, Sealed] = {}

    @property
    def start(self) -> int:
        """The number of the oldest row that is held."""
        return max(0, self.end - self._capacity)

    def append(self, rows: Mapping[str, np.ndarray], count: int) -> np.ndarray:
        """Add `count` rows, with zeros in the columns left out, and return their numbers."""
        numbers = np.arange(self.end, self.end + count)
        slots = numbers % self.slots
        for name, column in self.columns.items():
            column[slots] = rows.get(name, 0)
        self.end += count
        return numbers

    def state_dict(self) -> StateDict:
        self._chunks = {rows: c for rows, c in self._chunks.items() if rows.stop > self.start}
        first = next(reversed(self._chunks)).stop if self._chunks else self.start
        while first + min(self._smallest, self._room(first)) <= self.end:
            rows = range(first, min(self.end, first + min(self._largest, self._room(first))))
            self._chunks[rows], first = Sealed(self._views(rows)), rows.stop
        rest = range(first, self.end)
        return {
            "first": next(iter(self._chunks), rest).start,
            "slots": self.slots,
            "chunks": [*self._chunks.values(), self._views(rest)],
            "lengths": [*map(len, self._chunks), len(rest)],
        }

    def load_state_dict(self, state: StateDict) -> list[range]:
        """Returns the rows of any chunks that were damaged, which are left as zeros."""
        self.end, self._chunks, lost = state["first"], {}, []
        # Format 1 has no lengths.
        lengths = state.get("lengths") or [len(next(iter(c.values()))) for c in state["chunks"]]
        for saved, length in zip(state["chunks"], lengths, strict=True):
            rows = range(self.end, self.end + length)
            sealed = isinstance(saved, Sealed | SealedFile) and state["slots"] == self.slots
            if sealed and saved and isinstance(saved, SealedFile):
                saved.read_into(self._views(rows))
                self.end = rows.stop
            else:
                self.append(saved, length)
            if not saved:
                lost.append(rows)
            elif sealed:
                self._chunks[rows] = Sealed(self._views(rows))
                self._chunks[rows].record = saved.record
        if lost:
            self._chunks = {}  # The rows around a gap are about to change, so all are saved anew.
        return lost

    def _room(self, first: int) -> int:
        """How many rows, from this one on, lie side by side in memory."""
        return self.slots - first % self.slots

    def _views(self, rows: range) -> dict[str, np.ndarray]:
        slot = rows.start % self.slots
        return {name: column[slot : slot + len(rows)] for name, column in self.columns.items()}


def check_memory(rows: int, row_bytes: int) -> None:
    """Zeroed memory is handed out lazily, so without this the run would die hours later."""
    sharing = launchers.local_world_size()
    needed, have = rows * row_bytes * sharing, host_memory()
    if needed > have:
        whose = f" for the {sharing} ranks here" if sharing > 1 else ""
        raise InputError(
            f"A replay of {rows:,} steps needs {needed / 1e9:,.1f} GB{whose}, and there is "
            f"{have / 1e9:,.1f} GB of memory. Choose a smaller replay."
        )
