"""Files that a crash leaves whole or absent, and the reading of files that may be neither."""

import contextlib
import io
import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import chardet

from deadreckon.errors import InputError, naming_file

PathLike = str | os.PathLike[str]

BYTES, DEPTH = 200_000_000, 200
"""The limits on a text file that is read whole, and on the nesting of JSON."""

_LIKE_ASCII = "hz", "utf-7"  # Encodings that plain text such as "+AGE-" would be taken for.
_LEFTOVER = re.compile(r"\..+\.[0-9a-f]{8}\.partial")


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's entries, are on the disk."""
    if path.is_dir() and os.name == "nt":
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def scratch_for(path: Path) -> Path:
    """A new hidden name beside `path`."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block succeeds."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_for(target)
    try:
        with naming_file(target):
            yield scratch
            sync(scratch)
        scratch.replace(target)
        sync(target.parent)
    finally:
        scratch.unlink(missing_ok=True)


def remove_leftovers(folder: Path) -> None:
    """Delete the scratch files of writers that were killed inside `replacing`."""
    for path in folder.rglob(".*.partial"):
        if _LEFTOVER.fullmatch(path.name) and path.is_file():
            path.unlink()


def write_json(path: PathLike, value: object) -> None:
    text = json.dumps(value, indent=2, allow_nan=False)
    with replacing(path) as scratch:
        scratch.write_text(text + "\n", encoding="utf-8")


def read_text(path: PathLike, limit: int = BYTES) -> str:
    """A text file however it was saved: in Unicode or any code page, with any line ends."""
    file = Path(path)
    try:
        if file.exists() and not (file.is_file() or file.is_dir()):
            raise InputError(f"Cannot read {path}: it is a pipe or a device, and not a file.")
        if (size := file.stat().st_size) > limit:
            raise InputError(f"{path} has {size:,} bytes, and the limit for it is {limit:,}.")
        content = file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    found = chardet.detect(content, max_bytes=limit, exclude_encodings=_LIKE_ASCII)
    try:
        return io.TextIOWrapper(io.BytesIO(content), found["encoding"] or "utf-8").read()
    except UnicodeError as error:
        raise InputError(f"{path} is not text in a known encoding. Save it as UTF-8.") from error


def read_json(path: PathLike, limit: int = BYTES) -> Any:
    """Parse a JSON file, or raise an InputError that names it."""
    text = read_text(path, limit)
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep(path, DEPTH) from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    check_depth(value, path)
    return value


def check_depth(value: object, source: object, limit: int = DEPTH) -> None:
    """Refuse lists and dicts so deep that code which recurses through them could fail."""
    level = [value]
    for _ in range(limit + 1):
        nests = (item for item in level if isinstance(item, dict | list))
        level = [x for nest in nests for x in (nest.values() if isinstance(nest, dict) else nest)]
        if not level:
            return
    raise too_deep(source, limit)


def too_deep(source: object, limit: int) -> InputError:
    return InputError(f"{source} is nested more than {limit} levels deep, which is the limit.")


def check_inside(folder: Path, paths: Iterable[Path]) -> None:
    """Refuse links out of `folder`, through which someone else's could reach the user's files."""
    for path in paths:
        if path.is_symlink():
            if not Path(os.path.realpath(path)).is_relative_to(folder.resolve()):
                raise InputError(f"{path} is a link out of {folder}. Put a copy in its place.")
        elif path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is a pipe or a device, and not a file.")


def check_format(found: object, supported: int, source: PathLike) -> None:
    """Refuse a file written in a format version that this release does not know."""
    if type(found) is not int or found < 1:
        raise InputError(f"{source} has no format version, so deadreckon did not write it.")
    if found > supported:
        raise InputError(
            f"{source} has format version {found}, and this deadreckon reads up to version "
            f"{supported}. Upgrade deadreckon to open it."
        )


def is_on_hub(path: Path) -> bool:
    return path.parts[:1] == ("hf:",)  # As a path, hf://a/b has lost its second slash.


def safe_name(text: str) -> str:
    """`text` as one file name that every system accepts."""
    return re.sub(r"[^\w.-]+", "-", text).strip(".-")[:100] or "unnamed"


def cache_folder(name: str) -> Path:
    """Where to keep things that can be made again: DEADRECKON_CACHE, or the user's cache."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "deadreckon"
    return Path(os.environ.get("DEADRECKON_CACHE") or home) / name
