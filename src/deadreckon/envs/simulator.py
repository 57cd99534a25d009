"""A batched simulator's own interface: its conventions, and checks of what it returns.

It may be a Gymnasium vector environment, or anything with `num_envs` and the spaces of one row,
as in EnvPool, Isaac Lab and ManiSkill. Tensors stay on their device.
"""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from deadreckon.arrays import host
from deadreckon.envs.actions import as_masks, dimensions
from deadreckon.envs.episodes import SUCCESS, Call
from deadreckon.envs.faults import at_fault, blame
from deadreckon.envs.infos import Infos
from deadreckon.envs.spaces import as_array_space, as_batch, describe
from deadreckon.envs.wrapper_state import layers_of
from deadreckon.errors import InputError, RunError
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested

_CPU = torch.device("cpu")
_MOST_DRAWN = 16


def attribute(env: object, name: str) -> Any:
    """That of the outermost layer which has it, or None."""
    return next((getattr(each, name) for each in layers_of(env) if hasattr(each, name)), None)


def close(env: object) -> None:
    if method := attribute(env, "close"):
        method()


def copies_in(env: object) -> list[gym.Env]:
    """Those of a SyncVectorEnv, under any wrappers."""
    *_, inner = layers_of(env)
    return inner.envs if isinstance(inner, gym.vector.SyncVectorEnv) else []


def is_batched(env: object) -> bool:
    names = "num_envs", "single_action_space", "step"
    return all(attribute(env, name) is not None for name in names)


