"""Replay in tensors. On the device, drawing a batch never waits, so a CUDA graph can hold it."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deadreckon.replay.buffer import Replay
from deadreckon.replay.priorities import SMALLEST_ERROR, Priorities
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.types import StateDict

_log = logging.getLogger("deadreckon")
_LARGEST_SHARE = 0.5  # Of the device's memory. Updates and searches need the rest.
_UPLOAD_BYTES = 2**26
_PRIORITY_LEVELS = 2**30

Encoding = Callable[[np.ndarray], np.ndarray]
"""From the environment's actions [B, ...] to what a network takes them as."""


class TensorWindows(NamedTuple):
    """`Windows` in tensors."""

    action: Tensor
    reward: Tensor
    notes: dict[str, Tensor]
    length: Tensor
    terminated: Tensor
    rows: Tensor


class TensorReplay:
    """Reads a replay on the host, and uploads whatever is asked for."""

    def __init__(self, replay: Replay, device: torch.device, encode: Encoding = np.asarray) -> None:
        self.host, self.device, self._encode = replay, device, encode
        self.start = torch.zeros((), dtype=torch.int64, device=device)
        self.stop = torch.zeros_like(self.start)
        """The rows held at the last `catch_up` are those from `start` up to `stop`."""

    def catch_up(self) -> None:
        """Take note of what the replay has gained and lost."""
        self.start.fill_(self.host.rows.start)
        self.stop.fill_(self.host.rows.stop)

    def windows(self, starts: Tensor, steps: int) -> TensorWindows:
        return nested.to_device(self._read(starts.numpy(force=True), steps), self.device)

    def observations(self, rows: Tensor, stack: int) -> Nested:
        """The observations at `rows` [B], each after those before it: [B, stack, ...]."""
        return nested.to_device(self.host.observations(rows.numpy(force=True), stack), self.device)

    def _read(self, starts: np.ndarray, steps: int) -> Nested:
        """Windows with NumPy's arrays in the place of each tensor."""
        found = self.host.windows(starts, steps)
        action = self._encode(found.action.reshape(-1, *found.action.shape[2:]))
        action = action.reshape(len(starts), steps, *action.shape[1:])
        return TensorWindows._make((vars(found) | {"action": action}).values())


