"""A study as data: JSON with everything, and CSV with a row for each setting."""

import csv
import statistics
from pathlib import Path

from deadreckon import files
from deadreckon.report.scores import Ranking, Standing
from deadreckon.report.study import Section, Study
from deadreckon.run.config import plain_config
from deadreckon.run.table import cell
from deadreckon.types import Record


def as_json(study: Study) -> Record:
    overall = study.overall and {
        "settings": [_standing(standing) for standing in study.overall.ranking.standings],
        "improvement": _improvement(study.overall.ranking),
        "notes": study.overall.notes,
    }
    environments = [_section(section) for section in study.sections]
    return plain_config(
        {"environments": environments, "overall": overall, "skipped": study.skipped}
    )


def write_csv(study: Study, path: Path) -> None:
    names = list(dict.fromkeys(name for section in study.sections for name in section.differing))
    header = ["environment", "setting", "measure", "seeds", "iqm", "low", "high", "mean", "median"]
    rows: list[list[object]] = [
        [*header, *(f"config.{name}" for name in names), "validation", "rank"]
    ]
    for section in study.sections:
        for group, one in zip(section.groups, section.ranking.standings, strict=True):
            numbers: list[object] = [None] * 5
            if one.iqm:
                averages = statistics.fmean(one.scores), statistics.median(one.scores)
                numbers = [one.iqm.value, *(one.iqm.interval or (None, None)), *averages]
            row = [section.environment, one.label, section.measure, len(one.scores), *numbers]
            row += [group.settings.get(name) for name in names]
            rows.append([*row, one.merit and one.merit.validation, one.merit and one.merit.place])
    with (
        files.replacing(path) as scratch,
        scratch.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        csv.writer(file).writerows(map(cell, row) for row in rows)


def _section(section: Section) -> Record:
    differing, settings = section.differing, []
    rows = zip(section.groups, section.ranking.standings, section.other_results, strict=True)
    for group, standing, others in rows:
        runs = [
            {
                "folder": run.folder,
                "seed": run.seed,
                "status": run.status,
                "step": run.step,
                "seconds": run.seconds,
                "score": section.scores.get(run),
            }
            for run in group.runs
        ]
        config = {name: group.settings[name] for name in differing if name in group.settings}
        settings.append({**_standing(standing), "others": others, "config": config, "runs": runs})
    return {
        "environment": section.environment or None,
        "measure": section.measure or None,
        "settings": settings,
        "improvement": _improvement(section.ranking),
        "notes": section.notes,
    }


def _standing(standing: Standing) -> Record:
    iqm = standing.iqm
    return {
        "setting": standing.label,
        "count": len(standing.scores),
        "iqm": iqm and iqm.value,
        "interval": iqm and iqm.interval,
        "validation": standing.merit and standing.merit.validation,
        "rank": standing.merit and standing.merit.place,
    }


def _improvement(ranking: Ranking) -> list[Record]:
    return [
        {
            "setting": ranking.standings[first].label,
            "over": ranking.standings[second].label,
            "probability": chance.value,
            "interval": chance.interval,
        }
        for (first, second), chance in sorted(ranking.improvement.items())
    ]
