"""Features of a grid as its player sees it, so that what is learned in one place holds in all."""

import torch
from torch import Tensor, nn

_BANDS = 0, 1, 2, 3, 5  # The distances at which a view's rows or columns begin, on each side.
_CENTRE, _PLACE, _GRID = 4.0, 1.5, 0.15  # Weights: of a view's centre, its place, and the grid.


class Egocentric(nn.Module):
    """Planes [B, C, rows, columns], one for each kind of object, as `width` features.

    There is a view around each of the first `views` objects that are alone in their planes, such as
    a player and a ball, with that object's row and column. Further out, a view is coarser and
    weighs less, and the grid as it is weighs least. With equal weights, a network explains a rare
    event by whichever far cells happened to be set, and learns nothing that holds the next time.
    """

    down: Tensor  # [rows, bands, rows]: seen from a row, the rows in each band.
    across: Tensor
    weights: Tensor  # [bands, 1, bands]
    ranks: Tensor

    def __init__(self, planes: int, rows: int, columns: int, views: int) -> None:
        super().__init__()
        squares = torch.tensor([*_BANDS[:0:-1], *_BANDS]) ** 2
        weights = _CENTRE / (1 + (squares[:, None, None] + squares) / 4)
        self.register_buffer("down", _bands(rows), persistent=False)
        self.register_buffer("across", _bands(columns), persistent=False)
        self.register_buffer("weights", weights, persistent=False)
        self.register_buffer("ranks", torch.arange(1, views + 1)[:, None], persistent=False)
        self.width = views * (planes * weights.numel() + rows + columns) + planes * rows * columns

    def forward(self, input: Tensor) -> Tensor:
        grid = input.contiguous()
        present = grid.flatten(2).sign()
        alone = present.sum(2)[:, None] == 1
        chosen = alone & (alone.long().cumsum(2) == self.ranks)  # [B, views, C]
        objects = (chosen.to(grid.dtype) @ present).unflatten(2, grid.shape[2:])
        row, column = objects.sum(3), objects.sum(2)
        down, across = torch.tensordot(row, self.down, 1), torch.tensordot(column, self.across, 1)
        banded = down.flatten(1, 2) @ grid.transpose(1, 2).flatten(2)
        views = banded.view(*row.shape[:2], -1, grid.shape[3]) @ across.mT
        views = views.unflatten(2, (len(self.weights), -1)) * self.weights
        parts = views, _PLACE * row, _PLACE * column, _GRID * grid
        return torch.cat([part.flatten(1) for part in parts], 1)


def _bands(side: int) -> Tensor:
    offsets = torch.arange(side) - torch.arange(side)[:, None]
    band = offsets.sign() * torch.bucketize(offsets.abs(), torch.tensor(_BANDS[1:]), right=True)
    reach = len(_BANDS) - 1
    return nn.functional.one_hot(band + reach, 2 * reach + 1).mT.float().contiguous()
