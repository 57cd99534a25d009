"""One environment, played episode after episode in a way that can be repeated.

Gymnasium has no general way to save an environment: pickling silently resets MuJoCo's physics,
and breaks Box2D. But an episode is a function of its seed and its actions. So every episode gets
a seed of its own, its actions are kept, and a resume plays them again.
"""

import math
from typing import Any, Literal, NamedTuple, get_args

import gymnasium as gym
import numpy as np

from deadreckon.envs.spaces import as_arrays, describe
from deadreckon.errors import InputError, RunError
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import derive_seed

Split = Literal["train", "validation", "test"]


class Result(NamedTuple):
    """What one action led to."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool


def episode_seed(split: Split, *keys: int) -> int:
    """A 31-bit seed. Its two lowest bits name the split, so that splits never share one."""
    return derive_seed("episode", *keys) % 2**29 * 4 + get_args(Split).index(split)


class Episodes:
    """An environment with what it takes to return to this moment. `keys` decide its seeds."""

    def __init__(self, env: gym.Env, split: Split, keys: tuple[int, ...]) -> None:
        describe(env.observation_space)  # Refuses a space whose values we cannot hold.
        self.env, self._split, self._keys = env, split, keys
        self._number = -1
        self.legal: np.ndarray | None = None
        self.begin()

    def begin(self) -> None:
        """Start the next episode."""
        self._number += 1
        self._reset()

    def step(self, action: Any) -> Result:
        result = self._advance(action)
        if not self._saves_itself:
            self._actions.append(nested.apply(np.array, action))
        return result

    def state_dict(self) -> dict[str, Any]:
        return {
            "number": self._number,
            "actions": nested.stack(self._actions) if self._actions else None,
            "own": self.env.get_wrapper_attr("state_dict")() if self._saves_itself else None,
            "observation": self.observation,
            "legal": self.legal,
            "score": self.score,
            "length": self.length,
        }

    def restore(self, state: dict[str, Any]) -> bool:
        """Return to a saved moment. If that fails, restart its episode and return False."""
        self._number = state["number"]
        self._reset()
        if self._saves_itself and state["own"] is not None:
            self.env.get_wrapper_attr("load_state_dict")(state["own"])
            self.observation, self.legal = state["observation"], state["legal"]
            self.score, self.length = state["score"], state["length"]
            _set_elapsed_steps(self.env, self.length)
            return True
        for index in range(state["length"] if state["actions"] is not None else 0):
            result = self.step(nested.take(state["actions"], index))
            if result.terminated or result.truncated:
                break
        else:
            same = nested.apply(np.array_equal, self.observation, state["observation"])
            if all(nested.leaves(same)) and self.score == state["score"]:
                return True
        self._reset()
        return False

    def _reset(self) -> None:
        seed = episode_seed(self._split, *self._keys, self._number)
        self._saves_itself = self.env.has_wrapper_attr("load_state_dict")
        self._actions: list[Any] = []
        self.score, self.length = 0.0, 0
        self._observe(*self.env.reset(seed=seed))

    def _advance(self, action: Any) -> Result:
        discrete = isinstance(self.env.action_space, gym.spaces.Discrete)
        given = int(action) if discrete else nested.apply(np.array, action)
        observation, reward, terminated, truncated, info = self.env.step(given)
        reward = float(np.asarray(reward).item())
        if not math.isfinite(reward):
            raise RunError(f"The environment gave a reward of {reward}, which is not finite.")
        self.score, self.length = self.score + reward, self.length + 1
        self._observe(observation, info)
        return Result(self.observation, reward, bool(terminated), bool(truncated))

    def _observe(self, observation: Any, info: dict[str, Any]) -> None:
        try:
            self.observation = as_arrays(self.env.observation_space, observation)
        except InputError as error:
            raise RunError(f"The environment is at fault. {error}") from None
        mask = info.get("action_mask")
        self.legal = None if mask is None else np.array(mask, bool)
        self.info = info


def _set_elapsed_steps(env: gym.Env, steps: int) -> None:
    """An environment's own state does not cover the time limit that Gymnasium wraps it in."""
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            vars(env)["_elapsed_steps"] = steps
        env = env.env
