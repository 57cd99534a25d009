"""Checkpoints on disk: written whole or not at all.

    checkpoints/STEP/manifest.json          each rank's state, less its tensors
    checkpoints/STEP/CHECKSUM.safetensors   tensors, named by the checksum of the file
    checkpoints/STEP.loop/                  the end of a loop, if the script saved again after it

Naming files by their content is what keeps a save cheap. Ranks that hold equal weights write
one file between them, and a sealed chunk of replay is a hard link to the checkpoint before.
"""

import contextlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from deadreckon import files
from deadreckon.errors import InputError, naming_file, unknown
from deadreckon.run import codec, manifests, shards, tensor_files
from deadreckon.run.folder import check_self_contained, checkpoint_steps
from deadreckon.run.memory import naming_lack_of_memory
from deadreckon.run.reading import Checkpoint, Upgrade
from deadreckon.runtime import ranks
from deadreckon.runtime.modules import is_sharded
from deadreckon.types import Record

_log = logging.getLogger("deadreckon")
_Capture = Callable[[], Mapping[str, codec.Encoded]]


@dataclass
class _File:
    """Tensors that have yet to be written, and the list that is to receive their checksum."""

    tensors: dict[str, torch.Tensor]
    record: list


@dataclass
class Draft:
    """One rank's share of a checkpoint that is not yet committed."""

    step: int
    folder: Path
    alike: Path | None  # An earlier checkpoint of this step, which has many of the same files.
    entries: Record = field(default_factory=dict)
    pending: list[_File] = field(default_factory=list)
    error: BaseException | None = None

    def write(self) -> Record:
        if self.error:
            raise self.error
        while self.pending:
            file = self.pending.pop(0)
            file.record.append(_put(self.folder, file.tensors, self.alike))
        return {
            name: entry | {"tensors": (entry["tensors"] or [None])[0]}
            for name, entry in self.entries.items()
        }

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @contextlib.contextmanager
    def discarded_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.discard()
            raise


