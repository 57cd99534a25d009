"""Prioritised sampling from a replay (Schaul et al., 2016), in tensors of fixed shapes."""

import numpy as np
import torch
from torch import Tensor

from deadreckon.replay.buffer import Replay
from deadreckon.types import StateDict

_BLOCK = 64  # Slots that share one sum.
_SMALLEST_ERROR = 1e-6
# Priorities are summed as whole numbers, so that no sum depends on the order of adding.
_LEVELS, _HIGHEST = 2**20, 2**18


class Priorities:
    """Draws a replay's transitions in proportion to their last error ** `exponent`.

    Row n is in slot n % capacity. A new transition gets the highest priority so far. Drawing and
    updating never wait for the device. It joins a checkpoint beside its replay, at 4 bytes a row.

    Args:
        correction: How far the weights undo the bias of the draw, from 0 (not at all) to 1.
    """

    def __init__(
        self, capacity: int, device: torch.device, exponent: float = 0.6, correction: float = 0.4
    ) -> None:
        self.exponent, self._correction, self._capacity = exponent, correction, capacity
        self._blocks = torch.zeros(-(-capacity // _BLOCK), _BLOCK, device=device)
        self._leaves = self._blocks.view(-1)
        self._sums = torch.zeros(len(self._blocks), dtype=torch.int64, device=device)
        self._highest = torch.ones((), device=device)
        self._drawn = self._sums[:0]
        self._known, self._is_current = range(0), False

    def catch_up(self, replay: Replay) -> None:
        """A row can start a window from the moment that another row follows it."""
        held, capacity = replay.rows, self._capacity
        new = np.arange(max(self._known.stop, held.start), held.stop)
        self._leaves[self._tensor(new % capacity)] = 0
        if self._is_current:
            left = replay.previous(new)
            left = left[left >= held.start] % capacity
            self._leaves[self._tensor(left)] = self._highest
            self._add_up(self._tensor(np.unique(np.concatenate([new % capacity, left]) // _BLOCK)))
        else:  # After a resume, the replay may also have lost rows to a damaged file.
            rows, leads_on = np.arange(held.start, held.stop), np.zeros(len(self._leaves), bool)
            leads_on[rows % capacity] = replay.leads_on(rows)
            filled = self._leaves.where(self._leaves > 0, self._highest)
            self._leaves.copy_(filled * self._tensor(leads_on))
            self._sums.copy_(_whole(self._blocks).sum(1))
        self._known, self._is_current = held, True

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Slots [count], and the weight of each one's loss, at most 1."""
        device, totals = self._sums.device, self._sums.cumsum(0)
        # One draw from each of `count` equal shares of the total, which lowers the variance.
        wide = torch.float32 if device.type == "mps" else torch.float64
        shares = torch.rand(count, dtype=wide, device=device) + torch.arange(count, device=device)
        points = (shares * totals[-1] / count).long().minimum(totals[-1] - 1)
        blocks = torch.searchsorted(totals, points, right=True)
        within = points - (totals - self._sums)[blocks]
        places = (_whole(self._blocks[blocks]).cumsum(1) <= within[:, None]).sum(1)
        slots = blocks * _BLOCK + places
        if len(self._drawn) != count:
            self._drawn = torch.empty_like(slots)
        self._drawn.copy_(slots)  # In place, as a CUDA graph may be what draws.
        drawn = self._leaves[slots]
        return slots, (drawn.min() / drawn) ** self._correction

    def update(self, errors: Tensor) -> None:
        """Record the errors of the last draw. One that is not finite counts as 0."""
        if not self.exponent or len(errors) != len(self._drawn):
            return
        errors = errors.detach().float().abs().nan_to_num(0, 0).clamp(min=_SMALLEST_ERROR)
        priorities = (errors**self.exponent).clamp(max=_HIGHEST)
        self._highest.copy_(self._highest.maximum(priorities.max()))
        # A slot that was drawn twice keeps the larger, so that the order of writing cannot matter.
        self._leaves.scatter_reduce_(0, self._drawn, priorities, "amax", include_self=False)
        self._add_up(self._drawn // _BLOCK)

    def state_dict(self) -> StateDict:
        return {
            "priorities": self._leaves[: self._capacity].numpy(force=True),
            "known": (self._known.start, self._known.stop),
            "highest": self._highest.item(),
        }

    def load_state_dict(self, state: StateDict) -> None:
        self._leaves.zero_()[: len(state["priorities"])] = torch.tensor(state["priorities"])
        self._highest.fill_(state["highest"])
        self._known, self._is_current = range(*state["known"]), False

    def _add_up(self, blocks: Tensor) -> None:
        self._sums[blocks] = _whole(self._blocks[blocks]).sum(1)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._sums.device)


def _whole(priorities: Tensor) -> Tensor:
    return (priorities * _LEVELS).ceil_().long()
