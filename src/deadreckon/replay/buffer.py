"""Experience replay that stores each observation once and saves only what is new."""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from deadreckon.arrays import host
from deadreckon.errors import InexactResumeWarning, InputError
from deadreckon.replay.ring import Ring, check_memory
from deadreckon.runtime import nested, ranks
from deadreckon.runtime.nested import Nested
from deadreckon.runtime.seeds import generator
from deadreckon.types import StateDict

_NONE, _ONLY = -1, np.s_[:, 0]
_ROWS_AT_ONCE = 2**14  # Row numbers for a whole replay could take more memory than its rows.
_STEP_BYTES = 29  # Beside its observation, a row has two links, an action, a reward and a flag.


@dataclass(frozen=True)
class StoredWindows:
    """B stretches of up to T consecutive steps, each within one episode.

    A window is shorter than T where its episode ended, or has not got further yet. Past its
    `length`, actions, rewards and notes are 0.
    """

    action: np.ndarray  # [B, T, ...]
    reward: np.ndarray  # [B, T]
    notes: dict[str, np.ndarray]  # [B, T, ...] each: the extra fields given to `add`.
    length: np.ndarray  # [B], from 1 to T.
    terminated: np.ndarray  # [B]: whether the last step ended the episode for good.
    rows: np.ndarray  # [B, T + 1]: the states passed through, for `Replay.observations`.


class Recorded(NamedTuple):
    """One episode of T steps."""

    states: Nested  # [T + 1, ...]
    action: np.ndarray  # [T, ...]
    reward: np.ndarray  # [T]
    terminated: bool
    notes: dict[str, np.ndarray]  # [T, ...] each.


