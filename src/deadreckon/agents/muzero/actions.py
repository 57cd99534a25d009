"""What the search chooses among, for each kind of action space.

The model sees an action as an index from 0, as an index for each branch, or as numbers before tanh
squashes them.
"""

import math
from typing import NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.envs.actions import DISCRETE, DiscreteActions
from deadreckon.errors import InputError
from deadreckon.nn.distributions import SquashedGaussian, is_bounded, unfit_actions
from deadreckon.runtime.draws import Rng, TensorGenerator
from deadreckon.runtime.nested import Array, Nested

_LOG_STD = -2.0, 0.5  # The floor keeps samples apart, so that the search has something to compare.
_PRE_TANH_LIMIT = 2.5  # Further out on tanh's plateau, every sample is the same action.
_BRANCHED_SAMPLES = 16

Draws: TypeAlias = Rng | TensorGenerator
"""Where random numbers come from: NumPy, or the device. `random` answers in the same kind."""


class Proposal(NamedTuple):
    """The W edges of a node."""

    prior_logits: Tensor  # [B, W]
    legal: Nested  # [B, W], or None.
    candidates: Tensor | None  # [B, W, ...], or None where edge i is action i.


class Listed:
    """Discrete actions that can be listed: all of them, or `samples` drawn without replacement."""

    discrete = True

    def __init__(self, coding: DiscreteActions, samples: int) -> None:
        self._coding, self.policy_width, self.legal = coding, sum(coding.branches), coding.legal
        self._samples = samples if samples < self.policy_width else 0
        self.sampled = bool(self._samples)

    def embedding(self, width: int, extra: int, scale: float) -> nn.Module:
        """A vector for each action, and for `extra` more after them."""
        table = nn.Embedding(self.policy_width + extra, width)
        nn.init.normal_(table.weight, std=scale)
        return table

    def propose(self, policy: Tensor, legal: Nested, rng: Draws) -> Proposal:
        if not self.sampled:
            return Proposal(policy, legal, None)
        keys = policy + _like(policy, rng.gumbel(size=policy.shape))
        keys, actions = _masked(keys, legal).topk(self._samples)
        return Proposal(policy.gather(1, actions), keys > -math.inf, actions)

    def log_prob(self, policy: Tensor, candidates: Nested) -> Tensor:
        log_probs = policy.log_softmax(-1)
        return log_probs if candidates is None else log_probs.gather(-1, candidates)

    def log_odds(self, policy: Tensor, action: Tensor) -> Tensor:
        """log(p(action) / p(likeliest action)) [...], as the mean over an action's dimensions."""
        policy = policy[..., : self.policy_width]
        return policy.gather(-1, action[..., None]).squeeze(-1) - policy.amax(-1)

    def random(self, rng: Draws, shape: tuple[int, ...]) -> Nested:
        return rng.integers(self.policy_width, size=shape)

    def allows(self, legal: np.ndarray, action: np.ndarray) -> np.ndarray:
        return np.take_along_axis(legal, action.reshape(len(action), -1), 1).min(1)

    def to_env(self, action: Tensor) -> Tensor:
        return self._coding.to_env(action.reshape(len(action), -1))

    def model_space(self, codes: int) -> gym.Space:
        """The space of the actions that a user's model gets."""
        return gym.spaces.Discrete(self.policy_width + codes)

    def for_model(self, action: Tensor) -> Tensor:
        return action


class Branched(Listed):
    """Too many combinations to list: each dimension is drawn from its own part of the policy."""

    def __init__(self, coding: DiscreteActions, samples: int) -> None:
        super().__init__(coding, samples)
        self._samples, self.sampled = samples or _BRANCHED_SAMPLES, True

    def embedding(self, width: int, extra: int, scale: float) -> nn.Module:
        return _SumEmbedding(self.policy_width, width, scale / len(self._coding.branches) ** 0.5)

    def propose(self, policy: Tensor, legal: Nested, rng: Draws) -> Proposal:
        noise = rng.gumbel(size=(len(policy), self._samples, self.policy_width))
        keys = _masked(_like(policy, noise), None if legal is None else legal[:, None])
        # A quarter ignore the policy, which could otherwise narrow before the model is right.
        keys[:, : self._samples - self._samples // 4] += policy[:, None]
        actions = self._coding.argmax(keys.flatten(0, 1)).unflatten(0, keys.shape[:2])
        return Proposal(keys.new_zeros(keys.shape[:2]), None, actions)

    def log_prob(self, policy: Tensor, candidates: Nested) -> Tensor:
        parts = [part.log_softmax(-1) for part in policy.split(self._coding.branches, -1)]
        return torch.cat(parts, -1).gather(-1, candidates.flatten(-2)).view_as(candidates).sum(-1)

    def log_odds(self, policy: Tensor, action: Tensor) -> Tensor:
        best = torch.stack([part.amax(-1) for part in policy.split(self._coding.branches, -1)], -1)
        return (policy.gather(-1, action) - best).mean(-1)

    def random(self, rng: Draws, shape: tuple[int, ...]) -> Nested:
        branches, offsets = self._coding.branches, self._coding.offsets
        if not isinstance(rng, TensorGenerator):
            return rng.integers(branches, size=(*shape, len(branches))) + offsets
        pairs = zip(branches, offsets.tolist(), strict=True)
        return torch.stack([rng.integers(size, size=shape) + start for size, start in pairs], -1)

    def model_space(self, codes: int) -> gym.Space:
        return gym.spaces.MultiDiscrete(self._coding.branches, start=self._coding.offsets)


class _SumEmbedding(nn.Embedding):
    def __init__(self, count: int, width: int, scale: float) -> None:
        super().__init__(count, width)
        nn.init.normal_(self.weight, std=scale)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).sum(-2)


