"""Writing episodes as they come, without ever losing what is on the disk."""

import contextlib
import dataclasses
import logging
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deadreckon import files
from deadreckon.data.demos import limits
from deadreckon.data.demos.episodes import Episode, per_step
from deadreckon.data.demos.lerobot_writer import LeRobotWriter
from deadreckon.data.demos.robomimic_writer import RobomimicWriter
from deadreckon.data.demos.views import fields_in, in_memory
from deadreckon.errors import InputError, naming_file, unknown
from deadreckon.types import Record
from deadreckon.wording import some

_WRITERS: dict[str, type[RobomimicWriter | LeRobotWriter]] = {
    "hdf5": RobomimicWriter,
    "lerobot": LeRobotWriter,
}
# What LeRobot, the Hub and a file browser put into a data set's folder.
_OWN = {"meta", "data", "videos", "images", "README.md", ".gitattributes", ".cache", ".DS_Store"}
_log = logging.getLogger("deadreckon")


def write(
    path: files.PathLike,
    episodes: Iterable[Episode | Mapping[str, Any]],
    *,
    format: str = "hdf5",
    env: str | Record = "",
    fps: float | None = None,
    names: Mapping[str, Sequence[str]] | None = None,
    overwrite: bool = False,
) -> None:
    """Write episodes as they come, to an "hdf5" file like robomimic's or a "lerobot" v3 folder.

    An episode is an `Episode`, or has arrays [steps, ...] by name: observations, labels, and
    perhaps "action" and "reward". Those may come with an "instruction": a text, or a list with one
    for each step. They may also say how the episode ended, with "terminated", "truncated" and
    "success" as one bool each, and the "final" observation as a dict of its fields.

    `names` has the joints' names by field. It and `fps` override an `Episode`'s own. `env` is an
    environment's id, or robomimic's `env_args`. All episodes need the same fields, frame rate and
    names.

    Each finished episode stays readable if the writer fails or is killed. An existing `path` is
    refused without `overwrite`. With it, nothing at `path` changes until the new data is whole.
    """
    target = Path(path).expanduser()
    check_destination(target, format, overwrite)
    if fps is not None and not limits.frame_rate(fps):
        raise InputError(f"fps must be a positive number, and is {fps!r}.")
    target = target.resolve() if target.is_dir() else target
    place = files.scratch_for(target) if overwrite else target
    first, writer, is_copy = None, None, True
    try:
        with naming_file(target), contextlib.ExitStack() as stack:
            for number, given in enumerate(episodes):
                is_copy &= isinstance(given, Episode)
                episode = _described(_as_episode(given, target, number), fps, names or {})
                if not episode.length:
                    _log.warning("Episode %d has no steps, and is left out of %s.", number, target)
                    continue
                _check_alike(episode, first := first or episode, number)
                if writer is None:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    writer = _WRITERS[format](place, first, env)
                    stack.callback(writer.close)
                writer.add(episode)
        if writer is None:
            raise InputError(f"There are no steps to write to {target}.")
        if overwrite:
            check_destination(target, format, overwrite)
            _replace(target, place)
    except BaseException:
        if writer is not None and (not writer.count or (overwrite and is_copy)):
            _remove(place)
        elif writer is not None and place.exists():
            _log.warning("The %d episodes that were finished are in %s.", writer.count, place)
        raise


def check_destination(path: Path, format: str, overwrite: bool) -> None:
    """Raise unless `write` may put a data set at `path`."""
    if format not in _WRITERS:
        raise unknown("format", format, _WRITERS)
    if format == "lerobot" and (path.is_file() or path.suffix.lower() in (".hdf5", ".h5")):
        raise InputError(f"A LeRobot data set is a folder, and {path} names a file.")
    if format == "hdf5" and path.is_dir():
        raise InputError(f"{path} is a folder. Name a file, or choose the format 'lerobot'.")
    if path.exists() and not overwrite:
        raise InputError(
            f"{path} exists, and is left as it is. Choose another path, or replace it with "
            "--overwrite (overwrite=True in Python)."
        )
    if path.is_dir():
        own = _OWN if (path / "meta" / "info.json").is_file() else ()
        if others := sorted(entry.name for entry in path.iterdir() if entry.name not in own):
            raise InputError(
                f"{path} is not overwritten, because it holds what is no part of a LeRobot data "
                f"set: {some(others)}. Choose another path."
            )


def _as_episode(given: Episode | Mapping[str, Any], path: Path, number: int) -> Episode:
    if isinstance(given, Episode):
        return given
    if not isinstance(given, Mapping):
        kind = type(given).__name__
        raise InputError(f"Episode {number} must be a dict of arrays or an Episode, not a {kind}.")
    arrays = {}
    for name in fields_in(given):
        with contextlib.suppress(ValueError):  # Its rows have unequal lengths.
            arrays[name] = np.asarray(given[name])
        if name not in arrays or arrays[name].dtype.kind not in "biuf" or not arrays[name].ndim:
            raise InputError(
                f"Episode {number}: the field {name!r} is not an array of numbers, with a row for "
                "each step. Only a bool, such as success, may stand for a whole episode."
            )
    lengths = {name: len(values) for name, values in arrays.items()}
    if len(set(lengths.values())) != 1 or arrays.keys() <= {"action", "reward"}:
        raise InputError(
            f"Episode {number} needs an observation, and fields of one length. It has {lengths}."
        )
    texts = per_step(given.get("instruction"), length := max(lengths.values()))
    if len(texts) != length or not all(isinstance(text, str | None) for text in texts):
        raise InputError(
            f"Episode {number} needs one instruction as text, or one for each of its {length} "
            f"steps. It has {len(texts)}: {some(texts)}."
        )
    episode = in_memory(str(path), str(number), {**given, **arrays, "instruction": texts}, None)
    for name, column in episode.final.items():
        if name not in arrays or column.field.shape != arrays[name].shape[1:]:
            raise InputError(f"Episode {number}: the final {name!r} is unlike that of its steps.")
    return episode


def _described(episode: Episode, fps: float | None, names: Mapping[str, Sequence[str]]) -> Episode:
    for field, joints in names.items():
        if field not in episode.columns:
            raise unknown("field in names", field, episode.columns)
        shape = episode.columns[field].field.shape
        if isinstance(joints, str) or not shape == (len(joints),) == (len(set(joints)),):
            raise InputError(
                f"A step of {field!r} has the shape {shape}, and its names are {joints!r}. "
                "Give a list with a different name for each number of a vector."
            )
    given = {field: tuple(map(str, joints)) for field, joints in names.items()}
    rate = limits.frame_rate(fps or episode.fps)
    return dataclasses.replace(episode, fps=rate, names={**episode.names, **given})


def _check_alike(episode: Episode, first: Episode, number: int) -> None:
    """Both formats say these things once, for all episodes."""
    for its, usual in (
        (sorted(each.columns.keys() - {"reward"}) for each in (episode, first)),
        (f"{each.fps or 'no'} fps" for each in (episode, first)),
        (each.names or "no joint names" for each in (episode, first)),
    ):
        if its != usual:
            raise InputError(f"Episode {number} has {its}, and the first has {usual}.")


def _replace(target: Path, new: Path) -> None:
    old = files.scratch_for(target)
    try:
        if target.is_dir():  # A rename replaces only a file.
            target.rename(old)
        new.replace(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
    files.sync(target.parent)
    if old.exists() and not new.exists():
        _remove(old)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
