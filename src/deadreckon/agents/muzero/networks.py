"""Representation and dynamics, as MLPs or as convolutional residual networks.

Either way a latent state is a flat vector, so that nothing else needs to know which.
"""

import math
from typing import NamedTuple

import gymnasium as gym
import torch
from torch import nn

from deadreckon.agents.muzero.config import ModelConfig, MuZeroConfig
from deadreckon.errors import InputError
from deadreckon.models.encoders import build_encoder
from deadreckon.models.observations import axes_of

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


def build_networks(settings: MuZeroConfig, space: gym.Space) -> Networks:
    """An `encoder` takes the place of `blocks`, `kernel`, `lines` and `pooling`."""
    config, stack, encoder = settings.model, settings.frame_stack, settings.encoder
    if config.blocks and not encoder:
        return _convolutional(config, space, stack)
    latent, hidden = config.latent, config.hidden
    if config.lines and not encoder:
        planes = Planes(space, stack)
        first = nn.Sequential(planes, _Lines(planes, config.channels))
        width = config.channels * sum(planes.sides)
    elif config.kernel and not encoder:
        planes, padding = Planes(space, stack), (config.kernel - 1) // 2
        conv = nn.Conv2d(planes.channels, config.channels, config.kernel, padding=padding)
        first = nn.Sequential(planes, conv, nn.Flatten())
        width = config.channels * math.prod(side + config.kernel % 2 - 1 for side in planes.sides)
    elif config.pooling and not encoder:
        first, width = _pooled(Planes(space, stack), config.channels, hidden), hidden
    else:
        features = build_encoder(encoder, space, stack, settings.normalise_observations)
        first, width = nn.Sequential(features, nn.Linear(features.width, hidden)), hidden
    representation = nn.Sequential(
        *first, nn.ReLU(inplace=True), nn.Linear(width, latent), nn.LayerNorm(latent)
    )
    dynamics = Dynamics(nn.Linear(latent, hidden), nn.Linear(hidden, latent), latent)
    return Networks(representation, dynamics, latent, hidden)


def zero_layer(inputs: int, outputs: int) -> nn.Linear:
    """A new model predicts 0 and a uniform policy, so that early searches are not led by noise."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _pooled(planes: "Planes", channels: int, outputs: int) -> nn.Sequential:
    width = 2 * channels * math.prod((side + 1) // 2 for side in planes.sides)
    return nn.Sequential(
        planes,
        _conv(planes.channels, channels),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ReLU(),
        _conv(channels, 2 * channels),
        nn.Flatten(),
        nn.LayerNorm(width),
        nn.ReLU(),
        nn.Linear(width, outputs),
    )


def _convolutional(config: ModelConfig, space: gym.Space, stack: int) -> Networks:
    planes, width = Planes(space, stack), config.channels
    sides, layers = planes.sides, [planes, _conv(planes.channels, width)]
    while max(sides) > _LARGEST_MAP:
        layers += [nn.ReLU(), _conv(width, width, stride=2)]
        sides = [(side + 1) // 2 for side in sides]
    latent = width * math.prod(sides)

    def blocks(count: int) -> list[nn.Module]:
        return [_Residual(width) for _ in range(count)]

    def on_map(*inner: nn.Module) -> nn.Module:
        return nn.Sequential(nn.Unflatten(1, (width, *sides)), *inner, nn.Flatten())

    layers += [*blocks(config.blocks), nn.Flatten(), nn.LayerNorm(latent)]
    # Dynamics is itself a residual block, so it takes one fewer of the others.
    outward = on_map(_conv(width, width), *blocks(config.blocks - 1))
    dynamics = Dynamics(on_map(_conv(width, width)), outward, latent)
    return Networks(nn.Sequential(*layers), dynamics, latent, latent)


class Planes(nn.Module):
    """Stacked observations as float planes [B, channels, height, width]."""

    def __init__(self, space: gym.Space, stack: int) -> None:
        super().__init__()
        if not isinstance(space, gym.spaces.Box) or len(space.shape) < 2:
            raise InputError(
                "model.blocks, .kernel, .lines, .pooling and the board network need images or "
                f"boards, not {space}."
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


class _Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.ReLU(), _conv(width, width), nn.ReLU(), _conv(width, width))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return input + super().forward(input)


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)
