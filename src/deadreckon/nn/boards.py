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
        lines = _lines(rows, columns)
        super().__init__(lines.shape[1] * planes, channels)
        self.register_buffer("cells", lines.ravel(), persistent=False)
        self.width = channels * (len(lines) + 1)

    def forward(self, input: Tensor) -> Tensor:
        cells = input.permute(0, 2, 3, 1).flatten(1, 2).index_select(1, self.cells)
        found = super().forward(cells.flatten(1).unflatten(1, (-1, self.in_features))).relu_()
        return torch.cat([found.flatten(1), found.sum(1)], 1)


class Columns(nn.Module):
    """Planes [B, P, rows, columns] to features [B, columns, width], by the same weights in each.

    In each round, every four cells in a row, a column or a diagonal add up their features, and each
    cell then hears from the lines through it. One round finds the cells that would complete a line,
    and a second those that would make two threats at once.
    """

    through: Tensor  # [cells, lines]: a half if the line has the cell. Cells go column by column.

    def __init__(self, shape: tuple[int, int, int], channels: int, rounds: int, width: int) -> None:
        super().__init__()
        planes, rows, columns = shape
        through = nn.functional.one_hot(_lines(columns, rows), rows * columns).sum(1).T
        self.register_buffer("through", through.contiguous() / 2, persistent=False)
        inputs = [planes] + [channels] * (rounds - 1)
        self.lines = nn.ModuleList(_BatchLast(each, channels) for each in inputs)
        self.cells = nn.ModuleList(_BatchLast(channels, channels) for _ in inputs)
        self.own, self.column = _BatchLast(planes, channels), _BatchLast(rows * channels, width)
        nn.init.normal_(self.lines.get_parameter("0.weight"), std=0.5)
        nn.init.normal_(self.lines.get_parameter("0.bias"), -0.5, 0.5)

    def forward(self, planes: Tensor) -> Tensor:
        heard = planes.permute(3, 2, 1, 0).flatten(0, 1).contiguous()  # [cells, P, B]
        cells = self.own(heard)
        for to_lines, to_cells in zip(self.lines, self.cells, strict=True):
            lines = to_lines(torch.tensordot(self.through.T, heard, 1)).relu_()
            heard = cells = to_cells(torch.tensordot(self.through, lines, 1)).add_(cells).relu_()
        stacked = cells.unflatten(0, (planes.shape[3], -1)).flatten(1, 2)
        return self.column(stacked).relu_().permute(2, 0, 1).contiguous()


class _BatchLast(nn.Linear):
    """For [N, inputs, B]. With so few features, products are several times as fast this way."""

    def forward(self, input: Tensor) -> Tensor:
        return self.bias[:, None].baddbmm(self.weight.expand(input.shape[0], -1, -1), input)


class Flatten(nn.Module):
    """With the channels last, as they lie in memory."""

    def forward(self, input: Tensor) -> Tensor:
        return input.permute(0, 2, 3, 1).flatten(1)


def _lines(rows: int, columns: int) -> Tensor:
    """[lines, 4]: the cells of each, counted row by row. On a smaller board they are shorter."""
    last = min(_PATCH, max(rows, columns)) - 1
    lines = [
        [(row + k * down) * columns + column + k * across for k in range(last + 1)]
        for down, across in ((0, 1), (1, 0), (1, 1), (1, -1))
        for row in range(rows - last * down)
        for column in range(columns)
        if 0 <= column + last * across < columns
    ]
    return torch.tensor(lines)
