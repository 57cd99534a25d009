"""What a folder's settings reach for outside it, and whether the user has agreed to that.

Anyone may have written a folder. So a module, path, download or upload that it names is used only
if the user has themselves trained with it on this machine, or says that they trust the folder.
"""

import contextlib
import hashlib
import json
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from deadreckon import files, imports
from deadreckon.config.settings import ENCODER, ENVIRONMENT, LOCATION, UPLOAD, marked
from deadreckon.errors import InputError

EVERYTHING = ENCODER, ENVIRONMENT, LOCATION, UPLOAD
_STANDARD_ENCODERS = "none", "words", "one-hot", "bert", "gpt2", "roberta", "clip"


class Reach(NamedTuple):
    action: str
    name: str


def of_agent(name: str) -> list[Reach]:
    module, colon, _ = name.partition(":")
    return [Reach("import the module", module)] if colon else []


def of_config(config: Any, marks: Collection[str] = EVERYTHING) -> Iterator[Reach]:
    """What the settings that bear one of `marks` name."""
    for mark in marks:
        for value in marked(config, mark).values():
            for name in value if isinstance(value, tuple) else [value]:
                if mark == ENVIRONMENT:
                    yield from of_agent(name)
                    if name.startswith("OpenSpiel/") and "file" in name.partition("(")[2]:
                        yield Reach("read the file in", name)
                elif mark == UPLOAD:
                    yield Reach("send metrics to the W&B project", f"{name.entity}/{name.project}")
                elif mark == LOCATION or name not in _STANDARD_ENCODERS:
                    yield Reach("read", name)


def remember(reaches: Iterable[Reach]) -> None:
    """Note what the user has asked for. If that cannot be kept, they will be asked again."""
    for reach in reaches:
        with contextlib.suppress(OSError):
            _note(reach).parent.mkdir(parents=True, exist_ok=True)
            _note(reach).touch()


def require(reaches: Iterable[Reach], folder: Path) -> None:
    if new := [reach for reach in dict.fromkeys(reaches) if not _agreed(reach)]:
        wanted = "; ".join(f"{reach.action} {reach.name!r}" for reach in new)
        raise InputError(
            f"{folder} asks to {wanted}. If you trust it, add --trust, or in Python trust=True."
        )


def _agreed(reach: Reach) -> bool:
    imported = reach.action.startswith("import") and reach.name in sys.modules
    return imported or _note(reach).exists()


def _note(reach: Reach) -> Path:
    key: list[Any] = [*reach]
    if reach.action.startswith("import"):
        # The same name may stand for another file in another working directory.
        key += map(str, imports.places_of(reach.name))
    return files.cache_folder("trusted") / hashlib.sha256(json.dumps(key).encode()).hexdigest()
