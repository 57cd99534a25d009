"""Noise schedules. Each gives the betas [levels]: the variance that every level adds."""

import math

import torch

from deadreckon.errors import InputError

_LARGEST = 0.999  # At 1 no signal is left, and predicted noise would say nothing about the data.


def cosine_schedule(levels: int) -> torch.Tensor:
    """Nichol and Dhariwal's: the signal's share of the variance falls as a squared cosine."""
    offset = 0.008
    signal = ((_times(levels) + offset) / (1 + offset) * math.pi / 2).cos() ** 2
    return (1 - signal[1:] / signal[:-1]).clamp(max=_LARGEST)


def linear_schedule(levels: int) -> torch.Tensor:
    """Ho et al.'s, in continuous time, so that any number of levels ends in the same noise."""
    times = _times(levels)
    return -(-(0.1 * times + (20 - 0.1) / 2 * times**2).diff()).expm1()


def _times(levels: int) -> torch.Tensor:
    if levels < 1:
        raise InputError(f"A schedule needs at least one level, not {levels}.")
    return torch.linspace(0, 1, levels + 1, dtype=torch.float64, device="cpu")
