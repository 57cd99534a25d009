"""A saved policy, put to work one observation at a time."""

from typing import Any

import gymnasium as gym
import numpy as np

from deadreckon.envs import spaces
from deadreckon.envs.batch import TimeStep
from deadreckon.errors import InputError
from deadreckon.games import openspiel
from deadreckon.policy.saved import SavedPolicy
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import generator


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

    def act(self, observation: Any, *, legal: Any = None, instruction: str | None = None) -> Any:
        """The action for one observation, ready for `env.step`. `legal` has a flag per action.

        The observation may be an OpenSpiel state, which brings its own legal actions.
        """
        if hasattr(observation, "observation_tensor"):
            observation, legal = self._from_state(observation, legal)
        arrays = spaces.as_arrays(self.observation_space, nested.to_numpy(observation))
        timestep = TimeStep(
            observation=nested.stack([arrays]),
            first=np.array([self._first]),
            legal=None if legal is None else self._mask(legal)[None],
            instruction=None if instruction is None else [instruction],
        )
        action, self._memory = self.module.act(timestep, self._memory, self._rng)
        self._first = False
        action = nested.take(action, 0)
        return int(action) if isinstance(self.action_space, gym.spaces.Discrete) else action

    def _from_state(self, state: Any, legal: Any) -> tuple[np.ndarray, np.ndarray]:
        if state.current_player() < 0:
            raise InputError("No player is to move in this state: it has ended, or chance is next.")
        observation, allowed = openspiel.observe(state)
        if observation.shape != self.observation_space.shape:
            raise InputError(f"This policy was trained on another game than {state.get_game()}.")
        return observation, allowed if legal is None else allowed & self._mask(legal)

    def _mask(self, legal: Any) -> np.ndarray:
        mask = np.asarray(nested.to_numpy(legal))
        space = self.action_space
        if not isinstance(space, gym.spaces.Discrete):
            raise InputError(f"legal applies to discrete actions, and this policy's are {space}.")
        if mask.shape != (space.n,) or not np.isin(mask, (0, 1)).all() or not mask.any():
            raise InputError(
                f"legal must have a flag for each of {space.n} actions, one set at least."
            )
        return mask.astype(bool)
