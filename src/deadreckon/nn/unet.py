"""Diffusion Policy's denoiser: a U-Net of convolutions along a chunk, conditioned by FiLM."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional

from deadreckon.nn.film import modulated

_KERNEL, _GROUPS = 5, 8


class UNet(nn.Module):
    """From noisy chunks [B, T, A] and conditions [B, width] to the like of those chunks."""

    def __init__(self, shape: tuple[int, int], width: int, levels: int) -> None:
        super().__init__()
        widths = [width << level for level in range(levels)]
        pairs = list(itertools.pairwise(widths))
        self.first = _Stage(shape[1], width, width)
        self.halve = nn.ModuleList(nn.Conv1d(fine, fine, 3, 2, 1) for fine, _ in pairs)
        self.down = nn.ModuleList(_Stage(fine, coarse, width) for fine, coarse in pairs)
        self.middle = _Stage(widths[-1], widths[-1], width)
        self.restore = nn.ModuleList(
            nn.ConvTranspose1d(coarse, fine, 4, 2, 1) for fine, coarse in reversed(pairs)
        )
        self.up = nn.ModuleList(_Stage(2 * fine, fine, width) for fine, _ in reversed(pairs))
        self.last = nn.Conv1d(width, shape[1], 1)

    def forward(self, noisy: Tensor, condition: Tensor) -> Tensor:
        condition, skips = functional.silu(condition), []
        hidden = self.first(noisy.transpose(1, 2), condition)
        for halve, stage in zip(self.halve, self.down, strict=True):
            skips.append(hidden)
            hidden = stage(halve(hidden), condition)
        hidden = self.middle(hidden, condition)
        for restore, stage in zip(self.restore, self.up, strict=True):
            skip = skips.pop()
            doubled = restore(hidden)[..., : skip.shape[2]]  # A chunk may have any length.
            hidden = stage(torch.cat([doubled, skip], dim=1), condition)
        return self.last(hidden).transpose(1, 2)


class _Stage(nn.ModuleList):
    def __init__(self, inputs: int, outputs: int, condition: int) -> None:
        super().__init__([_Block(inputs, outputs, condition), _Block(outputs, outputs, condition)])

    def forward(self, hidden: Tensor, condition: Tensor) -> Tensor:
        for block in self:
            hidden = block(hidden, condition)
        return hidden


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, condition: int) -> None:
        super().__init__()
        self.before, self.after = _convolution(inputs, outputs), _convolution(outputs, outputs)
        self.film = nn.Linear(condition, 2 * outputs)
        self.shortcut = nn.Conv1d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, hidden: Tensor, condition: Tensor) -> Tensor:
        conditioned = modulated(self.before(hidden), self.film(condition))
        return self.shortcut(hidden) + self.after(conditioned)


def _convolution(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv1d(inputs, outputs, _KERNEL, padding=_KERNEL // 2)
    return nn.Sequential(convolution, nn.GroupNorm(_GROUPS, outputs), nn.SiLU())
