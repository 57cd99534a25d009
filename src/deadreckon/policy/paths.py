"""Local paths, which a policy folder must not hold, since it is made to be published.

/home/me/demos.hdf5 is stored as <redacted>/HASH/demos.hdf5. The path is found again in the
config.json of the run around the policy, or else in the cache of the user who trained it.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from deadreckon import files
from deadreckon.errors import InputError
from deadreckon.redaction import REDACTED
from deadreckon.runtime import nested
from deadreckon.types import Record

_STAND_IN = re.compile(rf"{REDACTED}/([0-9a-f]{{12}})/[^/]*")


def without_paths(record: Record) -> Record:
    def hide(text: str) -> str:
        if not _holds_a_path(text):
            return text
        if not (note := _note(_hash(text))).exists():
            with contextlib.suppress(OSError):
                files.write_json(note, text)
        return f"{REDACTED}/{_hash(text)}/{Path(text).name}"

    return _each_text(hide, record)


def with_paths(record: Record, folder: Path) -> Record:
    """The record of the policy in `folder`, with each path that is known here."""

    def find(text: str) -> str:
        if not (stand_in := _STAND_IN.fullmatch(text)):
            return text
        for source in folder.absolute().parent / "config.json", _note(stand_in[1]):
            with contextlib.suppress(InputError):
                for path in nested.leaves(files.read_json(source)):
                    if isinstance(path, str) and _hash(path) == stand_in[1]:
                        return path
        return text

    return _each_text(find, record)


def _holds_a_path(text: str) -> bool:
    """Names such as /observations/qpos look like paths, but lead into no folder of this machine."""
    paths = map(Path, [text, *re.findall(r"(?<![\w.>])/[^\s,;)'\"]+", text)])
    tops = (Path(*path.parts[:3]) for path in paths if path.is_absolute() and len(path.parts) > 2)
    return any(map(os.path.exists, tops))


def _each_text(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _each_text(change, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _hash(path: str) -> str:
    return hashlib.sha256(path.encode(errors="replace")).hexdigest()[:12]


def _note(digest: str) -> Path:
    return files.cache_folder("paths") / digest
