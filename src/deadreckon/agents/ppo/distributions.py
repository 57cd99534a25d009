"""From the actor's outputs [B, width] to actions and their probabilities.

Both distributions have actions in a form of their own, which `to_env` translates.
"""

import math

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from deadreckon.envs.actions import A, DiscreteActions

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_VAST = 1e30  # Many environments write the largest float where they mean no bound.


class Categorical(nn.Module):
    """Outputs are logits, and an action is an index into them for each branch: [B, branches]."""

    def __init__(self, space: gym.Space) -> None:
        super().__init__()
        self.actions = DiscreteActions(space)
        self.width = sum(self.actions.branches)

    def mode(self, logits: A) -> A:
        return self.actions.argmax(logits)

    def sample(self, logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.actions.argmax(logits + rng.gumbel(size=logits.shape))  # The Gumbel-max trick.

    def log_prob_and_entropy(self, logits: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Each is [B]. Branches are independent, so theirs add up."""
        if self.actions.joint:
            log_probs = logits.log_softmax(1)
        else:
            branches = logits.split(self.actions.branches, 1)
            log_probs = torch.cat([branch.log_softmax(1) for branch in branches], 1)
        return log_probs.gather(1, action).sum(1), -(log_probs.exp() * log_probs).sum(1)

    def to_env(self, action: np.ndarray) -> np.ndarray:
        return self.actions.to_env(action)

    def to_env_tensor(self, action: Tensor) -> Tensor:
        return self.actions.to_env(action)


class Gaussian(nn.Module):
    """Outputs are means. The deviations are learned, and are the same in every state.

    An action is flat, [B, width], and a dimension's two bounds count as -1 and 1. A dimension that
    lacks one keeps the environment's units. Only the environment gets clipped actions: learning
    needs the sample itself, whose density is known.
    """

    def __init__(self, space: gym.spaces.Box, std: float) -> None:
        super().__init__()
        self._space, self.width = space, space.low.size
        self.log_std = nn.Parameter(torch.full((self.width,), math.log(std)))
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        bounded = (low > -_VAST) & (high < _VAST)
        nearest_zero = np.clip(0, low, high)  # Farther out, every sample would be clipped alike.
        low = np.where(bounded, low, nearest_zero - 1)
        high = np.where(bounded, high, nearest_zero + 1)
        self._centre, self._radius = (high + low) / 2, (high - low) / 2

    def mode(self, mean: A) -> A:
        return mean

    def sample(self, mean: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        std = np.exp(self.log_std.numpy(force=True))
        return mean + std * rng.standard_normal(mean.shape, np.float32)

    def log_prob_and_entropy(self, mean: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Each is [B]."""
        log_std = self.log_std
        noise = (action - mean) * log_std.neg().exp()
        log_prob = -torch.addcmul(log_std + _LOG_ROOT_TWO_PI, noise, noise, value=0.5).sum(1)
        return log_prob, (log_std + (_LOG_ROOT_TWO_PI + 0.5)).sum().expand(len(mean))

    def to_env(self, action: np.ndarray) -> np.ndarray:
        space = self._space
        scaled = self._centre + self._radius * action.reshape(len(action), *space.shape)
        return scaled.clip(space.low, space.high).astype(space.dtype)

    def to_env_tensor(self, action: Tensor) -> Tensor:
        terms = self._centre, self._radius, self._space.low, self._space.high
        centre, radius, low, high = map(action.new_tensor, terms)
        return (centre + radius * action.reshape(action.shape[0], *low.shape)).clamp(low, high)
