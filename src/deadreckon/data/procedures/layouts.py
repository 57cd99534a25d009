"""Telling which layout a folder has."""

import functools
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from deadreckon.data.procedures import footage
from deadreckon.data.procedures.published import read_coin, read_crosstask, read_niv
from deadreckon.data.procedures.steps_csv import read_steps_csv
from deadreckon.data.procedures.videos import Procedures
from deadreckon.errors import InputError
from deadreckon.files import PathLike
from deadreckon.types import Record

_PUBLISHED = {
    "crosstask_release": read_crosstask,
    "coin_train_70.json": read_coin,
    "train70.json": read_niv,
}


def recognises(path: PathLike) -> bool:
    """Whether `path` looks like procedures. It opens no file."""
    return _reader(Path(path), 1.0, raw=False) is not None


def read(path: PathLike, *, rate: float = 1.0, raw: bool = False) -> Procedures:
    """The procedures in a folder, or in a steps.csv of any name. Features are read on demand.

    `rate` is the number of feature rows in one unit of steps.csv's times. `raw` asks for the video
    files even where there are features.
    """
    if reader := _reader(Path(path), rate, raw):
        return reader()
    if not Path(path).exists():
        raise InputError(f"{path} does not exist.")
    raise InputError(
        f"{path} holds no procedures. It needs steps.csv, or what CrossTask, COIN or NIV unpack "
        f"to: {', '.join(_PUBLISHED)}."
    )


def describe(path: PathLike) -> Record:
    """Counts of what is there, after checking every file. The width is None without features."""
    data, seconds = read(path), []
    for video in data.videos:
        if video.file:
            with video.naming_its_row():
                seconds.append(footage.duration(video.file))
            video.check_length(seconds[-1], rate=1)
    widths = {rows.shape[1] for rows in data.features()} if data.videos[0].load else {None}
    return {
        "format": data.layout,
        "videos": len(data.videos),
        "steps": sum(len(video.steps) for video in data.videos),
        "actions": len(data.actions),
        "tasks": len(data.tasks),
        "feature_width": widths.pop(),
        **({"video_seconds": round(sum(seconds), 1)} if seconds else {}),
        "splits": dict(sorted(Counter(v.split for v in data.videos if v.split).items())),
    }


def _reader(path: Path, rate: float, raw: bool) -> Callable[[], Procedures] | None:
    if not path.is_dir():
        is_table = path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt")
        return functools.partial(read_steps_csv, path, rate, raw) if is_table else None
    for child in sorted(path.iterdir()):
        if child.name.lower() in ("steps.csv", "steps.tsv"):
            return functools.partial(read_steps_csv, child, rate, raw)
    root = path.absolute().parent if path.absolute().name == "crosstask_release" else path
    for mark, reader in _PUBLISHED.items():
        if (root / mark).exists():
            if rate != 1:
                raise InputError(f"The rate is for steps.csv. {path} has one row a second.")
            if raw:
                raise InputError(f"An encoder is for steps.csv with videos. {path} has features.")
            return functools.partial(reader, root)
    return None
