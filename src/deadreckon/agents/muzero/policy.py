"""Acting by search in the learned model."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from deadreckon import search
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.agents.muzero.model import Model
from deadreckon.envs.batch import Situation
from deadreckon.errors import InputError
from deadreckon.runtime import nested
from deadreckon.train.online import spaces_of


class Planner(nn.Module):
    def __init__(self, config: MuZeroConfig, spec: Mapping[str, Any]) -> None:
        super().__init__()
        observations, actions = spaces_of(spec)
        if not isinstance(actions, gym.spaces.Discrete):
            raise InputError(f"muzero needs discrete actions, and {config.env} has {actions}.")
        self._config = config
        self.actions, self.first_action = int(actions.n), int(actions.start)
        self.model = Model(config.model, observations, self.actions)

    @property
    def device(self) -> torch.device:
        return self.model.trunk.weight.device

    def act(self, situation: Situation, memory: Any, rng: np.random.Generator) -> tuple[Any, Any]:
        return self.plan(situation, rng).action + self.first_action, None

    @torch.no_grad()
    def plan(
        self,
        situation: Situation,
        rng: np.random.Generator,
        noise: float = 0,
        temperature: float = 0,
    ) -> search.Found:
        state = self.model.represent(nested.to_device(situation.observation, self.device))
        predicted = self.model.predict(state)
        return search.puct(
            search.Root(predicted.policy, self.model.scalar(predicted.value), state),
            self.model.compiled(self._config.discount) if state.is_cpu else self._step,
            simulations=self._config.search.simulations,
            legal=situation.legal,
            noise=noise,
            temperature=temperature,
            rng=rng,
            scaling="min-max",
        )

    def _step(self, state: torch.Tensor, action: torch.Tensor) -> search.Step:
        state = self.model.imagine(state, action)
        predicted = self.model.predict(state)
        reward, value = self.model.scalar(torch.stack([predicted.reward, predicted.value]))
        return search.Step(reward, self._config.discount, predicted.policy, value, state)
