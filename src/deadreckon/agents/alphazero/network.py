"""From a position to a prior over its moves, and a value for the player who is to move."""

import math

import gymnasium as gym
import torch
from torch import Tensor, nn

from deadreckon.agents.alphazero.config import AlphaZeroConfig, ModelConfig
from deadreckon.models.encoders import build_encoder
from deadreckon.models.precision import compute_in, convolutional_parts


class Network(nn.Module):
    """Observations [B, ...] to the logits of the moves [B, A], and the logit of a win [B]."""

    def __init__(self, config: AlphaZeroConfig, space: gym.Space, actions: int) -> None:
        super().__init__()
        model, shape = config.model, space.shape or ()
        self.cells: nn.Module | None = None
        if len(shape) == 3 and not config.encoder:
            self.features: nn.Module = _Tower(shape[0], model)
            cells = math.prod(shape[1:])
            self.trunk = nn.Sequential(_Flatten(), nn.Linear(model.channels * cells, model.hidden))
            if actions - cells in (0, 1):  # A move is a cell, or a pass.
                self.cells = nn.Sequential(_zeroed(nn.Conv2d(model.channels, 1, 1)), nn.Flatten())
        else:
            self.features = build_encoder(config.encoder, space, 1, config.normalise_observations)
            blocks = (_dense_block(model.hidden) for _ in range(model.blocks))
            self.trunk = nn.Sequential(nn.Linear(self.features.width, model.hidden), *blocks)
        self.heads = _zeroed(nn.Linear(model.hidden, actions + 1))
        compute_in(config.precision, *convolutional_parts(self.features))

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(observation[:, None])
        outputs = self.heads(self.trunk(features).relu())
        logits = outputs[:, :-1]
        if self.cells is not None:
            own = self.cells(features)
            logits = logits + nn.functional.pad(own, (0, logits.shape[1] - own.shape[1]))
        return logits, outputs[:, -1]


def value_of(logit: Tensor) -> Tensor:
    """From -1 for a certain loss to 1 for a certain win."""
    return (logit / 2).tanh()


class _Tower(nn.Sequential):
    """Each plane is also seen with the sign of the player to move.

    Many games draw a board for player 0 and player 1. "Mine, less theirs" is then a linear feature.
    """

    def __init__(self, planes: int, model: ModelConfig) -> None:
        def conv(inputs: int = model.channels) -> nn.Conv2d:
            return nn.Conv2d(inputs, model.channels, 3, padding=1)

        blocks = (
            _Residual(conv(), nn.ReLU(inplace=True), _zeroed(conv())) for _ in range(model.blocks)
        )
        super().__init__(conv(2 * (planes - 1)), nn.ReLU(inplace=True), *blocks)

    def forward(self, input: Tensor) -> Tensor:
        planes, turn = input[:, 0, :-1], input[:, 0, -1:]
        both = torch.cat([planes, planes * (1 - 2 * turn)], 1)
        return super().forward(both.contiguous(memory_format=torch.channels_last))


class _Flatten(nn.Module):
    """With the channels last, as they lie in memory."""

    def forward(self, input: Tensor) -> Tensor:
        return input.permute(0, 2, 3, 1).flatten(1)


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).add_(input).relu_()


def _dense_block(width: int) -> nn.Module:
    first, second = nn.Linear(width, width), _zeroed(nn.Linear(width, width))
    return _Residual(first, nn.ReLU(inplace=True), second)


def _zeroed(layer: nn.Module) -> nn.Module:
    """A new block changes nothing, and a new head prefers nothing."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
