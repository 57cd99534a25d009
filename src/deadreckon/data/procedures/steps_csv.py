"""Our own layout: steps.csv, beside video files, features.npz or features/VIDEO.npy."""

import functools
import unicodedata
import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from deadreckon.data.procedures import arrays, footage
from deadreckon.data.procedures.sheets import Sheet
from deadreckon.data.procedures.videos import LabelledVideo, Procedures, Segment
from deadreckon.errors import InputError, unknown

_SPLITS = {
    "train": ["train", "training"],
    "validation": ["validation", "val", "valid", "dev"],
    "calibration": ["calibration", "cal", "calib"],
    "test": ["test", "testing"],
}
_SPLIT_OF = {word: split for split, words in _SPLITS.items() for word in words}


def read_steps_csv(path: Path, rate: float, raw: bool = False) -> Procedures:
    """Videos come in order of name and steps in order of time, whatever the order of the rows.

    Video files are used if there are no features, or if `raw` asks for them.
    """
    sheet = Sheet(path, ["video", "action", "start", "end"], ["task", "split"])
    actions, action_ids = _vocabulary([row["action"] for _, row in sheet.rows])
    tasks, task_ids = _vocabulary([row.get("task") or "unnamed" for _, row in sheet.rows])
    features = {} if raw else _feature_files(path.parent)
    videos = {} if features else _files(path.parent, footage.SUFFIXES)
    if not (features or videos):
        raise InputError(
            f"{sheet.rows[0][0]}: there is no video file in {path.parent}. Videos belong there"
            + ("." if raw else f", or features in {path.parent / 'features'} or features.npz.")
        )
    names = _Names(features or videos, path.parent, are_features=bool(features))
    steps: dict[str, dict[tuple[float, float, int], Segment]] = defaultdict(dict)
    about: dict[str, tuple[int, str | None]] = {}
    for (where, row), (start, end), action, task in zip(
        sheet.rows, sheet.times("start", "end"), action_ids, task_ids, strict=True
    ):
        name, split = names.find(row["video"], where), _split(row.get("split", ""), where)
        if about.setdefault(name, (task, split)) != (task, split):
            column = "task" if about[name][0] != task else "split"
            raise InputError(f"{where}: video {name!r} has another {column} in an earlier row.")
        if (start, end, action) in steps[name]:
            warnings.warn(f"{where} repeats an earlier row, and is left out.", stacklevel=2)
            continue
        # Rounded, or 0.1 s at 30 rows a second would end a whole row late.
        step = Segment(action, round(start * rate, 6), round(end * rate, 6), where)
        steps[name][start, end, action] = step

    found, has_splits = [], any(split for _, split in about.values())
    for name, by_time in sorted(steps.items()):
        if has_splits and about[name][1] is None:
            where = next(iter(by_time.values())).source
            raise InputError(f"{where}: the split is empty. Give every video one, or none.")
        ordered = tuple(by_time[key] for key in sorted(by_time))
        load = functools.partial(arrays.read_features, features[name]) if features else None
        found.append(LabelledVideo(name, *about[name], ordered, load, videos.get(name)))
    return Procedures("steps.csv", actions, tasks, tuple(found))


class _Names:
    """Finds the file that a cell means, with or without its extension or folder, in any case."""

    def __init__(self, names: Collection[str], folder: Path, are_features: bool) -> None:
        self._names, self._are_features = names, are_features
        archive = folder / "features.npz"
        home = archive if archive.is_file() else folder / "features"
        self._lack = f"no features in {home}" if are_features else f"no video file in {folder}"
        self._by_path: dict[str, list[str]] = defaultdict(list)
        self._by_base: dict[str, list[str]] = defaultdict(list)
        for name in sorted(names):
            for spelling in dict.fromkeys([name.casefold(), _stem(name.casefold())]):
                self._by_path[spelling].append(name)
                self._by_base[spelling.rpartition("/")[2]].append(name)

    def find(self, cell: str, where: str) -> str:
        if (name := _composed(cell)) in self._names:
            return name
        name = name.replace("\\", "/").removeprefix("./").casefold()
        # a.mp4 may mean the features a.npy, but never the video a.mov.
        name = _stem(name) if self._are_features else name
        found = self._by_path.get(name) or self._by_base.get(name)
        if not found:
            raise InputError(f"{where} has {self._lack}. {unknown('video', cell, self._names)}")
        if len(found) > 1:
            raise InputError(f"{where}: {cell!r} could mean {found[0]} or {found[1]}. Say which.")
        return found[0]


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


def _feature_files(folder: Path) -> Mapping[str, Path | zipfile.Path]:
    """By the name of the video. Of a .npy and a .mat file, the first counts."""
    places: Mapping[str, Path | zipfile.Path]
    if (archive := folder / "features.npz").is_file():
        places = arrays.members(archive)
        return {_composed(name.removesuffix(".npy")): place for name, place in places.items()}
    places = _files(folder / "features", arrays.SUFFIXES)
    return {name.rpartition(".")[0]: places[name] for name in sorted(places)}


def _files(folder: Path, suffixes: Collection[str]) -> dict[str, Path]:
    """Those at any depth, by their path from `folder`."""
    # rglob follows no link to a folder, and videos/ is often one.
    found = (file for top in (folder, folder / "videos") for file in top.rglob("*"))
    wanted = (file for file in found if file.suffix.lower() in suffixes and file.is_file())
    return {_composed(file.relative_to(folder).as_posix()): file for file in wanted}


def _stem(name: str) -> str:
    """Only a known extension is dropped, since a dot may be part of a name such as take.2."""
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix in (*footage.SUFFIXES, *arrays.SUFFIXES) else name


def _composed(text: str) -> str:
    """macOS writes an accent as a character of its own, and most other systems do not."""
    return unicodedata.normalize("NFC", text)
