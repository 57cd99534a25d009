"""Whose a folder is: telling runs from other folders, numbering them, and locking them."""

import hashlib
import itertools
import os
import re
import weakref
from collections.abc import Collection
from pathlib import Path

import filelock

from deadreckon import files
from deadreckon.errors import InputError
from deadreckon.run.config import differences
from deadreckon.types import Record, Settings

FORMAT = 1
SCRATCH_VARIABLE = "DEADRECKON_SCRATCH"

_FILES = (
    *("provenance.json", "config.json", "summary.json", "matrix.json", "calibration.npz", ".lock"),
    *("metrics.jsonl", "metrics.cut.jsonl", "metrics.csv", "timing.jsonl", "wandb.json"),
    "pruned.json",
)
_FOLDERS = "checkpoints", "policy", "best", "media", "tensorboard"

_LOCKS = weakref.WeakValueDictionary[tuple[int, Path], filelock.BaseFileLock]()


def redirected(folder: files.PathLike) -> Path:
    """`folder`, or under `deadreckon verify` the scratch folder that stands in for it.

    Code that looks at a run's folder before it opens the `Run` must call this first. Calling it
    on its own result changes nothing.
    """
    scratch, path = os.environ.get(SCRATCH_VARIABLE), Path(folder)
    if not scratch or path.resolve().is_relative_to(scratch):
        return path
    return Path(scratch, hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16])


def numbered_folder(base: files.PathLike) -> Path:
    """Create and return the first free one of `base`, `base-2`, `base-3` and so on.

    Processes that ask at the same moment get different folders.
    """
    first = redirected(base)
    later = (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))
    try:
        first.parent.mkdir(parents=True, exist_ok=True)
        return next(path for path in itertools.chain([first], later) if _claim(path))
    except OSError as error:
        raise _unwritable(first, error) from error


def read_provenance(folder: Path) -> Record:
    """The record that marks a folder as a run."""
    path = folder / "provenance.json"
    if not path.is_file():
        why = "it has no provenance.json" if folder.exists() else "it does not exist"
        raise InputError(f"{folder} is not a deadreckon run: {why}.")
    files.check_inside(folder, (folder / name for name in _FILES))
    match record := files.read_json(path):
        case {"format": version}:
            files.check_format(version, FORMAT, folder)
    match record:
        case {"format": _, "launches": list(launches)} if all(map(_is_launch, launches)):
            return record
    raise InputError(f"{folder} is not a deadreckon run: its provenance.json is not ours.")


def check_self_contained(folder: Path) -> None:
    """Raise if reading or writing a run's own folders would lead out of the run."""
    files.check_inside(folder, [folder / "wandb"])  # W&B itself makes links below that.
    for name in _FOLDERS:
        for path in itertools.chain([folder / name], (folder / name).rglob("*")):
            files.check_inside(folder, [path])
            if path.is_symlink() and path.is_dir():  # What lies behind it would go unchecked.
                raise InputError(f"{path} is a link to a folder. Put the folder in its place.")


def read_config(folder: files.PathLike) -> Record:
    """The settings that a run was last started with."""
    read_provenance(Path(folder))
    config = files.read_json(Path(folder, "config.json"))
    if not isinstance(config, dict):
        raise InputError(f"{Path(folder, 'config.json')} does not hold named settings.")
    return config


def check_usable(folder: Path, config: Settings | None, may_change: Collection[str]) -> None:
    """Raise unless `folder` is new, or a run with these settings. Changes nothing."""
    try:
        # Hidden files, such as our lock or Finder's notes, do not make a folder someone's.
        held = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    except FileNotFoundError:
        return
    except OSError as error:
        raise _unwritable(folder, error) from error
    if held and "provenance.json" not in held:
        raise InputError(
            f"{folder} is not a run, and holds other files ({', '.join(held[:3])}). "
            "Choose a new or empty folder."
        )
    if held:
        read_provenance(folder)
    compare = config is not None and "config.json" in held
    if compare and (changed := differences(read_config(folder), config or {}, may_change)):
        raise changed_settings(folder, changed)


def changed_settings(folder: Path, changes: list[str]) -> InputError:
    return InputError(
        f"{folder} holds a run with other settings: {'; '.join(changes)}. Repeat the earlier "
        "settings to resume it, or start a new run in another folder (--fresh picks one)."
    )


def lock(folder: Path) -> filelock.BaseFileLock:
    """Create the folder and take it for this process. The lock dies with the process."""
    key = os.getpid(), folder.resolve()
    if key in _LOCKS and _LOCKS[key].is_locked:
        raise InputError(
            f"{folder} is already open in this process. Call close() on that Run first, or open "
            "it in a with block, which closes it."
        )
    held = _LOCKS[key] = filelock.FileLock(folder / ".lock", blocking=False, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held.acquire()
    except filelock.Timeout:
        raise InputError(
            f"{folder} is locked: another process is running there. Wait for it, stop it, "
            "or choose another folder."
        ) from None
    except OSError as error:
        raise _unwritable(folder, error) from error
    return held


def checkpoint_steps(folder: Path) -> list[int]:
    """The steps at which a run has a checkpoint, oldest first."""
    names = (path.name for path in folder.glob("checkpoints/*"))
    return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name))


def _is_launch(launch: object) -> bool:
    return isinstance(launch, dict) and isinstance(launch.get("inexact", []), list)


def _claim(path: Path) -> bool:
    try:
        path.mkdir()
    except FileExistsError:
        return False
    return True


def _unwritable(folder: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write a run to {folder}: {error.strerror}. Choose another folder.")
