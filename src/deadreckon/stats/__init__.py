"""Intervals and thresholds that say how far a number can be trusted."""

from deadreckon.stats.conformal import conformal_threshold
from deadreckon.stats.intervals import mean_interval, success_interval

__all__ = ["conformal_threshold", "mean_interval", "success_interval"]
