"""Gymnasium's normalising wrappers, whose job an agent takes over.

A wrapper keeps its statistics in each copy of the environment, and starts them afresh in every new
one. A policy that was trained behind it would be wrong anywhere else, and scores would be in units
that drift. So they are switched off, and the policy keeps the statistics, beside its weights.
"""

from typing import Any

import gymnasium as gym
import numpy as np

from deadreckon.envs.simulator import copies_in
from deadreckon.envs.wrapper_state import layers_of
from deadreckon.errors import InputError

_SINGLE, _VECTOR = gym.wrappers, gym.wrappers.vector
_OBSERVATIONS = _SINGLE.NormalizeObservation, _VECTOR.NormalizeObservation
_REWARDS = _SINGLE.NormalizeReward, _VECTOR.NormalizeReward
_OF_REWARDS = gym.RewardWrapper, gym.vector.VectorRewardWrapper
_OF_OBSERVATIONS = gym.ObservationWrapper, gym.vector.VectorObservationWrapper
# These only rearrange an observation, so they mean the same before and after it is standardised.
_REARRANGING = "Flatten", "Reshape", "Dtype", "TimeAware", "Delay", "Filter"
_MARK = "_standardised_by_the_policy"


def switch_off_normalisers(env: Any) -> None:
    """Those whose statistics are frozen stay, as they are the same everywhere."""
    for copy in copies_in(env):
        switch_off_normalisers(copy)
    if isinstance(inner := [*layers_of(env)][-1], gym.vector.AsyncVectorEnv) and any(
        inner.call("has_wrapper_attr", "update_running_mean")
    ):
        raise InputError(
            "The copies of this AsyncVectorEnv normalise in processes of their own, where a policy "
            "cannot keep their statistics. Leave those wrappers out: agents normalise by default."
        )
    standardised = scaled = False
    for layer in reversed([*layers_of(env)]):
        if isinstance(layer, _OBSERVATIONS) and layer.update_running_mean:
            _make_identity(layer, layer.obs_rms)
            setattr(layer, _MARK, standardised := True)
        elif isinstance(layer, _REWARDS) and layer.update_running_mean:
            _make_identity(layer, layer.return_rms)
            scaled = True
        elif scaled and isinstance(layer, _OF_REWARDS):
            _switch_off_clipping(layer, "reward")
        elif standardised and _changes_numbers(layer):
            _switch_off_clipping(layer, "observation")


def had_normaliser(env: Any) -> bool:
    """Whether the policy has to standardise what `env` gives, in a wrapper's place."""
    layers = [layer for each in (env, *copies_in(env)) for layer in layers_of(each)]
    return any(hasattr(layer, _MARK) for layer in layers)


def _changes_numbers(layer: object) -> bool:
    return isinstance(layer, _OF_OBSERVATIONS) and not type(layer).__name__.startswith(_REARRANGING)


def _make_identity(layer: Any, statistics: Any) -> None:
    layer.update_running_mean, layer.epsilon = False, 0.0
    statistics.mean, statistics.var = np.zeros_like(statistics.mean), np.ones_like(statistics.var)


def _switch_off_clipping(layer: Any, what: str) -> None:
    """A clip to a few deviations, as is usual after a normaliser, would ruin raw values."""
    is_vector = isinstance(layer, gym.vector.VectorEnv)
    method, rows = (f"{what}s", (layer.num_envs,)) if is_vector else (what, ())
    shape = rows if what == "reward" else layer.env.observation_space.shape
    for value in (-0.75, 0.25, 0.5):
        small = np.full(shape, value, np.float32)
        if not np.array_equal(getattr(layer, method)(small.copy()), small):
            raise InputError(
                f"{type(layer).__name__} changes {what}s that a wrapper has normalised, and a "
                "policy could not do the same on its own. Leave the normaliser out: agents "
                "normalise by default."
            )
    setattr(layer, method, _unchanged)


def _unchanged(value: object) -> object:
    return value
