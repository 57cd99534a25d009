"""Charts as coordinates in a square, which the page stretches to any width without JavaScript.

matplotlib's SVG has one fixed size, and is too large and slow for a page of hundreds of charts.
"""

import json
import math
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import MaxNLocator

from deadreckon.report.curves import Chart, Curve
from deadreckon.report.scores import Ranking
from deadreckon.wording import tick

SIDE = 1000


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    logarithmic: bool = False

    @classmethod
    def around(cls, low: float, high: float, margin: float, logarithmic: bool = False) -> "Scale":
        if logarithmic:
            low, high = math.log10(low), math.log10(high)
        is_flat = high - low <= max(1e-9 * abs(high), 1e-200)
        room = max(abs(high) / 10, 1e-200) if high and is_flat else is_flat or margin * (high - low)
        return cls(low - room, high + room, logarithmic)

    def share(self, values: np.ndarray | float) -> np.ndarray:
        """From 0 at the low end to 1 at the high end."""
        places = np.log10(values) if self.logarithmic else np.asarray(values)
        return (places - self.low) / (self.high - self.low)

    def ticks(self, most: int = 5) -> list[tuple[str, str]]:
        """Each one's place as a percentage, and its text."""
        locator = MaxNLocator(most, steps=[1, 2, 2.5, 5, 10], integer=self.logarithmic)
        slack = 1e-9 * (self.high - self.low)
        values = np.asarray(locator.tick_values(self.low, self.high))
        values = values[(self.low - slack <= values) & (values <= self.high + slack)]
        values = 10.0**values if self.logarithmic else np.where(abs(values) < slack, 0, values)
        return [(self.percent(value), tick(value)) for value in values]

    def percent(self, value: float) -> str:
        return f"{100 * self.share(value):.2f}"


def score_scale(ranking: Ranking) -> Scale:
    scores = [score for standing in ranking.standings for score in standing.scores] or [0]
    return Scale.around(min(scores), max(scores), margin=0.06)


class Plot:
    """What the template needs in order to draw a chart."""

    def __init__(self, chart: Chart) -> None:
        self.chart = chart
        (first, last), (low, high) = chart.extent.tolist()
        self.x = Scale(first, last if last > first else first + 1)
        self.y = Scale.around(low, high, margin=0.04, logarithmic=chart.is_logarithmic)

    def line(self, x: np.ndarray, y: np.ndarray, where: np.ndarray | None = None) -> str:
        """A path that lifts its pen wherever `where` is not set. A lone point becomes a dot."""
        stretches = _stretches(np.isfinite(y) if where is None else where)
        return "".join(f"M{self._points(x[s], y[s])}h0" for s in stretches)

    def band(self, curve: Curve) -> str:
        x, (low, high) = curve.x, curve.band
        return "".join(
            f"M{self._points(x[s], low[s])} {self._points(x[s][::-1], high[s][::-1])}z"
            for s in _stretches(np.isfinite(low))
        )

    def readings(self, curve: Curve) -> str:
        """JSON for the pointer: places along the square's side, and the curve's value at each."""
        known = np.isfinite(curve.middle)
        places = np.rint(self.x.share(curve.x[known]) * SIDE).astype(int).tolist()
        values = [float(f"{value:.4g}") for value in curve.middle[known].tolist()]
        return json.dumps([places, values], separators=(",", ":"))

    def _points(self, x: np.ndarray, y: np.ndarray) -> str:
        square = np.stack([self.x.share(x), 1 - self.y.share(y)], axis=1) * SIDE
        return " ".join(map(str, np.rint(square).astype(int).ravel().tolist()))


def _stretches(where: np.ndarray) -> list[slice]:
    edges = np.flatnonzero(np.diff(where, prepend=False, append=False))
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2)]
