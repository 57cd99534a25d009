"""Observations from a Gymnasium space, as the flat features that a network starts from."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from deadreckon.envs.spaces import simple_spaces
from deadreckon.errors import InputError
from deadreckon.games.base import Board
from deadreckon.nn.normalisers import ObservationNormaliser
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested

_SMALLEST_IMAGE, _LARGE_IMAGE, _LARGEST_MAP = 5, 36, 12  # Sides, in pixels.
_CODES, _MOST_CELLS = 16, 256
_GAP = "goal gap"
_OUTLIER = 4  # Deviations from the mean.


class Features(nn.Module):
    """A batch of observations [B, ...] as floats of about unit size, [B, width].

    Discrete values become one-hot. Images (uint8 or bool) go through a small convolutional
    network: the only part with weights. With `normalise`, the numbers of a Box are standardised by
    what `update` has seen. Without, a bounded number is scaled to [-1, 1], and an unbounded one is
    squashed by a signed logarithm.

    With a `stack` above 1, each array has that many consecutive observations: [B, stack, ...].
    With `goals`, it also sees what lies between "achieved_goal" and "desired_goal". With `symbols`,
    a grid of bytes that is too small for an image is also one-hot, as its values may be codes.
    """

    width: int

    def __init__(
        self,
        space: spaces.Space,
        stack: int = 1,
        normalise: bool = False,
        goals: bool = False,
        symbols: bool = False,
    ) -> None:
        super().__init__()
        self._goals, self._subtracts = goals, goals and _can_subtract(space)
        if self._subtracts and isinstance(space, spaces.Dict):
            gap = spaces.Box(-np.inf, np.inf, (*(space["desired_goal"].shape or ()), 2))
            space = spaces.Dict([*space.items(), (_GAP, gap)])
        if not (found := simple_spaces(space)):
            raise InputError(f"Cannot make network inputs from {space}, which is empty.")
        parts = [(path, _encoder(each, stack, normalise)) for path, each in found]
        grids = ((path, each) for path, each in found if symbols and normalise and _is_grid(each))
        parts += [(path, _Symbols(math.prod(each.shape or ()), stack)) for path, each in grids]
        self._paths, self.parts = [path for path, _ in parts], nn.ModuleList(p for _, p in parts)
        self.width = sum(part.width for _, part in parts)

    def forward(self, observation: Nested) -> torch.Tensor:
        pieces = [part(leaf) for part, leaf in self._leaves(observation)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)

    def update(self, observation: Nested) -> None:
        """Add single observations [B, ...] to the statistics."""
        if self._goals:  # What has been achieved will be asked for, in hindsight.
            others = nested.apply(lambda leaf: leaf.roll(1, 0), observation["achieved_goal"])
            observation = nested.concatenate([observation, observation | {"desired_goal": others}])
        for part, leaf in self._leaves(observation):
            if isinstance(part, _Standardised):
                part.update(leaf.reshape(len(leaf), -1))

    def _leaves(self, observation: Nested) -> Iterator[tuple[nn.Module, Nested]]:
        if self._subtracts:
            gap = observation["desired_goal"].float() - observation["achieved_goal"].float()
            observation = observation | {_GAP: torch.stack([gap, gap.abs()], -1)}
        for path, part in zip(self._paths, self.parts, strict=True):
            yield part, functools.reduce(operator.getitem, path, observation)


class _Standardised(ObservationNormaliser):
    def __init__(self, size: int, stack: int) -> None:
        super().__init__(size)
        self._shape, self.width = (size,) if stack == 1 else (stack, size), stack * size

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        # A logarithm tames outliers. Unlike clipping, it tells apart states beyond any seen so far.
        scaled = super().forward(observation.reshape(-1, *self._shape)) / _OUTLIER
        tamed = scaled.abs().log1p() * scaled.sign() * _OUTLIER
        return tamed if len(self._shape) == 1 else tamed.flatten(1)


class _Numbers(nn.Module):
    centre: torch.Tensor
    radius: torch.Tensor
    bounded: torch.Tensor

    def __init__(self, low: np.ndarray, high: np.ndarray, stack: int) -> None:
        super().__init__()
        low, high = (np.tile(bound.ravel(), stack).astype(np.float64) for bound in (low, high))
        # Many environments write a huge number where they mean no bound.
        bounded = (low > -1e4) & (high < 1e4) & (low < high)
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        self.width, self._all_bounded = len(low), bool(bounded.all())
        self.register_buffer("centre", torch.tensor((high + low) / 2).float(), persistent=False)
        self.register_buffer("radius", torch.tensor((high - low) / 2).float(), persistent=False)
        self.register_buffer("bounded", torch.tensor(bounded), persistent=False)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        scaled = (values.reshape(values.shape[0], self.width).float() - self.centre) / self.radius
        if self._all_bounded:
            return scaled
        return torch.where(self.bounded, scaled, scaled.abs().log1p() * scaled.sign())


class _Categories(nn.Module):
    shift: torch.Tensor

    def __init__(self, counts: np.ndarray, starts: np.ndarray, stack: int, normalise: bool) -> None:
        super().__init__()
        counts, starts = (np.tile(a.ravel(), stack).astype(np.int64) for a in (counts, starts))
        self.width = int(counts.sum())
        # Normalised, the features have a mean square of 1, as standardised numbers do.
        self._hot = math.sqrt(counts.mean()) if normalise else 1.0
        shift = torch.tensor(counts.cumsum() - counts - starts)
        self.register_buffer("shift", shift, persistent=False)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        places = values.reshape(values.shape[0], self.shift.shape[0]).long() + self.shift
        blank = torch.zeros(values.shape[0], self.width, device=places.device)
        return blank.scatter(1, places, self._hot)


class _Symbols(_Standardised):
    """One-hot and then standardised, so that a rare symbol stands out."""

    def __init__(self, size: int, stack: int) -> None:
        super().__init__(size * _CODES, stack)

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        return super().forward(_one_hot(observation))

    def update(self, observations: Any) -> None:
        super().update(_one_hot(torch.as_tensor(observations)).flatten(1))


def _one_hot(codes: torch.Tensor) -> torch.Tensor:
    return (codes[..., None] == torch.arange(_CODES, device=codes.device)).float()


class _Image(nn.Module):
    """The convolutions of the Atari DQN for large frames, and of MinAtar's for small ones."""

    def __init__(self, space: spaces.Box, stack: int) -> None:
        super().__init__()
        frames, *sides, channels = image_axes(space.shape)
        self._shape = (stack * frames, *sides, channels)
        self._scale = 1 / max(1, int(space.high.max()))
        large = min(sides) >= _LARGE_IMAGE
        plan = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if large else [(16, 3, 1)]
        layers: list[nn.Module] = []
        depth = stack * frames * channels
        while plan:
            filters, kernel, stride = plan.pop(0)
            layers += [nn.Conv2d(depth, filters, kernel, stride), nn.ReLU(inplace=True)]
            depth, sides = filters, [(side - kernel) // stride + 1 for side in sides]
            if not plan and min(sides) > _LARGEST_MAP:
                plan.append((max(depth, 32), 3, 2))
        self.layers = nn.Sequential(*layers)
        self.width = depth * math.prod(sides)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        frames = pixels.reshape(pixels.shape[0], *self._shape)
        # Channels stay last in memory, where the CPU's convolutions are fastest.
        joined = frames.permute(0, 2, 3, 1, 4).flatten(3).contiguous().float() * self._scale
        return self.layers(joined.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1)


def axes_of(space: spaces.Box) -> tuple[int, ...]:
    """As `image_axes`, which has to guess. A board's layout is known."""
    return (*space.shape, 1) if isinstance(space, Board) else image_axes(space.shape)


def image_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """As (frames, height, width, channels). Channels that come first count as frames."""
    if len(shape) == 2:
        return (1, *shape, 1)
    if len(shape) == 3:
        return (*shape, 1) if shape[0] < min(shape[1:]) else (1, *shape)
    if shape[-3] < min(shape[-2:]):
        return (math.prod(shape[:-2]), *shape[-2:], 1)
    return (math.prod(shape[:-3]), *shape[-3:])


def _can_subtract(space: Any) -> bool:
    achieved, desired = space["achieved_goal"], space["desired_goal"]
    is_numeric = isinstance(desired, spaces.Box) and not _is_image(desired)
    return (
        is_numeric or isinstance(desired, spaces.MultiBinary)
    ) and achieved.shape == desired.shape


def _is_image(space: spaces.Box) -> bool:
    pixels = space.dtype in (np.uint8, np.bool_) and len(space.shape) >= 2
    return pixels and min(image_axes(space.shape)[1:3]) >= _SMALLEST_IMAGE


def _is_grid(space: spaces.Space) -> bool:
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8 or _is_image(space):
        return False
    return len(space.shape) >= 2 and 0 < space.low.size <= _MOST_CELLS and space.high.max() > 1


def _encoder(
    space: spaces.Space, stack: int, normalise: bool
) -> _Standardised | _Numbers | _Categories | _Image:
    match space:
        case spaces.Box() if _is_image(space):
            return _Image(space, stack)
        case spaces.Box() if normalise and space.low.size:
            return _Standardised(space.low.size, stack)
        case spaces.Box():
            return _Numbers(space.low, space.high, stack)
        case spaces.MultiBinary():
            return _Numbers(np.zeros(space.shape), np.ones(space.shape), stack)
        case spaces.Discrete():
            return _Categories(np.array(space.n), np.array(space.start), stack, normalise)
        case spaces.MultiDiscrete():
            return _Categories(space.nvec, space.start, stack, normalise)
    raise InputError(f"Cannot make network inputs from observations of the kind {space}.")
