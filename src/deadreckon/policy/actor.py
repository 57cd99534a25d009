"""A saved policy, put to work one observation at a time."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from deadreckon.arrays import host
from deadreckon.envs import spaces
from deadreckon.envs.actions import DISCRETE, as_mask
from deadreckon.envs.batch import TimeStep
from deadreckon.errors import InputError
from deadreckon.games import observe, openspiel
from deadreckon.policy.saved import SavedPolicy
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.runtime.seeds import generator

if TYPE_CHECKING:
    import pyspiel


@dataclass(frozen=True)
class Analysis:
    """What a policy makes of an observation. What an agent does not have is None."""

    action: Nested  # The one that `act` takes.
    value: Nested  # The expected discounted return.
    actions: Nested = None  # [A, ...]: the actions that the next three are about.
    probabilities: Nested = None  # [A]: the actor's, or the search's. DQN's are all on one action.
    q_values: Nested = None  # [A]: NaN for an action that is illegal, or that was never visited.
    visits: Nested = None  # [A]


class Actor:
    """What `load_policy` returns. Call `reset` before each episode, and `act` at each step."""

    def __init__(self, saved: SavedPolicy, seed: int = 0) -> None:
        self.module = saved.module
        """The torch module behind the policy."""
        self.observation_space = spaces.rebuild(saved.spec["observation_space"])
        self.action_space = spaces.rebuild(saved.spec["action_space"])
        self._rng = generator(seed, "actor")
        self.reset()

    def reset(self) -> None:
        """Forget the episode so far."""
        self._memory, self._first = None, True

    def act(
        self, observation: Nested, *, legal: ArrayLike | None = None, instruction: str | None = None
    ) -> Nested:
        """The action for one observation, ready for `env.step`. `legal` has a flag per action.

        The observation may be an OpenSpiel state, or a dict with an "action_mask". Either brings
        its own legal actions.
        """
        timestep = self._timestep(observation, legal, instruction)
        action, self._memory = self.module.act(timestep, self._memory, self._rng)
        self._first = False
        return self._for_env(nested.take(action, 0))

    def analyse(self, observation: Nested, *, legal: ArrayLike | None = None) -> Analysis:
        """The value, probabilities and visits behind the action that `act` would take now.

        It leaves the memory of the episode as it is, so call `act` to go on.
        """
        if not hasattr(self.module, "analyse"):
            raise InputError("This policy only acts: it has no value, probabilities or visits.")
        timestep, rng = self._timestep(observation, legal, None), copy.deepcopy(self._rng)
        found = nested.take(self.module.analyse(timestep, self._memory, rng), 0)
        value = None if found.value is None else float(found.value)
        return replace(found, action=self._for_env(found.action), value=value)

    def _timestep(
        self, observation: Nested, legal: ArrayLike | None, instruction: str | None
    ) -> TimeStep:
        masks = [] if legal is None else [self._mask(legal)]
        if hasattr(observation, "observation_tensor"):
            observation, allowed = self._from_state(observation)
            masks.append(allowed)
        elif isinstance(observation, Mapping) and isinstance(self.action_space, DISCRETE):
            masks = masks or [self._mask(observation[k]) for k in observation if k == "action_mask"]
        arrays = spaces.as_arrays(self.observation_space, observation)
        return TimeStep(
            observation=nested.stack([arrays]),
            first=np.array([self._first]),
            legal=self._mask(np.all(masks, axis=0))[None] if masks else None,
            instruction=None if instruction is None else [instruction],
        )

    def _for_env(self, action: Nested) -> Nested:
        return int(action) if isinstance(self.action_space, gym.spaces.Discrete) else action

    def _from_state(self, state: "pyspiel.State") -> tuple[np.ndarray, np.ndarray]:
        if state.current_player() < 0:
            raise InputError("No player is to move in this state: it has ended, or chance is next.")
        observation, allowed = observe(openspiel.game_of(state.get_game()), state)
        if observation.shape != self.observation_space.shape:
            raise InputError(f"This policy was trained on another game than {state.get_game()}.")
        return observation, allowed

    def _mask(self, legal: ArrayLike) -> np.ndarray:
        if not isinstance(space := self.action_space, DISCRETE):
            raise InputError(f"legal applies to discrete actions, and this policy's are {space}.")
        if any((host(part) > 1).any() for part in nested.leaves(legal)):
            raise InputError("legal must have a flag for each action, and not their numbers.")
        return as_mask(space, legal, "legal")
