"""Gymnasium's vector environments, taken apart into single ones.

A vector environment resets its copies from one shared seed, and by default spends a step on each
reset. Taken apart, each episode gets its own seed, so it can be resumed and kept out of the tests.
"""

import contextlib
import copy
import inspect
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, utils

from deadreckon.errors import InputError
from deadreckon.runtime import nested

_log = logging.getLogger("deadreckon")


def take_apart(
    envs: VectorEnv, factory: Callable[..., Any], ours: bool
) -> Sequence[Callable[[], gym.Env]]:
    """A function for each of its copies. `factory` made it, and if it is `ours` it is closed."""
    count, spec = envs.num_envs, envs.spec
    if ours:
        envs.close()
    if type(envs) in (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv):
        makers = vars(envs)["env_fns"]
        if not isinstance(makers, Sequence):  # A spent generator, as from make_vec before 1.4.
            makers = [_maker_from_spec(env) for env in vars(envs)["envs"]]
        for make, original in zip(makers, vars(envs).get("envs", ()), strict=False):
            with make() as env:
                _warn_of_edits(original.unwrapped, env.unwrapped)
        return makers
    if spec and envs is envs.unwrapped:
        kwargs = {key: value for key, value in spec.kwargs.items() if key != "num_envs"}
        factory = partial(gym.make_vec, spec.id, num_envs=1, **kwargs)
        with contextlib.closing(factory(num_envs=count)) as remade:
            _warn_of_edits(envs, remade)
    elif "num_envs" in inspect.signature(factory).parameters:
        factory = partial(factory, num_envs=1)
    else:
        factory = factory if ours else partial(copy.deepcopy, envs)
        if count > 1:
            _log.warning(
                "Each copy will be a whole %s, of whose %d environments only the first is used. "
                "To avoid that work, pass a function that takes num_envs.",
                *(type(envs).__name__, count),
            )
    return [lambda: _FirstOf(factory())] * count


def _maker_from_spec(env: gym.Env) -> Callable[[], gym.Env]:
    if env.spec is None:
        raise InputError("Give the vector environment its functions as a list, not a generator.")
    return partial(gym.make, env.spec)


def _warn_of_edits(original: object, remade: object) -> None:
    numbers = {k: v for k, v in vars(remade).items() if isinstance(v, float | int | str)}
    edited = [
        k for k, v in numbers.items() if k != "closed" and np.any(vars(original).get(k, v) != v)
    ]
    if edited:
        _log.warning(
            "A vector environment's copies are made anew, without what was set on them later: %s. "
            "Set that in the function that makes each copy.",
            ", ".join(edited),
        )


class _FirstOf(gym.Env):
    """A vector environment's first copy. Any others are given the same actions, and ignored."""

    def __init__(self, envs: VectorEnv) -> None:
        self.envs, self.metadata, self.render_mode = envs, envs.metadata, envs.render_mode
        self.observation_space = envs.single_observation_space
        self.action_space = envs.single_action_space
        self.spec = envs.spec

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[object, dict]:
        observations, infos = self.envs.reset(seed=seed, options=options)
        return self._first(observations), _first_info(infos)

    def step(self, action: object) -> tuple[object, float, bool, bool, dict]:
        actions = nested.stack([action] * self.envs.num_envs)
        observations, rewards, terminated, truncated, infos = self.envs.step(actions)
        info, ended = _first_info(infos), np.logical_or(terminated, truncated)
        manual = self.metadata.get("autoreset_mode") is gym.vector.AutoresetMode.DISABLED
        if manual and ended.any() and not ended[0]:
            self.envs.reset(options={"reset_mask": ended})
        # One that resets within the step has put the true last observation into its info.
        observation = info.get("final_obs", self._first(observations))
        return observation, rewards[0], terminated[0], truncated[0], info.get("final_info", info)

    def render(self) -> Any:
        return (self.envs.render() or [None])[0]

    def close(self) -> None:
        self.envs.close()

    def _first(self, observations: object) -> object:
        return next(utils.iterate(self.envs.observation_space, observations))


def _first_info(infos: dict) -> dict:
    """Under "_NAME" is a flag for each copy that has NAME."""
    return {
        name: _first_info(values) if isinstance(values, dict) else values[0]
        for name, values in infos.items()
        if isinstance(values, dict | np.ndarray) and not name.startswith("_")
        if infos.get(f"_{name}", [True])[0]
    }
