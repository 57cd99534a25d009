"""Discrete, MultiDiscrete and MultiBinary actions as indices, and the masks of legal ones.

A mask has a flag for each value of each of an action's dimensions, side by side, as in
sb3-contrib: MultiDiscrete([3, 2]) takes five flags. In a Dict or Tuple, the discrete parts follow
one another.
"""

import math
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from deadreckon.arrays import host
from deadreckon.envs.spaces import simple_spaces
from deadreckon.errors import InputError, unknown
from deadreckon.runtime.constants import Constants
from deadreckon.runtime.nested import as_type

DISCRETE = spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
MOST_COMBINATIONS = 256  # Stored networks have their shapes from this, so it cannot change.


def dimensions(space: gym.Space) -> list[int]:
    """How many values each discrete dimension of an action can take. Only these have masks."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return [size for _, part in simple_spaces(space) for size in dimensions(part)]
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    return np.ravel(getattr(space, "nvec", getattr(space, "n", ()))).tolist()


def as_mask(space: gym.Space, given: object, name: str, ended: bool = False) -> np.ndarray:
    """The mask that `given` describes. It may be split by dimension, as Gymnasium's are."""
    if type(given) is np.ndarray and type(space) is spaces.Discrete and given.shape == (space.n,):
        values = given.tolist()  # The usual case, which comes at every step.
        if given.dtype.kind in "biu" and min(values) >= 0 and any(values):
            return given.astype(bool)
    if _is_by_part(space, given):
        given = _joined(space, given, ())
    parts = given if len(dimensions(space)) > 1 and isinstance(given, tuple | list) else [given]
    flags = np.concatenate([host(part).ravel() for part in parts])
    return as_masks(space, flags[None], name, np.array([ended]))[0]


def as_masks(
    space: gym.Space,
    given: object,
    name: str,
    ended: np.ndarray,
    present: np.ndarray | None = None,
) -> np.ndarray:
    """`as_mask` for N rows. One that has `ended` may allow nothing, and then allows everything.

    So does one in which no mask is `present`.
    """
    sizes, count = dimensions(space), len(ended)
    if _is_by_part(space, given):
        given = _joined(space, given, (count,))
    parts = [host(part) for part in (given if isinstance(given, tuple) else [given])]
    fits = all(part.shape[:1] == (count,) and part.dtype.kind in "biuf" for part in parts)
    flags = np.concatenate([part.reshape(count, -1) for part in parts], 1) if fits else parts[0]
    if fits and isinstance(space, spaces.MultiBinary) and flags.shape[1] == len(sizes):
        # These say which may be switched on.
        flags = np.stack([np.ones_like(flags), flags], 2).reshape(count, -1)
    if not fits or flags.shape[1] != sum(sizes) or flags.min() < 0:
        found = f"is {flags[0]!r:.80}" if count == 1 else f"has the shape {flags.shape}"
        rows = f", in each of {count} rows" * (count > 1)
        raise InputError(
            f"{name} must have a flag for each of {' + '.join(map(str, sizes))} actions{rows}, and "
            f"{found}."
        )
    mask = flags.astype(bool)
    if present is not None:
        mask[~present] = True
    allows = np.logical_or.reduceat(mask, np.cumsum([0, *sizes[:-1]]), 1).all(1)
    if not allows.all():
        if (stuck := ~allows & ~ended).any():
            raise InputError(f"{name} allows no action{f' in row {stuck.argmax()}' * (count > 1)}.")
        mask[~allows] = True
    return mask


def _is_by_part(space: gym.Space, given: object) -> bool:
    if isinstance(space, spaces.Tuple):
        return isinstance(given, tuple) and len(given) == len(space)
    return isinstance(space, spaces.Dict) and isinstance(given, Mapping)


def _joined(space: gym.Space, given: Any, rows: tuple[int, ...]) -> np.ndarray:
    """A mask that is nested like its space, as flags. A part without one allows everything."""
    if given is None or not dimensions(space):
        return np.ones((*rows, sum(dimensions(space))), bool)
    if not _is_by_part(space, given):
        parts = given if isinstance(given, tuple) else [given]
        return np.concatenate([host(part).reshape(*rows, -1) for part in parts], -1)
    inner: Any = space
    for key in given if isinstance(given, Mapping) else ():
        if key not in inner.spaces:
            raise unknown("part of the action", str(key), map(str, inner.spaces))
    masks = (
        {key: given.get(key) for key in inner}
        if isinstance(given, Mapping)
        else dict(enumerate(given))
    )
    return np.concatenate([_joined(inner[key], mask, rows) for key, mask in masks.items()], -1)


class DiscreteActions:
    """Numbers the actions from 0, in one or more `branches` that lie side by side.

    A few combinations make one branch, with an index for each. Too many to list make a branch
    for each dimension, as in action branching (Tavakoli et al., 2018).
    """

    def __init__(self, space: gym.Space) -> None:
        self._space, sizes = space, np.array(dimensions(space))
        count = math.prod(sizes.tolist())
        self.joint = len(sizes) == 1 or count <= MOST_COMBINATIONS
        self.branches: list[int] = [count] if self.joint else sizes.tolist()
        self.offsets = np.cumsum([0, *self.branches[:-1]])
        strides = count // sizes.cumprod() if self.joint else np.ones_like(sizes)
        starts = np.ravel(getattr(space, "start", 0))
        self._start = int(starts[0]) if isinstance(space, spaces.Discrete) else None
        self._terms = Constants(self.offsets, strides, sizes, starts)
        self._flags = None  # For each joint action, the flags of a mask that it needs.
        if len(self.branches) != len(sizes):
            values = np.arange(count)[:, None] // strides % sizes
            self._flags = Constants(values + sizes.cumsum() - sizes)

    def argmax(self, scores: Tensor) -> Tensor:
        """From a score for each index [B, indices], the best index of each branch [B, branches]."""
        if self.joint:
            return scores.max(1, keepdim=True)[1]  # Far faster than argmax, where rows are short.
        parts = zip(self.offsets.tolist(), scores.split(self.branches, 1), strict=True)
        return torch.stack([part.argmax(1) + start for start, part in parts], 1)

    def to_env(self, index: Tensor) -> Tensor:
        """Indices [B, branches] as the environment's actions [B, ...]."""
        if self._start is not None:
            return index.squeeze(1) + self._start if self._start else index.squeeze(1)
        offsets, strides, sizes, starts = self._terms.on(index.device)
        action = (index - offsets) // strides % sizes + starts
        return as_type(
            action.reshape(index.shape[0], *(self._space.shape or ())), self._space.dtype
        )

    def from_env(self, action: Tensor) -> Tensor:
        offsets, strides, _, starts = self._terms.on(action.device)
        values = action.reshape(action.shape[0], -1).long() - starts
        return (values * strides).sum(1, keepdim=True) if self.joint else values + offsets

    def legal(self, mask: Tensor | None) -> Tensor | None:
        """The environment's masks as a flag for each index of each branch."""
        if mask is None or self._flags is None:
            return mask
        return mask[:, self._flags.on(mask.device)[0]].all(-1)
