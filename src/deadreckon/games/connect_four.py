"""OpenSpiel's Connect Four, with a step for whole batches of tensors on any device.

A player's stones are the bits of one integer: bit 7 * column + row, from the bottom. The seventh
bit of each column stays empty, so that no line runs on from one column into the next.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from deadreckon.games.base import Positions
from deadreckon.games.openspiel import SpielGame

if TYPE_CHECKING:
    import pyspiel

_BITS = 1 << (7 * np.arange(7) + np.arange(6)[:, None])  # [rows, columns]
_TOPS = _BITS[-1].copy()
_FULL = int(_BITS.sum())
_DIRECTIONS = 1, 6, 7, 8  # Up, across and down, across, across and up.
_Packed = tuple[Tensor, Tensor, Tensor]


class ConnectFour(SpielGame):
    """A packed state is the mover's stones, the other player's, and who is to move."""

    def pack(self, states: Sequence["pyspiel.State"]) -> _Packed:
        planes = np.stack([self.observe(state)[:2] for state in states]).astype(np.int64)
        first, second = torch.from_numpy((planes * _BITS).sum((2, 3))).T
        player = torch.tensor([state.current_player() for state in states])
        return first.where(player == 0, second), second.where(player == 0, first), player

    def step_batch(self, packed: _Packed, actions: Tensor) -> Positions:
        (mine, theirs, player), shift = packed, 7 * actions
        # Adding a column's lowest bit carries up to its first empty cell.
        mine = mine | ((mine | theirs) + (1 << shift)) & (0b111111 << shift)
        filled, fours = mine | theirs, torch.zeros_like(mine)
        for step in _DIRECTIONS:
            pairs = mine & (mine >> step)
            fours |= pairs & (pairs >> 2 * step)
        legal = filled[:, None] & torch.as_tensor(_TOPS, device=filled.device) == 0
        result = torch.where(fours != 0, 1 - 2 * player, torch.where(filled == _FULL, 0, torch.nan))
        return Positions((theirs, mine, 1 - player), legal, 1 - player, result)

    def observe_batch(self, packed: _Packed) -> Tensor:
        mine, theirs, player = packed
        filled, first = mine | theirs, torch.where(player == 0, mine, theirs)
        planes = torch.stack([first, filled ^ first, ~filled], 1)
        return planes[..., None, None] & torch.as_tensor(_BITS, device=planes.device) != 0
