"""MuZero's three networks."""

from typing import Any, NamedTuple

import gymnasium as gym
import torch
from torch import nn

from deadreckon.agents.muzero.config import ModelConfig
from deadreckon.nn.observations import Features
from deadreckon.ops import Support


class Prediction(NamedTuple):
    """Logits for a latent state."""

    reward: torch.Tensor  # [..., bins], of the step that led to it.
    value: torch.Tensor  # [..., bins]
    policy: torch.Tensor  # [..., A]


class Model(nn.Module):
    def __init__(self, config: ModelConfig, observations: gym.Space, actions: int) -> None:
        super().__init__()
        latent, hidden = config.latent, config.hidden
        features = Features(observations)
        self.representation = nn.Sequential(
            features,
            nn.Linear(features.width, hidden),
            nn.ReLU(),
            nn.Linear(hidden, latent),
            nn.LayerNorm(latent),
        )
        self.action = nn.Embedding(actions, hidden)
        self.dynamics_in, self.dynamics_out = nn.Linear(latent, hidden), nn.Linear(hidden, latent)
        self.dynamics_norm = nn.LayerNorm(latent)
        self._widths = [config.bins, config.bins, actions]
        self.trunk, self.heads = nn.Linear(latent, hidden), nn.Linear(hidden, sum(self._widths))
        self.support = Support(config.value_limit, config.bins)
        nn.init.normal_(self.action.weight, std=0.3)
        # A new model predicts 0 and a uniform policy, so early searches follow no phantom.
        nn.init.zeros_(self.heads.weight)
        nn.init.zeros_(self.heads.bias)

    def represent(self, observation: Any) -> torch.Tensor:
        """Observations [B, ...] to latent states [B, latent]."""
        return self.representation(observation)

    def imagine(self, state: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        """The latent states that actions [B] lead to."""
        hidden = (self.dynamics_in(state) + self.action(action)).relu()
        return self.dynamics_norm(state + self.dynamics_out(hidden))

    def predict(self, state: torch.Tensor) -> Prediction:
        return Prediction(*self.heads(self.trunk(state).relu()).split(self._widths, dim=-1))

    def scalar(self, logits: torch.Tensor) -> torch.Tensor:
        """The reward or value that logits [..., bins] stand for."""
        return self.support.decode(logits.softmax(-1))
