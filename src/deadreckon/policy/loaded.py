"""A saved policy, put to work on one observation or on a batch."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import ArrayLike

from deadreckon.arrays import host
from deadreckon.envs import spaces
from deadreckon.envs.actions import as_mask, as_masks, dimensions
from deadreckon.envs.step import TimeStep
from deadreckon.errors import InputError
from deadreckon.games import observe, openspiel
from deadreckon.nn.encoders import example
from deadreckon.policy.base import Analysis, Policy
from deadreckon.policy.saved import SavedPolicy
from deadreckon.runtime import nested
from deadreckon.runtime.modules import has_only_plain_layers
from deadreckon.runtime.nested import Nested
from deadreckon.runtime.seeds import generator
from deadreckon.runtime.tracing import Trace

if TYPE_CHECKING:
    import pyspiel

Instruction = str | Sequence[str] | None


class LoadedPolicy:
    """What `load_policy` returns. Call `reset` before each episode, and `act` at each step."""

    def __init__(self, saved: SavedPolicy, seed: int = 0) -> None:
        self._module: Policy = saved.module
        whole, self.action_space = spaces.spaces_of(saved.spec)
        self.observation_space = spaces.actor_space(whole, saved.spec)
        self._whole_space = whole if self.observation_space is not whole else None
        self._rng, self._device = generator(seed, "actor"), self._module.device
        self._options = {"sample": True} if saved.sample else {}
        self._as_arrays = spaces.converter(self.observation_space)
        self._one_integer = isinstance(self.action_space, gym.spaces.Discrete)
        self._traced = None if saved.sample else _traced(self._module)
        self.reset()

    @property
    def module(self) -> Any:
        """The torch module behind the policy."""
        self._traced = None  # Whoever has the module may change it, which a trace would miss.
        return self._module

    def reset(self, ended: ArrayLike | None = None) -> None:
        """Forget the episode so far. In a batch, `ended` has a flag for each one to forget."""
        if isinstance(ended, str):
            raise InputError(f"reset takes flags for a batch. For a task, write task={ended!r}.")
        if ended is None or self._first is None:
            self._carry: Nested = None
            self._first: np.ndarray | None = None
        elif (flags := host(ended)).shape != self._first.shape or flags.dtype != bool:
            raise InputError(f"reset takes a boolean for each of the {len(self._first)} episodes.")
        else:
            self._first = self._first | flags

    def act(
        self,
        observation: Nested,
        *,
        legal: ArrayLike | None = None,
        instruction: Instruction = None,
    ) -> Nested:
        """The action for one observation, ready for `env.step`. `legal` has a flag per action.

        The observation may be an OpenSpiel state, or a dict with an "action_mask". Either brings
        its own legal actions.

        A batch of episodes has one more axis in front, as `legal` and the actions then have. If it
        is made of tensors, the actions are tensors on the same device.
        """
        shape = observation.shape if type(observation) is np.ndarray else None
        if self._traced and legal is None and shape == self.observation_space.shape:
            return self._for_env(self._traced(self._as_arrays(observation)), False)
        timestep, is_batch = self._timestep(observation, legal, instruction)
        with torch.inference_mode():
            action, self._carry = self._act(timestep)
        self._first = np.zeros(len(timestep.first), bool)
        if is_batch and (device := _device_of(observation)):
            return nested.apply(lambda leaf: torch.as_tensor(leaf).to(device, copy=True), action)
        return self._for_env(nested.apply(host, action), is_batch)

    def analyse(self, observation: Nested, *, legal: ArrayLike | None = None) -> Analysis:
        """The value, probabilities and visits behind the action that `act` would take now.

        It leaves the memory of the episode as it is, so call `act` to go on.
        """
        timestep, is_batch = self._timestep(observation, legal, None)
        whole: Any = self._whole_space
        has_all = whole and isinstance(observation, Mapping) and observation.keys() >= whole.keys()
        if has_all and self._module.config.frame_stack == 1:
            count = len(timestep.first) if is_batch else None
            seen = spaces.as_batch(whole, observation, count, self._device)
            timestep = timestep._replace(observation=seen if is_batch else nested.take(seen, None))
        with torch.no_grad():
            found = self._module.analyse(timestep, self._carry, copy.deepcopy(self._rng))
        found = nested.to_numpy(found)
        if is_batch:
            return found
        action, found = self._for_env(found.action, False), nested.take(found, 0)
        value = None if found.value is None else float(found.value)
        return replace(found, action=action, value=value)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_traced": None, "_as_arrays": None}  # Neither can be pickled.

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _as_arrays=spaces.converter(state["observation_space"]))  # type: ignore[arg-type]

    def _act(self, timestep: TimeStep) -> tuple[Nested, Nested]:
        return self._module.act(timestep, self._carry, self._rng, **self._options)

    def _timestep(
        self, observation: Nested, legal: ArrayLike | None, instruction: Instruction
    ) -> tuple[TimeStep, bool]:
        """With whether the observation is a batch."""
        allowed = None
        if hasattr(observation, "observation_tensor"):
            observation, allowed = self._from_state(observation)
        if self._whole_space and not (isinstance(observation, Mapping) and "policy" in observation):
            observation = {"policy": observation}
        inputs, count, is_batch = self._inputs(observation)
        first = self._first
        if first is None or (len(first) != count and self._carry is None):
            first = np.ones(count, bool)
        elif len(first) != count:
            raise InputError(f"The batch had {len(first)} episodes, and now {count}. Call reset.")
        legal = self._legal_in(observation) if legal is None else legal
        masks = None if legal is None else self._masks(legal, count if is_batch else None)
        if allowed is not None:
            masks = self._masks(allowed if masks is None else allowed & masks[0], None)
        texts = None if instruction is None else _texts(instruction, count)
        return TimeStep(inputs, first, masks, texts).to(self._device), is_batch

    def _inputs(self, observation: Nested) -> tuple[Nested, int, bool]:
        """Checked arrays [B, ...], B, and whether they came as a batch."""
        space = self.observation_space
        if (count := spaces.batch_size(space, observation)) is None:
            return nested.take(self._as_arrays(observation), None), 1, False
        return spaces.as_batch(space, observation, count, _device_of(observation)), count, True

    def _legal_in(self, observation: Nested) -> Nested:
        has_masks = isinstance(observation, Mapping) and dimensions(self.action_space)
        return observation.get("action_mask") if has_masks else None

    def _for_env(self, action: Nested, is_batch: bool) -> Nested:
        if not isinstance(action, np.ndarray):
            return nested.apply(lambda part: self._for_env(part, is_batch), action)
        if self._one_integer and not is_batch:
            return int(action[0])
        if action.dtype.kind == "f" and np.isnan(action).any():
            raise FloatingPointError("The policy's action is not finite.")
        return action if is_batch else action[0]

    def _from_state(self, state: "pyspiel.State") -> tuple[np.ndarray, np.ndarray]:
        if state.current_player() < 0:
            raise InputError("No player is to move in this state: it has ended, or chance is next.")
        observation, allowed = observe(openspiel.game_of(state.get_game()), state)
        if observation.shape != self.observation_space.shape:
            raise InputError(f"This policy was trained on another game than {state.get_game()}.")
        return observation, allowed

    def _masks(self, legal: Nested, count: int | None) -> np.ndarray:
        """[B, A], from `count` masks, or from one."""
        if not dimensions(space := self.action_space):
            raise InputError(f"legal applies to discrete actions, and this policy's are {space}.")
        if any((host(part) > 1).any() for part in nested.leaves(legal)):
            raise InputError("legal must have a flag for each action, and not their numbers.")
        if count is None:
            return as_mask(space, legal, "legal")[None]
        return as_masks(space, legal, "legal", np.zeros(count, bool))


def _traced(policy: Policy) -> Trace | None:
    """`act` for one vector. In a small network, nearly all of torch's time is in its calls."""
    space = policy.observation_space
    is_vector = isinstance(space, gym.spaces.Box) and len(space.shape) == 1
    is_reactive = type(policy).act is Policy.act and policy.is_reactive
    is_array = policy.action_space.shape is not None
    if not (is_vector and is_reactive and is_array and policy.device.type == "cpu"):
        return None
    if not has_only_plain_layers(policy):
        return None

    def act(observation: torch.Tensor) -> torch.Tensor:
        return policy.act(TimeStep(observation[None], None), None, generator(0, "unused"))[0]

    trace = Trace(act, one := example(space)[0])
    with contextlib.suppress(TypeError):  # An operation was given arguments that NumPy's lacks.
        if trace.is_whole and trace(one.numpy()) is not None:
            return trace
    return None


def _device_of(observation: Nested) -> torch.device | None:
    tensors = (leaf for leaf in nested.leaves(observation) if isinstance(leaf, torch.Tensor))
    return None if isinstance(observation, list) else next((t.device for t in tensors), None)


def _texts(instruction: str | Sequence[str], count: int) -> list[str]:
    texts: list = [*instruction] if isinstance(instruction, list | tuple) else [instruction] * count
    if len(texts) != count:
        raise InputError(f"There are {len(texts)} instructions for {count} episodes.")
    return texts
