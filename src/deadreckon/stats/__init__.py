"""Intervals, comparisons and thresholds that say how far a number can be trusted."""

from deadreckon.stats.comparisons import (
    improvement_interval,
    interquartile_interval,
    interquartile_mean,
    probability_of_improvement,
)
from deadreckon.stats.conformal import conformal_threshold
from deadreckon.stats.intervals import mean_interval, success_interval

__all__ = [
    "conformal_threshold",
    "improvement_interval",
    "interquartile_interval",
    "interquartile_mean",
    "mean_interval",
    "probability_of_improvement",
    "success_interval",
]
