"""robomimic's HDF5 layout, which robosuite, MimicGen, RoboCasa and LIBERO share."""

import contextlib
import json
import shlex
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from deadreckon.data.demos import cameras, hdf5, limits
from deadreckon.data.demos.episodes import (
    Column,
    Demonstrations,
    Episode,
    ending_in,
    fault,
    joint_names,
    wrong_totals,
)
from deadreckon.errors import InputError
from deadreckon.types import Json, Record
from deadreckon.wording import some

if TYPE_CHECKING:
    import h5py


def read_robomimic(path: Path) -> Demonstrations:
    file = hdf5.File(path)
    with file.indexing() as root:
        data = root.get("data")
        if not hasattr(data, "keys") or not (names := hdf5.numbered(data, "demo")):
            raise InputError(f"{path} has no data/demo_N groups, as robomimic and LIBERO files do.")
        problem, env = _json(data.attrs, "problem_info"), _json(data.attrs, "env_args")
        # LIBERO stores each observation after its action, so the next action answers it.
        late = "language_instruction" in problem and "macros_image_convention" in data.attrs
        flipped = hdf5.text(data.attrs.get("macros_image_convention")) == "opengl"
        options = env.get("env_kwargs")
        rate = options.get("control_freq") if isinstance(options, dict) else None
        fps, splits = limits.frame_rate(data.attrs.get("fps", rate)), _splits(file)
        joints, extras = _described(_json(data.attrs, "fields"))
        episodes, rows = [], 0
        for name in names:
            group, meta = data[name], _json(data[name].attrs, "ep_meta")
            count, columns, final = _columns(file, name, group, late, flipped)
            rows += count
            episode = Episode(
                path,
                name,
                count - late,
                columns,
                _instruction(meta.get("lang") or problem.get("language_instruction")),
                fps,
                tuple(splits[name]),
                _later_instructions(meta.get("later_lang"), count - late),
                extras.intersection(columns),
                names=joint_names(joints, columns),
                turned=frozenset(k for k, c in columns.items() if getattr(c, "upside_down", False)),
                final=final,
                **ending_in(group.attrs),
            )
            episodes.append(episode)
        claims = {
            "steps": (limits.number(data.attrs.get("total")), rows),
            "episodes": (limits.number(data.attrs.get("num_demos")), len(names)),
        }
    hdf5.check_alike(episodes)
    notes = wrong_totals(path, claims)
    if empty := [episode.name for episode in episodes if episode.length < 1]:
        notes.append(f"{path}: left out for having no steps: {some(empty)}.")
    if any(map(is_raw, episodes)):
        notes.append(
            f"{path} has the simulator's states and no observations. To rebuild those, run: "
            f"deadreckon data convert {shlex.quote(str(path))} NEW.hdf5"
        )
    kept = [episode for episode in episodes if episode.length > 0]
    return Demonstrations("LIBERO" if late else "robomimic", kept, notes)


def is_raw(episode: Episode) -> bool:
    """Whether it has only the simulator's states, as robosuite records them."""
    column = episode.columns.get("states")
    return isinstance(column, hdf5.Array) and not column.key.endswith("/obs/states")


def _columns(
    file: hdf5.File, name: str, group: "h5py.Group", late: bool, flipped: bool
) -> tuple[int, dict[str, Column], dict[str, Column]]:
    """The number of rows, the columns, and those of the final observation."""
    members = set(group.keys())
    if "obs" in members:
        found = file.arrays(group["obs"])
    else:  # A raw robosuite recording has only the simulator's state.
        found = {"states": file.array(group["states"])} if "states" in members else {}
    found = {key: data for key, data in found.items() if data.dtype.kind in "biuf" and data.shape}
    if not found:
        raise fault(file.path, name, "obs", "is missing or empty")
    results = hdf5.results(file, name, group)
    rows = {key: data.shape[0] for key, data in (found | results).items()}
    leader = next((key for key in results if key != "reward"), next(iter(rows)))
    count = rows[leader]
    has_final = not late and all(rows[key] == count + 1 for key in found)
    counted = {key: rows[key] for key in results} if has_final else rows
    hdf5.check_rows(file.path, name, counted, count, leader)

    def column(data: "h5py.Dataset", skip: int) -> Column:
        field = hdf5.field_of(data)
        is_picture = len(field.shape) == 3 or cameras.picture_shape(field.shape) is not None
        return hdf5.Array(file, data.name, field, skip, flipped and is_picture)

    columns = {k: column(data, late and k in results) for k, data in (found | results).items()}
    after = found if has_final or late else {}
    for key in sorted(members & {"next_obs", "final_obs"}):
        after = file.arrays(group[key])
    final = {
        key: column(data, len(data) - 1)
        for key, data in after.items()
        if key in found and data.shape and len(data) and hdf5.field_of(data) == columns[key].field
    }
    return count, hdf5.with_action(columns, results), final


def _splits(file: hdf5.File) -> defaultdict[str, list[str]]:
    splits = defaultdict(list)
    for split, members in file.arrays(file.root.get("mask", {})).items():
        for member in np.ravel(members[()]):
            splits[hdf5.text(member)].append(split)
    return splits


def _json(attributes: "h5py.AttributeManager", key: str) -> Record:
    try:
        value = json.loads(hdf5.text(attributes[key])) if key in attributes else {}
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _described(stored: Record) -> tuple[dict[str, tuple[str, ...]], frozenset[str]]:
    """The joints' names and the extras that `write` stores."""
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        names = {field: tuple(map(str, joints)) for field, joints in stored["names"].items()}
        return names, frozenset(stored["extras"])
    return {}, frozenset()


def _instruction(text: Json) -> str | None:
    """LIBERO's is sometimes a list of words, and sometimes in quotes."""
    words = " ".join(map(str, text)) if isinstance(text, list) else str(text or "")
    return words.strip().strip('"') or None


def _later_instructions(listed: Json, length: int) -> tuple[tuple[int, str], ...]:
    """The [step, text] pairs that `write` stores."""
    pairs = []
    for pair in listed if isinstance(listed, list) else ():
        match pair:
            case [int(step), str(text)] if 0 < step < length:
                pairs.append((step, text))
    return tuple(sorted(pairs))
