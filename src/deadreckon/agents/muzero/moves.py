"""What the search chooses among, for each kind of action space.

A move is an action in the model's terms: an index from 0, or numbers before tanh squashes them.
"""

import math
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from deadreckon.train.online import unfit_actions

_LOG_STD = -2.0, 0.5  # The floor keeps samples apart, so that the search has something to compare.
_REACH = 2.5  # Further out on tanh's plateau, every move is the same action.


class Proposal(NamedTuple):
    """The W edges of a node."""

    prior_logits: torch.Tensor  # [B, W]
    legal: Any  # [B, W], or None.
    moves: torch.Tensor | None  # [B, W, ...], or None where edge i is move i.


class Choices:
    """Discrete actions: all of them, or `samples` drawn without replacement."""

    def __init__(self, space: gym.spaces.Discrete, samples: int) -> None:
        self.policy_width, self._start = int(space.n), int(space.start)
        self._samples = samples if samples < self.policy_width else 0
        self.sampled = bool(self._samples)

    def embedding(self, width: int, extra: int, scale: float) -> nn.Module:
        """A vector for each move, and for `extra` more after them."""
        table = nn.Embedding(self.policy_width + extra, width)
        nn.init.normal_(table.weight, std=scale)
        return table

    def propose(self, policy: torch.Tensor, legal: Any, rng: np.random.Generator) -> Proposal:
        if not self.sampled:
            return Proposal(policy, legal, None)
        noise = np.where(True if legal is None else legal, rng.gumbel(size=policy.shape), -np.inf)
        keys, moves = (policy + policy.new_tensor(noise)).topk(self._samples)
        return Proposal(policy.gather(1, moves), keys > -math.inf, moves)

    def log_probability(self, policy: torch.Tensor, moves: torch.Tensor | None) -> torch.Tensor:
        logs = policy.log_softmax(-1)
        return logs if moves is None else logs.gather(-1, moves)

    def random(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.integers(self.policy_width, size=shape)

    def to_env(self, move: np.ndarray) -> np.ndarray:
        return move + self._start


class Continuous:
    """A bounded Box: `samples` draws from a Gaussian, which tanh squashes into the bounds."""

    sampled = True

    def __init__(self, space: gym.spaces.Box, samples: int) -> None:
        self._space, self._samples, self._size = space, samples, math.prod(space.shape)
        self.policy_width = 2 * self._size

    def embedding(self, width: int, extra: int, scale: float) -> nn.Module:
        return nn.Sequential(nn.Tanh(), nn.Linear(self._size, width, bias=False))

    def propose(self, policy: torch.Tensor, legal: Any, rng: np.random.Generator) -> Proposal:
        mean, log_std = self._gaussian(policy)
        moves = policy.new_tensor(self.random(rng, (len(policy), self._samples)))
        # A quarter ignore the policy, which could otherwise narrow before the model is right.
        own = self._samples - self._samples // 4
        moves[:, :own] = mean + log_std.exp() * moves[:, :own]
        # The moves were drawn from the prior already, so among them it is uniform.
        return Proposal(moves.new_zeros(moves.shape[:2]), None, moves.clamp(-_REACH, _REACH))

    def log_probability(self, policy: torch.Tensor, moves: Any) -> torch.Tensor:
        """Up to what the policy cannot change."""
        mean, log_std = self._gaussian(policy)
        return -(((moves - mean) / log_std.exp()).square() / 2 + log_std).sum(-1)

    def random(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal((*shape, self._size), np.float32)

    def to_env(self, move: np.ndarray) -> np.ndarray:
        low, high = self._space.low, self._space.high
        share = (np.tanh(move).reshape(-1, *self._space.shape) + 1) / 2
        return (low + share * (high - low)).astype(self._space.dtype).clip(low, high)

    def _gaussian(self, policy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        mean, spread = policy.unsqueeze(-2).chunk(2, dim=-1)
        low, high = _LOG_STD
        return mean, low + (high - low) * (spread + 1.5).sigmoid()


Moves = Choices | Continuous


def moves_for(space: gym.Space, samples: int, env: str) -> Moves:
    if isinstance(space, gym.spaces.Discrete):
        return Choices(space, samples)
    floats = isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating)
    if samples and floats and isinstance(space, gym.spaces.Box) and space.is_bounded():
        return Continuous(space, samples)
    need = "discrete actions or a bounded Box" if samples else "discrete actions"
    raise unfit_actions(f"This search needs {need}", env, space)
