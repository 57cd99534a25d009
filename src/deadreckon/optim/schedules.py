"""A warm-up and a cosine: the learning-rate schedule that torch lacks in a single piece."""

import math

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from deadreckon.errors import InputError
from deadreckon.types import StateDict


def warmup_cosine(
    optimizer: Optimizer,
    total: int,
    warmup: int = 0,
    floor: float = 0.0,
    drop: float = 1.0,
    delay: int = 0,
) -> LRScheduler:
    """Rise for `warmup` updates, fall to `floor` times the peak by update `total`, and stay.

    From update `total` on, the rate is also multiplied by `drop`. For the first `delay` updates,
    which come before the rise, it is 0.
    """
    if total < 1 or min(warmup, delay) < 0 or not 0 <= floor <= 1:
        raise InputError(
            "A schedule needs total >= 1, warmup and delay >= 0, and a floor of 0 to 1."
        )

    def factor(update: int) -> float:
        if update < delay:
            return 0.0
        if update < (peak := delay + warmup):
            return (update - delay + 1) / warmup
        progress = min(1.0, (update - peak) / max(1, total - peak))
        cosine = floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2
        return cosine if update < total else cosine * drop

    return _Schedule(optimizer, factor)


class _Schedule(LambdaLR):
    """Its position is all the state that it needs."""

    def load_state_dict(self, state_dict: StateDict) -> None:
        super().load_state_dict(self.state_dict() | state_dict)
