"""Chunks of actions in the form that a head learns: flat, relative to the state, and normalised."""

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

_FOLLOWING = 0.5  # Relative if its mean squared offset is below this share of its variance.
_STILL = 1e-6


class Chunks(nn.Module):
    """Between actions [B, T, ...] and vectors [B, T, A]. A discrete action is a one-hot vector.

    An action that is a target, such as a joint's, is learned as its distance from the number of
    the state that it follows. What was learned in one place then holds in the others.

    Args:
        state: The width of the newest state, as one vector in its own units.
    """

    follows: Tensor  # [S, A]: 1 where an action follows a number of the state.
    centre: Tensor  # [T, A]
    scale: Tensor
    low: Tensor  # [A]: the range of the demonstrations.
    high: Tensor

    def __init__(self, space: gym.Space, steps: int, state: int) -> None:
        super().__init__()
        self.space, width = space, gym.spaces.flatdim(space)
        self.shape, self.is_discrete = (steps, width), isinstance(space, gym.spaces.Discrete)
        shapes = {"follows": (state, width), "centre": self.shape, "scale": self.shape}
        for name, shape in (shapes | {"low": (width,), "high": (width,)}).items():
            self.register_buffer(name, torch.zeros(shape))

    def fit(self, actions: Tensor, state: Tensor, every: Tensor, relative: bool) -> None:
        """To a sample of chunks and their states, and to `every` action [N, 1, ...] of the data."""
        vectors, every = self._vectors(actions), self._vectors(every)[:, 0]
        self.low.copy_(every.amin(0))
        self.high.copy_(every.amax(0))
        if relative and state.numel() and isinstance(self.space, gym.spaces.Box):
            first = vectors[:, 0].double()
            distances = torch.cdist(state.double().T, first.T).square() / len(state)
            nearest, which = distances.min(0)
            follows = nearest < _FOLLOWING * first.var(0, correction=0)
            self.follows[which, torch.arange(len(which))] = follows.float()
        offsets = vectors - self._reference(state)
        self.centre.copy_(offsets.mean(0))
        # The sample may have missed the few steps on which an action moves.
        floor = ((self.high - self.low) / 1000).clamp(min=_STILL)
        self.scale.copy_(offsets.std(0, correction=0).maximum(floor))

    def encode(self, actions: Tensor, state: Tensor) -> Tensor:
        return (self._vectors(actions) - self._reference(state) - self.centre) / self.scale

    def decode(self, chunks: Tensor, state: Tensor) -> Tensor:
        """Vectors in the actions' own units, and within the range of the demonstrations."""
        vectors = chunks * self.scale + self.centre + self._reference(state)
        return vectors.clamp(self.low, self.high)

    def as_actions(self, vectors: np.ndarray, legal: np.ndarray | None = None) -> np.ndarray:
        """Decoded vectors [..., A], as an environment takes them."""
        if isinstance(space := self.space, gym.spaces.Discrete):
            scores = vectors if legal is None else np.where(legal, vectors, -np.inf)
            return scores.argmax(-1) + space.start
        assert isinstance(space, gym.spaces.Box)
        actions = vectors.reshape(*vectors.shape[:-1], *space.shape).clip(space.low, space.high)
        return (actions if actions.dtype.kind == space.dtype.kind else actions.round()).astype(
            space.dtype
        )

    def _vectors(self, actions: Tensor) -> Tensor:
        flat = actions.reshape(*actions.shape[:2], -1)
        if isinstance(space := self.space, gym.spaces.Discrete):
            flat = flat.long() - int(space.start) == torch.arange(int(space.n), device=flat.device)
        return flat.float()

    def _reference(self, state: Tensor) -> Tensor:
        # What relative actions are offsets from, [B, 1, A].
        # Not a matrix product, which a GPU may round to fewer bits.
        return (state[:, :, None] * self.follows).sum(1, keepdim=True)
