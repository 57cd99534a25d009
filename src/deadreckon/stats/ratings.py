"""Elo ratings from the results of games."""

import math
from statistics import NormalDist

import numpy as np

_ELO = 400 / math.log(10)


def elo_ratings(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ratings [P] that average 0, and the half-widths of their 95% intervals.

    `points[i, j]` is what player i took from player j: 1 for a win, and 0.5 for a draw. The fit is
    Bradley and Terry's. Each pair that met gets one more draw, so that a clean sweep has a finite
    rating. The intervals count a draw as half a win and half a loss, so draws make them cautious.
    """
    won = points + 0.5 * (points + points.T > 0)
    games, strength = won + won.T, np.zeros(len(points))
    for _ in range(100):  # Newton's method, in steps too short to overshoot.
        expected = 1 / (1 + np.exp(strength - strength[:, None]))
        variance = games * expected * expected.T
        covariance = np.linalg.pinv(np.diag(variance.sum(1)) - variance, rcond=1e-10)
        step = covariance @ (won - games * expected).sum(1)
        strength += step / max(1, np.abs(step).max())
    return _ELO * strength, _ELO * NormalDist().inv_cdf(0.975) * np.sqrt(covariance.diagonal())
