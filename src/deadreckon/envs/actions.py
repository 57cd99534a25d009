"""Discrete, MultiDiscrete and MultiBinary actions as indices, and the masks of legal ones.

A mask has a flag for each value of each of an action's dimensions, side by side, as in
sb3-contrib: MultiDiscrete([3, 2]) takes five flags.
"""

import math
from typing import TypeVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from deadreckon.arrays import host
from deadreckon.errors import InputError

DISCRETE = spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
MOST_COMBINATIONS = 256  # Stored networks have their shapes from this, so it cannot change.

A = TypeVar("A", np.ndarray, torch.Tensor)


def dimensions(space: gym.Space) -> list[int]:
    """How many values each dimension of a discrete action can take."""
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    return np.ravel(getattr(space, "nvec", getattr(space, "n", ()))).tolist()


def as_mask(space: gym.Space, given: object, name: str) -> np.ndarray:
    """The mask that `given` describes. It may be split by dimension, as Gymnasium's are."""
    sizes = dimensions(space)
    parts = given if len(sizes) > 1 and isinstance(given, tuple | list) else [given]
    flags = np.concatenate([host(part).ravel() for part in parts])
    if isinstance(space, spaces.MultiBinary) and len(flags) == len(sizes):
        flags = np.stack([np.ones_like(flags), flags], 1).ravel()  # Which may be switched on.
    if len(flags) != sum(sizes) or flags.dtype.kind not in "biuf" or flags.min() < 0:
        raise InputError(
            f"{name} must have a flag for each of {' + '.join(map(str, sizes))} actions, and is "
            f"{given!r:.80}."
        )
    mask = flags.astype(bool)
    if not np.logical_or.reduceat(mask, np.cumsum([0, *sizes[:-1]])).all():
        raise InputError(f"{name} allows no action.")
    return mask


class DiscreteActions:
    """Numbers the actions from 0, in one or more `branches` that lie side by side.

    A few combinations make one branch, with an index for each. Too many to list make a branch
    for each dimension, as in action branching (Tavakoli et al., 2018).
    """

    def __init__(self, space: gym.Space) -> None:
        self._space, self._sizes = space, np.array(dimensions(space))
        count = math.prod(self._sizes.tolist())
        self.joint = len(self._sizes) == 1 or count <= MOST_COMBINATIONS
        self.branches: list[int] = [count] if self.joint else self._sizes.tolist()
        self.offsets = np.cumsum([0, *self.branches[:-1]])
        self._strides = count // self._sizes.cumprod() if self.joint else np.ones_like(self._sizes)
        self._starts = np.ravel(getattr(space, "start", 0))

    def argmax(self, scores: A) -> A:
        """From a score for each index [B, indices], the best index of each branch [B, branches]."""
        if self.joint:
            return scores.argmax(1)[:, None]
        best = [
            scores[:, start : start + size].argmax(1) + start
            for start, size in zip(self.offsets.tolist(), self.branches, strict=True)
        ]
        return torch.stack(best, 1) if isinstance(scores, torch.Tensor) else np.stack(best, 1)

    def to_env(self, index: A) -> A:
        """Indices [B, branches] as the environment's actions [B, ...]."""
        if isinstance(self._space, spaces.Discrete):
            return index[:, 0] + int(self._space.start)
        terms = self.offsets, self._strides, self._sizes, self._starts
        like = index.new_tensor if isinstance(index, torch.Tensor) else np.asarray
        offsets, strides, sizes, starts = map(like, terms)
        action = ((index - offsets) // strides % sizes + starts).reshape(
            (index.shape[0], *(self._space.shape or ()))
        )
        return action.astype(self._space.dtype) if isinstance(action, np.ndarray) else action

    def from_env(self, action: np.ndarray) -> np.ndarray:
        values = action.reshape(len(action), -1).astype(np.int64) - self._starts
        return values @ self._strides[:, None] if self.joint else values + self.offsets

    def legal(self, mask: np.ndarray | None) -> np.ndarray | None:
        """The environment's masks as a flag for each index of each branch."""
        if mask is None or len(self.branches) == len(self._sizes):
            return mask
        values = np.arange(self.branches[0])[:, None] // self._strides % self._sizes
        return mask[:, values + self._sizes.cumsum() - self._sizes].min(-1)
