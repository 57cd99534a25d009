"""Copies of an ordinary environment as the rows of a batch."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter
from typing import TypeVar

import gymnasium as gym
import numpy as np

from deadreckon.envs.episodes import Call, Episodes, Split, open_episodes
from deadreckon.envs.making import EnvMaker
from deadreckon.envs.pool import Pool
from deadreckon.envs.step import EpisodeProgress, Step, TimeStep
from deadreckon.errors import InputError, RunError
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.types import StateDict

T = TypeVar("T")

_position = attrgetter("observation", "legal", "instruction", "length")


class Copies:
    """In training, an episode that ends is followed at once by the next.

    In evaluation its row leaves the batch instead, so that no step is spent on it.
    """

    timestep: TimeStep

    def __init__(
        self,
        maker: EnvMaker,
        count: int,
        split: Split,
        keys: tuple[int, ...],
        workers: int,
        render: bool,
    ) -> None:
        self.count, self.rows, self._keys = count, [*range(count)], keys
        self._restarts = split == "train"
        self._step = partial(_step_in_worker if workers else _step, self._restarts)
        openers = [partial(_open, maker, index, render, split, keys) for index in self.rows]
        self._pool = Pool(openers, workers, keys)
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            spaces, *others = self._each(attrgetter("observation_space", "env.action_space"))
            if odd := [other for other in others if other != spaces]:
                raise InputError(f"The copies' spaces differ: {spaces} against {odd[0]}.")
            self.observation_space, self.action_space = spaces
            self._look()
            undo.pop_all()
        self._one_integer = isinstance(self.action_space, gym.spaces.Discrete)

    def begin(self, episodes: range) -> None:
        self.rows = [*range(len(episodes))]
        self._each(Episodes.begin, [(*self._keys, number) for number in episodes])
        self._look()

    def step(self, action: Nested) -> Step:
        action = action.copy() if type(action) is np.ndarray else nested.to_numpy(action)
        if self._one_integer:
            actions = action.ravel().tolist()
        else:  # The episodes keep these, so the caller gets another copy.
            own = nested.to_numpy(action)
            actions = [nested.take(own, row) for row in range(len(self.rows))]
        before, results = self.timestep, self._pool.call(self._step, self.rows, actions)
        seen, legal, texts, reward, terminated, truncated, info, ends = zip(*results, strict=True)
        next_observation, next_legal = _stack(seen), _stack_masks(legal)
        transition = (
            *(before.observation, action, np.array(reward, np.float32), next_observation),
            *(np.array(terminated), np.array(truncated), before.first, before.legal, next_legal),
        )
        first = np.zeros(len(results), bool)
        if not any(ends):
            same = next_observation.copy() if type(seen[0]) is np.ndarray else _stack(seen)
            self.timestep = TimeStep(same, first, next_legal, _texts(texts))
            return Step(*transition, None, {}, [*info], [], [], [], [])
        finished = [row for row, end in enumerate(ends) if end]
        if self._restarts:
            starts = [*seen], [*legal], [*texts]
            for row in finished:
                starts[0][row], starts[1][row], starts[2][row], _ = ends[row][1]
                first[row] = True
            self.timestep = _timestep(*starts, first)
        else:
            self.rows = [row for row, end in zip(self.rows, ends, strict=True) if not end]
            self._look()
        returns, lengths, said = map(list, zip(*[ends[row][0] for row in finished], strict=True))
        successes = [success for success in said if success is not None]
        return Step(*transition, None, {}, [*info], finished, returns, lengths, successes)

    def progress(self) -> list[EpisodeProgress]:
        return self._pool.call(attrgetter("progress"), range(self.count))

    def call(self, call: Call) -> list[object]:
        return self._each(partial(Episodes.call, call=call))

    def inspect(self, function: Callable[[gym.Env], T]) -> T:
        return self._pool.call(partial(_on_env, function), [0])[0]

    def frame(self) -> object:
        return self.inspect(_frame)

    def state_dict(self) -> StateDict:
        return {"episodes": self._each(Episodes.state_dict)}

    def restore(self, state: StateDict, calls: Sequence[Call]) -> int:
        """Returns how many rows could not return to where they were, and restarted."""
        if "episodes" not in state:
            return self.count
        if len(state["episodes"]) != self.count:
            raise InputError(f"There were {len(state['episodes'])} environments, not {self.count}.")
        lost = self._each(partial(Episodes.restore, calls=calls), state["episodes"]).count(False)
        self._look()
        return lost

    def close(self) -> None:
        self._pool.close()

    def _each(self, function: Callable[..., T], *columns: Sequence[object]) -> list[T]:
        return self._pool.call(function, self.rows, *columns)

    def _look(self) -> None:
        if self.rows:
            *columns, lengths = zip(*self._each(_position), strict=True)
            self.timestep = _timestep(*columns, np.array(lengths) == 0)


def _open(
    maker: EnvMaker, index: int, render: bool, split: Split, keys: tuple[int, ...]
) -> Episodes:
    return open_episodes(maker.make(index, render), split, (*keys, index))


def _step(restart: bool, episodes: Episodes, action: Nested) -> tuple:
    """What the action led to. If that was the end, also the episode's result and the next start."""
    reward, terminated, truncated = episodes.step(action)
    seen, legal, text = episodes.observation, episodes.legal, episodes.instruction
    info, end = {**episodes.info}, None  # An environment may fill the same dict again.
    if terminated or truncated:
        progress = episodes.progress
        if restart:
            episodes.begin()
        end = progress, _position(episodes)
    return seen, legal, text, reward, terminated, truncated, info, end


def _step_in_worker(restart: bool, episodes: Episodes, action: Nested) -> tuple:
    *result, info, end = _step(restart, episodes, action)
    return *result, _Info(info), end


class _Info(dict):
    """Leaves a worker as a plain dict, without the entries that cannot be sent."""

    def __reduce__(self) -> tuple[type, tuple[dict]]:
        sendable = {}
        for key, value in self.items():
            with contextlib.suppress(Exception):
                ForkingPickler.dumps(value)
                sendable[key] = value
        return dict, (sendable,)


def _timestep(*columns: Nested) -> TimeStep:
    observations, masks, instructions, first = columns
    return TimeStep(_stack(observations), first, _stack_masks(masks), _texts(instructions))


def _stack(observations: Sequence[Nested]) -> Nested:
    is_array = type(observations[0]) is np.ndarray
    return np.array(observations) if is_array else nested.stack(observations)


def _stack_masks(masks: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """A row that has no mask may do anything."""
    given = [mask for mask in masks if mask is not None]
    if len(given) in (0, len(masks)):
        return np.array(given) if given else None
    return np.array([np.ones_like(given[0]) if mask is None else mask for mask in masks])


def _texts(instructions: Sequence[str | None]) -> list[str] | None:
    return None if None in instructions else [*map(str, instructions)]


def _on_env(function: Callable[[gym.Env], T], episodes: Episodes) -> T:
    return function(episodes.env)


def _frame(env: gym.Env) -> object:
    if env.render_mode != "rgb_array":
        raise RunError("the environment has no 'rgb_array' render mode.")
    return env.render()
