"""Checkpoints on disk: written whole or not at all, and verified before they are trusted.

    checkpoints/STEP/manifest.json          each rank's state, less its tensors
    checkpoints/STEP/CHECKSUM.safetensors   tensors, named by the SHA-256 of the file

Naming files by their content is what keeps a save cheap. Ranks that hold equal weights write
one file between them, and a sealed chunk of replay is a hard link to the checkpoint before.
"""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy
import safetensors.torch
import torch

from deadreckon import files
from deadreckon.errors import InputError, unknown
from deadreckon.run import codec, mending
from deadreckon.run.folder import check_self_contained, checkpoint_steps
from deadreckon.runtime import ranks
from deadreckon.types import Record, StateDict

FORMAT = 1
MANIFEST_BYTES = 1_000_000_000
_log = logging.getLogger("deadreckon")


class _DamagedError(Exception):
    pass


@dataclass(frozen=True)
class Checkpoint:
    step: int
    states: StateDict  # This rank's, by part.
    inherited: bool  # Whether they are another rank's, because the job has grown.


class Checkpoints:
    """The checkpoints of one run, of which the newest `keep` stay. Every rank makes each call."""

    def __init__(self, run: Path, keep: int | None) -> None:
        self._run, self._folder, self._keep = run, run / "checkpoints", keep
        self._last: Path | None = None

    def save(self, step: int, states: Mapping[str, object]) -> None:
        draft = self._folder / f".{step}.draft"
        try:
            ranks.on_main(lambda: draft.mkdir(parents=True))
            entries = ranks.together(lambda: self._write(draft, states))
            ranks.on_main(lambda: self._commit(draft, step, entries))
        except BaseException:
            if ranks.is_main():
                shutil.rmtree(draft, ignore_errors=True)
            raise
        self._last = self._folder / str(step)

    def load(self) -> Checkpoint | None:
        """The newest checkpoint that is intact, or None if the run never saved."""
        step = ranks.on_main(self._newest_intact)
        if step is None:
            return None
        self._last = self._folder / str(step)
        saved = _manifest(self._last)["ranks"]
        entries = saved[ranks.rank() % len(saved)]
        states = {name: _read_part(self._last, entry) for name, entry in entries.items()}
        return Checkpoint(step, states, inherited=ranks.rank() >= len(saved))

    def _write(self, draft: Path, states: Mapping[str, object]) -> Record:
        entries = {}
        for name, state in states.items():
            encoded = codec.encode(state, name)
            records = [self._write_sealed(draft, chunk) for chunk in encoded.sealed]
            entries[name] = {"tree": encoded.tree, "sealed": records, "tensors": None}
            if encoded.tensors:
                entries[name]["tensors"] = _put(draft, safetensors.torch.save(encoded.tensors))
        return entries

    def _write_sealed(self, draft: Path, chunk: codec.Sealed) -> list[str | int]:
        if chunk.record and self._last:
            try:
                # As text, because joining Paths costs more than the link.
                name = f"{chunk.record[0]}.safetensors"
                os.link(f"{self._last}/{name}", f"{draft}/{name}")
            except OSError:
                pass  # Some file systems have no hard links. Then the chunk is written again.
            else:
                return chunk.record
        content = safetensors.numpy.save(dict(chunk))
        chunk.record = [_put(draft, content), *mending.sums_of(content)]
        return chunk.record

    def _commit(self, draft: Path, step: int, entries: list[Record]) -> None:
        body = {"format": FORMAT, "step": step, "ranks": entries}
        manifest = draft / "manifest.json"
        text = json.dumps({"checksum": _digest(body), **body})
        if len(text) > MANIFEST_BYTES:
            raise InputError(
                f"The state takes {len(text):,} bytes of JSON, and the limit is "
                f"{MANIFEST_BYTES:,}. Keep its long lists as arrays or tensors."
            )
        manifest.write_text(text, encoding="utf-8")
        files.sync(manifest)
        files.sync(draft)
        target = self._folder / str(step)
        if target.exists():
            target.rename(self._folder / f".{step}.replaced")
        draft.rename(target)
        files.sync(self._folder)
        for old in checkpoint_steps(self._run)[: -self._keep] if self._keep else []:
            if old != step:
                # Renamed first, so that no half-deleted folder ever looks like a checkpoint.
                (self._folder / str(old)).rename(self._folder / f".{old}.pruned")
        self._tidy()

    def _tidy(self) -> None:
        """Finish or undo whatever a commit left behind."""
        for path in list(self._folder.glob(".*")):
            if match := re.fullmatch(r"\.(\d+)\.(draft|replaced|pruned)", path.name):
                target = self._folder / match[1]
                if match[2] == "replaced" and not target.exists():
                    path.rename(target)
                else:
                    shutil.rmtree(path)

    def _newest_intact(self) -> int | None:
        self._tidy()
        damaged: dict[Path, str] = {}
        for step in reversed(checkpoint_steps(self._run)):
            path = self._folder / str(step)
            try:
                _verify(path, may_mend=True)
            except _DamagedError as error:
                damaged[path] = f"Checkpoint {path} is damaged: {error}."
                continue
            for bad, message in damaged.items():
                aside = bad.with_name(f"{bad.name}.damaged")
                while aside.exists():
                    aside = aside.with_name(f"{aside.name}.again")
                bad.rename(aside)
                _log.warning("%s Kept it as %s; going back to step %d.", message, aside.name, step)
            return step
        if damaged:
            raise InputError(
                f"{' '.join(damaged.values())} No intact one is left. Restore a copy, or start "
                "again in a new folder."
            )
        return None


