"""Several environments stepped as one, which join a checkpoint like any model."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from deadreckon.envs.episodes import Episodes
from deadreckon.envs.making import EnvSource, make_env
from deadreckon.errors import InexactResumeWarning, InputError
from deadreckon.runtime import nested, ranks


@dataclass(frozen=True)
class Situation:
    """What a policy has to go on, for B episodes at once."""

    observation: Any  # [B, ...], or a dict or tuple of such arrays.
    first: np.ndarray  # [B]: whether the episode has just begun, so that memory must be cleared.
    legal: np.ndarray | None = None  # [B, A], from the environment's info["action_mask"].
    instruction: Sequence[str] | None = None  # [B]


@dataclass(frozen=True)
class Transition:
    """One step of N environments. The first six fields are the arguments of `Replay.add`."""

    observation: Any
    action: Any
    reward: np.ndarray
    next_observation: Any  # The true one, also where the episode ended.
    terminated: np.ndarray
    truncated: np.ndarray
    returns: list[float]  # Of the episodes that ended on this step.
    lengths: list[int]


def situation_of(episodes: Sequence[Episodes]) -> Situation:
    masks = [episode.legal for episode in episodes]
    given = next((mask for mask in masks if mask is not None), None)
    legal = None
    if given is not None:
        legal = np.array([np.ones_like(given) if mask is None else mask for mask in masks])
    return Situation(
        observation=nested.stack([episode.observation for episode in episodes]),
        first=np.array([episode.length == 0 for episode in episodes]),
        legal=legal,
    )


class Envs:
    """N copies of an environment, which resume in the middle of their episodes.

    An episode that ends is followed at once by the next, so every step is a real transition.
    Each episode is seeded from (seed, rank, environment, episode number).

    Args:
        env: A Gymnasium id, `module:id`, or a function that makes one environment.
    """

    def __init__(self, env: EnvSource, count: int = 1, *, seed: int = 0) -> None:
        if count < 1:
            raise InputError(f"There must be at least one environment, not {count}.")
        self._rank = ranks.rank()
        self._episodes = [
            Episodes(make_env(env), "train", (seed, self._rank, index)) for index in range(count)
        ]
        self.observation_space = self._episodes[0].env.observation_space
        self.action_space = self._episodes[0].env.action_space
        self.situation = situation_of(self._episodes)
        """What to act on next."""

    def __len__(self) -> int:
        return len(self._episodes)

    @property
    def observation(self) -> Any:
        """The observations to act on next, [N, ...]."""
        return self.situation.observation

    def step(self, action: Any) -> Transition:
        """Take one action in each environment: an array or tensor [N, ...]."""
        action = nested.to_numpy(np.array(action) if isinstance(action, list) else action)
        if any(np.shape(leaf)[:1] != (len(self),) for leaf in nested.leaves(action)):
            raise InputError(f"There must be one action for each of {len(self)} environments.")
        results: list[Any] = []
        returns, lengths = [], []
        for index, episode in enumerate(self._episodes):
            results.append(result := episode.step(nested.take(action, index)))
            if result.terminated or result.truncated:
                returns.append(episode.score)
                lengths.append(episode.length)
                episode.begin()
        before, self.situation = self.observation, situation_of(self._episodes)
        after, reward, terminated, truncated = nested.stack(results)
        reward = reward.astype(np.float32)
        return Transition(before, action, reward, after, terminated, truncated, returns, lengths)

    def state_dict(self) -> dict[str, Any]:
        return {"rank": self._rank, "episodes": [each.state_dict() for each in self._episodes]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["episodes"]) != len(self):
            raise InputError(f"There were {len(state['episodes'])} environments, not {len(self)}.")
        if state["rank"] != self._rank:
            return  # The job has grown, and this rank has no past of its own to return to.
        pairs = zip(self._episodes, state["episodes"], strict=True)
        if lost := sum(not episode.restore(saved) for episode, saved in pairs):
            message = (
                f"{lost} of {len(self)} environments did not repeat their episodes, and restarted"
            )
            warnings.warn(InexactResumeWarning(message), stacklevel=2)
        self.situation = situation_of(self._episodes)

    def close(self) -> None:
        for episode in self._episodes:
            episode.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