class Replay:
    """The latest transitions from one or more environments.

    It is a log with a row for each state reached: the observation, the step that led there, and
    the number of the row that it led from. An episode is a chain of such rows, so a truncated one
    needs no flag: its chain just ends without `terminated`, like one that is still running.

    Args:
        capacity: Rows to keep. An episode takes one more row than it has steps.
        seed: Of the draws in `sample`, which differ between ranks.
    """

    def __init__(self, capacity: int, *, seed: int = 0) -> None:
        if capacity < 2:
            raise InputError(f"A replay needs a capacity of at least 2, not {capacity}.")
        self.capacity, self.is_fixed = capacity, False
        self.rng = generator(seed, "replay", ranks.rank())
        self._ring: Ring | None = None
        self._layout: Nested = None  # An observation, with each array's column name in its place.
        self._following = np.zeros(0, np.int64)  # For each slot, the next row of its episode.
        self._latest = np.zeros(0, np.int64)  # For each environment, its open episode's last row.

    def __len__(self) -> int:
        """Rows held."""
        return len(self.rows)

    @property
    def rows(self) -> range:
        """The numbers of the rows held. A row keeps its number for as long as it stays."""
        return range(0) if self._ring is None else range(self._ring.start, self._ring.end)

    @property
    def extras(self) -> list[str] | None:
        """The names of the further arrays that each step has. None until the first is added."""
        if self._ring is None:
            return None
        return [name[len("notes/") :] for name in self._ring.columns if name.startswith("notes/")]

    def add(
        self,
        observation: Nested,
        action: ArrayLike,
        reward: ArrayLike,
        next_observation: Nested,
        terminated: ArrayLike,
        truncated: ArrayLike,
        **notes: ArrayLike,
    ) -> None:
        """Store one step of N environments. Arguments are [N, ...], in the same order each time.

        `next_observation` is the true one, also where the episode ended. `notes` are anything else
        to keep about the step, such as the policy that chose the action.
        """
        outcome = next_observation, terminated, truncated
        self.add_valid(None, observation, action, reward, *outcome, **notes)

    def add_valid(
        self,
        valid: ArrayLike | None,
        observation: Nested,
        action: ArrayLike,
        reward: ArrayLike,
        next_observation: Nested,
        terminated: ArrayLike,
        truncated: ArrayLike,
        /,
        **notes: ArrayLike,
    ) -> None:
        """`add` for only the environments that `valid` [N] flags."""
        step = {
            "action": _array(action, "action"),
            "reward": _array(reward, "reward").astype(np.float32),
            "terminated": _array(terminated, "terminated").astype(bool),
            **{f"notes/{name}": _array(value, name) for name, value in notes.items()},
        }
        layout = _layout_of(observation) if self._ring is None else self._layout
        before, step = _columns(layout, observation), step | _columns(layout, next_observation)
        truncated = _array(truncated, "truncated").astype(bool)
        shapes = step["reward"].shape, step["terminated"].shape, truncated.shape
        if len(set(shapes)) > 1 or truncated.ndim != 1:
            raise InputError(
                "reward, terminated and truncated each need one value for every environment, "
                f"and have the shapes {shapes}."
            )
        if self._ring is None:
            self._allocate(layout, step)
        ring = self._filled
        if unmatched := step.keys() ^ (ring.columns.keys() - {"previous"}):
            raise InputError(
                f"Every step needs the same fields. These differ: {sorted(unmatched)}."
            )
        self._check(step)
        self._check(before)

        # An environment that was reset behind our back shows as a jump in its observations.
        continues = self._latest >= ring.start
        for name, column in before.items():
            stored = ring.columns[name][self._latest % ring.slots]
            continues &= (stored == column.astype(stored.dtype)).all(tuple(range(1, stored.ndim)))
        kept: Any = slice(None) if valid is None else _array(valid, "valid")
        previous = self._latest.copy()
        if len(new := np.flatnonzero(~continues if valid is None else ~continues & kept)):
            previous[new] = self._append(nested.take(before, new), np.full(len(new), _NONE))
        rows = self._append(step if valid is None else nested.take(step, kept), previous[kept])
        self._latest = self._latest.copy()  # A checkpoint may hold the old one.
        self._latest[kept] = np.where((step["terminated"] | truncated)[kept], _NONE, rows)

    @classmethod
    def of_episodes(cls, episodes: Iterable[Recorded], capacity: int, seed: int = 0) -> "Replay":
        """One that holds these, and takes no more. `capacity` counts all of their states."""
        replay = cls(capacity, seed=seed)
        replay.is_fixed, replay.rng = True, generator(seed, "logs", ranks.rank())
        for states, action, reward, terminated, notes in episodes:
            layout = _layout_of(states) if replay._ring is None else replay._layout
            ends = np.arange(len(reward)) == len(reward) - 1
            steps = {"action": action, "reward": reward.astype(np.float32)}
            steps |= {
                "terminated": ends & terminated,
                **{f"notes/{k}": v for k, v in notes.items()},
            }
            first, later = (nested.take(_columns(layout, states), s) for s in np.s_[:1, 1:])
            if replay._ring is None:
                replay._allocate(layout, nested.take(steps | later, np.s_[:1]))
            (start,) = replay._append(first, np.array([_NONE]))
            replay._append(steps | later, start + np.arange(len(reward)))
        return replay

    def starts(self) -> np.ndarray:
        """The first row that it holds of each episode."""
        rows = np.arange(self.rows.start, self.rows.stop)
        return rows[(self.previous(rows) < self.rows.start) & self.leads_on(rows)]

    def episodes(self) -> Iterator[Recorded]:
        """All that it holds, oldest first. The first may lack their starts, and the last go on."""
        for start in self.starts().tolist() if len(self) else ():
            path, slots = [start], self._filled.slots
            while (following := int(self._following[path[-1] % slots])) != path[-1]:
                path.append(following)
            steps = self.windows(np.array(path[:-1]), 1)
            action, reward, notes = nested.take((steps.action, steps.reward, steps.notes), _ONLY)
            states = self.observations(np.array(path))
            yield Recorded(states, action, reward, bool(steps.terminated[-1]), notes)

    def sample(self, count: int, steps: int = 1, *, recency: int = 1) -> StoredWindows:
        """Windows of up to `steps` steps. Each starts at the newest of `recency` uniform draws.

        They have `action`, `reward` and each of `notes` as [count, steps, ...], with zeros past
        their `length`. `rows` [count, steps + 1] are the states passed through, and `terminated`
        says whether the last is terminal, which after a truncation it is not.
        """
        if recency < 1:
            raise InputError(f"recency must be at least 1, not {recency}.")
        if not len(self):
            raise InputError("Cannot sample from an empty replay. Add a step first.")
        ring = self._filled
        starts, missing = np.empty(recency * count, np.int64), np.arange(recency * count)
        draws = itertools.count()
        while len(missing):  # Redraw the rows from which no step has been taken.
            if next(draws) == 100 and not self.leads_on(np.arange(ring.start, ring.end)).any():
                raise InputError("Cannot sample from a replay with no step in it. Add one first.")
            starts[missing] = self.rng.integers(ring.start, ring.end, len(missing))
            missing = missing[~self.leads_on(starts[missing])]
        return self.windows(starts.reshape(recency, count).max(0), steps)

    def windows(self, starts: np.ndarray, steps: int) -> StoredWindows:
        """The windows that begin at the given rows. Past its end, a window's last row repeats."""
        ring = self._holding(np.asarray(starts))
        if steps < 1:
            raise InputError(f"A window needs at least one step, not {steps}.")
        path = np.empty((steps + 1, len(starts)), np.int64)
        path[0] = starts
        for step in range(steps):
            path[step + 1] = self._following[path[step] % ring.slots]
        rows = np.ascontiguousarray(path.T)
        past_end, slots = rows[:, 1:] == rows[:, :-1], rows[:, 1:] % ring.slots

        def gather(name: str) -> np.ndarray:
            values = ring.columns[name].take(slots, axis=0)
            values[past_end] = 0
            return values

        return StoredWindows(
            action=gather("action"),
            reward=gather("reward"),
            notes={name: gather(f"notes/{name}") for name in self.extras or ()},
            length=steps - past_end.sum(1),
            terminated=ring.columns["terminated"][slots[:, -1]],
            rows=rows,
        )

    def leads_on(self, rows: np.ndarray) -> np.ndarray:
        """Whether a step was taken from each of `rows`."""
        return self._following[rows % self._filled.slots] != rows

    def previous(self, rows: np.ndarray) -> np.ndarray:
        """The row before each of `rows` in its episode, or -1. It may no longer be held."""
        return self._filled.columns["previous"][rows % self._filled.slots]

    def observations(self, rows: np.ndarray, stack: int | None = None) -> Nested:
        """The observations at `rows` [...], as arrays [..., *shape].

        With `stack`, each comes after those before it, as [..., stack, *shape]. The first of an
        episode, or the oldest still held, repeats to fill the stack.
        """
        rows = np.asarray(rows)
        ring = self._holding(rows)
        if stack is not None:
            if stack < 1:
                raise InputError(f"A stack needs at least one observation, not {stack}.")
            rows = rows[..., None].repeat(stack, -1)
            for place in range(stack - 1, 0, -1):
                earlier = self.previous(rows[..., place])
                rows[..., place - 1] = np.where(earlier >= ring.start, earlier, rows[..., place])
        slots = rows % ring.slots
        return nested.apply(lambda name: ring.columns[name].take(slots, axis=0), self._layout)

    def state_dict(self) -> StateDict:
        return {
            "capacity": self.capacity,
            "rng": self.rng.bit_generator.state,
            "layout": self._layout,
            "latest": self._latest,
            "ring": None if self._ring is None else self._ring.state_dict(),
        }

    def load_state_dict(self, state: StateDict) -> None:
        if state["capacity"] != self.capacity:
            raise InputError(f"The capacity was {state['capacity']:,}, not {self.capacity:,}.")
        self.rng.bit_generator.state = state["rng"]
        self._layout, self._latest, self._ring = state["layout"], state["latest"].copy(), None
        if state["ring"] is not None:
            self._ring = ring = Ring(self.capacity, state["ring"]["chunks"][-1])
            lost = ring.load_state_dict(state["ring"])
            self._following = np.zeros(ring.slots, np.int64)
            for first in range(ring.start, ring.end, _ROWS_AT_ONCE):
                rows = np.arange(first, min(ring.end, first + _ROWS_AT_ONCE))
                for gap in lost:
                    self._cut_around(gap, rows)
                self._link(rows, self.previous(rows))
            if count := sum(max(0, gap.stop - max(gap.start, ring.start)) for gap in lost):
                why = f"the replay goes on without {count:,} of its rows, whose file was damaged"
                warnings.warn(InexactResumeWarning(why), stacklevel=2)

    def _cut_around(self, gap: range, rows: np.ndarray) -> None:
        """End every chain at a gap. Its own rows become chains of no steps, which nothing draws."""

        def within(numbers: np.ndarray) -> np.ndarray:
            return (gap.start <= numbers) & (numbers < gap.stop)

        cut = rows[within(rows) | within(self.previous(rows))]
        self._filled.columns["previous"][cut % self._filled.slots] = _NONE
        self._latest[within(self._latest)] = _NONE

    @property
    def _filled(self) -> Ring:
        assert self._ring is not None
        return self._ring

    def _holding(self, rows: np.ndarray) -> Ring:
        """The ring, once it is sure that no slot of `rows` has gone to a newer row."""
        held = self.rows
        if not held or (rows.size and not held.start <= rows.min() <= rows.max() < held.stop):
            raise InputError(f"Some of these rows are not in the replay, which holds {held}.")
        return self._filled

    def _allocate(self, layout: Nested, step: dict[str, np.ndarray]) -> None:
        count = step["reward"].size
        if any(column.shape[:1] != (count,) for column in step.values()):
            shapes = {name: column.shape for name, column in step.items()}
            raise InputError(f"Every field needs a first axis over the environments: {shapes}.")
        if self.capacity < 2 * count:
            raise InputError(f"A replay for {count} environments needs a capacity of {2 * count}.")
        self._ring = Ring(self.capacity, step | {"previous": np.zeros(1, np.int64)})
        self._layout = layout
        self._following = np.zeros(self._ring.slots, np.int64)
        self._latest = np.full(count, _NONE)

    def _check(self, step: dict[str, np.ndarray]) -> None:
        columns = self._filled.columns
        for name, value in step.items():
            shape, dtype = (len(self._latest), *columns[name].shape[1:]), columns[name].dtype
            fits = value.dtype == dtype or np.can_cast(value.dtype, dtype, "same_kind")
            if value.shape != shape or not fits:
                raise InputError(
                    f"{name} is {value.dtype} {value.shape}, but began as {dtype} {shape}."
                )

    def _append(self, columns: dict[str, np.ndarray], previous: np.ndarray) -> np.ndarray:
        rows = self._filled.append(columns | {"previous": previous}, len(previous))
        self._link(rows, previous)
        return rows

    def _link(self, rows: np.ndarray, previous: np.ndarray) -> None:
        """Point each row's predecessor at it. The end of a chain points at itself."""
        ring = self._filled
        self._following[rows % ring.slots] = rows
        held = previous >= ring.start
        self._following[previous[held] % ring.slots] = rows[held]


