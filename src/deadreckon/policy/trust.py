"""What a folder's settings reach for outside it, and whether the user has agreed to that.

Anyone may have written a folder. So a module, path, download or upload that it names is used only
if the user has themselves trained with it on this machine, or says that they trust the folder.
"""

import contextlib
import hashlib
import json
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from deadreckon import files, imports
from deadreckon.config.settings import (
    ENCODER,
    ENVIRONMENT,
    LEARNER,
    LOCATION,
    OBJECT,
    UPLOAD,
    marked,
    names_of,
)
from deadreckon.config.training import TrainConfig
from deadreckon.errors import InputError
from deadreckon.redaction import REDACTED

TO_ACT = (ENCODER,)
TO_EVALUATE = *TO_ACT, ENVIRONMENT, LOCATION
TO_TRAIN = *TO_EVALUATE, LEARNER, UPLOAD
"""The marks of the settings that each use of a folder acts on."""

_IMPORT, _CALL = "import the module", "call"
_STANDARD_ENCODERS = "none", "words", "one-hot", "bert", "gpt2", "roberta", "clip"
_STANDARD_BACKBONES = "small", "resnet18"


class Reach(NamedTuple):
    action: str
    name: str


def reach_of_agent(name: str) -> list[Reach]:
    module, colon, _ = name.partition(":")
    return [Reach(_IMPORT, module)] if colon else []


def reach_of(
    config: TrainConfig, marks: Collection[str] = TO_TRAIN, but: Collection[str] = ()
) -> Iterator[Reach]:
    """What the settings that bear one of `marks` name, leaving out those in `but`."""
    objects = names_of(config, OBJECT)
    if config.plans_with_rules:  # It cannot even act without its game.
        marks = dict.fromkeys([*marks, ENVIRONMENT])
    for mark in marks:
        for setting, value in marked(config, mark).items():
            if setting in but:
                continue
            for name in value if isinstance(value, tuple) else [value]:
                if isinstance(name, Mapping):  # Text could be a path, an address or a command.
                    values = json.dumps([*name.values()], default=float)
                    if '"' in values and REDACTED not in values:  # No environment is given those.
                        text = json.dumps(name, sort_keys=True, default=float)
                        yield Reach("give its environment", text)
                elif mark == ENVIRONMENT or setting in objects:
                    is_object = setting in objects and not setting.endswith("env")
                    yield from _reach_of_code(name, is_object)
                elif mark == UPLOAD:
                    yield Reach("send metrics to the W&B project", f"{name.entity}/{name.project}")
                elif mark == LOCATION or name not in _standard_names(setting):
                    yield Reach("read", name)


def _standard_names(setting: str) -> tuple[str, ...]:
    return _STANDARD_BACKBONES if setting == "vision.backbone" else _STANDARD_ENCODERS


def _reach_of_code(name: str, is_object: bool) -> Iterator[Reach]:
    if not is_object:
        from deadreckon.envs.making import split_opponent

        name = split_opponent(name)[0]
    if "OpenSpiel/" in name and "file" in name.partition("(")[2]:
        yield Reach("read the file in", name)
    if ":" in name and not name.startswith("<") and not imports.is_lost(name):
        yield from reach_of_agent(name)
        if is_object or _is_factory(name):
            yield Reach(_CALL, str(name))


def _is_factory(name: str) -> bool:
    """Whether an environment's `module:name` is a function, and not an id without a version."""
    from deadreckon.envs.making import names_an_object

    if not _agreed(*reach_of_agent(name)):
        # The module is not trusted yet, so only the form of the name can tell.
        return name.partition(":")[2].removesuffix("()").replace(".", "_").isidentifier()
    try:
        return names_an_object(name)
    except ImportError:
        return True


def remember(reaches: Iterable[Reach]) -> None:
    """Note what the user has asked for. If that cannot be kept, they will be asked again."""
    for reach in reaches:
        with contextlib.suppress(OSError):
            _note(reach).parent.mkdir(parents=True, exist_ok=True)
            _note(reach).touch()


def require_trust(reaches: Iterable[Reach], folder: Path) -> None:
    if new := [reach for reach in dict.fromkeys(reaches) if not _agreed(reach)]:
        wanted = "; ".join(f"{reach.action} {reach.name!r}" for reach in new)
        raise InputError(
            f"{folder} asks to {wanted}. If you trust it, add --trust, or in Python trust=True."
        )


def _agreed(reach: Reach) -> bool:
    return (reach.action == _IMPORT and reach.name in sys.modules) or _note(reach).exists()


def _note(reach: Reach) -> Path:
    key = [*reach]
    if reach.action in (_IMPORT, _CALL):
        # The same name may stand for another file in another working directory.
        key += map(str, imports.places_of(reach.name.partition(":")[0]))
    return files.cache_folder("trusted") / hashlib.sha256(json.dumps(key).encode()).hexdigest()
