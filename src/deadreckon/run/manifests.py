"""A checkpoint's manifest.json, and checking the files that it names."""

import hashlib
import json
import logging
import re
from pathlib import Path

from deadreckon import files
from deadreckon.errors import InputError, naming_file
from deadreckon.run import mending, tensor_files
from deadreckon.types import Record

FORMAT = 2
LIMIT_BYTES = 1_000_000_000
_log = logging.getLogger("deadreckon")


class DamagedError(Exception):
    pass


def file_of(folder: Path, checksum: str) -> Path:
    return folder / f"{checksum}.safetensors"


def digest(body: Record) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()


def as_text(value: object, what: str) -> str:
    """JSON, or an error if a manifest could not hold it."""
    try:
        text = json.dumps(value)
    except ValueError as error:  # An integer of thousands of digits.
        raise InputError(f"Cannot save {what}: {error}") from error
    if len(text) > LIMIT_BYTES:
        raise InputError(
            f"Cannot save {what}: it takes {len(text):,} bytes of JSON, and the limit is "
            f"{LIMIT_BYTES:,}. Keep its long lists as arrays or tensors."
        )
    return text


def write(folder: Path, step: int, entries: list[Record]) -> None:
    body = as_text({"format": FORMAT, "step": step, "ranks": entries}, "the state").encode()
    checksum = hashlib.sha256(body).hexdigest()
    with naming_file(path := folder / "manifest.json"):
        path.write_bytes(b'{"checksum": "%b", %b' % (checksum.encode(), body[1:]))
        files.sync(path)


def read(folder: Path) -> Record:
    """The manifest. Its "ranks" has, for each rank, the parts' entries by name."""
    try:
        body = files.read_json(folder / "manifest.json", LIMIT_BYTES + 100)
    except InputError as error:
        raise DamagedError("manifest.json is missing or unreadable") from error
    match body:
        # Before the checksum, which a later version may compute in another way.
        case {"format": int(version)} if version > FORMAT:
            files.check_format(version, FORMAT, folder)
    if not isinstance(body, dict) or body.pop("checksum", None) != digest(body):
        raise DamagedError("manifest.json fails its checksum")
    if isinstance(saved := body.get("ranks"), list) and saved and all(map(_is_rank, saved)):
        return body
    raise DamagedError("manifest.json lists no parts")


def verify(folder: Path, only: str | None = None, may_mend: bool = False) -> dict[str, str]:
    """Check every file, or `only` one part's. Returns the part of each damaged sealed chunk.

    A replay can go on without a chunk, except in format 1, which does not say how many rows each
    has. Any other damage raises.
    """
    manifest = read(folder)
    named = {
        checksum: (name, sums, is_chunk)
        for entries in manifest["ranks"]
        for name, entry in entries.items()
        for is_chunk, records in ((True, entry["sealed"]), (False, [[entry["tensors"]]]))
        for checksum, *sums in records
        if checksum is not None and only in (None, name)
    }
    lost = {}
    for checksum, (name, sums, is_chunk) in named.items():
        path = file_of(folder, checksum)
        present = re.fullmatch("([0-9a-f]{32}){1,2}", checksum) and path.is_file()
        if present and _holds(path, checksum):
            continue
        if present and may_mend and sums and mending.mend(path, checksum, sums):
            _log.warning("A byte of part %r in %s was damaged, and has been mended.", name, folder)
        elif is_chunk and manifest.get("format") != 1:
            lost[checksum] = name
        else:
            harm = "fails its checksum" if present else "is missing"
            raise DamagedError(f"a file of part {name!r} {harm}")
    return lost


def is_intact(folder: Path) -> bool:
    try:
        return not verify(folder)
    except DamagedError:
        return False


def _holds(path: Path, checksum: str) -> bool:
    with path.open("rb") as file:
        if len(checksum) == 64:  # A file of format 1, to which a later checkpoint may still link.
            return hashlib.file_digest(file, "sha256").hexdigest() == checksum
        return tensor_files.checksum(iter(lambda: file.read(2**18), b"")) == checksum


def _is_rank(entries: object) -> bool:
    def is_record(record: object) -> bool:
        return isinstance(record, list) and [*map(type, record)] in ([str], [str, int, int])

    def is_part(entry: object) -> bool:
        match entry:
            case {"tree": _, "tensors": str() | None, "sealed": list(sealed)}:
                return all(map(is_record, sealed))
        return False

    return isinstance(entries, dict) and all(map(is_part, entries.values()))
