"""A study as figures for a paper: learning curves, and final scores."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from deadreckon import files
from deadreckon.report import curves
from deadreckon.report.scores import Ranking
from deadreckon.report.study import Study
from deadreckon.viz.canvas import new_figure
from deadreckon.wording import label, tick

_WIDTH, _LEGEND_CHARACTERS = 5.5, 88


def write_figures(
    study: Study, folder: Path, suffix: str, patterns: Collection[str] = ()
) -> list[Path]:
    """Each environment's scores and main curve, and the curves of metrics that match `patterns`."""
    written: dict[str, Path] = {}
    # Names stay text, whatever a matplotlibrc says. Publishers refuse the default Type 3 fonts.
    style = matplotlib.rc_context(
        {"text.usetex": False, "text.parse_math": False, "pdf.fonttype": 42, "font.size": 8}
    )
    with style, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, figure in _figures(study, patterns):
            stem = files.safe_name(name.encode()[:180].decode(errors="ignore"))
            while stem.lower() in written:
                stem += "_"
            written[stem.lower()] = path = folder / f"{stem}.{suffix}"
            with files.replacing(path) as scratch:
                figure.savefig(scratch, format=suffix, dpi=200, bbox_inches="tight")
    return list(written.values())


def _figures(study: Study, patterns: Collection[str]) -> Iterator[tuple[str, Figure]]:
    palette = curves.PALETTE
    colours = {name: palette[n % len(palette)] for name, n in curves.colours(study).items()}
    if study.overall and study.overall.ranking.standings[0].iqm:
        ranking = study.overall.ranking
        yield "overall-scores", _scores(ranking, "All environments", "normalised score", colours)
    for section in study.sections:
        title, stem = label(section.title, 60), label(section.environment, 40)
        if any(standing.scores for standing in section.ranking.standings):
            yield f"{stem}-scores", _scores(section.ranking, title, section.measure, colours)
        for metric in curves.metrics_of(section, patterns)[: None if patterns else 1]:
            for axis in curves.AXES:
                if chart := curves.chart(section, metric, axis):
                    yield f"{stem}-{label(metric, 40)}-by-{axis}", _curves(chart, title, colours)


def _curves(chart: curves.Chart, title: str, colours: Mapping[str, str]) -> Figure:
    names = [label(curve.label, 80) for curve in chart.curves]
    columns = min(4, max(1, _LEGEND_CHARACTERS // (max(map(len, names)) + 8)))
    height = 3.0 + 0.2 * -(-len(names) // columns)
    figure, axes = new_figure(title, chart.unit, label(chart.metric, 50), (_WIDTH, height))
    handles = []
    for curve in chart.curves:
        colour, whole = colours[curve.label], np.where(curve.is_whole, curve.middle, np.nan)
        axes.fill_between(curve.x, *curve.band, color=colour, alpha=0.18, linewidth=0)
        tint = 1 - chart.run_strength * (1 - np.array(to_rgb(colour)))  # Transparency would add up.
        for run in curve.runs:
            axes.plot(*run, color=tint, linewidth=0.6, zorder=0.9)
        axes.plot(curve.x, curve.middle, ":", color=colour, linewidth=1)
        marker = "o" if curve.is_whole.sum() == 1 else None
        handles += axes.plot(curve.x, whole, color=colour, linewidth=1.8, marker=marker, zorder=3)
        top, along_the_top = np.full(len(curve.breaks), 0.98), axes.get_xaxis_transform()
        axes.plot(curve.breaks, top, "x", color=colour, transform=along_the_top)
    for axis in (axes.xaxis, axes.yaxis):
        if axis is axes.yaxis and chart.is_logarithmic:
            axes.set_yscale("log")
            axis.set_minor_formatter(FuncFormatter(lambda *_: ""))
        axis.set_major_formatter(FuncFormatter(lambda value, _: tick(value)))
    axes.grid(axis="y", color="0.92")
    axes.set_axisbelow(True)
    figure.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _scores(ranking: Ranking, title: str, measure: str, colours: Mapping[str, str]) -> Figure:
    standings = ranking.in_order
    size = _WIDTH, 1.0 + 0.32 * len(standings)
    figure, axes = new_figure(title, label(measure, 60), "", size)
    for row, one in enumerate(standings):
        colour = colours[one.label]
        if one.iqm and one.iqm.interval:
            low, high = one.iqm.interval
            axes.barh(row, high - low, 0.55, low, color=colour, alpha=0.25)
        elif one.iqm:
            axes.text(1, row, " too few seeds", va="center", transform=axes.get_yaxis_transform())
        if one.iqm:
            axes.vlines(one.iqm.value, row - 0.35, row + 0.35, color=colour, linewidth=2)
        axes.plot(one.scores, [row] * len(one.scores), "o", color=colour, markersize=3)
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(standings)), [label(one.label, 40) for one in standings])
    axes.set_ylim(len(standings) - 0.4, -0.6)
    axes.grid(axis="x", color="0.92")
    axes.set_axisbelow(True)
    return figure