class Simulator:
    def __init__(self, env: Any) -> None:
        self.env, self.count = env, int(attribute(env, "num_envs"))
        self.observation_space = as_array_space(attribute(env, "single_observation_space"))
        self.action_space: gym.Space = attribute(env, "single_action_space")
        describe(self.observation_space)  # Refuses a space whose values we cannot hold.
        self._takes_masks = bool(dimensions(self.action_space))
        self._copies_have_masks: bool | None = None
        self.device: torch.device | None = None
        """Where its tensors are. None if it uses NumPy."""
        # Gymnasium's own classes share one metadata dict between instances, so theirs may be stale.
        declared = attribute(env, "autoreset_mode")
        declared = declared or (attribute(env, "metadata") or {}).get("autoreset_mode")
        self.declared_mode = declared and AutoresetMode(declared)

    def reset(self, **options: object) -> tuple[Nested, Infos]:
        try:
            observation, info = self.env.reset(**options)
        except Exception as error:
            raise blame(error, "reset") from error
        if "seed" in options:
            tensors = [leaf for leaf in nested.leaves(observation) if torch.is_tensor(leaf)]
            self.device = tensors[0].device if tensors else None
        return self.observations(observation), Infos(info, self.count)

    def step(self, action: Nested) -> tuple[Nested, np.ndarray, np.ndarray, np.ndarray, Infos]:
        """Rewards and flags come to the host, where episodes are counted."""
        try:
            observation, reward, terminated, truncated, info = self.env.step(self.native(action))
        except Exception as error:
            raise blame(error, "step") from error
        reward = self._numbers(reward, "reward").astype(np.float64)
        if not (finite := np.isfinite(reward)).all():
            raise at_fault(f"The reward in row {finite.argmin()} is not finite.")
        flags = self._flags(terminated, "terminated"), self._flags(truncated, "truncated")
        return self.observations(observation), reward, *flags, Infos(info, self.count)

    def call(self, call: Call) -> object:
        found, forward = attribute(self.env, call.name), attribute(self.env, "call")
        try:
            if found is None and forward:  # Gymnasium's vector environments pass it to each copy.
                return forward(call.name, *call.arguments, **call.keywords)
            found = getattr(self.env, call.name) if found is None else found
            return found(*call.arguments, **call.keywords) if callable(found) else found
        except Exception as error:
            raise blame(error) from error

    def native(self, arrays: Nested) -> Nested:
        """A copy, in the kind of array that the simulator uses."""
        if self.device is None:
            return nested.to_numpy(arrays)
        return nested.apply(lambda leaf: torch.as_tensor(leaf).to(self.device, copy=True), arrays)

    def observations(
        self, value: Nested, name: str = "observation", rows: np.ndarray | None = None
    ) -> Nested:
        """A checked copy. With `rows`, the values in the other rows do not matter."""
        try:
            return as_batch(self.observation_space, value, self.count, self.device, name, rows)
        except InputError as error:
            raise at_fault(str(error)) from None

    def masks(self, observation: Nested, info: Infos, ended: np.ndarray) -> np.ndarray | None:
        """[N, A], from the info, an `action_masks` method or the observation."""
        if not self._takes_masks:
            return None
        mask, present = info.column("action_mask") or (self._mask_by_method(), None)
        if mask is None and isinstance(observation, Mapping):
            mask = observation.get("action_mask")
        if mask is None:
            return None
        try:
            return as_masks(self.action_space, mask, "Its action_mask", ended, present)
        except InputError as error:
            raise at_fault(str(error)) from None

    def successes(self, info: Infos) -> tuple[np.ndarray, np.ndarray]:
        """Whether each row has succeeded, and whether it says."""
        success, said = np.zeros((2, self.count), bool)
        for values, present in filter(None, map(info.column, SUCCESS)):
            goals = nested.leaves(_without_flags(values))
            if any(np.shape(goal)[:1] != (self.count,) for goal in goals):
                raise at_fault(f"Its success must have a flag for each of {self.count} rows.")
            reached = np.all([host(goal).reshape(self.count, -1).all(1) for goal in goals], 0)
            success, said = success | (reached & present), said | present
        return success, said

    def frame(self) -> object:
        """A picture of the first row."""
        env = (copies_in(self.env) or [self.env])[0]
        inner, modes = env.unwrapped, (attribute(env, "metadata") or {}).get("render_modes", ())
        if "rgb_array" not in modes:
            raise RunError("the environment has no 'rgb_array' render mode.")
        if env is self.env and self.count > _MOST_DRAWN:
            raise RunError(f"the simulator would draw all of its {self.count:,} rows.")
        inner.render_mode = inner.render_mode or "rgb_array"
        drawn: Any = env.render()
        return drawn[0] if isinstance(drawn, list | tuple) or np.ndim(drawn) == 4 else drawn

    def _mask_by_method(self) -> Nested:
        if method := attribute(self.env, "action_masks"):
            return method()
        if self._copies_have_masks is None:  # Asked once, as it may be a round trip to workers.
            ask = attribute(self.env, "call") if attribute(self.env, "env_fns") else None
            self._copies_have_masks = ask is not None and all(
                ask("has_wrapper_attr", "action_masks")
            )
        if not self._copies_have_masks:
            return None
        masks: Any = self.call(Call("action_masks", (), {}))
        return np.array([np.concatenate([*map(np.ravel, nested.leaves(m))]) for m in masks])

    def _numbers(self, value: object, name: str) -> np.ndarray:
        if isinstance(value, torch.Tensor) and value.device not in (self.device, _CPU):
            raise at_fault(f"Its {name} is on {value.device}, and its observation is not.")
        if (array := host(value)).dtype.kind not in "biuf":
            raise at_fault(f"Its {name} must be numbers, and is {value!r:.60}.")
        if array.shape not in ((self.count,), (self.count, 1)):
            raise at_fault(
                f"Its {name} has shape {array.shape}, and must have one value for each of "
                f"{self.count} rows."
            )
        return array.reshape(self.count)

    def _flags(self, value: object, name: str) -> np.ndarray:
        flags = (array := self._numbers(value, name)).astype(bool)
        if array.dtype != bool and (wrong := flags != array).any():
            row = wrong.argmax()
            raise at_fault(f"Its {name} in row {row} is {array[row]}, and must be true or false.")
        return flags


def _without_flags(values: Nested) -> Nested:
    if isinstance(values, Mapping):
        return [_without_flags(v) for k, v in values.items() if not str(k).startswith("_")]
    return values
