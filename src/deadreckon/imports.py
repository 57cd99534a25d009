"""A user's own code, by name: finding its module, and standing in for objects that have no name.

The working directory joins `sys.path` only for the sake of a module that is named and found there.
It may be someone else's download, and libraries try many optional imports that a file could answer.
"""

import functools
import importlib.machinery
import importlib.util
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

from deadreckon.errors import InputError


class Reference(str):
    """The text that a config stores for a Python object, with the object attached.

    It is "module:name" if that leads back to the object, and otherwise a label in angle brackets.
    """

    target: object


def refer_to(target: object, name: str | None = None) -> Reference:
    full = f"{getattr(target, '__module__', '')}:{getattr(target, '__qualname__', '')}"
    reference = Reference(name or (full if _imported(full) is target else f"<{_label(target)}>"))
    reference.target = target
    return reference


def resolve(name: str, setting: str) -> Any:
    """The object behind a `Reference` or a "module:name". `setting` is for messages."""
    if isinstance(name, Reference):
        return name.target
    if is_lost(name):
        raise InputError(
            f"This run's {setting} was {name}, which cannot be imported here. Pass it again, as "
            f"{setting}= in Python, or as --{setting} module:name."
        )
    if ":" not in name:
        raise InputError(f"{setting} must be a Python object or module:name, not {name!r}.")
    make_importable(name.partition(":")[0])
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot load the {setting} {name!r}: {error}.") from error


def is_lost(name: str) -> bool:
    """Whether `name` stood for an object that existed only in the process that stored it."""
    gone = name.startswith("<") or (name.startswith("__main__:") and _imported(name) is None)
    return gone and not isinstance(name, Reference)


def same_object(stored: str, given: str) -> bool:
    """Whether two names may be one object's, which a script defined once and imported once."""
    local = any(name.startswith(("<", "__main__:")) for name in (stored, given))
    first, second = (name.strip("<>").rpartition(":")[2] for name in (stored, given))
    return stored == given or (local and first == second)


def places_of(module: str) -> list[Path]:
    """The file and folders of its top-level package, if there is one. Nothing is imported."""
    found = _installed(module) or _here(module)
    places = [found.origin, *(found.submodule_search_locations or ())] if found else []
    return [Path(place).resolve() for place in places if place]


def make_importable(module: str) -> None:
    if not _installed(module) and _here(module):
        sys.path.append(str(Path.cwd()))


def _imported(name: str) -> object:
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for attribute in path.split("."):
        found = getattr(found, attribute, None)
    return found


def _label(target: object) -> str:
    if isinstance(target, functools.partial):
        given = [*map(repr, target.args), *(f"{k}={v!r}" for k, v in target.keywords.items())]
        return re.sub(r" at 0x\w+", "", f"{_label(target.func)}({', '.join(given)})")
    return getattr(target, "__name__", type(target).__name__).strip("<>")


def _installed(module: str) -> importlib.machinery.ModuleSpec | None:
    try:
        return importlib.util.find_spec(module.partition(".")[0])
    except (ImportError, ValueError):
        return None


def _here(module: str) -> importlib.machinery.ModuleSpec | None:
    importlib.invalidate_caches()
    return importlib.machinery.PathFinder.find_spec(module.partition(".")[0], [str(Path.cwd())])
