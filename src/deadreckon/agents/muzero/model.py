"""MuZero's three networks."""

from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import gymnasium as gym
import torch
from torch import nn

from deadreckon.agents.muzero.config import ModelConfig
from deadreckon.nn.observations import Features
from deadreckon.ops import Support
from deadreckon.search.mlp import CompiledMLP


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
        self.trunk = nn.Linear(latent, 3 * config.head)  # The three heads' hidden layers, as one.
        self.heads = nn.ModuleList(
            nn.Linear(config.head, width) for width in (config.bins, config.bins, actions)
        )
        self.support = Support(config.value_limit, config.bins)
        nn.init.normal_(self.action.weight, std=0.3)
        # A new model predicts 0 and a uniform policy, so early searches follow no phantom.
        for parameter in self.heads.parameters():
            nn.init.zeros_(parameter)

    def represent(self, observation: Any) -> torch.Tensor:
        """Observations [B, ...] to latent states [B, latent]."""
        return self.representation(observation)

    def imagine(self, state: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        """The latent states that actions [B] lead to."""
        hidden = (self.dynamics_in(state) + self.action(action)).relu()
        return self.dynamics_norm(state + self.dynamics_out(hidden))

    def predict(self, state: torch.Tensor) -> Prediction:
        hidden = self.trunk(state).relu().chunk(3, dim=-1)
        return Prediction(*(head(part) for head, part in zip(self.heads, hidden, strict=True)))

    def scalar(self, logits: torch.Tensor) -> torch.Tensor:
        """The reward or value that logits [..., bins] stand for."""
        return self.support.decode(logits.softmax(-1))

    def compiled(self, discount: float) -> CompiledMLP:
        """`imagine`, `predict` and `scalar` for a search on the CPU, many times faster."""
        dynamics = self.action, self.dynamics_in, self.dynamics_out, self.dynamics_norm
        reward, value, policy = cast(Iterable[nn.Linear], self.heads)
        centres = self.support.centres
        return CompiledMLP(*dynamics, self.trunk, reward, value, policy, centres, discount)
