"""FiLM: convolutions whose every channel a condition scales and shifts."""

import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

_PATCH, _LARGEST_MAP = 4, 8


def modulated(maps: torch.Tensor, film: torch.Tensor) -> torch.Tensor:
    """Maps [B, C, ...] with each channel scaled and shifted. `film` [B, 2 * C] has both."""
    scale, shift = film[:, :, *[None] * (maps.ndim - 2)].chunk(2, dim=1)
    return torch.addcmul(shift, maps, 1 + scale)


class FilmEncoder(nn.Module):
    """Pictures [B, height, width, channels] and conditions [B, condition] to features [B, out].

    A picture is uint8 pixels or, given `symbols`, a grid of whole numbers below that.
    """

    def __init__(
        self, shape: Sequence[int], condition: int, out: int, channels: int = 32, symbols: int = 0
    ) -> None:
        super().__init__()
        *size, depth = shape
        self._symbols = symbols
        patch = 1 if symbols else _PATCH
        layers = [nn.Conv2d(depth * (symbols or 1), channels, patch, patch)]
        size = [side // patch for side in size]
        while len(layers) < 3 or max(size) > _LARGEST_MAP:
            stride = 2 if max(size) > _LARGEST_MAP else 1
            layers.append(nn.Conv2d(channels, channels, 3, stride, padding=1))
            size = [-(-side // stride) for side in size]
        self.layers = nn.ModuleList(layers)
        self.film = nn.Linear(condition, 2 * channels * len(layers))
        self.out = nn.Linear(channels * math.prod(size), out)
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight)

    def forward(self, pictures: torch.Tensor, condition: torch.Tensor) -> torch.Tensor:
        if self._symbols:
            symbols = pictures.long().clamp(0, self._symbols - 1)
            maps = functional.one_hot(symbols, self._symbols).flatten(-2).float()
        else:
            maps = pictures.float() / 127.5 - 1
        maps = maps.permute(0, 3, 1, 2)
        films = self.film(condition).chunk(len(self.layers), dim=1)
        for layer, film in zip(self.layers, films, strict=True):
            maps = modulated(layer(maps), film).relu()
        return self.out(maps.permute(0, 2, 3, 1).flatten(1))
