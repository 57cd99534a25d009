"""A warm-up of the learning rate, made of tensor operations."""

import torch
from torch.optim import Optimizer

from deadreckon.optim.tensor_schedule import TensorCosine


class TensorWarmup(TensorCosine):
    """The rate rises evenly for `updates`, and then stays at its peak."""

    def __init__(self, optimizer: Optimizer, updates: int) -> None:
        super().__init__(optimizer, max(1, updates), floor=1)

    def _set_rate(self) -> None:
        torch.mul(((self._updates + 1) / self._total).clamp_(max=1), self._peak, out=self._rate)
