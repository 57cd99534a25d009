"""Files that a crash leaves whole or absent, and the reading of files that may be neither."""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from deadreckon.errors import InputError

PathLike = str | os.PathLike[str]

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


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block succeeds."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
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


def write_json(path: PathLike, value: Any) -> None:
    text = json.dumps(value, indent=2, allow_nan=False)
    with replacing(path) as scratch:
        scratch.write_text(text + "\n", encoding="utf-8")


def read_text(path: PathLike) -> str:
    """A text file however it was saved: UTF-8, UTF-16 or Windows-1252, with any line ends."""
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: PathLike) -> Any:
    """Parse a JSON file, or raise an InputError that names it."""
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error


def check_format(found: object, supported: int, source: PathLike) -> None:
    """Refuse a file written in a format version that this release does not know."""
    if not isinstance(found, int):
        raise InputError(f"{source} has no format version, so deadreckon did not write it.")
    if found > supported:
        raise InputError(
            f"{source} has format version {found}, and this deadreckon reads up to version "
            f"{supported}. Upgrade deadreckon to open it."
        )


def safe_name(text: str) -> str:
    """`text` as one file name that every system accepts."""
    return re.sub(r"[^\w.-]+", "-", text).strip(".-")[:100] or "unnamed"


def cache_folder(name: str) -> Path:
    """Where to keep things that can be made again: DEADRECKON_CACHE, or the user's cache."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "deadreckon"
    return Path(os.environ.get("DEADRECKON_CACHE") or home) / name
