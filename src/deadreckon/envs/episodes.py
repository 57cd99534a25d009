"""One environment, played episode after episode in a way that can be repeated.

Gymnasium has no general way to save an environment: pickling silently resets MuJoCo's physics,
and breaks Box2D. But an episode is a function of its seed and its actions. So every episode gets
a seed of its own, its actions are kept, and a resume plays them again.
"""

import contextlib
import math
import traceback
from typing import Any, Literal, NamedTuple, get_args

import gymnasium as gym
import numpy as np

from deadreckon.envs.making import EnvSource, make_env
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


class Moment(NamedTuple):
    """Where an episode stands."""

    observation: Any
    legal: np.ndarray | None
    length: int
    instruction: str | None  # From the info of its reset.


def blame(error: Exception) -> RunError:
    """What an environment raised, with the line that raised it."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    what = f"{type(error).__name__}: {error}".rstrip(": .")
    return RunError(f"The environment raised {what} ({place.filename}, line {place.lineno}).")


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

    @property
    def moment(self) -> Moment:
        return Moment(self.observation, self.legal, self.length, self.instruction)

    def begin(self, keys: tuple[int, ...] | None = None) -> None:
        """Start the next episode, or the first of those that new `keys` decide."""
        self._keys, self._number = (keys, 0) if keys else (self._keys, self._number + 1)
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
            "own": self._own("state_dict") if self._saves_itself else None,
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
            self._own("load_state_dict", state["own"])
            self.observation, self.legal = state["observation"], state["legal"]
            self.score, self.length = state["score"], state["length"]
            _set_elapsed_steps(self.env, self.length)
            return True
        # An episode that has gone another way may well refuse the old actions.
        with contextlib.suppress(RunError):
            if self._repeats(state):
                return True
        self._reset()
        return False

    def close(self) -> None:
        self.env.close()

    def _own(self, method: str, *arguments: Any) -> Any:
        try:
            return self.env.get_wrapper_attr(method)(*arguments)
        except Exception as error:
            raise blame(error) from error

    def _repeats(self, state: dict[str, Any]) -> bool:
        for index in range(state["length"] if state["actions"] is not None else 0):
            result = self.step(nested.take(state["actions"], index))
            if result.terminated or result.truncated:
                return False
        now = self.observation, self.score, self.length
        saved = state["observation"], state["score"], state["length"]
        return all(nested.leaves(nested.apply(np.array_equal, now, saved)))

    def _reset(self) -> None:
        seed = episode_seed(self._split, *self._keys, self._number)
        self._saves_itself = all(map(self.env.has_wrapper_attr, ["state_dict", "load_state_dict"]))
        self._actions: list[Any] = []
        self.score, self.length = 0.0, 0
        try:
            observation, info = self.env.reset(seed=seed)
        except Exception as error:
            raise blame(error) from error
        self._observe(observation, info)
        self.instruction: str | None = info.get("instruction")

    def _advance(self, action: Any) -> Result:
        discrete = isinstance(self.env.action_space, gym.spaces.Discrete)
        given = int(action) if discrete else nested.apply(np.array, action)
        try:
            observation, reward, terminated, truncated, info = self.env.step(given)
            reward = float(np.asarray(reward).item())
        except Exception as error:
            raise blame(error) from error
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
        if not hasattr(info, "get"):
            raise RunError(
                f"The environment is at fault. Its info is {info!r}, and must be a dict."
            )
        mask, actions = info.get("action_mask"), self.env.action_space
        self.info, self.legal = info, None
        if mask is not None and isinstance(actions, gym.spaces.Discrete):
            self.legal = np.array(mask, bool)
            if self.legal.shape != (actions.n,):
                raise RunError(
                    f"The environment's action_mask has shape {self.legal.shape}, and needs a "
                    f"flag for each of {actions.n} actions."
                )


def open_episodes(
    source: EnvSource, split: Split, keys: tuple[int, ...], render: bool = False
) -> Episodes:
    """A new environment at the start of an episode. It is closed again if that fails."""
    env = make_env(source, render=render)
    try:
        return Episodes(env, split, keys)
    except BaseException:
        env.close()
        raise


def _set_elapsed_steps(env: gym.Env, steps: int) -> None:
    """An environment's own state does not cover the time limit that Gymnasium wraps it in."""
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            vars(env)["_elapsed_steps"] = steps
        env = env.env
