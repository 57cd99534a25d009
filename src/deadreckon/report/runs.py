"""Finding the runs under some folders, and reading what a report needs of each."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deadreckon.errors import InputError
from deadreckon.redaction import redact
from deadreckon.report.series import Series, read_columns, read_series
from deadreckon.run.config import flatten
from deadreckon.run.folder import read_provenance
from deadreckon.train.results import agent_of, read_agent_config, read_pruned, read_summary
from deadreckon.types import Record, Settings


@dataclass(frozen=True, eq=False)
class StoredRun:
    folder: Path
    name: str  # Its path from the folders that were asked for.
    agent: str | None  # None for a user's own loop.
    seed: int | None
    settings: Settings  # Under dotted names.
    summary: Record | None
    series: dict[str, Series]
    clock: np.ndarray | None  # [2, points]: steps, and the seconds of training behind them.
    damaged_lines: int
    commit: str | None
    inexact: bool
    pruned: bool

    @property
    def status(self) -> str:
        """A loop of one's own does not say when it has finished."""
        if self.pruned:
            return "pruned"
        return "finished" if self.summary else "unfinished" if self.agent else "logged"

    @property
    def is_partial(self) -> bool:
        return self.status in ("unfinished", "pruned")

    @property
    def step(self) -> int:
        return int(max((series.last_step for series in self.series.values()), default=0))

    @property
    def seconds(self) -> float | None:
        return None if self.clock is None else float(self.clock[1, -1])


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str


def read_runs(folders: Sequence[Path]) -> tuple[list[StoredRun], list[Skipped]]:
    """Every run in or below the folders, once. Nothing there is written to."""
    roots = [Path(os.path.abspath(folder)) for folder in folders]  # noqa: PTH100 (keeps links)
    home, seen = _common_folder(roots), set[Path]()
    runs, skipped = [], []
    for folder, problem in (found for root in roots for found in _search(root, seen)):
        inside = folder != home and folder.is_relative_to(home)
        name = folder.relative_to(home).as_posix() if inside else folder.name
        try:
            if problem:
                raise InputError(problem)
            runs.append(_read(folder, name))
        except (InputError, OSError, RecursionError) as error:
            skipped.append(Skipped(name, _reason(error, folder)))
    return runs, skipped


def in_natural_order(text: str) -> list[int | str]:
    """A sort key that puts seed-2 before seed-10."""
    parts = re.split(r"([0-9]{1,18})", text)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _common_folder(roots: list[Path]) -> Path:
    try:
        return Path(os.path.commonpath([root for root in roots if root.is_dir()]))
    except (ValueError, OSError):  # None exists, or they lie on different drives.
        return roots[0]


def _search(folder: Path, seen: set[Path]) -> Iterator[tuple[Path, str | None]]:
    """Each run, and each outermost folder that holds none, with what is wrong with it."""
    try:
        if (real := folder.resolve()) in seen:
            return
        seen.add(real)
        names = sorted((path.name for path in folder.iterdir()), key=in_natural_order)
        below = [folder / name for name in names if name[0] != "." and (folder / name).is_dir()]
    except (OSError, RuntimeError) as error:
        yield folder, _reason(error, folder)
        return
    if "provenance.json" in names and folder / "provenance.json" not in below:
        yield folder, None
        return
    found = [item for path in below for item in _search(path, seen)]
    if below and (not found or any(problem is None for _, problem in found)):
        yield from found
    elif "metrics.jsonl" in names:
        yield folder, "It has metrics, but not the provenance.json that marks a deadreckon run."
    elif "policy.json" in names:
        yield folder, "It holds a policy, without its run's metrics."
    else:
        yield folder, "It holds no deadreckon run."


def _reason(error: Exception, folder: Path) -> str:
    """Without the path, which would tell a page's readers about this machine."""
    match error:
        case FileNotFoundError() if error.filename == str(folder):
            return "It does not exist."
        case NotADirectoryError():
            return "It is a file, not a folder."
        case OSError():
            return f"Cannot read {Path(error.filename or folder).name}: {error.strerror}."
        case RecursionError():
            return "Its settings are nested too deeply."
    return str(error).replace(f"{folder}{os.sep}", "").replace(str(folder), "It")


def _read(folder: Path, name: str) -> StoredRun:
    provenance, settings = read_provenance(folder), flatten(read_agent_config(folder))
    pruned = read_pruned(folder) is not None
    summary = None if pruned else read_summary(folder)
    series, damaged = read_series(folder / "metrics.jsonl")
    if damaged and not series:
        raise InputError("No line of metrics.jsonl can be read.")
    seeds = provenance.get("seed"), settings.get("seed")
    launches, commit = provenance["launches"], None
    match launches[-1:]:
        case [{"git": {"commit": str(full), "dirty": dirty}}]:
            commit = full[:8] + (" with changes" if dirty else "")
    return StoredRun(
        folder=folder,
        name=name,
        agent=agent_of(settings),
        seed=next((seed for seed in seeds if isinstance(seed, int)), None),
        settings=redact(settings),
        summary=summary,
        series=series,
        clock=_clock(folder / "timing.jsonl"),
        damaged_lines=damaged,
        commit=commit,
        inexact=any(launch.get("inexact") for launch in launches),
        pruned=pruned,
    )


def _clock(path: Path) -> np.ndarray | None:
    line = read_columns(path)[0].get("seconds") if path.is_file() else None
    if line is None or not (np.abs(line[1]) < 1e12).all():
        return None
    # A loop that is opened again without a checkpoint counts from zero again.
    passed = np.diff(line[1], prepend=0)
    clock = np.stack([line[0], np.where(passed < 0, line[1], passed).clip(0).cumsum()])
    return np.insert(clock, 0, 0, axis=1) if clock[0, 0] > 0 else clock