class Checkpoints:
    """The checkpoints of one run, of which the newest `keep` stay. Every rank makes each call."""

    def __init__(self, run: Path, keep: int | None, upgrade: Upgrade | None = None) -> None:
        self._upgrade = upgrade
        self._run, self._folder, self._keep = run, run / "checkpoints", keep
        self._last: Path | None = None
        self._staging = tensor_files.Staging()
        self._writing: Future[None] | None = None

    def save(
        self, step: int, capture: _Capture, background: bool = False, beside: bool = False
    ) -> None:
        """Commit the parts that `capture` gives. In the `background`, return once it has a copy.

        With `beside`, the step's first checkpoint stays as STEP.loop.
        """
        self.wait()
        draft = self._new_draft(step)
        with draft.discarded_on_error():
            ranks.together(lambda: self._prepare(draft, capture, background))
        if not background:
            return self.commit(draft, beside)
        ranks.open_channel("checkpoints")
        writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing = writer.submit(self.commit, draft, beside, "checkpoints")
        return writer.shutdown(wait=False)

    def draft(self, step: int, capture: _Capture) -> Draft:
        """Write this rank's files, and wait for no other rank. `commit` raises any error."""
        draft = self._new_draft(step)
        try:
            self.wait()
            self._prepare(draft, capture, stage=False)
            draft.write()
        except BaseException as error:
            draft.error = error
        return draft

    def commit(self, draft: Draft, beside: bool = False, channel: str = ranks.CONTROL) -> None:
        with draft.discarded_on_error():
            everyones = ranks.together(draft.write, channel)
            ranks.on_main(
                lambda: self._commit(draft.folder, draft.step, everyones, beside), channel
            )
        self._last = self._folder / str(draft.step)

    def wait(self) -> None:
        """Wait until a background save has committed, and raise its error if it had one."""
        if (writing := self._writing) is not None:
            writing.exception()  # If Ctrl-C ends this wait, the next call takes it up again.
            self._writing = None
            writing.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._staging = tensor_files.Staging()

    def load(self, gpus: Sequence[str] = ()) -> Checkpoint | None:
        """The newest checkpoint that can be used, or None if the run never saved."""
        if (found := ranks.on_main(self._newest_usable)) is None:
            return None
        step, lost = found
        self._last = self._folder / str(step)
        return Checkpoint(self._last, ranks.rank(), lost, gpus).upgraded(self._upgrade)

    def loop_end(self, latest: Checkpoint, gpus: Sequence[str] = ()) -> Checkpoint | None:
        """The checkpoint that a loop made at the step of `latest`, if that was saved beside it."""
        path = self._folder / f"{latest.step}.loop"
        lost = ranks.on_main(lambda: set(manifests.verify(path)) if path.exists() else None)
        return None if lost is None else Checkpoint(path, ranks.rank(), lost, gpus)

    def _new_draft(self, step: int) -> Draft:
        target = self._folder / str(step)
        return Draft(
            step, self._folder / f".{step}.draft", target if target == self._last else None
        )

    def _prepare(self, draft: Draft, capture: _Capture, stage: bool) -> None:
        parts = capture()
        draft.folder.mkdir(parents=True, exist_ok=True)
        for name, part in parts.items():
            draft.entries[name] = self._entry(part, draft.folder, draft.pending)
        if stage:
            tensors = [tensor for file in draft.pending for tensor in file.tensors.values()]
            copies = iter(self._staging.copy(tensors))
            for file in draft.pending:
                file.tensors = {key: next(copies) for key in file.tensors}

    def _entry(self, part: codec.Encoded, draft: Path, pending: list[_File]) -> Record:
        """A part's entry in the manifest, less the checksums of the files put in `pending`."""
        entry: Record = {"tree": part.tree, "sealed": [], "tensors": []}
        for chunk in part.sealed:
            assert isinstance(chunk, codec.Sealed)
            if not (chunk.record and _link(chunk.record[0], self._last, draft)):
                chunk.record = []
                pending.append(_File(chunk.tensors(), chunk.record))
            entry["sealed"].append(chunk.record)
        tensors = {}
        for key, tensor in part.tensors.items():
            if is_sharded(tensor):
                entry.setdefault("shards", {})[key] = shards.describe(tensor)
            tensors[key] = tensor = shards.local(tensor)
            if (stride := tensor.stride()) != tensor_files.row_major(tensor.shape):
                entry.setdefault("strides", {})[key] = stride
                tensors[key] = tensor_files.in_memory_order(tensor, stride)
        if tensors:
            pending.append(_File(tensors, entry["tensors"]))
        return entry

    def _commit(self, draft: Path, step: int, entries: list[Record], beside: bool) -> None:
        manifests.write(draft, step, entries)
        files.sync(draft)
        target, loop_end = self._folder / str(step), self._folder / f"{step}.loop"
        if target.exists():
            first = beside and not loop_end.exists()
            target.rename(loop_end if first else self._folder / f".{step}.replaced")
        draft.rename(target)
        files.sync(self._folder)
        stale = [path for path in self._folder.glob("*.loop") if not (beside and path == loop_end)]
        old = checkpoint_steps(self._run)[: -self._keep] if self._keep else []
        for path in stale + [self._folder / str(each) for each in old if each != step]:
            # Renamed first, so that no half-deleted folder ever looks like a checkpoint.
            path.rename(self._folder / f".{path.name}.pruned")
        self._tidy()

    def _tidy(self) -> None:
        """Finish or undo whatever a commit left behind."""
        for path in [*self._folder.glob(".*"), *self._folder.glob("*.loop")]:
            if match := re.fullmatch(r"\.?(\d+)\.(draft|replaced|loop|(loop\.)?pruned)", path.name):
                target = self._folder / match[1]
                if match[2] in ("replaced", "loop") and not target.exists():
                    path.rename(target)
                elif match[2] != "loop":
                    shutil.rmtree(path)

    def _newest_usable(self) -> tuple[int, set[str]] | None:
        """Its step, and the checksums of the sealed chunks that it has lost."""
        self._tidy()
        damaged: dict[Path, str] = {}
        paths = [self._folder / str(step) for step in reversed(checkpoint_steps(self._run))]
        for path, before in zip(paths, [*paths[1:], None], strict=False):
            try:
                lost = manifests.verify(path, may_mend=True)
                if path.with_suffix(".loop").exists():
                    manifests.verify(path.with_suffix(".loop"))
                # Going back one checkpoint keeps the run exact, unless it shares the chunk.
                if lost and before and manifests.is_intact(before):
                    raise manifests.DamagedError(f"a chunk of part {min(lost.values())!r} is lost")
            except manifests.DamagedError as error:
                damaged[path] = f"Checkpoint {path} is damaged: {error}."
                continue
            for bad, message in damaged.items():
                aside = bad.with_name(f"{bad.name}.damaged")
                while aside.exists():
                    aside = aside.with_name(f"{aside.name}.again")
                shutil.rmtree(bad.with_suffix(".loop"), ignore_errors=True)
                bad.rename(aside)
                _log.warning(
                    "%s Kept it as %s; going back to step %s.", message, aside.name, path.name
                )
            return int(path.name), set(lost)
        if damaged:
            raise InputError(
                f"{' '.join(damaged.values())} No intact one is left. Restore a copy, or start "
                "again in a new folder."
            )
        return None


