"""Finding a user's own module, which may be a file in the working directory.

That directory joins `sys.path` only for the sake of such a module. It may be someone else's
download, and libraries try many optional imports that a file there could answer.
"""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def places_of(module: str) -> list[Path]:
    """The file and folders of its top-level package, if there is one. Nothing is imported."""
    found = _installed(module) or _here(module)
    places = [found.origin, *(found.submodule_search_locations or ())] if found else []
    return [Path(place).resolve() for place in places if place]


def make_importable(module: str) -> None:
    if not _installed(module) and _here(module):
        sys.path.append(str(Path.cwd()))


def _installed(module: str) -> importlib.machinery.ModuleSpec | None:
    try:
        return importlib.util.find_spec(module.partition(".")[0])
    except (ImportError, ValueError):
        return None


def _here(module: str) -> importlib.machinery.ModuleSpec | None:
    importlib.invalidate_caches()
    return importlib.machinery.PathFinder.find_spec(module.partition(".")[0], [str(Path.cwd())])
