"""Learning curves: each run's own line, and the interquartile mean of seeds with its interval."""

import fnmatch
import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np

from deadreckon.report.grouping import Group
from deadreckon.report.runs import StoredRun
from deadreckon.report.scores import FEWEST_SEEDS
from deadreckon.report.series import OUTLINE_POINTS, TREND_POINTS, thin
from deadreckon.report.study import Section, Study
from deadreckon.stats.comparisons import middle_half
from deadreckon.viz.canvas import COLOURS

Axis = Literal["steps", "time"]
AXES: tuple[Axis, Axis] = "steps", "time"
# Black is left out, because a dark page would hide it.
PALETTE = (*COLOURS[:-1], "#7E57C2", "#8D6E63", "#999933", "#882255", "#44AA99", "#888888")

_RESAMPLES = 2_000
_DECADES_FOR_LOG = 3


@dataclass(frozen=True)
class Curve:
    """One setting's seeds."""

    label: str
    runs: list[np.ndarray]  # [2, points] each.
    x: np.ndarray  # [points], like the three below.
    middle: np.ndarray  # Of the runs that reach each x. NaN where none does.
    band: np.ndarray  # [2, points]. NaN where too few do.
    is_whole: np.ndarray  # Whether all of them do.
    breaks: list[float]  # Where a run's values first stopped being finite.


@dataclass(frozen=True)
class Chart:
    metric: str
    unit: str  # Of x.
    curves: list[Curve]

    @functools.cached_property
    def extent(self) -> np.ndarray:
        """[[lowest x, highest x], [lowest y, highest y]]"""
        points = np.concatenate([run for curve in self.curves for run in curve.runs], axis=1)
        x = np.concatenate([[0], points[0], *(curve.breaks for curve in self.curves)])
        y = points[1] if points.size else np.zeros(1)
        return np.array([[x.min(), x.max()], [y.min(), y.max()]])

    @property
    def run_strength(self) -> float:
        """How strongly to draw single runs. Many noisy ones would drown the intervals."""
        points = sum(run.shape[1] for curve in self.curves for run in curve.runs)
        return 0.32 if points < 2_000 else 0.17

    @property
    def is_logarithmic(self) -> bool:
        low, high = self.extent[1]
        return bool(low > 0 and high / 10**_DECADES_FOR_LOG > low)


def colours(study: Study) -> dict[str, int]:
    """A number for each setting's label, which is the same on every environment."""
    labels = dict.fromkeys(group.label for section in study.sections for group in section.groups)
    return {name: index for index, name in enumerate(labels)}


def metrics_of(section: Section, patterns: Collection[str]) -> list[str]:
    """The main metric, then the others that match a pattern, or all where none is given."""
    names = sorted({name for run in section.runs for name in run.series} - {section.metric})
    chosen = [name for name in names if not patterns or matches(name, patterns)]
    return chosen if section.metric is None else [section.metric, *chosen]


def matches(name: str, patterns: Collection[str]) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def chart(section: Section, metric: str, axis: Axis, points: int = OUTLINE_POINTS) -> Chart | None:
    """None if no run has this metric along this axis. No line has more than `points`."""
    unit, size = "steps", 1
    if axis == "time":
        longest = max(run.seconds or 0 for run in section.runs)
        units = ("hours", 3600), ("minutes", 60), ("seconds", 1)
        unit, size = next((pair for pair in units if longest >= 5 * pair[1]), units[-1])
    curves = [_curve(group, metric, axis, size, points) for group in section.groups]
    return Chart(metric, unit, drawn) if (drawn := [c for c in curves if c]) else None


def _curve(group: Group, metric: str, axis: Axis, size: float, points: int) -> Curve | None:
    def along(run: StoredRun, steps: np.ndarray) -> np.ndarray:
        return (
            steps if axis == "steps" or run.clock is None else np.interp(steps, *run.clock) / size
        )

    runs = [r for r in group.runs if metric in r.series and (axis == "steps" or r.seconds)]
    if not runs:
        return None
    outlines, trends, breaks = [], [], []
    for run in runs:
        series = run.series[metric]
        steps, values = thin(series.outline, points)
        outlines.append(np.stack([along(run, steps), values]))
        trends.append((along(run, series.trend[0]), series.trend[1]))
        if series.first_not_finite is not None:
            breaks.append(float(along(run, np.array(series.first_not_finite))))
    x = np.unique(np.concatenate([places for places, _ in trends]))
    if len(x) > (most := min(points, TREND_POINTS)):
        x = np.linspace(x[0], x[-1], most)
    table = np.full((len(runs), len(x)), np.nan)
    for row, (places, values) in zip(table, trends, strict=True):
        if len(places):
            row[:] = np.interp(x, places, values, left=np.nan, right=np.nan)
    middle, band = across_seeds(table)
    return Curve(group.label, outlines, x, middle, band, ~np.isnan(table).any(0), breaks)


def across_seeds(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[runs, points], NaN where a run is absent -> interquartile means, and their [2, points]."""
    ordered, present = np.sort(table, axis=0), (~np.isnan(table)).sum(0)
    middle, band = np.full(table.shape[1], np.nan), np.full((2, table.shape[1]), np.nan)
    for count in np.unique(present[present > 0]).tolist():
        values = ordered[:count, present == count]
        middle[present == count] = values[middle_half(count)].mean(0)
        if count >= FEWEST_SEEDS:
            resampled = values.T @ _resampled_weights(count)
            band[:, present == count] = np.quantile(resampled, [0.025, 0.975], axis=1)
    return middle, band


@functools.lru_cache(maxsize=128)
def _resampled_weights(count: int) -> np.ndarray:
    """[count, resamples]: the weight of each sorted value in a resample's interquartile mean.

    That depends on ranks alone, so one matrix product bootstraps every point of a curve.
    """
    ranks = np.sort(np.random.default_rng(0).integers(count, size=(_RESAMPLES, count)))
    kept, weights = ranks[:, middle_half(count)], np.zeros((count, _RESAMPLES))
    np.add.at(weights, (kept, np.arange(_RESAMPLES)[:, None]), 1 / kept.shape[1])
    return weights
