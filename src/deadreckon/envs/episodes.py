"""One environment, played episode after episode in a way that can be repeated.

Gymnasium has no general way to save an environment: pickling silently resets MuJoCo's physics,
and breaks Box2D. But an episode is a function of its seed and its actions. So every episode gets
a seed of its own, its actions are kept, and a resume plays them again.
"""

import contextlib
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import gymnasium as gym
import numpy as np

from deadreckon.arrays import host
from deadreckon.envs.actions import as_mask, dimensions
from deadreckon.envs.faults import at_fault, blame
from deadreckon.envs.global_draws import GlobalDraws
from deadreckon.envs.spaces import as_array_space, converter, describe
from deadreckon.envs.step import EpisodeProgress
from deadreckon.envs.wrapper_state import WrapperState, layers_of, saves_itself
from deadreckon.errors import InputError, RunError
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.runtime.seeds import derive_seed
from deadreckon.types import StateDict

Split = Literal["train", "validation", "test"]

SUCCESS = "success", "is_success"
_INFO_KEYS = frozenset([*SUCCESS, "action_mask", "instruction", "to_play"])  # Those that we read.
_NUMBERS = float, int, np.floating, np.integer
_SPLITS = get_args(Split)
_RESET_BY_REPLAY = gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing
_OPEN: "weakref.WeakValueDictionary[int, Episodes]" = weakref.WeakValueDictionary()


class Call(NamedTuple):
    """A use of `Envs.call`, which a resume makes again."""

    name: str
    arguments: tuple[object, ...]
    keywords: dict[str, object]


def with_calls(
    actions: Iterable[Nested], calls: Sequence[Call], times: Sequence[int]
) -> Iterator[Nested]:
    """The actions since a reset, with each of `calls` in its place: after `times` of them."""
    waiting = [*zip(times, calls, strict=True)]
    for time, action in enumerate(actions):
        while waiting and waiting[0][0] <= time:
            yield waiting.pop(0)[1]
        yield action
    yield from (call for _, call in waiting)


def episode_seed(split: Split, *keys: int) -> int:
    """A 31-bit seed. Its two lowest bits name the split, so that splits never share one."""
    return derive_seed("episode", *keys) % 2**29 * 4 + _SPLITS.index(split)


def success_in(info: Mapping[str, object]) -> bool | None:
    """What "success" or "is_success" says, if either is there. Of several goals, all count."""
    said = [info[key] for key in SUCCESS if info.get(key) is not None]
    reached = (all(host(goal).all() for goal in nested.leaves(value)) for value in said)
    return any(reached) if said else None


