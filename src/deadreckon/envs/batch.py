"""Several environments stepped as one, which join a checkpoint like any model."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter
from typing import Self, TypeVar

import gymnasium as gym
import numpy as np

from deadreckon.envs.episodes import Episodes, Result, Status, open_episodes
from deadreckon.envs.making import EnvSource, maker_of
from deadreckon.envs.pool import Pool
from deadreckon.errors import InexactResumeWarning, InputError
from deadreckon.runtime import nested, ranks
from deadreckon.runtime.nested import Nested
from deadreckon.types import StateDict

T = TypeVar("T")


@dataclass(frozen=True)
class TimeStep:
    """What a policy has to go on, for B episodes at once."""

    observation: Nested  # [B, ...]
    first: np.ndarray  # [B]: whether the episode has just begun, so that memory must be cleared.
    legal: np.ndarray | None = None  # [B, A], if the environment gives action masks.
    instruction: Sequence[str] | None = None  # [B]


Situation = TimeStep


@dataclass(frozen=True)
class Transition:
    """One step of N environments."""

    observation: Nested
    action: Nested
    reward: np.ndarray
    next_observation: Nested  # The true one, also where the episode ended.
    terminated: np.ndarray
    truncated: np.ndarray
    returns: list[float]  # Of the episodes that ended on this step.
    lengths: list[int]
    successes: list[bool]  # Of those among them whose info reports success.
    info: list[dict]  # What each environment's step returned.

    @property
    def for_replay(self) -> tuple[Nested, ...]:
        """The first six fields, for `replay.add(*step.for_replay)`."""
        outcome = self.next_observation, self.terminated, self.truncated
        return self.observation, self.action, self.reward, *outcome


def timestep_of(episodes: Sequence[Episodes | Status]) -> TimeStep:
    masks = [episode.legal for episode in episodes]
    given = next((mask for mask in masks if mask is not None), None)
    legal = None
    if given is not None:
        legal = np.array([np.ones_like(given) if mask is None else mask for mask in masks])
    instructions = [each.instruction for each in episodes if each.instruction is not None]
    return TimeStep(
        observation=nested.stack([episode.observation for episode in episodes]),
        first=np.array([episode.length == 0 for episode in episodes]),
        legal=legal,
        instruction=instructions if len(instructions) == len(episodes) else None,
    )


class Envs:
    """N copies of an environment, which resume in the middle of their episodes.

    An episode that ends is followed at once by the next, so every step is a real transition.
    Each episode is seeded from (seed, rank, environment, episode number).

    Args:
        env: A Gymnasium id, `module:id`, a function that makes one environment, or a Gymnasium
            vector environment.
        count: How many copies. The default is 1, or as many as a vector environment has.
        workers: Processes to spread the copies over. The results are the same as with none.
    """

    def __init__(
        self, env: EnvSource, count: int | None = None, *, seed: int = 0, workers: int = 0
    ) -> None:
        count = getattr(env, "num_envs", 1) if count is None else count
        if count < 1:
            raise InputError(f"There must be at least one environment, not {count}.")
        self._count, self._rank = count, ranks.rank()
        keys, opener = (seed, self._rank), partial(open_episodes, maker_of(env), "train")
        makers = [partial(opener, (*keys, index), index=index) for index in range(count)]
        self._pool = Pool(makers, workers, keys)
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            spaces, *others = self._each(_spaces)
            if odd := [other for other in others if other != spaces]:
                raise InputError(f"The copies' spaces differ: {spaces} against {odd[0]}.")
            self.observation_space, self.action_space = spaces
            self.timestep = timestep_of(self._each(attrgetter("status")))
            """What to act on next."""
            undo.pop_all()

    def __len__(self) -> int:
        return self._count

    @property
    def observation(self) -> Nested:
        """The observations to act on next, [N, ...]."""
        return self.timestep.observation

    @property
    def situation(self) -> TimeStep:
        """Another name for `timestep`."""
        return self.timestep

    def step(self, action: Nested) -> Transition:
        """Take one action in each environment: an array or tensor [N, ...]."""
        action = nested.to_numpy(np.array(action) if isinstance(action, list) else action)
        if any(np.shape(leaf)[:1] != (len(self),) for leaf in nested.leaves(action)):
            raise InputError(f"There must be one action for each of {len(self)} environments.")
        actions = [nested.take(action, index) for index in range(len(self))]
        results, infos, ends, statuses = zip(*self._each(_step, actions), strict=True)
        next_observation, reward, terminated, truncated = zip(*results, strict=True)
        observation, self.timestep = self.observation, timestep_of(statuses)
        ended = [end for end in ends if end]
        return Transition(
            observation=observation,
            action=action,
            reward=np.array(reward, np.float32),
            next_observation=nested.stack(next_observation),
            terminated=np.array(terminated),
            truncated=np.array(truncated),
            returns=[end.score for end in ended],
            lengths=[end.length for end in ended],
            successes=[end.success for end in ended if end.success is not None],
            info=list(infos),
        )

    def state_dict(self) -> StateDict:
        return {"rank": self._rank, "episodes": self._each(Episodes.state_dict)}

    def load_state_dict(self, state: StateDict) -> None:
        if len(state["episodes"]) != len(self):
            raise InputError(f"There were {len(state['episodes'])} environments, not {len(self)}.")
        if state["rank"] != self._rank:
            return  # The job has grown, and this rank has no past of its own to return to.
        lost = self._each(Episodes.restore, state["episodes"]).count(False)
        self.timestep = timestep_of(self._each(attrgetter("status")))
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

    def _each(self, function: Callable[..., T], *columns: Sequence[object]) -> list[T]:
        """`function(episodes, ...)` for each environment, with its item of each of `columns`."""
        arguments = {i: tuple(column[i] for column in columns) for i in range(len(self))}
        return list(self._pool.call(function, arguments).values())


class _Info(dict):
    """Leaves a worker as a plain dict, without the entries that cannot be sent."""

    def __reduce__(self) -> tuple[type, tuple[dict]]:
        sendable = {}
        for key, value in self.items():
            with contextlib.suppress(Exception):
                ForkingPickler.dumps(value)
                sendable[key] = value
        return dict, (sendable,)


def _spaces(episodes: Episodes) -> tuple[gym.Space, gym.Space]:
    return episodes.observation_space, episodes.env.action_space


def _step(episodes: Episodes, action: Nested) -> tuple[Result, dict, Status | None, Status]:
    """What the action led to, its info, the episode's end if that was it, and what comes next."""
    result, end = episodes.step(action), None
    info = _Info(episodes.info)
    if result.terminated or result.truncated:
        end = episodes.status
        episodes.begin()
    return result, info, end, episodes.status