def read_part(run: Path, part: str, step: int | None = None, upgrade: Upgrade | None = None) -> Any:
    """One part of rank 0's state at `step`, or at the newest, with sharded tensors made whole.

    Only that part's files are verified and read. Nothing is locked or changed.
    """
    if not (steps := checkpoint_steps(run)):
        raise InputError(f"{run} is not a run with a checkpoint.")
    if step is not None and step not in steps:
        raise InputError(f"{run} has no checkpoint of step {step}. It has kept {steps}.")
    check_self_contained(run)
    folder = run / "checkpoints" / str(steps[-1] if step is None else step)
    try:
        if manifests.verify(folder, only=part):
            raise manifests.DamagedError(f"a chunk of part {part!r} is lost")
    except manifests.DamagedError as error:
        raise InputError(f"Checkpoint {folder} is damaged: {error}.") from error
    states = Checkpoint(folder).upgraded(upgrade).states
    if part not in states:
        raise unknown("part", part, filter(str.isidentifier, states))
    with naming_lack_of_memory(f"reading {folder}"):
        return states[part]


def _link(checksum: str, source: Path | None, draft: Path) -> bool:
    try:
        # As text, because joining Paths costs more than the link.
        os.link(f"{source}/{checksum}.safetensors", f"{draft}/{checksum}.safetensors")
    except OSError:
        return False  # Some file systems have no hard links. Then the file is written again.
    return True


def _put(draft: Path, tensors: Mapping[str, torch.Tensor], alike: Path | None) -> str:
    """Write a file named by its checksum. Hashing comes first, so that no two ranks write it."""
    small = sum(tensor.nbytes for tensor in tensors.values()) <= tensor_files.BLOCK_BYTES
    kept = [b"".join(tensor_files.content(tensors))] if small else None
    checksum = tensor_files.checksum(kept or tensor_files.content(tensors))
    if alike and _link(checksum, alike, draft):
        return checksum
    path = manifests.file_of(draft, checksum)
    try:
        with naming_file(path), path.open("xb") as file:
            file.writelines(kept or tensor_files.content(tensors))
            file.flush()
            os.fsync(file.fileno())
    except FileExistsError:
        pass  # Another part or rank has the same bytes, and answers for writing them.
    return checksum
