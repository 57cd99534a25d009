"""A study as one HTML file, which loads nothing from anywhere."""

import base64
import datetime
import hashlib
from collections.abc import Collection
from importlib import resources
from pathlib import Path

import jinja2
from markupsafe import Markup

from deadreckon import files, wording
from deadreckon.report import curves, drawing
from deadreckon.report.gallery import Gallery
from deadreckon.report.series import OUTLINE_POINTS
from deadreckon.report.study import Section, Study
from deadreckon.version import __version__

# At up to nine bytes a point, these and the gallery's allowance keep a page under 20 MB.
_POINTS, _CHARTS, _CHARTS_IN_A_SECTION = 1_000_000, 400, 60
_LINES_FOR_A_SETTING = 5  # The band's two edges, the solid line, the dashed one, the readings.
_SIGNATURE = b'<meta name="generator" content="deadreckon'


def write_page(
    study: Study, path: Path, *, title: str, patterns: Collection[str] = (), videos: bool = True
) -> None:
    """`patterns` choose the metrics to draw, besides each section's main one."""
    most = max(1, min(_CHARTS_IN_A_SECTION, _CHARTS // len(study.sections)))
    metrics = [curves.metrics_of(section, patterns) for section in study.sections]
    lines = sum(
        len(curves.AXES) * len(names[:most]) * (len(s.runs) + _LINES_FOR_A_SETTING * len(s.groups))
        for s, names in zip(study.sections, metrics, strict=True)
    )
    points = max(4, min(OUTLINE_POINTS, _POINTS // max(1, lines)))

    def plots(section: Section, metric: str) -> dict[str, drawing.Plot | None]:
        charts = {axis: curves.chart(section, metric, axis, points) for axis in curves.AXES}
        return {axis: drawing.Plot(chart) if chart else None for axis, chart in charts.items()}

    script, gallery = _asset("page.js"), Gallery(videos=videos)
    pieces = _template().generate(
        study=study,
        title=title,
        metrics=metrics,
        most=most,
        plots=plots,
        gallery=gallery,
        colours=curves.colours(study),
        palette=curves.PALETTE,
        style=Markup(_asset("page.css")),
        script=Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=__version__,
        today=datetime.date.today().isoformat(),
    )
    with files.replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(pieces)


def is_page(path: Path) -> bool:
    """Whether `write_page` wrote this file."""
    with path.open("rb") as file:
        return _SIGNATURE in file.read(1000)


def _asset(name: str) -> str:
    return resources.files("deadreckon.report").joinpath(name).read_text(encoding="utf-8")


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for word in wording.label, wording.amount, wording.counted, wording.some:
        environment.filters[word.__name__] = word
    environment.globals |= {"score_scale": drawing.score_scale, "zip": zip}
    return environment.get_template("page.html")
