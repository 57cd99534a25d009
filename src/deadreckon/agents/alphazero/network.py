"""From a position to a prior over its moves, and a value for the player who is to move."""

import math

import gymnasium as gym
from torch import Tensor, nn

from deadreckon.agents.alphazero.config import AlphaZeroConfig, ModelConfig
from deadreckon.errors import InputError
from deadreckon.models.boards import Flatten, Patches, with_signs
from deadreckon.models.encoders import build_encoder
from deadreckon.models.precision import compute_in, convolutional_parts


class Network(nn.Module):
    """Observations [B, ...] to the logits of the moves [B, A], and the logit of a win [B]."""

    def __init__(self, config: AlphaZeroConfig, space: gym.Space, actions: int) -> None:
        super().__init__()
        model, shape = config.model, space.shape or ()
        self.cells: nn.Module | None = None
        self.features: nn.Module
        match kind_of(config, shape, actions):
            case "tower":
                self.features = _Tower(shape[0], channels := model.channels or 32, model.blocks)
                width = channels * math.prod(shape[1:])
                self.trunk = nn.Sequential(Flatten(), nn.Linear(width, model.hidden))
                if _moves_are_cells(shape, actions):
                    self.cells = nn.Sequential(_zeroed(nn.Conv2d(channels, 1, 1)), nn.Flatten())
            case "patches":
                self.features = _Patches(
                    2 * (shape[0] - 1), shape[1], shape[2], model.channels or 64
                )
                self.trunk = _dense(self.features.width, model)
            case _:
                normalise = config.normalise_observations
                self.features = build_encoder(config.encoder, space, 1, normalise)
                self.trunk = _dense(self.features.width, model)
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


def kind_of(config: AlphaZeroConfig, shape: tuple[int, ...], actions: int) -> str:
    """What first reads an observation: a board's "tower" or "patches", or else an "encoder"."""
    if len(shape) < 3 or config.encoder:
        if config.model.network:
            raise InputError(
                "model.network needs a board of [planes, rows, columns], and no encoder."
            )
        return "encoder"
    return config.model.network or ("tower" if _moves_are_cells(shape, actions) else "patches")


def _moves_are_cells(shape: tuple[int, ...], actions: int) -> bool:
    return actions - math.prod(shape[1:]) in (0, 1)  # There may also be a pass.


class _OnBoard(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(with_signs(input[:, 0, :-1], input[:, 0, -1:]))


class _Tower(_OnBoard):
    """Residual convolutions, which keep the board's size."""

    def __init__(self, planes: int, channels: int, blocks: int) -> None:
        def conv(inputs: int = channels) -> nn.Conv2d:
            return nn.Conv2d(inputs, channels, 3, padding=1)

        rest = (_Residual(conv(), nn.ReLU(inplace=True), _zeroed(conv())) for _ in range(blocks))
        super().__init__(conv(2 * (planes - 1)), nn.ReLU(inplace=True), *rest)


class _Patches(_OnBoard, Patches):
    """One layer of patches, which takes a quarter of a tower's time."""


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).add_(input).relu_()


def _dense(inputs: int, model: ModelConfig) -> nn.Sequential:
    def block(width: int = model.hidden) -> nn.Module:
        first, second = nn.Linear(width, width), _zeroed(nn.Linear(width, width))
        return _Residual(first, nn.ReLU(inplace=True), second)

    return nn.Sequential(nn.Linear(inputs, model.hidden), *(block() for _ in range(model.blocks)))


def _zeroed(layer: nn.Module) -> nn.Module:
    """Zero initialisation: a residual block starts as the identity, and a head as uniform."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
