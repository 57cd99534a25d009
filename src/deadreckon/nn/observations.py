"""Observations from a Gymnasium space, as the flat features that a network starts from."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional

from deadreckon.errors import InputError


class Features(nn.Module):
    """A batch of observations [B, ...] as floats of about unit size, [B, width].

    Discrete values become one-hot. A bounded number is scaled to [-1, 1], and an unbounded one is
    squashed by a signed logarithm. Nothing is fitted, so a policy needs no statistics beside it.
    """

    width: int

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self._paths, parts = zip(*_parts(space, ()), strict=True)
        self.parts = nn.ModuleList(parts)
        self.width = sum(part.width for part in parts)

    def forward(self, observation: Any) -> torch.Tensor:
        pieces = []
        for path, part in zip(self._paths, self.parts, strict=True):
            leaf = observation
            for key in path:
                leaf = leaf[key]
            pieces.append(part(leaf))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)


class _Numbers(nn.Module):
    centre: torch.Tensor
    radius: torch.Tensor
    bounded: torch.Tensor

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        super().__init__()
        low, high = low.ravel().astype(np.float64), high.ravel().astype(np.float64)
        # Many environments write a huge number where they mean no bound.
        bounded = (low > -1e4) & (high < 1e4) & (low < high)
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        self.width = len(low)
        self.register_buffer("centre", torch.tensor((high + low) / 2).float(), persistent=False)
        self.register_buffer("radius", torch.tensor((high - low) / 2).float(), persistent=False)
        self.register_buffer("bounded", torch.tensor(bounded), persistent=False)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        scaled = (values.reshape(len(values), self.width).float() - self.centre) / self.radius
        return torch.where(self.bounded, scaled, scaled.abs().log1p().copysign(scaled))


class _Categories(nn.Module):
    shift: torch.Tensor

    def __init__(self, counts: np.ndarray, starts: np.ndarray) -> None:
        super().__init__()
        counts, starts = counts.ravel().astype(np.int64), starts.ravel().astype(np.int64)
        self.width = int(counts.sum())
        shift = torch.tensor(counts.cumsum() - counts - starts)
        self.register_buffer("shift", shift, persistent=False)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        places = values.reshape(len(values), len(self.shift)).long() + self.shift
        return functional.one_hot(places, self.width).sum(1).float()


def _parts(space: spaces.Space, path: tuple[Any, ...]) -> list[tuple[tuple[Any, ...], Any]]:
    """Each simple space inside `space`: the keys that lead to it, and its encoder."""
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space):
        inner = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return [part for key, item in inner for part in _parts(item, (*path, key))]
    if isinstance(space, spaces.Box):
        return [(path, _Numbers(space.low, space.high))]
    if isinstance(space, spaces.MultiBinary):
        return [(path, _Numbers(np.zeros(space.shape), np.ones(space.shape)))]
    if isinstance(space, spaces.Discrete):
        return [(path, _Categories(np.array(space.n), np.array(space.start)))]
    if isinstance(space, spaces.MultiDiscrete):
        return [(path, _Categories(space.nvec, space.start))]
    raise InputError(f"Cannot make network inputs from observations of the kind {space}.")
