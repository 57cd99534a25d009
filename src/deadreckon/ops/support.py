"""Scalars as distributions over bins, so that values of any size train by cross-entropy."""

import torch
from torch import nn

from deadreckon.errors import InputError

EPSILON = 1e-3


def scale_value(value: torch.Tensor | float) -> torch.Tensor:
    """sign(x) (sqrt(|x| + 1) - 1) + 0.001 x, which shrinks large values and can be undone."""
    value = torch.as_tensor(value)
    return value * (1 / ((value.abs() + 1).sqrt() + 1) + EPSILON)


def unscale_value(scaled: torch.Tensor | float) -> torch.Tensor:
    """The inverse of `scale_value`."""
    # The textbook root of this quadratic subtracts near-equal numbers, and loses three digits.
    scaled, slope = torch.as_tensor(scaled), 1 + 2 * EPSILON
    root = 2 * scaled / (slope + (slope**2 + 4 * EPSILON * scaled.abs()).sqrt())
    return root * (root.abs() + 2)


class Support(nn.Module):
    """Bins from -limit to limit, evenly spaced after `scale_value`.

    MuZero interpolates and averages on that scale, which undervalues a chance of a large return:
    one of 100, a third of the time, decodes to 15. An `unbiased` support does both in the values'
    own units, as DreamerV3 does, so that it decodes to 33. Its `centres` are in those units.
    """

    centres: torch.Tensor

    def __init__(self, limit: float, bins: int, *, unbiased: bool = False) -> None:
        super().__init__()
        if not limit > 0 or bins < 2:
            raise InputError(f"A support needs a limit above 0 and 2 bins, not {limit} and {bins}.")
        self.limit, self.unbiased = limit, unbiased
        self._edge = float(scale_value(torch.tensor(float(limit))))
        centres = torch.linspace(-self._edge, self._edge, bins)
        if unbiased:
            centres = unscale_value(centres)
        self.register_buffer("centres", centres, persistent=False)

    def encode(self, value: torch.Tensor | float) -> torch.Tensor:
        """Values [...] as two-hot weights [..., bins]. Those beyond the limit are clipped."""
        bins = len(self.centres)
        if self.unbiased:
            place = self._place(torch.as_tensor(value))[..., None]
            return (1 - (place - torch.arange(bins, device=self.centres.device)).abs()).clamp(min=0)
        scaled = scale_value(value).clamp(-self._edge, self._edge).unsqueeze(-1)
        spacing = 2 * self._edge / (bins - 1)
        return (1 - (scaled - self.centres).abs() / spacing).clamp(min=0)

    def decode(self, probabilities: torch.Tensor) -> torch.Tensor:
        """The values [...] that distributions [..., bins] stand for."""
        mean = probabilities @ self.centres.to(probabilities.dtype)
        return mean if self.unbiased else unscale_value(mean)

    def _place(self, value: torch.Tensor) -> torch.Tensor:
        """The number of the bin below each value, plus its share of the way to the next."""
        below = torch.bucketize(value.contiguous(), self.centres[1:-1])
        low, high = self.centres[below], self.centres[below + 1]
        return below + ((value - low) / (high - low)).clamp(0, 1)


def project(
    probabilities: torch.Tensor, values: torch.Tensor, low: float, high: float
) -> torch.Tensor:
    """A distribution over `values` [B, N] as one over N evenly spaced atoms, as in C51.

    Each value's probability is split between the two atoms around it, which keeps the mean. Values
    beyond `low` or `high` are clipped.
    """
    last = values.shape[1] - 1
    place = ((values - low) * (last / (high - low))).clamp_(0, last)
    below = place.long().clamp_(0, last - 1)
    upper = probabilities * (place - below)
    spread = torch.zeros_like(probabilities).scatter_add_(1, below, probabilities - upper)
    return spread.scatter_add_(1, below + 1, upper)
