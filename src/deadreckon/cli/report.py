"""deadreckon report DIR..."""

import json
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rich.cells import cell_len

from deadreckon.agents.catalogue import CATALOGUE, find_recipe
from deadreckon.cli.parsing import Parser, check_suffix
from deadreckon.config.settings import FREE, names_of
from deadreckon.config.training import OffPolicyConfig
from deadreckon.errors import InputError, unknown
from deadreckon.train.results import SCORING
from deadreckon.wording import number, printable, some, typed

if TYPE_CHECKING:
    from deadreckon.report.scores import Estimate, Ranking
    from deadreckon.report.study import Study

_DEFAULT_PAGE = Path("report.html")


def main(arguments: list[str]) -> None:
    options = _parser().read(arguments)

    from deadreckon.report import curves, page, scores, tables
    from deadreckon.report.study import build_study

    check_suffix(options.out, "--out", ".html", ".htm")
    check_suffix(options.csv, "--csv", ".csv")
    if (
        (csv := options.csv)
        and csv.name == "metrics.csv"
        and csv.with_name("provenance.json").exists()
    ):
        raise InputError(f"{csv} belongs to a run. Choose another name.")
    if options.figures and options.figures.is_file():
        raise InputError(f"--figures takes a folder, and {options.figures} is a file.")
    out = options.out or (None if options.json else _DEFAULT_PAGE)
    if out and not options.out and out.exists() and not (out.is_file() and page.is_page(out)):
        raise InputError(f"{out} exists, and is not a report. Name the page with --out.")
    study = build_study(
        options.dirs,
        metric=options.metric,
        ignore=options.ignore,
        free=_free_settings(),
        scales=scores.read_scales(options.normalise) if options.normalise else None,
    )
    logged = {name for section in study.sections for name in curves.metrics_of(section, ())}
    for pattern in options.plot:
        if not any(curves.matches(name, [pattern]) for name in logged):
            raise unknown("metric", pattern, sorted(map(printable, logged)))

    print(json.dumps(tables.as_json(study)) if options.json else "\n".join(_lines(study)))
    stream = sys.stderr if options.json else sys.stdout
    if out:
        title = options.title or ", ".join(dict.fromkeys(d.resolve().name for d in options.dirs))
        page.write_page(study, out, title=title, patterns=options.plot, videos=options.videos)
        print(f"Page     {typed(out)}", file=stream)
    if options.csv:
        tables.write_csv(study, options.csv)
        print(f"Table    {typed(options.csv)}", file=stream)
    if options.figures:
        from deadreckon.report.figures import write_figures

        written = write_figures(study, options.figures, options.format, options.plot)
        print(f"Figures  {len(written)} in {typed(options.figures)}", file=stream)


def _parser() -> Parser:
    parser = Parser("report")
    add = parser.add_argument
    add("dirs", type=Path, nargs="+", metavar="DIR", help="runs, or folders with runs below them")
    add("--out", type=Path, metavar="FILE.html", help="default: report.html, or none with --json")
    add("--title", help="of the page; default: the folders' names")
    add("--no-videos", dest="videos", action="store_false", help="leave videos out of the page")
    add("--csv", type=Path, metavar="FILE.csv", help="also write a row for each setting")
    add("--figures", type=Path, metavar="DIR", help="also write figures for a paper")
    add("--format", choices=["pdf", "png"], default="pdf", help="of the figures")
    add("--metric", metavar="NAME", help="score runs by this metric's final value")
    for flag, metavar, purpose in (
        ("--plot", "PATTERN", "metrics to draw besides the main one, such as 'loss/*'"),
        ("--ignore", "SETTING", "pool runs that differ only in these, such as run_name"),
    ):
        add(flag, nargs="+", action="extend", default=[], metavar=metavar, help=purpose)
    add("--normalise", type=Path, metavar="FILE", help="each environment's scores for 0 and for 1")
    parser.add_json()
    return parser


def _free_settings() -> dict[str | None, list[str]]:
    """For each agent, the settings that change no result. None stands for any other agent."""
    configs = [
        (None, OffPolicyConfig()),
        *((name, find_recipe(name).defaults) for name in CATALOGUE),
    ]
    return {
        agent: [name for name in names_of(config, FREE) if name not in (*SCORING, "callback")]
        for agent, config in configs
    }


def _lines(study: "Study") -> Iterator[str]:
    for section in study.sections:
        heading = ": ".join(filter(None, [section.title, section.measure]))
        yield from _block(heading, section.ranking, "seeds", section.notes, section.pruned)
    if study.overall:
        yield from _block("All environments", study.overall.ranking, "runs", study.overall.notes)
    for one in study.skipped:
        yield printable(f"Skipped {one.name}: {one.reason}")


def _block(
    heading: str, ranking: "Ranking", counting: str, notes: list[str], pruned: Collection[str] = ()
) -> Iterator[str]:
    """A table in order of validation, which compares each setting with one baseline."""
    baseline = min(ranking.improvement, default=[None])[0]
    rows = [["setting", counting, *["validation"] * ranking.has_validation, "IQM (95% interval)"]]
    rows[0] += [] if baseline is None else ["P(beats baseline)"]
    for one in ranking.in_order:
        row, index = [printable(one.label), str(len(one.scores))], ranking.standings.index(one)
        if ranking.has_validation:
            row.append(number(one.merit.validation) if one.merit else "-")
        row.append("pruned" if one.label in pruned else _estimate(one.iqm))
        if baseline is not None:
            chance = ranking.improvement.get((index, baseline))
            row.append("baseline" if index == baseline else _estimate(chance, "{:.2f}"))
        rows.append(row)
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    yield printable(heading)
    for row in rows:
        padded = (text + " " * (w - cell_len(text)) for text, w in zip(row, widths, strict=True))
        yield f"  {'   '.join(padded)}".rstrip()
    if ranking.best:
        yield printable(f"  Best on validation: {some([one.label for one in ranking.best])}.")
    yield from (f"  Note: {printable(note)}" for note in notes)
    yield ""


def _estimate(estimate: "Estimate | None", form: str | None = None) -> str:
    if estimate is None:
        return "-"
    show = form.format if form else number
    interval = " to ".join(map(show, estimate.interval)) if estimate.interval else "too few seeds"
    return f"{show(estimate.value)} ({interval})"
