"""Keeps a script under `deadreckon verify` out of real run folders, with an audit hook.

`verify` also puts a copy on the script's path as `sitecustomize`, which Python imports before the
script's first line. So it imports only the standard library.
"""

import functools
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_asked: list[Path] = []
_WRITER = "_open_zipfile_writer"  # How `torch.save` opens a file, which it does from C++.


@functools.cache
def install() -> None:
    sys.addaudithook(_audit)
    _watch_torch()


def protect(folder: Path) -> None:
    """Guard a folder that the script has named, though no run may be there yet."""
    install()
    _asked.append(folder)


def _audit(event: str, arguments: tuple) -> None:
    match event, arguments:
        case "open", (path, _, flags) if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            _check(path)
        case "os.mkdir", (path, _, -1) if not os.path.lexists(path):
            _check(path)
        case ("os.remove" | "os.rmdir", (path, -1)) | ("os.truncate", (path, _)):
            _check(path)
        case "os.link" | "os.symlink", (_, path, *_):
            _check(path)
        case "os.rename", (source, target, *_):
            _check(source, whole_tree=True)
            _check(target)
        case "shutil.rmtree", (path, _):
            _check(path, whole_tree=True)
        case "import", _:
            _watch_torch()


def _watch_torch() -> None:
    """Make `torch.save` ask first, as soon as the script has imported it."""
    names = getattr(sys.modules.get("torch.serialization"), "__dict__", {})
    if (opener := names.get(_WRITER)) and __name__ not in names.setdefault("_guards", []):

        def checked(file: object) -> object:
            _check(file)
            return opener(file)

        names[_WRITER] = checked
        names["_guards"].append(__name__)


def _check(path: object, whole_tree: bool = False) -> None:
    if not isinstance(path, str | bytes | os.PathLike):
        return
    real = Path(os.path.realpath(os.fsdecode(path)))
    if real.is_relative_to(os.environ["DEADRECKON_SCRATCH"]):
        return
    for folder in _touched(real, whole_tree):
        if folder in _asked or _is_run(folder):
            raise PermissionError(
                f"The script changes {os.fsdecode(path)}, and so the real run's folder {folder}, "
                "which verify must leave alone. Build such paths from run.folder."
            )


def _touched(path: Path, whole_tree: bool) -> Iterator[Path]:
    yield from (path, *path.parents)
    if whole_tree and path.is_dir():
        yield from (record.parent for record in path.rglob("provenance.json"))


def _is_run(folder: Path) -> bool:
    record = folder / "provenance.json"
    return record.is_file() and b'"launches"' in record.read_bytes()


if __name__ == "sitecustomize":
    install()
    # Hand over to the `sitecustomize` that this one hides, if there is one.
    sys.path.remove(str(Path(__file__).parent))
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError:
        sys.modules[__name__] = ours
