"""Prioritised sampling from a replay (Schaul et al., 2016)."""

import numpy as np

from deadreckon.errors import InputError, RunError
from deadreckon.replay.buffer import Replay, Windows
from deadreckon.runtime import ranks
from deadreckon.runtime.seeds import generator
from deadreckon.types import StateDict

_FAN = 16  # A wide tree is a shallow one, and each level costs several NumPy calls.
SMALLEST_ERROR = 1e-6


class Priorities:
    """Draws a replay's transitions in proportion to their last error ** `exponent`.

        windows, weights = priorities.sample(replay, 32, steps=3)
        loss = (weights * errors**2).mean()
        priorities.update(windows.rows[:, 0], errors)

    It notices by itself what the replay has gained and lost. A new transition gets the highest
    priority so far. It joins a checkpoint beside its replay, at 4 bytes a row.

    Args:
        correction: How far the weights undo the bias of the draw, from 0 (not at all) to 1.
    """

    def __init__(self, exponent: float = 0.6, correction: float = 0.4, *, seed: int = 0) -> None:
        self._exponent, self._correction = exponent, correction
        self._rng = generator(seed, "priorities", ranks.rank())
        self._tree = _SumTree(np.zeros(0, np.float32))
        self._known, self._highest = range(0), 1.0

    def sample(self, replay: Replay, count: int, steps: int = 1) -> tuple[Windows, np.ndarray]:
        """Windows as from `Replay.sample`, and the weight [B] of each one's loss, at most 1."""
        if not len(replay):
            raise InputError("Cannot sample from an empty replay. Add a step first.")
        self._catch_up(replay)
        # One draw from each of `count` equal shares of the total, which lowers the variance.
        slots = self._tree.find((np.arange(count) + self._rng.random(count)) / count)
        rows = self._known.start + (slots - self._known.start) % len(self._tree.leaves)
        windows = replay.windows(rows, steps)
        if not windows.length.all():  # The replay has lost rows to a damaged file.
            held = np.arange(self._known.start, self._known.stop)
            self._set(held[~replay._leads_on(held)], 0)
            if not self._tree.leaves.any():
                raise InputError("Cannot sample from a replay with no step in it. Add one first.")
            return self.sample(replay, count, steps)
        drawn = self._tree.leaves[slots]
        return windows, (drawn.min() / drawn) ** self._correction

    def update(self, rows: np.ndarray, errors: np.ndarray) -> None:
        """Record the errors [B] of the windows that began at `rows` [B]."""
        if not np.isfinite(errors).all():
            raise RunError("The errors that set the priorities are not finite.")
        priorities = np.maximum(np.abs(errors), SMALLEST_ERROR) ** self._exponent
        self._highest = max(self._highest, float(priorities.max()))
        held = rows >= self._known.start
        self._set(rows[held], priorities[held])

    def state_dict(self) -> StateDict:
        return {
            "rng": self._rng.bit_generator.state,
            "priorities": self._tree.leaves,
            "known": (self._known.start, self._known.stop),
            "highest": self._highest,
        }

    def load_state_dict(self, state: StateDict) -> None:
        self._rng.bit_generator.state = state["rng"]
        self._tree = _SumTree(state["priorities"])
        self._known, self._highest = range(*state["known"]), state["highest"]

    def _catch_up(self, replay: Replay) -> None:
        known, held = self._known, replay.rows
        if not known:
            self._tree = _SumTree(np.zeros(replay.capacity, np.float32))
        self._set(np.arange(known.start, min(known.stop, held.start)), 0)
        # A row can start a window from the moment that another row follows it.
        left = replay.previous(np.arange(max(known.stop, held.start), held.stop))
        self._set(left[left >= held.start], self._highest)
        self._known = held

    def _set(self, rows: np.ndarray, priorities: float | np.ndarray) -> None:
        if len(rows):
            self._tree.set(rows % len(self._tree.leaves), priorities)


class _SumTree:
    """Sums are always taken afresh, so the tree is a function of its leaves and resumes exactly."""

    def __init__(self, leaves: np.ndarray) -> None:
        self._levels: list[np.ndarray] = []  # Each is [parents, children], from the bottom up.
        level = leaves
        while not self._levels or len(level) > 1:
            self._levels.append(np.pad(level, (0, -len(level) % _FAN)).reshape(-1, _FAN))
            level = self._levels[-1].sum(1, dtype=np.float64)
        self.leaves = self._levels[0].reshape(-1)[: len(leaves)]

    def set(self, places: np.ndarray, values: float | np.ndarray) -> None:
        for level in self._levels:
            level.reshape(-1)[places] = values
            places = places // _FAN
            values = level[places].sum(1, dtype=np.float64)

    def find(self, shares: np.ndarray) -> np.ndarray:
        """The leaves at which the running sum passes these shares of the total."""
        places, each = np.zeros(len(shares), np.int64), np.arange(len(shares))
        left = shares * self._levels[-1].sum(dtype=np.float64)
        for level in reversed(self._levels):
            children = level[places]
            sums = children.cumsum(1, dtype=np.float64)
            # Rounding must never carry a draw to a child of weight 0.
            left = left.clip(0, np.nextafter(sums[:, -1], 0))
            child = (sums > left[:, None]).argmax(1)
            left -= sums[each, child] - children[each, child]
            places = places * _FAN + child
        return places