class DeviceReplay(TensorReplay):
    """A copy of a replay on the device. The one on the host remains what a checkpoint saves.

    Row n is in slot n % capacity, with the step that was taken from it.
    """

    def __init__(self, replay: Replay, device: torch.device, encode: Encoding = np.asarray) -> None:
        super().__init__(replay, device, encode)
        self._known, newest = range(0), np.array(replay.rows[-1:])
        example = self._states(newest), self._steps(newest)
        row_bytes = sum(leaf.nbytes for leaf in nested.leaves(example))
        if (needed := row_bytes * replay.capacity) > _LARGEST_SHARE * _memory(device):
            raise torch.OutOfMemoryError(f"It would take {needed / 1e9:,.1f} GB.")
        self._rows_at_once = max(1, _UPLOAD_BYTES // row_bytes)

        def allocate(leaf: np.ndarray) -> Tensor:
            shape, dtype = (replay.capacity, *leaf.shape[1:]), torch.tensor(leaf).dtype
            return torch.zeros(shape, dtype=dtype, device=device)

        (self._observation, self._previous), self._step = nested.apply(allocate, example)

    @property
    def leads_on(self) -> Tensor:
        """For each slot, 1 if a step was taken from its row, and otherwise 0."""
        return self._step.length

    def catch_up(self) -> None:
        held = self.host.rows
        if held == self._known:
            return
        super().catch_up()
        new = range(max(self._known.stop, held.start), held.stop)
        self._upload((self._observation, self._previous), self._states, new)
        # The rows that the new ones follow have gained their steps.
        previous = self.host.previous(np.arange(new.start, new.stop))
        first = int(previous[previous >= held.start].min(initial=new.start))
        self._upload(self._step, self._steps, range(first, held.stop))
        self._known = held

    def draw(self, count: int) -> Tensor:
        """Rows [count] from which a step was taken, drawn uniformly."""
        shares = torch.rand(count, dtype=torch.float64, device=self.device)
        return self.find(self.leads_on, shares)

    def find(self, weights: Tensor, shares: Tensor) -> Tensor:
        """The rows at which the running sum of each slot's weight passes these shares of the total.

        Weights are whole numbers, whose sums do not depend on the order of adding.
        """
        sums = weights.cumsum(0)
        points = (shares * sums[-1]).long().minimum(sums[-1] - 1)
        slots = torch.searchsorted(sums, points, right=True)
        return self.start + (slots - self.start) % self.host.capacity

    def windows(self, starts: Tensor, steps: int) -> TensorWindows:
        path, step = [starts], self._step
        for _ in range(steps):
            path.append(step.rows[path[-1] % self.host.capacity])
        rows = torch.stack(path, 1)
        slots = rows[:, :-1] % self.host.capacity
        action, reward, notes = nested.take((step.action, step.reward, step.notes), slots)
        length, terminated = step.length[slots].sum(1), step.terminated[slots[:, -1]]
        return TensorWindows(action, reward, notes, length, terminated, rows)

    def observations(self, rows: Tensor, stack: int) -> Nested:
        frames = [rows]
        for _ in range(stack - 1):
            earlier = self._previous[frames[0] % self.host.capacity]
            frames.insert(0, torch.where(earlier >= self.start, earlier, frames[0]))
        slots = torch.stack(frames, 1).flatten() % self.host.capacity
        return nested.apply(
            lambda column: column.index_select(0, slots).unflatten(0, (len(rows), stack)),
            self._observation,
        )

    def _states(self, rows: np.ndarray) -> Nested:
        return self.host.observations(rows), self.host.previous(rows)

    def _steps(self, rows: np.ndarray) -> Nested:
        """The step from each row, with the next row as `rows`. Where there is none, it is zeros."""
        found = self._read(rows, 1)
        timed = nested.take((found.action, found.reward, found.notes), np.s_[:, 0])
        return TensorWindows(*timed, found.length, found.terminated, found.rows[:, 1])

    def _upload(self, columns: Nested, read: Callable[[np.ndarray], Nested], rows: range) -> None:
        for piece, slots in pieces(rows, self.host.capacity, self._rows_at_once):
            arrays = nested.leaves(read(np.arange(piece.start, piece.stop)))
            for column, array in zip(nested.leaves(columns), arrays, strict=True):
                # CUDA has taken the bytes of unpinned memory by the time that this returns.
                column[slots].copy_(torch.from_numpy(array), non_blocking=True)


class DevicePriorities(Priorities):
    """Priorities that move to the device with their replay, and save the same state there."""

    _leaves: Tensor | None = None

    def catch_up_with(self, replay: DeviceReplay) -> None:
        """Call it after `replay.catch_up`, and before `draw`."""
        held, capacity = replay.host.rows, replay.host.capacity
        if self._leaves is None:
            self._leaves = torch.zeros(capacity, dtype=torch.float32, device=replay.device)
            self._leaves[: len(self._tree.leaves)] = torch.from_numpy(self._tree.leaves)
            self._top = self._leaves.new_full((), self._highest)
        new = range(max(self._known.stop, held.start), held.stop)
        for _, slots in pieces(new, capacity, capacity):
            self._leaves[slots].zero_()
        self._known = held

    def draw(self, replay: DeviceReplay, count: int) -> tuple[Tensor, Tensor]:
        """As `sample`, but it gives the rows [count] at which the windows start."""
        leaves = self._leaves
        assert leaves is not None
        leaves.copy_(torch.where(leaves > 0, leaves, self._top) * replay.leads_on)
        shares = torch.rand(count, dtype=torch.float64, device=replay.device)
        shares = (torch.arange(count, device=replay.device) + shares) / count
        rows = replay.find((leaves / self._top * _PRIORITY_LEVELS).ceil().long(), shares)
        drawn = leaves[rows % len(leaves)]
        return rows, (drawn.min() / drawn) ** self._correction

    def record(self, rows: Tensor, errors: Tensor) -> None:
        """As `update`. Errors that are not finite count as 0: the loss shows them."""
        leaves = self._leaves
        assert leaves is not None
        errors = errors.detach().float().abs().nan_to_num(0, 0)
        priorities = errors.clamp(min=SMALLEST_ERROR) ** self._exponent
        self._top.copy_(self._top.maximum(priorities.max()))
        # A row that was drawn twice keeps the larger, so that the order of writing cannot matter.
        leaves.scatter_reduce_(0, rows % len(leaves), priorities, "amax", include_self=False)

    def state_dict(self) -> StateDict:
        if self._leaves is None:
            return super().state_dict()
        ours = {"priorities": self._leaves.numpy(force=True), "highest": self._top.item()}
        return super().state_dict() | ours


def to_device_if_it_fits(replay: Replay, device: torch.device, encode: Encoding) -> TensorReplay:
    try:
        return DeviceReplay(replay, device, encode)
    except torch.OutOfMemoryError:
        _log.warning(
            "A replay of %s steps does not fit on %s, so it stays on the host. That is slower, "
            "and draws other batches.",
            f"{replay.capacity:,}",
            device,
        )
        return TensorReplay(replay, device, encode)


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
