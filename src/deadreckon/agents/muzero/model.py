"""The learned model: what a state is, what a move does to it, and what it is worth.

With chance codes, chance is one more player. Its moves follow the agent's in the same embedding
and the same policy head, and an afterstate is a state in which chance is to move.
"""

from typing import Any, NamedTuple

import gymnasium as gym
import torch
from torch import nn

from deadreckon.agents.muzero.config import ModelConfig
from deadreckon.agents.muzero.moves import Moves
from deadreckon.agents.muzero.networks import build_networks
from deadreckon.ops import Support
from deadreckon.search.mlp import CompiledMLP


class Prediction(NamedTuple):
    """Logits for a latent state."""

    reward: torch.Tensor  # [..., bins]: of the step that led to it, or the value prefix.
    value: torch.Tensor  # [..., bins]
    policy: torch.Tensor  # [..., the moves' policy width + codes]
    memory: Any = None  # The value prefix's LSTM state.


class Model(nn.Module):
    def __init__(
        self, config: ModelConfig, observations: gym.Space, moves: Moves, stack: int = 1
    ) -> None:
        super().__init__()
        self._config = config
        networks = build_networks(config, observations, stack)
        self.representation, self.dynamics, self.latent, hidden = networks
        self.embedding: Any = moves.embedding(hidden, config.codes, config.move_scale)
        self.trunk = nn.Linear(self.latent, 3 * config.head)  # The heads' hidden layers, as one.
        self.prefix = nn.LSTMCell(config.head, config.head) if config.value_prefix else None
        widths = config.bins, config.bins, moves.policy_width + config.codes
        self.reward, self.value, self.policy = (_blank(config.head, width) for width in widths)
        self.support = Support(config.value_limit, config.bins)
        self.compilable = not (config.blocks or moves.sampled)

    def represent(self, frames: Any) -> torch.Tensor:
        """Stacked observations [B, stack, ...] to latent states [B, latent]."""
        return self.representation(frames)

    def imagine(self, state: torch.Tensor, move: torch.Tensor) -> torch.Tensor:
        """The latent states that moves [B, ...] lead to."""
        return self.dynamics(state, self.embedding(move))

    def predict(self, states: torch.Tensor, memory: Any = None) -> Prediction:
        """For paths of states [B, T, latent] or single ones [B, latent].

        A value prefix sums the rewards along the path, going on from `memory` if there is one.
        """
        reward, value, policy = self.trunk(states).relu().chunk(3, dim=-1)
        if self.prefix is not None:
            outputs = []
            for step in reward.reshape(len(reward), -1, reward.shape[-1]).unbind(1):
                memory = self.prefix(step, memory)
                outputs.append(memory[0])
            reward = torch.stack(outputs, dim=1).view(reward.shape)
        return Prediction(self.reward(reward), self.value(value), self.policy(policy), memory)

    def scalar(self, logits: torch.Tensor) -> torch.Tensor:
        """The reward or value that logits [..., bins] stand for."""
        return self.support.decode(logits.softmax(-1))

    def compiled(self, discount: float, horizon: int = 1) -> CompiledMLP:
        """`imagine`, `predict` and `scalar` of a `compilable` model, many times faster on a CPU."""
        dynamics: Any = self.dynamics
        layers = self.embedding, dynamics.inward, dynamics.outward, dynamics.norm, self.trunk
        heads = self.reward, self.value, self.policy
        variants = self._config.codes, self.prefix, horizon
        return CompiledMLP(*layers, *heads, self.support.centres, discount, *variants)


def _blank(inputs: int, outputs: int) -> nn.Linear:
    """A new model predicts 0 and a uniform policy, so that early searches follow no phantom."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
