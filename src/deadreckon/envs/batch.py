"""Several environments stepped as one, which join a checkpoint like any model."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Self

import gymnasium as gym
import numpy as np

from deadreckon.envs.episodes import Episodes, Moment, Result, open_episodes
from deadreckon.envs.making import EnvSource
from deadreckon.envs.pool import Pool
from deadreckon.errors import InexactResumeWarning, InputError
from deadreckon.runtime import nested, ranks


@dataclass(frozen=True)
class TimeStep:
    """What a policy has to go on, for B episodes at once."""

    observation: Any  # [B, ...], or a dict or tuple of such arrays.
    first: np.ndarray  # [B]: whether the episode has just begun, so that memory must be cleared.
    legal: np.ndarray | None = None  # [B, A], from the environment's info["action_mask"].
    instruction: Sequence[str] | None = None  # [B]


Situation = TimeStep


@dataclass(frozen=True)
class Transition:
    """One step of N environments."""

    observation: Any
    action: Any
    reward: np.ndarray
    next_observation: Any  # The true one, also where the episode ended.
    terminated: np.ndarray
    truncated: np.ndarray
    returns: list[float]  # Of the episodes that ended on this step.
    lengths: list[int]

    @property
    def for_replay(self) -> tuple[Any, ...]:
        """The first six fields, for `replay.add(*step.for_replay)`."""
        outcome = self.next_observation, self.terminated, self.truncated
        return self.observation, self.action, self.reward, *outcome


def timestep_of(episodes: Sequence[Episodes | Moment]) -> TimeStep:
    masks = [episode.legal for episode in episodes]
    given = next((mask for mask in masks if mask is not None), None)
    legal = None
    if given is not None:
        legal = np.array([np.ones_like(given) if mask is None else mask for mask in masks])
    told: list[Any] = [episode.instruction for episode in episodes]
    return TimeStep(
        observation=nested.stack([episode.observation for episode in episodes]),
        first=np.array([episode.length == 0 for episode in episodes]),
        legal=legal,
        instruction=None if None in told else told,
    )


class Envs:
    """N copies of an environment, which resume in the middle of their episodes.

    An episode that ends is followed at once by the next, so every step is a real transition.
    Each episode is seeded from (seed, rank, environment, episode number).

    Args:
        env: A Gymnasium id, `module:id`, or a function that makes one environment.
        workers: Processes to spread the copies over. The results are the same as with none.
    """

    def __init__(self, env: EnvSource, count: int = 1, *, seed: int = 0, workers: int = 0) -> None:
        if count < 1:
            raise InputError(f"There must be at least one environment, not {count}.")
        self._count, self._rank = count, ranks.rank()
        keys = seed, self._rank
        makers = [partial(open_episodes, env, "train", (*keys, index)) for index in range(count)]
        self._pool = Pool(makers, workers, keys)
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            spaces, *others = self._each(_spaces)
            if odd := [other for other in others if other != spaces]:
                raise InputError(f"The copies' spaces differ: {spaces} against {odd[0]}.")
            self.observation_space, self.action_space = spaces
            self.situation = timestep_of(self._each(attrgetter("moment")))
            """What to act on next."""
            undo.pop_all()

    def __len__(self) -> int:
        return self._count

    @property
    def observation(self) -> Any:
        """The observations to act on next, [N, ...]."""
        return self.situation.observation

    def step(self, action: Any) -> Transition:
        """Take one action in each environment: an array or tensor [N, ...]."""
        action = nested.to_numpy(np.array(action) if isinstance(action, list) else action)
        if any(np.shape(leaf)[:1] != (len(self),) for leaf in nested.leaves(action)):
            raise InputError(f"There must be one action for each of {len(self)} environments.")
        actions = [nested.take(action, index) for index in range(len(self))]
        results, ends, moments = zip(*self._each(_step, actions), strict=True)
        after, reward, terminated, truncated = zip(*results, strict=True)
        before, self.situation = self.observation, timestep_of(moments)
        return Transition(
            observation=before,
            action=action,
            reward=np.array(reward, np.float32),
            next_observation=nested.stack(after),
            terminated=np.array(terminated),
            truncated=np.array(truncated),
            returns=[score for score, _ in filter(None, ends)],
            lengths=[length for _, length in filter(None, ends)],
        )

    def state_dict(self) -> dict[str, Any]:
        return {"rank": self._rank, "episodes": self._each(Episodes.state_dict)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["episodes"]) != len(self):
            raise InputError(f"There were {len(state['episodes'])} environments, not {len(self)}.")
        if state["rank"] != self._rank:
            return  # The job has grown, and this rank has no past of its own to return to.
        lost = self._each(Episodes.restore, state["episodes"]).count(False)
        self.situation = timestep_of(self._each(attrgetter("moment")))
        if lost:
            message = (
                f"{lost} of {len(self)} environments did not repeat their episodes, and restarted"
            )
            warnings.warn(InexactResumeWarning(message), stacklevel=2)

    def close(self) -> None:
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _each(self, function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
        """`function(episodes, ...)` for each environment, with its item of each of `columns`."""
        arguments = {i: tuple(column[i] for column in columns) for i in range(len(self))}
        return list(self._pool.call(function, arguments).values())


def _spaces(episodes: Episodes) -> tuple[gym.Space, gym.Space]:
    return episodes.env.observation_space, episodes.env.action_space


def _step(episodes: Episodes, action: Any) -> tuple[Result, tuple[float, int] | None, Moment]:
    """What the action led to, the return and length if that was the end, and what comes next."""
    result, end = episodes.step(action), None
    if result.terminated or result.truncated:
        end = episodes.score, episodes.length
        episodes.begin()
    return result, end, episodes.moment
