"""The one learning-rate schedule that torch does not have in a single piece."""

import math

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from deadreckon.errors import InputError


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
