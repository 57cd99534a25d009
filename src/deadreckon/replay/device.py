"""A copy of replay on the device, from which a CUDA graph can draw without waiting."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from deadreckon.replay.priorities import Priorities
from deadreckon.replay.source import ReplaySource, Window
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested

_log = logging.getLogger("deadreckon")
_LARGEST_SHARE = 0.5  # Of the device's memory. Updates and searches need the rest.
_UPLOAD_BYTES = 2**26


class DeviceSource(ReplaySource):
    """Row n is in slot n % capacity, with the step that was taken from it.

    The log on the host remains what a checkpoint saves. `source` must hold a step already.
    """

    def __init__(self, source: ReplaySource) -> None:
        replay, device = source.host, source.device
        uniform = Priorities(replay.capacity, device, exponent=0)
        super().__init__(replay, device, source._actions, source.priorities or uniform)
        self.recency, newest = source.recency, np.array(replay.rows[-1:])
        example = self._states(newest), self._steps(newest)
        row_bytes = sum(leaf.nbytes for leaf in nested.leaves(example))
        if (needed := row_bytes * replay.capacity) > _LARGEST_SHARE * _memory(device):
            raise torch.OutOfMemoryError(f"It would take {needed / 1e9:,.1f} GB.")
        self._rows_at_once = max(1, _UPLOAD_BYTES // row_bytes)

        def allocate(leaf: np.ndarray) -> Tensor:
            shape, dtype = (replay.capacity, *leaf.shape[1:]), torch.tensor(leaf).dtype
            return torch.zeros(shape, dtype=dtype, device=device)

        (self._observation, self._previous), self._step = nested.apply(allocate, example)

    def windows(self, starts: Tensor, length: int) -> Window:
        path, step = [starts], self._step
        for _ in range(length):
            path.append(step.rows[path[-1] % self.host.capacity])
        rows = torch.stack(path, 1)
        slots = rows[:, :-1] % self.host.capacity
        timed = nested.take((step.action, step.reward, step.extras), slots)
        ends = step.length[slots].sum(1), step.terminated[slots[:, -1]]
        return Window(*timed, *ends, rows, torch.ones(len(rows), device=self.device))

    def observations(self, rows: Tensor, stack: int = 1) -> Nested:
        frames = [rows]
        for _ in range(stack - 1):
            earlier = self._previous[frames[0] % self.host.capacity]
            frames.insert(0, torch.where(earlier >= self.start, earlier, frames[0]))
        slots = torch.stack(frames, 1).flatten() % self.host.capacity
        return nested.apply(
            lambda column: column.index_select(0, slots).unflatten(0, (len(rows), stack)),
            self._observation,
        )

    def _take_in(self, held: range) -> None:
        super()._take_in(held)
        new = range(max(self._known.stop if self._known else 0, held.start), held.stop)
        self._copy((self._observation, self._previous), self._states, new)
        # The rows that the new ones follow have gained their steps.
        previous = self.host.previous(np.arange(new.start, new.stop))
        first = int(previous[previous >= held.start].min(initial=new.start))
        self._copy(self._step, self._steps, range(first, held.stop))

    def _states(self, rows: np.ndarray) -> Nested:
        return self.host.observations(rows), self.host.previous(rows)

    def _steps(self, rows: np.ndarray) -> Nested:
        """The step from each row, with the next row as `rows`. Where there is none, it is zeros."""
        found = self.host.windows(rows, 1)
        timed = nested.take((found.action, found.reward, found.notes), np.s_[:, 0])
        ends = found.length, found.terminated, found.rows[:, 1]
        return Window._make((*timed, *ends, None, None, None))

    def _copy(self, columns: Nested, read: Callable[[np.ndarray], Nested], rows: range) -> None:
        for piece, slots in pieces(rows, self.host.capacity, self._rows_at_once):
            arrays = nested.leaves(read(np.arange(piece.start, piece.stop)))
            for column, array in zip(nested.leaves(columns), arrays, strict=True):
                # CUDA has taken the bytes of unpinned memory by the time that this returns.
                column[slots].copy_(torch.from_numpy(array), non_blocking=True)


def to_device_if_it_fits(source: ReplaySource) -> ReplaySource:
    try:
        return DeviceSource(source)
    except torch.OutOfMemoryError:
        _log.warning(
            "A replay of %s steps does not fit on %s, so it stays on the host. That is slower, "
            "and draws other batches.",
            f"{source.host.capacity:,}",
            source.device,
        )
        return source


def pieces(rows: range, capacity: int, most: int) -> list[tuple[range, slice]]:
    """`rows` in runs of at most `most` whose slots lie side by side, each with those slots."""
    found, first = [], rows.start
    while first < rows.stop:
        slot = first % capacity
        count = min(most, rows.stop - first, capacity - slot)
        found.append((range(first, first + count), slice(slot, slot + count)))
        first += count
    return found


def _memory(device: torch.device) -> float:
    """All of it and not what is free, so that every launch of a run decides alike."""
    return (
        torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else np.inf
    )
