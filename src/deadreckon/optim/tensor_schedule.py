"""A learning-rate schedule made of tensor operations, which a captured update can replay."""

import math

import torch
from torch.optim import Optimizer

from deadreckon.types import StateDict


class TensorCosine:
    """`warmup_cosine` without a warm-up. All parameter groups share one rate, a tensor."""

    def __init__(self, optimizer: Optimizer, total: int, floor: float) -> None:
        self._optimizer, self._total, self._floor = optimizer, total, floor
        self._peak, fused = optimizer.defaults["lr"], optimizer.defaults.get("fused")
        device = optimizer.param_groups[0]["params"][0].device if fused else torch.device("cpu")
        dtype = torch.float64 if device.type == "cpu" else torch.float32
        self._updates = torch.zeros((), dtype=dtype, device=device)
        self._rate = torch.zeros_like(self._updates)
        self.load_state_dict({"last_epoch": 0})

    def step(self) -> None:
        self._updates += 1
        self._set_rate()

    def state_dict(self) -> StateDict:
        return {"last_epoch": int(self._updates)}

    def load_state_dict(self, state: StateDict) -> None:
        self._updates.fill_(state["last_epoch"])
        self._set_rate()
        for group in self._optimizer.param_groups:  # Loading an optimizer replaces its groups.
            group["lr"] = self._rate

    def _set_rate(self) -> None:
        cosine = (self._updates / self._total).clamp_(max=1).mul_(math.pi).cos_()
        factor = cosine.add_(1).mul_((1 - self._floor) / 2).add_(self._floor)
        torch.mul(factor, self._peak, out=self._rate)