class Continuous:
    """A bounded Box: `samples` draws from a Gaussian, which tanh squashes into the bounds."""

    discrete, sampled = False, True

    def __init__(self, space: gym.spaces.Box, samples: int) -> None:
        self._units, self._samples, self._size = SquashedGaussian(space), samples, space.low.size
        self.policy_width = 2 * self._size

    def embedding(self, width: int, extra: int, scale: float) -> nn.Module:
        return nn.Sequential(nn.Tanh(), nn.Linear(self._size, width, bias=False))

    def legal(self, mask: Tensor | None) -> Tensor | None:
        return None

    def propose(self, policy: Tensor, legal: Nested, rng: Draws) -> Proposal:
        mean, log_std = self._gaussian(policy)
        draws = _like(policy, self.random(rng, (len(policy), self._samples)))
        # A quarter ignore the policy, which could otherwise narrow before the model is right.
        own = self._samples - self._samples // 4
        draws[:, :own] = mean + log_std.exp() * draws[:, :own]
        # They were drawn from the prior already, so among them it is uniform.
        return Proposal(
            draws.new_zeros(draws.shape[:2]), None, draws.clamp(-_PRE_TANH_LIMIT, _PRE_TANH_LIMIT)
        )

    def log_prob(self, policy: Tensor, candidates: Nested) -> Tensor:
        """The Gaussian's, without the terms that do not depend on the policy."""
        mean, log_std = self._gaussian(policy)
        return -(((candidates - mean) / log_std.exp()).square() / 2 + log_std).sum(-1)

    def log_odds(self, policy: Tensor, action: Tensor) -> Tensor:
        mean, log_std = self._gaussian(policy)
        return -((action[..., None, :] - mean) / log_std.exp()).square().mean((-2, -1)) / 2

    def random(self, rng: Draws, shape: tuple[int, ...]) -> Nested:
        return rng.standard_normal((*shape, self._size), np.float32)

    def to_env(self, action: Tensor) -> Tensor:
        return self._units.to_env(action.tanh())

    def model_space(self, codes: int) -> gym.Space:
        return gym.spaces.Box(-1, 1, (self._size,))

    def for_model(self, action: Tensor) -> Tensor:
        return action.tanh()

    def _gaussian(self, policy: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = policy.unsqueeze(-2).chunk(2, dim=-1)
        low, high = _LOG_STD
        return mean, low + (high - low) * (spread + 1.5).sigmoid()


Actions = Listed | Continuous


def actions_for(space: gym.Space, config: MuZeroConfig) -> Actions:
    samples = config.search.samples
    if isinstance(space, DISCRETE):
        if (coding := DiscreteActions(space)).joint:
            return Listed(coding, samples)
        if config.model.codes:
            raise InputError(f"{space} has too many actions to list, which model.codes needs.")
        return Branched(coding, samples)
    if samples and is_bounded(space):
        return Continuous(space, samples)
    need = "discrete actions or a bounded Box" if samples else "discrete actions"
    raise unfit_actions(f"This search needs {need}", config.env, space)


def _like(policy: Tensor, draws: Array) -> Tensor:
    return torch.as_tensor(draws, dtype=policy.dtype, device=policy.device)


def _masked(keys: Tensor, legal: Array | None) -> Tensor:
    if legal is None:
        return keys
    return keys.masked_fill(~torch.as_tensor(legal, device=keys.device), -math.inf)
