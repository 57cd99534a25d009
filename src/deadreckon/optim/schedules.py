"""A warm-up and a cosine: the learning-rate schedule that torch lacks in a single piece."""

import math

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from deadreckon.errors import InputError
from deadreckon.types import StateDict


def warmup_cosine(
    optimizer: Optimizer, total: int, warmup: int = 0, floor: float = 0.0
) -> LambdaLR:
    """Rise for `warmup` updates, fall to `floor` times the peak by update `total`, and stay."""
    if total < 1 or warmup < 0 or not 0 <= floor <= 1:
        raise InputError("A schedule needs total >= 1, warmup >= 0, and a floor from 0 to 1.")

    def factor(update: int) -> float:
        if update < warmup:
            return (update + 1) / warmup
        progress = min(1.0, (update - warmup) / max(1, total - warmup))
        return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2

    return LambdaLR(optimizer, factor)


class TensorCosine:
    """`warmup_cosine` in tensor operations, which a captured update can replay.

    All parameter groups share one rate. With a `floor` of 1, it stays at its peak. From update
    `total` on, it is multiplied by `drop`.
    """

    def __init__(
        self, optimizer: Optimizer, total: int, floor: float, warmup: int = 0, drop: float = 1.0
    ) -> None:
        self._drop = drop
        self._optimizer, self._total, self._floor, self._warmup = optimizer, total, floor, warmup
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
        fall = self._peak * (1 - self._floor) / 2
        angle = (self._updates * (math.pi / self._total)).clamp_(max=math.pi)
        torch.mul(angle.cos_(), fall, out=self._rate).add_(self._peak - fall)
        if self._warmup:
            self._rate *= ((self._updates + 1) / self._warmup).clamp_(max=1)
        if self._drop != 1:
            self._rate.copy_(self._rate.where(self._updates < self._total, self._rate * self._drop))
