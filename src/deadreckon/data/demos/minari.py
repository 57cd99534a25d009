"""Minari data sets: data/metadata.json beside data/main_data.hdf5."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from deadreckon import files
from deadreckon.data.demos import hdf5, limits
from deadreckon.data.demos.episodes import (
    Demonstrations,
    Episode,
    Field,
    changes,
    fault,
    is_present,
    reading,
    wrong_totals,
)
from deadreckon.errors import InputError
from deadreckon.types import Record

if TYPE_CHECKING:
    import h5py

_FLAGS = {
    "terminations": "terminated",
    "truncations": "truncated",
    "infos/success": "success",
    "infos/is_success": "success",
}
_JPEG = b"\xff\xd8\xff"


def read_minari(folder: Path) -> Demonstrations:
    """`folder` is the one that holds main_data.hdf5."""
    described = folder / "metadata.json"
    metadata = files.read_json(described) if is_present(described) else {}
    if not isinstance(metadata, dict):
        raise InputError(f"{described} does not hold named values.")
    if (storage := metadata.get("data_format", "hdf5")) != "hdf5":
        raise InputError(f"{folder} is Minari in {storage!r} storage. Only HDF5 is read.")
    file = hdf5.File(folder / "main_data.hdf5")
    if not is_present(file.path):
        return Demonstrations("Minari", [], [f"{file.path} was not downloaded."])
    source = folder.parent if folder.name == "data" else folder
    with file.indexing() as root:
        names = hdf5.numbered(root, "episode")
        episodes = [_episode(file, source, name, root[name]) for name in names]
    hdf5.check_alike(episodes)
    claims = {
        "episodes": (limits.number(metadata.get("total_episodes")), len(episodes)),
        "steps": (limits.number(metadata.get("total_steps")), sum(map(len, episodes))),
    }
    kept = [episode for episode in episodes if episode.length]
    return Demonstrations("Minari", kept, wrong_totals(described, claims))


def _episode(file: hdf5.File, source: Path, name: str, group: "h5py.Group") -> Episode:
    for key in "observations", "actions":
        if key not in group:
            raise fault(file.path, name, key, "is missing")
    observed, results = file.arrays(group["observations"]), hdf5.results(file, name, group)
    length = len(next(iter(results.values())))
    hdf5.check_rows(file.path, name, {k: len(v) for k, v in observed.items()}, length + 1, "action")
    hdf5.check_rows(file.path, name, {k: len(v) for k, v in results.items()}, length, "action")
    columns: dict[str, hdf5.Array] = {}
    texts: list[str] = []
    for key, data in (observed | results).items():
        first = data[0] if len(data) and data.dtype.kind in "OSu" and data.ndim < 3 else None
        if isinstance(first, bytes | str):
            texts = texts if any(texts) else [*map(hdf5.text, data[:length])]
        elif first is not None and first.tobytes().startswith(_JPEG):
            with reading(file.path, name, key):
                field = Field(hdf5.decode_image(first.tobytes()).shape, "uint8")
            columns[key] = hdf5.Array(file, data.name, field, encoded=True)
        elif data.dtype.kind in "biuf":
            columns[key] = hdf5.Array(file, data.name, hdf5.field_of(data))
    instruction, later = changes(texts)
    joined = hdf5.with_action(columns, results)
    final = {key: replace(each, skip=length) for key, each in columns.items() if key in observed}
    more = {"later_instructions": later, "final": final, **_ending(file, group)}
    return Episode(source, name, length, joined, instruction, **more)


def _ending(file: hdf5.File, group: "h5py.Group") -> Record:
    flags = ((name, file.array(group[key])) for key, name in _FLAGS.items() if key in group)
    return {
        name: bool(data[-1].all())
        for name, data in flags
        if data.shape and len(data) and data.dtype.kind in "biuf"
    }
