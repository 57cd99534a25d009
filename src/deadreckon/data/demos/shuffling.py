"""A shuffle buffer: an order of windows for which video is decoded a stretch at a time.

A frame at a random place in a video costs as much as all the frames back to its key frame. So the
buffer has slots, each of which holds one stretch of consecutive windows. Draws go round the slots,
and a slot takes a new stretch once each of its windows has been drawn `REPEATS` times.

The order is fixed by the seed, so it does not depend on caches, workers, ranks or a resume. Workers
and ranks take different draws, and each decodes only the stretches of the slots that it draws from.
"""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from deadreckon.data.demos.windows import STRETCH, Windows
from deadreckon.runtime.seeds import generator

REPEATS = 4  # Even in a stretch, decoding a frame costs about half as much as learning from it.
_FEWEST_DRAWS = 2**22  # The order then starts again, and `Batches` gives it new seeds.


class WindowGroup(NamedTuple):
    """Some of the windows, and the share of all draws that they get."""

    indices: np.ndarray  # Rising.
    share: float


class ShuffleBuffer:
    """Draws for `Batches(range(len(buffer)), shuffle=False)`, whose `collate` calls `take`.

    Args:
        size: About how many windows it holds.
        groups: The default is one, of all the windows.
    """

    def __init__(
        self, windows: Windows, size: int, seed: int, groups: Sequence[WindowGroup] = ()
    ) -> None:
        groups = groups or [WindowGroup(np.arange(len(windows)), 1)]
        rng = generator(seed, "stretches")
        counts = [max(1, round(size // STRETCH * group.share)) for group in groups]
        self._windows, self._slots = windows, sum(counts)
        sized = [(group.indices, count) for group, count in zip(groups, counts, strict=True)]
        whole_passes = (REPEATS * (len(each) // count + 2 * STRETCH) for each, count in sized)
        rounds = max(_FEWEST_DRAWS // self._slots, *whole_passes)
        slots = [row for each, count in sized for row in _deal(_visits(each, rng), count, rounds)]
        self._order = np.stack([slots[n] for n in rng.permutation(self._slots)], axis=1).ravel()
        self._stretch_in: dict[int, int] = {}  # By slot, for those that this process draws from.

    def __len__(self) -> int:
        return len(self._order)

    def take(self, draws: Sequence[int] | np.ndarray) -> np.ndarray:
        """The index of each draw's window. `windows` then has those in memory."""
        indices = self._order[np.asarray(draws)]
        stretches = (indices // STRETCH).tolist()
        self._stretch_in.update(zip((n % self._slots for n in draws), stretches, strict=True))
        self._windows.keep_stretches({*self._stretch_in.values(), *stretches})
        return indices


def buffer_if_needed(
    windows: Windows, size: int, seed: int, groups: Sequence[WindowGroup] = ()
) -> ShuffleBuffer | None:
    """None if any order is fast: there is no video, or `size` holds it all, which this then reads.

    It is also None for a `size` of 0.
    """
    if not (size and windows.has_video):
        return None
    if len(windows) > size:
        return ShuffleBuffer(windows, size, seed, groups)
    windows.keep_stretches(range(-(-len(windows) // STRETCH)))
    return None


def _visits(indices: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """For ever, the draws from one stretch after another. Each pass has every stretch once."""
    stretches = np.split(indices, np.flatnonzero(np.diff(indices // STRETCH)) + 1)
    while True:
        for number in rng.permutation(len(stretches)):
            repeated = np.tile(stretches[number], (REPEATS, 1))
            yield rng.permuted(repeated, axis=1).ravel()


def _deal(visits: Iterator[np.ndarray], slots: int, rounds: int) -> np.ndarray:
    """Each slot's draws, [slots, rounds]. The next visit goes to the slot that falls free first."""
    draws = np.empty((slots, rounds), np.int64)
    free = [(0, slot) for slot in range(slots)]
    while (start := free[0][0]) < rounds:
        slot, visit = free[0][1], next(visits)
        if start == 0:  # First visits end one after another, so that decoding is spread evenly.
            visit = visit[len(visit) * slot // slots :]
        draws[slot, start : start + len(visit)] = visit[: rounds - start]
        heapq.heapreplace(free, (start + len(visit), slot))
    return draws
