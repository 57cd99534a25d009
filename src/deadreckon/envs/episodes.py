"""One environment, played episode after episode in a way that can be repeated.

Gymnasium has no general way to save an environment: pickling silently resets MuJoCo's physics,
and breaks Box2D. But an episode is a function of its seed and its actions. So every episode gets
a seed of its own, its actions are kept, and a resume plays them again.
"""

import contextlib
import itertools
import math
import traceback
import weakref
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

import gymnasium as gym
import numpy as np

from deadreckon.arrays import host
from deadreckon.envs.actions import DISCRETE, as_mask
from deadreckon.envs.making import EnvSource, maker_of
from deadreckon.envs.spaces import as_array_space, as_arrays, describe
from deadreckon.envs.wrapper_state import WrapperState, layers_of
from deadreckon.errors import InputError, RunError
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.runtime.seeds import derive_seed
from deadreckon.types import StateDict

Split = Literal["train", "validation", "test"]

_RESET_BY_REPLAY = gym.wrappers.TimeLimit | gym.wrappers.OrderEnforcing
_RETURNS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}
_OPEN: "weakref.WeakValueDictionary[int, Episodes]" = weakref.WeakValueDictionary()


class Result(NamedTuple):
    """What one action led to."""

    observation: Nested
    reward: float
    terminated: bool
    truncated: bool


class Status(NamedTuple):
    """Where an episode stands."""

    observation: Nested
    legal: np.ndarray | None
    length: int
    instruction: str | None  # The latest that an info gave.
    score: float  # The return so far.
    success: bool | None  # Whether it has ever reported success. None if it reports neither.


