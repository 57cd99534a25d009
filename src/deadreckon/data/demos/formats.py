"""Telling the formats apart by what a path holds."""

import logging
from pathlib import Path

from deadreckon import files
from deadreckon.data.demos import cameras, limits, replay_buffer, replays, video
from deadreckon.data.demos.episodes import Demonstrations, is_present
from deadreckon.data.demos.lerobot import read_lerobot
from deadreckon.data.demos.minari import read_minari
from deadreckon.data.demos.robomimic import read_robomimic
from deadreckon.errors import InputError
from deadreckon.wording import some

_HDF5 = (".hdf5", ".h5", ".hdf")
_log = logging.getLogger("deadreckon")


def read(path: files.PathLike, *, warn: bool = True) -> Demonstrations:
    """Index the demonstrations at `path`. No array is loaded, and nothing there is written to.

    It may be a robomimic or LIBERO file, a LeRobot or Minari folder, a zarr store, a video, or a
    folder of any of those. A run's folder stands for its replay. What is absent is left out, and
    said in `notes` and, with `warn`, in the log.

    A LIBERO episode is one step shorter than in its file, which stores each observation after its
    action. While its episodes are in use, an HDF5 file is locked against writers.
    """
    where = Path(path).expanduser()
    try:
        if not where.exists():
            raise InputError(f"{where} does not exist.")
        if replays.recognises(where):
            parts = [replays.read_replay(where)]
        else:
            parts = _file(where) if where.is_file() else _folder(where, depth=3)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or where}: {error.strerror}.") from error
    for part in parts:
        for episode in part.episodes:
            limits.check_size(episode)
    episodes = [episode for part in parts for episode in cameras.standardised(part.episodes)]
    notes = [note for part in parts for note in part.notes]
    if not episodes:
        raise InputError(
            f"{where} holds no demonstrations. {' '.join(notes)}".rstrip()
            + " Expected robomimic or LIBERO HDF5, a LeRobot folder (meta/info.json), a Minari "
            "folder (data/main_data.hdf5), Diffusion Policy's zarr, or videos."
        )
    for note in notes if warn else ():
        _log.warning("%s", note)
    formats = dict.fromkeys(part.format for part in parts if part.episodes)
    return Demonstrations(", ".join(formats), episodes, notes)


def _file(path: Path) -> list[Demonstrations]:
    if not is_present(path):
        raise InputError(f"{path} is empty, or a Git LFS pointer: it was not downloaded.")
    if replay_buffer.recognises(path):
        return [replay_buffer.read_replay_buffer(path)]
    if path.name == "main_data.hdf5":
        return [read_minari(path.parent)]
    if path.suffix.lower() in video.SUFFIXES:
        return [video.read_videos(path, [path])]
    with path.open("rb") as file:
        signed = file.read(4) == b"\x89HDF"
    return [read_robomimic(path)] if signed or path.suffix.lower() in _HDF5 else []


def _folder(folder: Path, depth: int, previews: bool = False) -> list[Demonstrations]:
    if (folder / "meta" / "info.json").exists():
        return [read_lerobot(folder)]
    if replay_buffer.recognises(folder):
        return [replay_buffer.read_replay_buffer(folder)]
    if (folder / "data" / "chunk-000").exists():
        raise InputError(f"{folder} looks like LeRobot, but meta/info.json is missing.")
    if (folder / "main_data.hdf5").exists():
        return [read_minari(folder)]
    if (folder / "data" / "metadata.json").exists():
        return [read_minari(folder / "data")]
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    tables = [path for path in entries if path.suffix.lower() in _HDF5 and not path.is_dir()]
    stores = list(filter(replay_buffer.recognises, entries))
    tables += filter(Path.is_file, stores)
    # Videos beside or below data files are previews of those, and not episodes of their own.
    previews = previews or bool(tables or stores)
    clips = [] if previews else [path for path in entries if path.suffix.lower() in video.SUFFIXES]
    parts = [part for path in filter(is_present, tables) for part in _file(path)]
    parts.append(video.read_videos(folder, list(filter(is_present, clips))))
    if absent := [path.name for path in tables + clips if not is_present(path)]:
        parts.append(Demonstrations("", [], [f"{folder}: not downloaded: {some(absent)}."]))
    inner = [path for path in entries if path.is_dir() and depth]
    return parts + [part for path in inner for part in _folder(path, depth - 1, previews)]
