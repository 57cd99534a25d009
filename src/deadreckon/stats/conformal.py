"""Split conformal prediction."""

import math
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from deadreckon.arrays import host
from deadreckon.errors import InputError


def conformal_threshold(scores: ArrayLike, alpha: float) -> float:
    """The score that a new, exchangeable example stays at or below with probability 1 - alpha.

    It is the ceil((n + 1)(1 - alpha))-th smallest of n calibration scores, and infinity when
    there are too few scores for that to exist.
    """
    values = host(scores).astype(np.float64).ravel()
    if not 0 < alpha < 1:
        raise InputError(f"alpha lies between 0 and 1, such as 0.1, not {alpha}.")
    if np.isnan(values).any():
        raise InputError("The calibration scores contain NaN.")
    # As a fraction, because in floats 10 * (1 - 0.7) is a little above 3 and would round up to 4.
    rank = math.ceil((len(values) + 1) * (1 - Fraction(float(alpha)).limit_denominator(10**12)))
    return math.inf if rank > len(values) else float(np.partition(values, rank - 1)[rank - 1])
