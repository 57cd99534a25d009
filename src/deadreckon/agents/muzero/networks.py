"""Representation and dynamics, as MLPs or as convolutional residual networks.

Either way a latent state is a flat vector, so that nothing else needs to know which.
"""

import math
from typing import NamedTuple

import gymnasium as gym
import torch
from torch import nn

from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.errors import InputError
from deadreckon.nn.blocks import Residual, conv, zeroed
from deadreckon.nn.egocentric import Egocentric
from deadreckon.nn.encoders import build_encoder
from deadreckon.nn.observations import axes_of
from deadreckon.nn.precision import compute_in, convolutional_parts
from deadreckon.types import Spec

_LARGEST_MAP = 12


class Dynamics(nn.Module):
    """The next latent state, from a state and the embedding of an action."""

    def __init__(self, inward: nn.Module, outward: nn.Module, latent: int) -> None:
        super().__init__()
        self.inward, self.outward, self.norm = inward, outward, nn.LayerNorm(latent)

    def forward(self, state: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        return self.norm(state + self.outward((self.inward(state) + action).relu_()))


class Networks(NamedTuple):
    representation: nn.Module
    dynamics: Dynamics
    latent: int  # Numbers in a state.
    hidden: int  # Numbers in the embedding of an action.


def build_networks(settings: MuZeroConfig, spec: Spec, space: gym.Space) -> Networks:
    is_residual = settings.model.network == "residual"
    networks = _convolutional(settings, space) if is_residual else _dense(settings, spec, space)
    compute_in(settings.precision, *convolutional_parts(*networks[:2]))
    return networks


def _dense(settings: MuZeroConfig, spec: Spec, space: gym.Space) -> Networks:
    config, stack = settings.model, settings.frame_stack
    latent, hidden = config.latent, config.hidden
    if config.lines:
        planes = Planes(space, stack)
        first = nn.Sequential(planes, _Lines(planes, config.channels))
        width = config.channels * sum(planes.sides)
    elif config.kernel:
        planes, padding = Planes(space, stack), (config.kernel - 1) // 2
        layer = nn.Conv2d(planes.channels, config.channels, config.kernel, padding=padding)
        first = nn.Sequential(planes, layer, nn.Flatten())
        width = config.channels * math.prod(side + config.kernel % 2 - 1 for side in planes.sides)
    elif config.pooling:
        first, width = _pooled(Planes(space, stack), config.channels, hidden), hidden
    elif config.views:
        planes = Planes(space, stack)
        seen = Egocentric(planes.channels, planes.sides[0], planes.sides[1], config.views)
        dense = nn.Linear(seen.width, hidden)
        nn.init.normal_(dense.weight, std=0.1)  # Few of its inputs are ever set.
        first, width = nn.Sequential(planes, seen, dense), hidden
    else:
        features = build_encoder(settings, spec)
        first, width = nn.Sequential(features, nn.Linear(features.width, hidden)), hidden
    representation = nn.Sequential(
        *first, nn.ReLU(inplace=True), nn.Linear(width, latent), nn.LayerNorm(latent)
    )
    dynamics = Dynamics(nn.Linear(latent, hidden), nn.Linear(hidden, latent), latent)
    return Networks(representation, dynamics, latent, hidden)


def zero_layer(inputs: int, outputs: int) -> nn.Linear:
    """A new model predicts 0 and a uniform policy, so that early searches are not led by noise."""
    return zeroed(nn.Linear(inputs, outputs))


def _pooled(planes: "Planes", channels: int, outputs: int) -> nn.Sequential:
    width = 2 * channels * math.prod((side + 1) // 2 for side in planes.sides)
    return nn.Sequential(
        planes,
        conv(planes.channels, channels),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ReLU(),
        conv(channels, 2 * channels),
        nn.Flatten(),
        nn.LayerNorm(width),
        nn.ReLU(),
        nn.Linear(width, outputs),
    )


def _convolutional(settings: MuZeroConfig, space: gym.Space) -> Networks:
    config = settings.model
    planes, width = Planes(space, settings.frame_stack), config.channels
    sides, layers = planes.sides, [planes, conv(planes.channels, width)]
    while max(sides) > _LARGEST_MAP:
        layers += [nn.ReLU(), conv(width, width, stride=2)]
        sides = [(side + 1) // 2 for side in sides]
    latent = width * math.prod(sides)

    def blocks(count: int) -> list[nn.Module]:
        return [
            Residual(nn.ReLU(), conv(width, width), nn.ReLU(), conv(width, width))
            for _ in range(count)
        ]

    def on_map(*inner: nn.Module) -> nn.Module:
        return nn.Sequential(nn.Unflatten(1, (width, *sides)), *inner, nn.Flatten())

    layers += [*blocks(config.blocks), nn.Flatten(), nn.LayerNorm(latent)]
    # Dynamics is itself a residual block, so it takes one fewer of the others.
    outward = on_map(conv(width, width), *blocks(config.blocks - 1))
    dynamics = Dynamics(on_map(conv(width, width)), outward, latent)
    return Networks(nn.Sequential(*layers), dynamics, latent, latent)


class Planes(nn.Module):
    """Stacked observations as float planes [B, channels, height, width]."""

    def __init__(self, space: gym.Space, stack: int) -> None:
        super().__init__()
        if not isinstance(space, gym.spaces.Box) or len(space.shape) < 2:
            raise InputError(
                "model.blocks, .kernel, .lines, .pooling, .views and the board network need "
                f"images or boards, not {space}."
            )
        frames, *self.sides, depth = axes_of(space)
        self._shape, self.channels = (stack * frames, *self.sides, depth), stack * frames * depth
        self._scale = 1 / max(1.0, float(space.high.max())) if space.is_bounded() else 1.0

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        frames = observation.reshape(-1, *self._shape).permute(0, 1, 4, 2, 3)
        return frames.flatten(1, 2).float() * self._scale

    def square_side(self) -> int:
        height, width = self.sides
        if height != width:
            raise InputError(
                "model.lines and the board network need a square board, "
                f"not one of {height} by {width}."
            )
        return width


class _Lines(nn.Linear):
    """The same layer on each row and each column of a board."""

    def __init__(self, planes: Planes, features: int) -> None:
        super().__init__(planes.channels * planes.square_side(), features)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        lines = torch.cat([input.permute(0, 2, 3, 1), input.permute(0, 3, 2, 1)], dim=1)
        return super().forward(lines.flatten(2)).flatten(1)
