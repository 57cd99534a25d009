"""From a position to a prior over its moves, and a value for the player who is to move."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from deadreckon.agents.alphazero.config import AlphaZeroConfig, ModelConfig
from deadreckon.agents.alphazero.puzzles import ResultRange
from deadreckon.arrays import host
from deadreckon.errors import InputError
from deadreckon.nn.blocks import Residual, conv, zeroed
from deadreckon.nn.boards import Columns, Flatten, Patches, with_signs
from deadreckon.nn.encoders import build_encoder
from deadreckon.nn.precision import compute_in
from deadreckon.types import Spec

TENTHS = 10

_SIZES = {"tower": (32, 2, 192), "columns": (12, 1, 128), "patches": (64, 2, 192)}
_COLUMN = 48  # Features of each.


class PolicyValueNetwork(nn.Module):
    """Observations [B, ...] to the logits of the moves [B, A], and the logit of a win [B].

    In a puzzle the second is the value itself, in tenths of the range of `results`.
    """

    def __init__(self, config: AlphaZeroConfig, spec: Spec) -> None:
        super().__init__()
        model, actions = config.model, spec["action_space"]["n"]
        shape = tuple(spec["observation_space"]["shape"])
        self.kind = kind_of(config, shape, actions)
        channels, blocks, hidden = _sizes(model, self.kind)
        self.cells: nn.Module | None = None
        self.columns: nn.Module | None = None
        self.features: nn.Module
        match self.kind:
            case "tower":
                self.features = _Tower(shape[0], channels, blocks)
                width = channels * math.prod(shape[1:])
                self.trunk = nn.Sequential(Flatten(), nn.Linear(width, hidden))
                if _moves_are_cells(shape, actions):
                    self.cells = nn.Sequential(zeroed(nn.Conv2d(channels, 1, 1)), nn.Flatten())
            case "columns":
                board = 2 * (shape[0] - 1), shape[1], shape[2]
                self.features = _OnBoard(Columns(board, channels, model.rounds, _COLUMN))
                self.trunk = nn.Sequential(nn.Flatten(), *_dense(actions * _COLUMN, hidden, blocks))
                self.columns = _ColumnLogits(hidden)
            case "patches":
                self.features = _Patches(2 * (shape[0] - 1), shape[1], shape[2], channels)
                self.trunk = _dense(self.features.width, hidden, blocks)
            case _:
                self.features = build_encoder(config, spec)
                self.trunk = _dense(self.features.width, hidden, blocks)
        self.heads = zeroed(nn.Linear(hidden, actions + 1))
        self.results = ResultRange() if spec.get("players") == 1 else None
        if self.kind in ("tower", "patches"):
            compute_in(config.precision, self.features)

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(observation[:, None])
        outputs = self.heads(hidden := self.trunk(features).relu())
        logits = outputs[:, :-1]
        if self.cells is not None:
            own = self.cells(features)
            logits = logits + nn.functional.pad(own, (0, logits.shape[1] - own.shape[1]))
        if self.columns is not None:
            logits = logits + self.columns(features, hidden)
        return logits, outputs[:, -1]

    def value_of(self, output: Tensor) -> Tensor:
        """From -1 for a certain loss to 1 for a certain win. In a puzzle, from 0 to 1."""
        return output / TENTHS if self.results else (output / 2).tanh()

    @torch.no_grad()
    def add_results(self, results: np.ndarray) -> None:
        """Widen a puzzle's range, and keep what the values are worth."""
        assert self.results
        factor, shift = self.results.update(results)
        self.heads.weight[-1] *= factor
        self.heads.bias[-1].mul_(factor).add_(TENTHS * shift)


class EvaluationCache:
    """On a CPU the network is most of a search's time, so it sees each position only once.

    Many recur, by transposition or in another game.
    """

    def __init__(self, network: PolicyValueNetwork) -> None:
        self._network = network
        self._outputs: dict[int, np.ndarray] = {}

    def __call__(self, observation: Tensor) -> np.ndarray:
        """For each observation, the logits of the moves and then the value: [B, A + 1]."""
        if not observation.is_cpu:
            return self._evaluate(observation)
        keys = [hash(row.tobytes()) for row in observation.numpy()]
        if new := {key: row for row, key in enumerate(keys) if key not in self._outputs}:
            self._outputs.update(
                zip(new, self._evaluate(observation[[*new.values()]]), strict=True)
            )
        return np.array([self._outputs[key] for key in keys])

    @torch.no_grad()
    def _evaluate(self, observation: Tensor) -> np.ndarray:
        logits, win = self._network(observation)
        return host(torch.cat([logits, self._network.value_of(win)[:, None]], 1))


def kind_of(config: AlphaZeroConfig, shape: tuple[int, ...], actions: int) -> str:
    """What first reads an observation: a board's "tower", "columns" or "patches", or "encoder"."""
    if len(shape) < 3 or config.encoder:
        if config.model.network:
            raise InputError(
                "model.network needs a board of [planes, rows, columns], and no encoder."
            )
        return "encoder"
    if config.model.network:
        return config.model.network
    if _moves_are_cells(shape, actions):
        return "tower"
    return "columns" if config.model.rounds and actions == shape[2] else "patches"


def _sizes(model: ModelConfig, kind: str) -> tuple[int, int, int]:
    """The channels, the blocks and the width of the dense layers."""
    channels, blocks, hidden = _SIZES.get(kind, _SIZES["patches"])
    blocks = blocks if model.blocks is None else model.blocks
    return model.channels or channels, blocks, model.hidden or hidden


def _moves_are_cells(shape: tuple[int, ...], actions: int) -> bool:
    return actions - math.prod(shape[1:]) in (0, 1)  # There may also be a pass.


class _OnBoard(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(with_signs(input[:, 0, :-1], input[:, 0, -1:]))


class _Tower(_OnBoard):
    """Residual convolutions, which keep the board's size."""

    def __init__(self, planes: int, channels: int, blocks: int) -> None:
        first = conv(2 * (planes - 1), channels)
        super().__init__(first, nn.ReLU(inplace=True), *_blocks(conv, channels, blocks))


class _Patches(_OnBoard, Patches):
    """One layer of patches, which takes a quarter of a tower's time."""


class _ColumnLogits(nn.Module):
    """The same layers judge the move in each column, from its features and the whole board's."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.own, self.board = nn.Linear(_COLUMN, _COLUMN), nn.Linear(hidden, _COLUMN)
        self.logit = zeroed(nn.Linear(_COLUMN, 1))

    def forward(self, columns: Tensor, board: Tensor) -> Tensor:
        return self.logit((self.own(columns) + self.board(board)[:, None]).relu_()).squeeze(2)


def _dense(inputs: int, width: int, blocks: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), *_blocks(nn.Linear, width, blocks))


def _blocks(layer: Callable[[int, int], nn.Module], width: int, count: int) -> list[nn.Module]:
    return [
        Residual(layer(width, width), nn.ReLU(inplace=True), zeroed(layer(width, width)), relu=True)
        for _ in range(count)
    ]
