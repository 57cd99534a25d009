"""Layers that read the board of a game for two."""

import torch
from torch import Tensor, nn

_PATCH = 4  # Cells along each side.


def with_signs(planes: Tensor, turn: Tensor) -> Tensor:
    """Planes [B, P, rows, columns], and the same with the sign of the player to move, 0 or 1.

    Many games draw a board for player 0 and player 1. "Mine, less theirs" is then a linear feature.
    """
    both = torch.cat([planes, planes * (1 - 2 * turn)], 1)
    return both.contiguous(memory_format=torch.channels_last)


class Patches(nn.Sequential):
    """One layer of patterns in every 4x4 patch of a board, as a vector of `width` features."""

    def __init__(self, planes: int, rows: int, columns: int, channels: int) -> None:
        high, wide = min(rows, _PATCH), min(columns, _PATCH)
        super().__init__(
            nn.Conv2d(planes, channels, (high, wide)), nn.ReLU(inplace=True), Flatten()
        )
        self.width = channels * (rows - high + 1) * (columns - wide + 1)


class Lines(nn.Linear):
    """The same patterns in every four cells in a row, a column or a diagonal.

    Its `width` features are each pattern in each place, and then its sum over the board. With the
    sums, what wins in one place is known to win in all.
    """

    cells: Tensor

    def __init__(self, planes: int, rows: int, columns: int, channels: int) -> None:
        last = min(_PATCH, max(rows, columns)) - 1
        super().__init__((last + 1) * planes, channels)
        lines = [
            [(row + k * down) * columns + column + k * across for k in range(last + 1)]
            for down, across in ((0, 1), (1, 0), (1, 1), (1, -1))
            for row in range(rows - last * down)
            for column in range(columns)
            if 0 <= column + last * across < columns
        ]
        self.register_buffer("cells", torch.tensor(lines).ravel(), persistent=False)
        self.width = channels * (len(lines) + 1)

    def forward(self, input: Tensor) -> Tensor:
        cells = input.permute(0, 2, 3, 1).flatten(1, 2).index_select(1, self.cells)
        found = super().forward(cells.flatten(1).unflatten(1, (-1, self.in_features))).relu_()
        return torch.cat([found.flatten(1), found.sum(1)], 1)


class Flatten(nn.Module):
    """With the channels last, as they lie in memory."""

    def forward(self, input: Tensor) -> Tensor:
        return input.permute(0, 2, 3, 1).flatten(1)
