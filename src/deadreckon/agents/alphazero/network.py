"""From a position to a prior over its moves, and a value for the player who is to move."""

import math

from torch import Tensor, nn

from deadreckon.agents.alphazero.config import AlphaZeroConfig, ModelConfig
from deadreckon.errors import InputError
from deadreckon.nn.blocks import Residual, conv, zeroed
from deadreckon.nn.boards import Flatten, Patches, with_signs
from deadreckon.nn.encoders import build_encoder
from deadreckon.nn.precision import compute_in
from deadreckon.types import Spec


class Network(nn.Module):
    """Observations [B, ...] to the logits of the moves [B, A], and the logit of a win [B]."""

    def __init__(self, config: AlphaZeroConfig, spec: Spec) -> None:
        super().__init__()
        model, actions = config.model, spec["action_space"]["n"]
        shape = tuple(spec["observation_space"]["shape"])
        self.cells: nn.Module | None = None
        self.features: nn.Module
        match kind_of(config, shape, actions):
            case "tower":
                self.features = _Tower(shape[0], channels := model.channels or 32, model.blocks)
                width = channels * math.prod(shape[1:])
                self.trunk = nn.Sequential(Flatten(), nn.Linear(width, model.hidden))
                if _moves_are_cells(shape, actions):
                    self.cells = nn.Sequential(zeroed(nn.Conv2d(channels, 1, 1)), nn.Flatten())
            case "patches":
                self.features = _Patches(
                    2 * (shape[0] - 1), shape[1], shape[2], model.channels or 64
                )
                self.trunk = _dense(self.features.width, model)
            case _:
                self.features = build_encoder(config, spec)
                self.trunk = _dense(self.features.width, model)
        self.heads = zeroed(nn.Linear(model.hidden, actions + 1))
        if isinstance(self.features, _OnBoard):
            compute_in(config.precision, self.features)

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
        def block() -> nn.Module:
            first, second = conv(channels, channels), zeroed(conv(channels, channels))
            return Residual(first, nn.ReLU(inplace=True), second, relu=True)

        first = conv(2 * (planes - 1), channels)
        super().__init__(first, nn.ReLU(inplace=True), *(block() for _ in range(blocks)))


class _Patches(_OnBoard, Patches):
    """One layer of patches, which takes a quarter of a tower's time."""


def _dense(inputs: int, model: ModelConfig) -> nn.Sequential:
    def block(width: int = model.hidden) -> nn.Module:
        first, second = nn.Linear(width, width), zeroed(nn.Linear(width, width))
        return Residual(first, nn.ReLU(inplace=True), second, relu=True)

    return nn.Sequential(nn.Linear(inputs, model.hidden), *(block() for _ in range(model.blocks)))
