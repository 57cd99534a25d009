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
_DIRECTIONS = 1, 6, 7, 8  # Up, across and down, across, across and up.


class ConnectFour(SpielGame):
    """A packed state is the stones of both players [B, 2], and the player to move [B]."""

    def pack(self, states: Sequence["pyspiel.State"]) -> tuple[Tensor, Tensor]:
        planes = np.stack([self.observe(state)[:2] for state in states]).astype(np.int64)
        players = [state.current_player() for state in states]
        return torch.from_numpy((planes * _BITS).sum((2, 3))), torch.tensor(players)

    def step_batch(self, packed: tuple[Tensor, Tensor], actions: Tensor) -> Positions:
        (stones, player), device = packed, actions.device
        bits, shift = torch.as_tensor(_BITS, device=device), 7 * actions
        # Adding a column's lowest bit carries up to its first empty cell.
        dropped = (stones.sum(1) + (1 << shift)) & (0b111111 << shift)
        stones = stones.scatter_add(1, player[:, None], dropped[:, None])
        mine, steps = stones.gather(1, player[:, None]), torch.tensor(_DIRECTIONS, device=device)
        pairs = mine & (mine >> steps)
        won = (pairs & (pairs >> 2 * steps)).any(1)

        planes = torch.cat([stones, ~stones.sum(1, keepdim=True)], 1)[..., None, None] & bits != 0
        legal = planes[:, 2, -1]
        result = torch.where(won, 1.0 - 2 * player, torch.where(legal.any(1), torch.nan, 0.0))
        return Positions((stones, 1 - player), planes.float(), legal, 1 - player, result)