class Episodes:
    """An environment with what it takes to return to this moment. `keys` decide its seeds."""

    observation: Nested
    legal: np.ndarray | None
    info: dict
    instruction: str | None  # The latest that an info gave.
    score: float
    length: int
    success: bool | None
    _call_times: list[int]  # For each call since the reset, the steps before it.

    def __init__(self, env: gym.Env, split: Split, keys: tuple[int, ...]) -> None:
        self.observation_space = as_array_space(env.observation_space)
        describe(self.observation_space)  # Refuses a space whose values we cannot hold.
        self.env, self._split, self._keys = env, split, keys
        self._number, self._action_space = -1, env.action_space
        self._as_arrays, self._draws = converter(self.observation_space), GlobalDraws()
        self._saves_itself = saves_itself(env)
        self._inner, self._wrappers = env.unwrapped, WrapperState(env, skipped=_RESET_BY_REPLAY)
        self._keeps_actions = split == "train" and not self._saves_itself
        self._one_integer = isinstance(env.action_space, gym.spaces.Discrete)
        self._takes_masks = bool(dimensions(env.action_space))
        self._has_mask_method = self._takes_masks and env.has_wrapper_attr("action_masks")
        self._has_turns = env.has_wrapper_attr("to_play")
        self._looks_beyond_info = (
            self._has_mask_method
            or self._has_turns
            or isinstance(env.observation_space, gym.spaces.Dict)
        )
        self._calls_made = 0
        self.begin()

    @property
    def progress(self) -> EpisodeProgress:
        return EpisodeProgress(self.score, self.length, self.success)

    def begin(self, keys: tuple[int, ...] | None = None) -> None:
        """Start the next episode, or the first of those that new `keys` decide."""
        if keys == self._keys and self._number == self.length == 0:
            return  # It is about to begin already.
        self._keys, self._number = (keys, 0) if keys else (self._keys, self._number + 1)
        self._reset()

    def step(self, action: Nested) -> tuple[float, bool, bool]:
        """The reward, terminated and truncated. `action` is kept, so it must not change later."""
        self.length = length = self.length + 1
        given = int(action) if self._one_integer else _copy(action)
        try:
            if length < self._next_watch:
                observation, reward, terminated, truncated, info = self.env.step(given)
            else:
                observation, reward, terminated, truncated, info = self._isolated_step(given)
        except Exception as error:
            raise blame(error, "step") from error
        if not (type(reward) is float and type(terminated) is type(truncated) is bool):
            reward, terminated, truncated = _plain_outcome(reward, terminated, truncated)
        if not math.isfinite(reward):
            raise RunError(f"The environment gave a reward of {reward}, which is not finite.")
        self.score += reward
        self._observe(observation, info, terminated, truncated)
        if self._keeps_actions:
            self._actions.append(action)
        return reward, terminated, truncated

    def call(self, call: Call) -> object:
        """Call a method of the environment or of a wrapper, or read an attribute."""
        found = self._use("get_wrapper_attr", call.name)
        if callable(found):
            work = partial(self._use, call.name, *call.arguments, **call.keywords)
            found = self._draws.isolate(work, (*self._keys, self._calls_made), watch=True)
        self._plan_watch()
        self._calls_made += 1
        self._call_times.append(self.length)
        return found

    def state_dict(self) -> StateDict:
        return {
            "number": self._number,
            "actions": nested.stack(self._actions) if self._actions else None,
            "own": self._use("state_dict") if self._saves_itself else None,
            "wrappers": self._wrappers.state_dict() if self._saves_itself else self._before_reset,
            "observation": self.observation,
            "legal": self.legal,
            "score": self.score,
            "length": self.length,
            "success": self.success,
            "instruction": str(self.instruction) if isinstance(self.instruction, str) else None,
            "call_times": [*self._call_times],
            "global_draws": self._draws.used,
        }

    def restore(self, state: StateDict, calls: Sequence[Call]) -> bool:
        """Return to a saved moment. If that fails, restart its episode and return False."""
        self._number, wrappers = state["number"], state.get("wrappers", {})
        self._draws.used = state.get("global_draws", self._draws.used)
        is_whole = self._saves_itself and state["own"] is not None
        times = [] if is_whole else state.get("call_times", [])
        self._catch_up(calls[: len(calls) - len(times)])
        if is_whole:
            self._reset()
            self._use("load_state_dict", state["own"])
            self._wrappers.load_state_dict(wrappers)
            self.observation, self.legal = state["observation"], state["legal"]
            self.score, self.length = state["score"], state["length"]
            self.success, self._call_times = state.get("success"), [*state.get("call_times", [])]
            self.instruction = state.get("instruction") or self.instruction
            for layer in layers_of(self.env):  # Not every checkpoint has the wrappers' state.
                if isinstance(layer, gym.wrappers.TimeLimit):
                    vars(layer)["_elapsed_steps"] = self.length
            self._plan_watch()
            return True
        self._wrappers.load_state_dict(wrappers)
        self._reset()
        # An episode that has gone another way may well refuse the old actions.
        with contextlib.suppress(RunError):
            if self._repeats(state, calls[len(calls) - len(times) :], times):
                return True
        self._catch_up(calls)
        self._reset()
        return False

    def close(self) -> None:
        _OPEN.pop(id(self._inner), None)
        self.env.close()

    def _isolated_step(self, action: Nested) -> Any:
        """The first steps are watched for global draws, and after them one step in 512."""
        length, number = self.length, self._number
        watch = (length + 37 * number) % 512 == 0 or (length <= 2 and not number)
        result = self._draws.isolate(partial(self.env.step, action), (self._seed, length), watch)
        self._plan_watch()
        return result

    def _plan_watch(self) -> None:
        """Set the next step whose global draws have to be isolated or watched."""
        is_close = self._draws.used or (self.length < 2 and not self._number)
        self._next_watch = (
            0 if is_close else self.length + 512 - (self.length + 37 * self._number) % 512
        )

    def _catch_up(self, calls: Sequence[Call]) -> None:
        for call in calls[self._calls_made :]:
            self.call(call)
        self._calls_made = len(calls)

    def _repeats(self, state: StateDict, calls: Sequence[Call], times: Sequence[int]) -> bool:
        count = state["length"] if state["actions"] is not None else 0
        actions = (_copy(nested.take(state["actions"], index)) for index in range(count))
        for event in with_calls(actions, calls, times):
            if isinstance(event, Call):
                self.call(event)
            elif any(self.step(event)[1:]):
                return False
        now = self.observation, self.score, self.length
        saved = state["observation"], state["score"], state["length"]
        return all(nested.leaves(nested.apply(np.array_equal, now, saved)))

    def _reset(self) -> None:
        self._actions: list[Nested] = []
        self._call_times = []
        self._player: object = None
        self.score, self.length, self.success = 0.0, 0, None
        self._before_reset = {} if self._saves_itself else self._wrappers.state_dict()
        self._seed = seed = episode_seed(self._split, *self._keys, self._number)
        watch = self._number % 128 == 0
        try:
            if watch or self._draws.used:
                result = self._draws.isolate(partial(self.env.reset, seed=seed), (seed, 0), watch)
            else:
                result = self.env.reset(seed=seed)
            observation, info = result if isinstance(result, tuple | list) else [result]
        except Exception as error:
            raise blame(error, "reset") from error
        self._observe(observation, info, False, False)
        self.instruction, self.success = info.get("instruction"), None
        self._plan_watch()

    def _use(self, method: str, *arguments: object, **keywords: object) -> Any:
        try:
            return self.env.get_wrapper_attr(method)(*arguments, **keywords)
        except Exception as error:
            raise blame(error) from error

    def _observe(self, observation: Nested, info: dict, terminated: bool, truncated: bool) -> None:
        self.info, self.legal = info, None
        try:
            self.observation = self._as_arrays(observation)
        except InputError as error:
            raise at_fault(str(error)) from None
        if type(info) is dict and not self._looks_beyond_info and _INFO_KEYS.isdisjoint(info):
            return
        if not hasattr(info, "get"):
            raise at_fault(f"Its info is {info!r:.80}, and must be a dict.")
        if isinstance(instruction := info.get("instruction"), str) and instruction:
            self.instruction = instruction
        if "success" in info or "is_success" in info:
            self.success = self.success if (said := success_in(info)) is None else said
        if not (terminated or truncated):
            self._refuse_turns(observation, info)
        # A value is bootstrapped from a truncated state, too.
        if (
            self._takes_masks
            and not terminated
            and (mask := self._mask(observation, info)) is not None
        ):
            try:
                self.legal = as_mask(self._action_space, mask, "Its mask", ended=truncated)
            except InputError as error:
                raise at_fault(str(error)) from None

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
            mask = self._use("action_masks")
        if mask is None and isinstance(observation, dict):
            return observation.get("action_mask")
        return mask


def open_episodes(env: gym.Env, split: Split, keys: tuple[int, ...]) -> Episodes:
    """A new environment at the start of an episode. It is closed if that fails."""
    if id(env.unwrapped) in _OPEN:
        raise InputError(
            "The factory returned an environment that is already in use. It must make a new one "
            "each time that it is called."
        )
    try:
        episodes = _OPEN[id(env.unwrapped)] = Episodes(env, split, keys)
    except BaseException:
        env.close()
        raise
    return episodes


def _plain_outcome(reward: Any, terminated: Any, truncated: Any) -> tuple[float, bool, bool]:
    try:
        number = reward if isinstance(reward, _NUMBERS) else host(reward).item()
        return float(number), bool(terminated), bool(truncated)
    except (TypeError, ValueError):
        raise at_fault(
            f"Its reward, terminated and truncated must each be one number, and are "
            f"{reward!r:.40}, {terminated!r:.40} and {truncated!r:.40}."
        ) from None


def _copy(action: Nested) -> Nested:
    return action.copy() if type(action) is np.ndarray else nested.apply(np.array, action)