def read_part(run: Path, part: str, step: int | None = None) -> Any:
    """One part of rank 0's state at `step`, or at the newest. Nothing is locked or changed."""
    if not (steps := checkpoint_steps(run)):
        raise InputError(f"{run} is not a run with a checkpoint.")
    if step is not None and step not in steps:
        raise InputError(f"{run} has no checkpoint of step {step}. It has kept {steps}.")
    check_self_contained(run)
    folder = run / "checkpoints" / str(steps[-1] if step is None else step)
    try:
        _verify(folder)
    except _DamagedError as error:
        raise InputError(f"Checkpoint {folder} is damaged: {error}.") from error
    entries = _manifest(folder)["ranks"][0]
    if part not in entries:
        raise unknown("part", part, filter(str.isidentifier, entries))
    return _read_part(folder, entries[part])


def _file(folder: Path, checksum: str) -> Path:
    return folder / f"{checksum}.safetensors"


def _digest(body: Record) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()


def _put(draft: Path, content: bytes) -> str:
    checksum = hashlib.sha256(content).hexdigest()
    try:
        with _file(draft, checksum).open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except FileExistsError:
        pass  # Another part or rank has the same bytes, and answers for writing them.
    return checksum


def _manifest(folder: Path) -> Record:
    try:
        body = files.read_json(folder / "manifest.json", MANIFEST_BYTES)
    except InputError as error:
        raise _DamagedError("manifest.json is missing or unreadable") from error
    match body:
        # Before the checksum, which a later version may compute in another way.
        case {"format": int(version)} if version > FORMAT:
            files.check_format(version, FORMAT, folder)
    if not isinstance(body, dict) or body.pop("checksum", None) != _digest(body):
        raise _DamagedError("manifest.json fails its checksum")
    if isinstance(saved := body.get("ranks"), list) and saved and all(map(_is_rank, saved)):
        return body
    raise _DamagedError("manifest.json lists no parts")


def _is_rank(entries: object) -> bool:
    def is_part(entry: object) -> bool:
        match entry:
            case {"tree": _, "tensors": str() | None, "sealed": list(sealed)}:
                return all(type(r) is list and [*map(type, r)] == [str, int, int] for r in sealed)
        return False

    return isinstance(entries, dict) and all(map(is_part, entries.values()))


def _verify(folder: Path, may_mend: bool = False) -> None:
    named = {
        checksum: (name, sums)
        for entries in _manifest(folder)["ranks"]
        for name, entry in entries.items()
        for checksum, *sums in [[entry["tensors"]], *entry["sealed"]]
        if checksum is not None
    }
    for checksum, (name, sums) in named.items():
        path = _file(folder, checksum)
        if not re.fullmatch("[0-9a-f]{64}", checksum) or not path.is_file():
            raise _DamagedError(f"a file of part {name!r} is missing")
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() == checksum:
                continue
        if not (may_mend and sums and mending.mend(path, checksum, sums)):
            raise _DamagedError(f"a file of part {name!r} fails its checksum")
        _log.warning("A byte of part %r in %s was damaged, and has been mended.", name, folder)


def _read_part(folder: Path, entry: Record) -> Any:
    encoded = codec.Encoded(entry["tree"])
    if entry["tensors"]:
        mapped = _mapped(_file(folder, entry["tensors"]))
        # Fresh memory is aligned as it was before the kill, and alignment can change rounding.
        encoded.tensors = {key: tensor.clone() for key, tensor in mapped.items()}
    for record in entry["sealed"]:
        # These stay mapped, so that resuming never holds a large replay twice.
        mapped = _mapped(_file(folder, record[0]))
        encoded.sealed.append(codec.Sealed({key: value.numpy() for key, value in mapped.items()}))
        encoded.sealed[-1].record = record
    return codec.decode(encoded, folder)


def _mapped(path: Path) -> dict[str, torch.Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise InputError(f"Cannot read {path} as safetensors: {error}.") from error