def check_fits(capacity: int, observation: Nested) -> None:
    """Refuse a replay of such observations (one, not a batch) if memory cannot hold it."""
    check_memory(capacity, sum(leaf.nbytes for leaf in nested.leaves(observation)) + _STEP_BYTES)


def _layout_of(observation: Nested) -> Nested:
    names = (f"observation/{number}" for number in itertools.count())
    return nested.apply(lambda _: next(names), _unlisted(observation))


def _columns(layout: Nested, observation: Nested) -> dict[str, np.ndarray]:
    """An observation's arrays by column. They are matched by key, whatever a dict's order."""
    columns: dict[str, np.ndarray] = {}

    def keep(name: str, leaf: ArrayLike) -> None:
        columns[name] = _array(leaf, "observation")

    nested.apply(keep, layout, _unlisted(observation))
    return columns


def _unlisted(observation: Nested) -> Nested:
    """A list is a batch, where a tuple or a dict is one observation's parts."""
    if isinstance(observation, list):
        return np.asarray(observation)
    if isinstance(observation, dict):
        return {key: _unlisted(part) for key, part in observation.items()}
    return observation


def _array(value: ArrayLike, name: str) -> np.ndarray:
    array = host(value)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be an array of numbers, and is {value!r:.60}.")
    return array
