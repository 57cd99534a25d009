"""Our own layout: steps.csv, beside features.npz or features/VIDEO.npy."""

import functools
import unicodedata
import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from deadreckon.data.procedures.arrays import members, read_features
from deadreckon.data.procedures.sheets import Sheet
from deadreckon.data.procedures.videos import Procedures, Step, Video
from deadreckon.errors import InputError, unknown

_SPLITS = {
    "train": ["train", "training"],
    "validation": ["validation", "val", "valid", "dev"],
    "calibration": ["calibration", "cal", "calib"],
    "test": ["test", "testing"],
}
_SPLIT_OF = {word: split for split, words in _SPLITS.items() for word in words}


def read_steps_csv(path: Path, rate: float) -> Procedures:
    """Videos come in order of name and steps in order of time, whatever the order of the rows."""
    sheet = Sheet(path, ["video", "action", "start", "end"], ["task", "split"])
    actions, action_ids = _vocabulary([row["action"] for _, row in sheet.rows])
    tasks, task_ids = _vocabulary([row.get("task") or "unnamed" for _, row in sheet.rows])
    steps: dict[str, dict[tuple[float, float, int], Step]] = defaultdict(dict)
    about: dict[str, tuple[int, str | None]] = {}
    for (where, row), (start, end), action, task in zip(
        sheet.rows, sheet.numbers("start", "end"), action_ids, task_ids, strict=True
    ):
        name, split = _composed(row["video"]), _split(row.get("split", ""), where)
        if about.setdefault(name, (task, split)) != (task, split):
            column = "task" if about[name][0] != task else "split"
            raise InputError(f"{where}: video {name!r} has another {column} in an earlier row.")
        if (start, end, action) in steps[name]:
            warnings.warn(f"{where} repeats an earlier row, and is left out.", stacklevel=2)
            continue
        # Rounded, or 0.1 s at 30 rows a second would end a whole row late.
        step = Step(action, round(start * rate, 6), round(end * rate, 6), where)
        steps[name][start, end, action] = step

    loaders, videos = _loaders(path.parent), []
    for name, by_time in sorted(steps.items()):
        where = next(iter(by_time.values())).source
        if name not in loaders:
            raise InputError(f"{where} has no features. {unknown('video', name, loaders)}")
        if about[name][1] is None and any(split for _, split in about.values()):
            raise InputError(f"{where}: the split is empty. Give every video one, or none.")
        ordered = tuple(by_time[key] for key in sorted(by_time))
        videos.append(Video(name, *about[name], ordered, loaders[name]))
    return Procedures("steps.csv", actions, tasks, tuple(videos))


def _vocabulary(cells: list[str]) -> tuple[tuple[str, ...], list[int]]:
    """Sorted names, and each cell's index. Case and spacing do not make a new name."""
    spellings = [" ".join(_composed(cell).split()) for cell in cells]
    commonest = sorted(Counter(spellings).items(), key=lambda item: item[::-1])
    names = {spelling.casefold(): spelling for spelling, _ in commonest}
    index = {key: number for number, key in enumerate(sorted(names))}
    return tuple(names[key] for key in index), [index[text.casefold()] for text in spellings]


def _split(cell: str, where: str) -> str | None:
    if cell and cell.casefold() not in _SPLIT_OF:
        raise InputError(f"{where}: {unknown('split', cell, _SPLITS)}")
    return _SPLIT_OF.get(cell.casefold())


def _loaders(folder: Path) -> dict[str, Callable[[], np.ndarray]]:
    archive, loose = folder / "features.npz", folder / "features"
    places: Mapping[str, Path | zipfile.Path]
    if archive.is_file():
        places = members(archive)
    elif loose.is_dir():
        places = {file.relative_to(loose).as_posix(): file for file in loose.rglob("*.npy")}
    else:
        raise InputError(f"{folder} has no features: it needs features.npz or features/VIDEO.npy.")
    return {
        _composed(name.removesuffix(".npy")): functools.partial(read_features, place)
        for name, place in places.items()
    }


def _composed(text: str) -> str:
    """macOS writes an accent as a character of its own, and most other systems do not."""
    return unicodedata.normalize("NFC", text)
