"""Confidence intervals for what an evaluation measures."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from deadreckon.errors import InputError


def success_interval(
    successes: float, trials: float, confidence: float = 0.95
) -> tuple[float, float]:
    """Wilson's interval for a success rate. It has width even at 0 of 20, or 20 of 20."""
    if not 0 <= successes <= trials or trials < 1:
        raise InputError(f"Cannot have {successes} successes in {trials} trials.")
    z = NormalDist().inv_cdf(_upper_tail(confidence))
    centre = (successes + z**2 / 2) / (trials + z**2)
    half = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4) / (trials + z**2)
    return (centre - half if successes else 0.0, centre + half if successes < trials else 1.0)


def mean_interval(values: ArrayLike, confidence: float = 0.95) -> tuple[float, float]:
    """Student's t interval for the mean of independent values, such as episode returns."""
    from scipy.special import stdtrit

    sample = np.asarray(values, dtype=np.float64).ravel()
    if len(sample) < 2 or not np.isfinite(sample).all():
        raise InputError("An interval for a mean needs at least two values, all finite.")
    error = sample.std(ddof=1) / math.sqrt(len(sample))
    half = stdtrit(len(sample) - 1, _upper_tail(confidence)) * error
    return float(sample.mean() - half), float(sample.mean() + half)


def _upper_tail(confidence: float) -> float:
    if not 0 < confidence < 1:
        raise InputError(f"A confidence lies between 0 and 1, such as 0.95, not {confidence}.")
    return (1 + confidence) / 2