def blame(error: Exception) -> RunError:
    """What an environment raised, with the line that raised it."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    what = f"{type(error).__name__}: {error}".rstrip(": .")
    where = "" if place.filename == __file__ else f" ({place.filename}, line {place.lineno})"
    return RunError(f"The environment raised {what}{where}.")


def episode_seed(split: Split, *keys: int) -> int:
    """A 31-bit seed. Its two lowest bits name the split, so that splits never share one."""
    return derive_seed("episode", *keys) % 2**29 * 4 + get_args(Split).index(split)


def success_in(info: Mapping[str, object]) -> bool | None:
    """What "success" or "is_success" says, if either is there. Of several goals, all count."""
    said = [info[key] for key in ("success", "is_success") if info.get(key) is not None]
    reached = (all(host(goal).all() for goal in nested.leaves(value)) for value in said)
    return any(reached) if said else None


class Episodes:
    """An environment with what it takes to return to this moment. `keys` decide its seeds."""

    legal: np.ndarray | None
    instruction: str | None
    score: float
    length: int
    success: bool | None

    def __init__(self, env: gym.Env, split: Split, keys: tuple[int, ...]) -> None:
        self.observation_space = as_array_space(env.observation_space)
        describe(self.observation_space)  # Refuses a space whose values we cannot hold.
        self.env, self._split, self._keys = env, split, keys
        self._number, self._action_space = -1, env.action_space
        self._saves_itself = all(map(env.has_wrapper_attr, ["state_dict", "load_state_dict"]))
        *wrappers, self._inner = layers_of(env)
        if self._saves_itself:
            wrappers = [*itertools.takewhile(lambda w: not hasattr(w, "state_dict"), wrappers)]
        else:
            wrappers = [each for each in wrappers if not isinstance(each, _RESET_BY_REPLAY)]
        self._wrappers = WrapperState(wrappers, containers=self._saves_itself)
        self._keeps_actions = split == "train" and not self._saves_itself
        self._one_integer = isinstance(env.action_space, gym.spaces.Discrete)
        self._takes_masks = isinstance(env.action_space, DISCRETE)
        self._has_mask_method = env.has_wrapper_attr("action_masks")
        self._has_turns = env.has_wrapper_attr("to_play")
        self.begin()

    @property
    def status(self) -> Status:
        return Status(
            self.observation, self.legal, self.length, self.instruction, self.score, self.success
        )

    def begin(self, keys: tuple[int, ...] | None = None) -> None:
        """Start the next episode, or the first of those that new `keys` decide."""
        self._keys, self._number = (keys, 0) if keys else (self._keys, self._number + 1)
        self._reset()

    def step(self, action: Nested) -> Result:
        given = int(action) if self._one_integer else nested.apply(np.array, action)
        observation, reward, terminated, truncated, info = self._call("step", given)
        try:
            reward = reward if type(reward) is float else float(host(reward).item())
            terminated, truncated = bool(terminated), bool(truncated)
        except (TypeError, ValueError):
            raise _at_fault(
                f"Its reward, terminated and truncated must each be one number, and are "
                f"{reward!r:.40}, {terminated!r:.40} and {truncated!r:.40}."
            ) from None
        if not math.isfinite(reward):
            raise RunError(f"The environment gave a reward of {reward}, which is not finite.")
        self.score, self.length = self.score + reward, self.length + 1
        self._observe(observation, info, ended=terminated or truncated)
        if info and isinstance(instruction := info.get("instruction"), str) and instruction:
            self.instruction = instruction
        if info and (success := success_in(info)) is not None:
            self.success = success or bool(self.success)
        if self._keeps_actions:
            self._actions.append(action if np.isscalar(action) else nested.apply(np.array, action))
        return Result(self.observation, reward, terminated, truncated)

    def state_dict(self) -> StateDict:
        return {
            "number": self._number,
            "actions": nested.stack(self._actions) if self._actions else None,
            "own": self._call("state_dict") if self._saves_itself else None,
            "wrappers": self._wrappers.state_dict() if self._saves_itself else self._before_reset,
            "observation": self.observation,
            "legal": self.legal,
            "score": self.score,
            "length": self.length,
            "success": self.success,
            "instruction": str(self.instruction) if isinstance(self.instruction, str) else None,
        }

    def restore(self, state: StateDict) -> bool:
        """Return to a saved moment. If that fails, restart its episode and return False."""
        self._number, wrappers = state["number"], state.get("wrappers", {})
        if self._saves_itself and state["own"] is not None:
            self._reset()
            self._call("load_state_dict", state["own"])
            self._wrappers.load_state_dict(wrappers)
            self.observation, self.legal = state["observation"], state["legal"]
            self.score, self.length = state["score"], state["length"]
            self.success = state.get("success")
            self.instruction = state.get("instruction") or self.instruction
            for layer in layers_of(self.env):  # Not every checkpoint has the wrappers' state.
                if isinstance(layer, gym.wrappers.TimeLimit):
                    vars(layer)["_elapsed_steps"] = self.length
            return True
        self._wrappers.load_state_dict(wrappers)
        self._reset()
        # An episode that has gone another way may well refuse the old actions.
        with contextlib.suppress(RunError):
            if self._repeats(state):
                return True
        self._reset()
        return False

    def close(self) -> None:
        _OPEN.pop(id(self._inner), None)
        self.env.close()

    def _repeats(self, state: StateDict) -> bool:
        for index in range(state["length"] if state["actions"] is not None else 0):
            result = self.step(nested.take(state["actions"], index))
            if result.terminated or result.truncated:
                return False
        now = self.observation, self.score, self.length
        saved = state["observation"], state["score"], state["length"]
        return all(nested.leaves(nested.apply(np.array_equal, now, saved)))

    def _reset(self) -> None:
        self._actions: list[Nested] = []
        self._player: object = None
        self.score, self.length, self.success = 0.0, 0, None
        self._before_reset = {} if self._saves_itself else self._wrappers.state_dict()
        seed = episode_seed(self._split, *self._keys, self._number)
        observation, info = self._call("reset", seed=seed)
        self._observe(observation, info, ended=False)
        self.instruction = info.get("instruction")

    def _call(self, method: str, *arguments: object, **keywords: object) -> Any:
        try:
            found = getattr(self.env, method, None) or self.env.get_wrapper_attr(method)
            result = found(*arguments, **keywords)
        except Exception as error:
            if method in _RETURNS and "values to unpack (expected" in str(error):
                raise _old_interface(method, f" ({error})") from error  # Met by a wrapper.
            if method == "reset" and "unexpected keyword argument" in str(error):
                raise _old_interface(method, f" ({error})") from error
            raise blame(error) from error
        wanted = _RETURNS.get(method)
        if wanted and not (isinstance(result, (tuple, list)) and len(result) == len(wanted)):
            got = len(result) if isinstance(result, tuple) else 1
            raise _old_interface(method, f" (expected {len(wanted)}, got {got})")
        return result

    def _observe(self, observation: Nested, info: dict, ended: bool) -> None:
        if not hasattr(info, "get"):
            raise _at_fault(f"Its info is {info!r:.80}, and must be a dict.")
        if not ended:
            self._refuse_turns(observation, info)
        masked = self._takes_masks and not ended
        self.info, mask = info, self._mask(observation, info) if masked else None
        try:
            self.observation = as_arrays(self.observation_space, observation)
            self.legal = None if mask is None else as_mask(self._action_space, mask, "Its mask")
        except InputError as error:
            raise _at_fault(str(error)) from None

    def _refuse_turns(self, observation: Nested, info: dict) -> None:
        """An agent that took both sides of a game for one would help its opponent."""
        if (player := info.get("to_play")) is None and type(observation) is dict:
            player = observation.get("to_play")
        if player is None and self._has_turns:
            player = self.env.get_wrapper_attr("to_play")
        if player is None:
            return
        player = host(player() if callable(player) else player).tolist()
        if self.length and self._player not in (None, player):
            raise InputError(
                "The environment's to_play changes, so it is a game for several players, and an "
                "environment has only one. Write it as a deadreckon.games.Game."
            )
        self._player = player

    def _mask(self, observation: Nested, info: dict) -> object:
        if (mask := info.get("action_mask")) is None and self._has_mask_method:
            mask = self._call("action_masks")
        if mask is None and isinstance(observation, dict):
            return observation.get("action_mask")
        return mask


def open_episodes(
    source: EnvSource, split: Split, keys: tuple[int, ...], render: bool = False, index: int = 0
) -> Episodes:
    """A new environment at the start of an episode. It is closed again if that fails."""
    env = maker_of(source).make(index, render)
    if id(env.unwrapped) in _OPEN:
        raise InputError(
            "The factory returned an environment that is already in use. It must make a new one "
            "each time that it is called."
        )
    if render and env.render_mode is None and "rgb_array" in env.metadata.get("render_modes", ()):
        env.unwrapped.render_mode = "rgb_array"  # For a factory that cannot pass it on.
    try:
        episodes = _OPEN[id(env.unwrapped)] = Episodes(env, split, keys)
    except BaseException:
        env.close()
        raise
    return episodes


def _at_fault(how: str) -> RunError:
    return RunError(f"The environment is at fault. {how}")


def _old_interface(method: str, detail: str) -> RunError:
    call = "reset(seed=, options=)" if method == "reset" else "step(action)"
    return _at_fault(
        f"It seems to have Gym's old interface{detail}. In Gymnasium, {call} returns "
        f"({', '.join(_RETURNS[method])})."
    )
