"""Writing demonstrations in robomimic's HDF5 layout."""

import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from deadreckon import files
from deadreckon.data.demos.episodes import Field, changes, per_step
from deadreckon.errors import InputError, require

if TYPE_CHECKING:
    import h5py

_GYM = 2  # robomimic's number for that kind of environment.


def write(
    path: files.PathLike,
    episodes: Iterable[Mapping[str, Any]],
    *,
    env: str = "",
    fps: float | None = None,
) -> None:
    """Write episodes as they come, to a file that appears only once it is whole.

    An episode has arrays [steps, ...] by name: observations, and perhaps "action" and "reward".
    It may also have an "instruction": a text, or a list with one for each step.
    """
    h5py = require("h5py", "data")
    with files.replacing(path) as scratch, h5py.File(scratch, "w") as file:
        data, total = file.create_group("data"), 0
        first = None
        for number, episode in enumerate(episodes):
            names = sorted(episode.keys() - {"instruction", "reward"})
            if names != (first := first or names):
                raise InputError(f"Episode {number} has {names}, and episode 0 has {first}.")
            total += _write_episode(data.create_group(f"demo_{number}"), episode, number)
        if not total:
            raise InputError(f"There are no steps to write to {path}.")
        data.attrs["total"] = total
        data.attrs["env_args"] = json.dumps({"env_name": env, "type": _GYM, "env_kwargs": {}})
        if fps:
            data.attrs["fps"] = fps


def _write_episode(group: "h5py.Group", episode: Mapping[str, Any], number: int) -> int:
    arrays = {name: np.asarray(values) for name, values in episode.items() if name != "instruction"}
    lengths = {name: len(np.atleast_1d(values)) for name, values in arrays.items()}
    if len(set(lengths.values())) != 1 or arrays.keys() <= {"action", "reward"}:
        raise InputError(
            f"Episode {number} needs an observation, and fields of one length. It has {lengths}."
        )
    for name, values in arrays.items():
        if values.dtype.kind not in "biuf" or not values.ndim:
            raise InputError(f"Episode {number}: the field {name!r} is not an array of numbers.")
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise InputError(f"Episode {number}: the field {name!r} has NaN or infinity.")
        packing = {}
        if Field(values.shape[1:], values.dtype.name).is_image and len(values):
            # Frame by frame, so that reading one unpacks no other.
            packing = {"chunks": (1, *values.shape[1:]), "compression": "lzf"}
        key = f"{name}s" if name in ("action", "reward") else f"obs/{name}"
        group.create_dataset(key, data=values, **packing)
    length = max(lengths.values())
    group["dones"] = (np.arange(length) == length - 1).astype(np.uint8)
    group.attrs["num_samples"] = length
    texts = per_step(episode.get("instruction"), length)
    if len(texts) != length:
        raise InputError(f"Episode {number} has {len(texts)} instructions for {length} steps.")
    first, later = changes(texts)
    if first:
        meta = {"lang": first, "later_lang": later} if later else {"lang": first}
        group.attrs["ep_meta"] = json.dumps(meta)
    return length
