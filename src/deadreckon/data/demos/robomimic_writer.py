"""Writing robomimic's HDF5 layout, so that a kill leaves the finished episodes readable."""

import json
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from deadreckon import files
from deadreckon.data.demos.episodes import COPY_BYTES, Episode
from deadreckon.errors import require
from deadreckon.types import Record

if TYPE_CHECKING:
    import h5py

_GYM = 2  # robomimic's number for that kind of environment.


class RobomimicWriter:
    """HDF5 has no journal, and a kill while it adds to a large group can ruin the whole group.

    So there are two groups that list the episodes. Only the one without a name is added to, and
    then it becomes "data", by one small write.
    """

    def __init__(self, path: Path, first: Episode, env: str | Record) -> None:
        self.count, self._steps, self._path = 0, 0, path
        # With the order tracked, the root's links lie in its own header.
        self._file = require("h5py", "data").File(path, "x", track_order=True)
        self._shown, self._spare = self._file.create_group("data"), self._file.create_group(None)
        self._splits: dict[str, list[str]] = defaultdict(list)
        if isinstance(env, str):
            env = {"env_name": env, "type": _GYM, "env_kwargs": {}}
        stated = {"env_args": env, "fields": {"names": first.names, "extras": sorted(first.extras)}}
        for data in self._shown, self._spare:
            data.attrs.update({key: json.dumps(value) for key, value in stated.items()}, total=0)
            data.attrs.update({"fps": first.fps} if first.fps else {})

    def add(self, episode: Episode) -> None:
        name, group = f"demo_{self.count}", self._file.create_group(None)
        _fill(group, episode)
        if self.count:
            previous = f"demo_{self.count - 1}"
            self._spare[previous] = self._shown[previous]
        self._spare[name] = group
        self._spare.attrs.modify("total", self._steps + episode.length)
        self._file.flush()
        del self._file["data"]
        self._file["data"] = self._spare
        self._file.flush()
        self._shown, self._spare = self._spare, self._shown
        self.count, self._steps = self.count + 1, self._steps + episode.length
        for split in episode.splits:
            self._splits[split].append(name)

    def close(self) -> None:
        with self._file as file:
            if "data" not in file:  # Ctrl-C came in the middle of the exchange.
                file["data"] = self._spare
            for split, members in self._splits.items():
                file[f"mask/{split}"] = np.array(members, "S")
        files.sync(self._path)


def _fill(group: "h5py.Group", episode: Episode) -> None:
    length, later = episode.length, episode.later_instructions
    group.attrs.update(episode.ending, num_samples=length)
    if episode.instruction:
        meta = {"lang": episode.instruction} | ({"later_lang": later} if later else {})
        group.attrs["ep_meta"] = json.dumps(meta, default=int)
    for name, field in episode.fields.items():
        # Frame by frame, so that reading one unpacks no other.
        packing = {"chunks": (1, *field.shape), "compression": "lzf"} if field.is_image else {}
        key = f"{name}s" if name in ("action", "reward") else f"obs/{name}"
        dataset, done = group.create_dataset(key, (length, *field.shape), field.dtype, **packing), 0
        for block in episode.blocks(name, COPY_BYTES):
            dataset[done : done + len(block)] = block
            done += len(block)
    for name in filter(episode.final.__contains__, episode.columns):
        group[f"final_obs/{name}"] = episode.read_final(name)[None]
    group["dones"] = (np.arange(length) == length - 1).astype(np.uint8)
