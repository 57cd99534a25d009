"""A user's own code, by name: finding its module, and standing in for objects that have no name.

The working directory joins `sys.path` only for the sake of a module that is named and found there.
It may be someone else's download, and libraries try many optional imports that a file could answer.
"""

import functools
import hashlib
import importlib.machinery
import importlib.util
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

from deadreckon.errors import InputError
from deadreckon.redaction import redact


class Reference(str):
    """The text that a config stores for a Python object, with the object attached.

    It is "module:name" if that leads back to the object, and otherwise a label in angle brackets.
    """

    target: object


def refer_to(target: object) -> Reference:
    name = getattr(target, "__qualname__", "")
    full = f"{getattr(target, '__module__', '')}:{name}"
    # A class may share its name with a Gymnasium id, which "module:name" would then mean.
    ids = getattr(sys.modules.get("gymnasium"), "registry", {}).values()
    full += "()" * any(spec.name == name for spec in ids)
    reference = Reference(full if _imported(full) is target else f"<{_label(target)}>")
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
        return pkgutil.resolve_name(name.removesuffix("()"))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot load the {setting} {name!r}: {error}.") from error


def is_lost(name: str) -> bool:
    """Whether `name` stood for an object that existed only in the process that stored it."""
    gone = name.startswith("<") or (name.startswith("__main__:") and _imported(name) is None)
    return gone and not isinstance(name, Reference)


def same_object(stored: object, given: object) -> bool:
    """Whether two names may be one object's, which a script defined once and imported once."""
    if isinstance(stored, list) and isinstance(given, list):
        return len(stored) == len(given) and all(map(same_object, stored, given))
    if not (isinstance(stored, str) and isinstance(given, str)):
        return False
    if isinstance(given, Reference) and stored == f"<{_label(given.target, hide=False)}>":
        return True  # Up to release 0.2, secrets were part of the digest.
    names = [name.removesuffix("()") for name in (stored, given)]
    if any(name.startswith(("<", "__main__:")) for name in names):
        names = [name.strip("<>").rpartition(":")[2] for name in names]
    return names[0] == names[1]


def places_of(module: str) -> list[Path]:
    """The file and folders of its top-level package, if there is one. Nothing is imported."""
    found = _installed(module) or _here(module)
    places = [found.origin, *(found.submodule_search_locations or ())] if found else []
    return [Path(place).resolve() for place in places if place]


def make_importable(module: str) -> None:
    if not _installed(module) and _here(module):
        sys.path.append(str(Path.cwd()))


def _imported(name: str) -> object:
    module, _, path = name.removesuffix("()").partition(":")
    found: object = sys.modules.get(module)
    for attribute in path.split("."):
        found = getattr(found, attribute, None)
    return found


def _label(target: object, hide: bool = True) -> str:
    if isinstance(target, functools.partial):
        # A digest, as the arguments may be long. A renewed token leaves it the same.
        given = target.args, target.keywords
        args, keywords = redact(given) if hide else given
        text = re.sub(r" at 0x\w+", "", repr((args, sorted(keywords.items()))))
        return f"{_label(target.func)}({hashlib.sha256(text.encode()).hexdigest()[:8]})"
    return getattr(target, "__name__", type(target).__name__).strip("<>")


def _installed(module: str) -> importlib.machinery.ModuleSpec | None:
    try:
        return importlib.util.find_spec(module.partition(".")[0])
    except (ImportError, ValueError):
        return None


def _here(module: str) -> importlib.machinery.ModuleSpec | None:
    importlib.invalidate_caches()
    return importlib.machinery.PathFinder.find_spec(module.partition(".")[0], [str(Path.cwd())])
