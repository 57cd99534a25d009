"""Reading a verified checkpoint, a part at a time and straight into the memory that needs it."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from deadreckon.errors import blaming
from deadreckon.run import codec, manifests, shards
from deadreckon.run.gpus import home_of
from deadreckon.run.tensor_files import TensorFile
from deadreckon.types import Record

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Upgrade = Callable[[Mapping[str, Any]], Mapping[str, Any]]
"""From the stored states by name to those that today's parts take. It may return its argument."""

OWN = "(run)"  # The part of a checkpoint that has the run's own state.


class Checkpoint:
    """One rank's view of a checkpoint. `lost` has the checksums of its damaged sealed chunks."""

    def __init__(
        self,
        folder: Path,
        rank: int = 0,
        lost: Collection[str] = (),
        gpus: Sequence[str] | None = None,
    ) -> None:
        """With the `gpus` that the parts are on, tensors go back to devices. Else to the CPU."""
        self._gpus = gpus
        self._folder, self._lost, self._ranks = folder, lost, manifests.read(folder)["ranks"]
        self._entries = self._ranks[rank % len(self._ranks)]
        self.step = int(folder.stem)
        self.inherited = rank >= len(self._ranks)
        """Whether the states are another rank's, because the job has grown."""
        self.states: Mapping[str, Any] = _States(self)

    def upgraded(self, upgrade: Upgrade | None) -> "Checkpoint":
        with blaming(self._folder):
            states = upgrade(self.states) if upgrade else self.states
        return self if states is self.states else _InMemory(self, states)

    def read(
        self,
        part: str,
        into: Mapping[str, torch.Tensor] | None = None,
        meshes: Collection["DeviceMesh"] = (),
    ) -> Any:
        """A part's state. A tensor whose key is in `into` is read into that memory, if it fits."""
        entry, into = self._entries[part], into or {}
        encoded = codec.Encoded(entry["tree"])

        @functools.cache
        def everyones() -> list[tuple[Record, TensorFile]]:
            holders = (entries[part] for entries in self._ranks if part in entries)
            return [(each["shards"], self._file(each)) for each in holders if "shards" in each]

        def read_shard(key: str) -> torch.Tensor:
            def others() -> list[shards.Saved]:
                return [(layouts[key], file) for layouts, file in everyones() if key in layouts]

            return shards.read(key, (entry["shards"][key], file), others, meshes, into.get(key))

        with blaming(self._folder):
            for key in (file := self._file(entry)).stored if entry["tensors"] else ():
                if key in entry.get("shards", ()):
                    encoded.tensors[key] = read_shard(key)
                else:
                    own = into.get(key)
                    encoded.tensors[key] = file.read(key, None if shards.is_sharded(own) else own)
            for record in entry["sealed"]:
                path = manifests.file_of(self._folder, record[0])
                chunk = None if record[0] in self._lost else TensorFile(path)
                encoded.sealed.append(codec.SealedFile(chunk, record))
        return codec.decode(encoded, self._folder, None if self._gpus is None else self._home)

    def _home(self, saved: str) -> torch.device:
        notes = self._entries[OWN]["tree"].get("notes") or {}
        return home_of(saved, notes.get("gpus", ()), self._gpus or ())

    def outline(self, part: str) -> object:
        """A tensor, or a dict's own tensors, on the meta device. None stands for anything else."""
        entry = self._entries[part]
        stored = self._file(entry).stored if entry["tensors"] else {}

        def visit(node: object, top: bool = False) -> object:
            match node:
                case {"$": "tensor", "value": key}:
                    layout = entry.get("shards", {}).get(key)
                    shape = layout["shape"] if layout else stored[key].shape
                    return torch.empty(shape, device="meta")
                case {"$": "ordered" | "dict", "value": pairs} if top:
                    return {key: visit(item) for key, item in pairs}
            return None

        return visit(entry["tree"], top=True)

    def _file(self, entry: Record) -> TensorFile:
        return TensorFile(manifests.file_of(self._folder, entry["tensors"]), entry.get("strides"))


class _InMemory(Checkpoint):
    def __init__(self, stored: Checkpoint, states: Mapping[str, Any]) -> None:
        self.step, self.inherited, self.states = stored.step, stored.inherited, states

    def read(self, part: str, into: object = None, meshes: object = ()) -> Any:
        return self.states[part]

    def outline(self, part: str) -> object:
        return self.states[part]


class _States(Mapping[str, Any]):
    """Each part's state, read when it is asked for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._names = checkpoint, checkpoint._entries.keys()

    def __getitem__(self, part: str) -> Any:
        return self._checkpoint.read(part)

    def __contains__(self, part: object) -> bool:
        return part in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
