"""Environments with goals, as in Gymnasium-Robotics: what a step would pay for another goal."""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from deadreckon.arrays import host
from deadreckon.envs.simulator import attribute, copies_in
from deadreckon.envs.vector import Envs
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested


def has_goals(env: Any) -> bool:
    space = attribute(env, "single_observation_space") or attribute(env, "observation_space")
    groups = getattr(space, "spaces", ())
    return "achieved_goal" in groups and "desired_goal" in groups and callable(_compute_reward(env))


class GoalRewards:
    """The environment's `compute_reward` for goals [B, ...], whether or not it takes a batch."""

    def __init__(self, envs: Envs) -> None:
        self._envs = envs
        self._takes_batches: bool | None = None

    def __call__(self, achieved: Nested, desired: Nested) -> np.ndarray:
        goals = achieved, desired
        if isinstance(nested.leaves(self._envs.observation)[0], np.ndarray):
            goals = nested.apply(host, goals)
        if self._takes_batches is None:
            self._takes_batches = self._envs.inspect(partial(_takes_batches, *goals))
        return self._envs.inspect(partial(_at_once if self._takes_batches else _one_by_one, *goals))


def _compute_reward(env: gym.Env) -> Any:
    return attribute((copies_in(env) or [env])[0], "compute_reward")


def _at_once(achieved: Nested, desired: Nested, env: gym.Env) -> np.ndarray:
    infos = np.full(len(nested.leaves(achieved)[0]), {})
    return host(_compute_reward(env)(achieved, desired, infos)).astype(np.float32).ravel()


def _one_by_one(achieved: Nested, desired: Nested, env: gym.Env) -> np.ndarray:
    rows, compute = range(len(nested.leaves(achieved)[0])), _compute_reward(env)
    found = (compute(*nested.take((achieved, desired), row), {}) for row in rows)
    return np.array([host(reward).item() for reward in found], np.float32)


def _takes_batches(achieved: Nested, desired: Nested, env: gym.Env) -> bool:
    """Tried on a batch in which some goals are reached, and of a size that no goal has."""
    rows = np.zeros(1 + sum(leaf[0].reshape(-1).shape[0] for leaf in nested.leaves(achieved)), int)
    reached, missed = nested.take((achieved, desired), rows)
    goals = nested.concatenate([(reached, missed), (reached, reached)])
    try:
        together = _at_once(*goals, env)
    except Exception:
        return False
    try:
        apart = _one_by_one(*goals, env)
    except Exception:  # A batched simulator may take nothing else.
        return True
    return together.shape == apart.shape and np.allclose(together, apart)
