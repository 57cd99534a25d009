"""The environment that a robomimic file says it was recorded in."""

import itertools
import json
import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path

from deadreckon.data.demos import formats, hdf5
from deadreckon.data.demos.episodes import Episode
from deadreckon.data.demos.robomimic import is_raw
from deadreckon.envs.robosuite_tasks import IDS, TASKS
from deadreckon.errors import InputError, require
from deadreckon.types import Json, Record
from deadreckon.wording import some

# A file's arguments are someone else's text, so only these are passed on.
_SIMULATION = {
    *("robots", "env_configuration", "gripper_types", "base_types", "initialization_noise"),
    *("controller_configs", "control_freq", "lite_physics"),
    *("table_full_size", "table_friction", "tables_boundary", "bin1_pos", "bin2_pos", "bin_size"),
    *("single_object_mode", "object_type", "nut_type", "z_offset", "z_rotation"),
    *("use_latch", "prehensile", "peg_radius", "peg_length"),
}
_IRRELEVANT = r"(has|render|camera|reward)\w*|use_\w+_obs|ignore_done|horizon|hard_reset|seed"
_NAME = r"[\w-]{1,64}"  # Neither a path nor module:name.
_DEEPEST = 8
_ROBOSUITE = 1  # robomimic's number for that kind of environment.
_log = logging.getLogger("deadreckon")


def recorded_env(paths: Sequence[str]) -> tuple[str, Record] | None:
    """The id and the arguments that the files' `env_args` describe, or None if they name none."""
    firsts: dict[Path, Episode] = {}
    for path in paths:
        read = formats.read(path, warn=False)
        if {"robomimic", "LIBERO"}.intersection(read.format.split(", ")):
            for episode in itertools.filterfalse(is_raw, read):  # No environment observes states.
                firsts.setdefault(episode.source, episode)
    try:
        found = {file: env for file, episode in firsts.items() if (env := described_by(episode))}
    except InputError as error:
        raise InputError(f"{error} Name the environment with --env.") from error
    if not found:
        return None
    (first, (name, arguments)), *others = found.items()
    for other, (its_name, its) in others:
        differing = sorted(key for key in arguments | its if arguments.get(key) != its.get(key))
        if its_name != name or differing:
            how = f"{name} and {its_name}" if its_name != name else f"see {some(differing)}"
            raise InputError(
                f"{first} and {other} were recorded in different environments ({how}). "
                "Name one with --env."
            )
    return name, arguments


def described_by(episode: Episode) -> tuple[str, Record] | None:
    """The id and the arguments of the environment that the episode's file names."""
    path, stored = episode.source, env_args(episode.source)
    name, options = stored.get("env_name"), stored.get("env_kwargs") or {}
    if not name:
        return None
    if name in IDS:  # We recorded it.
        return name, {}
    if name not in TASKS:
        raise InputError(
            f"{path} was recorded in {name!r:.80}, which is not one of robosuite's own tasks."
        )
    if not isinstance(options, dict):
        raise InputError(f"{path}: env_kwargs must be a JSON object, and is {options!r:.80}.")
    arguments = _simulation(path, options) | {"all_fields": True}
    if _is_old(stored.get("env_version"), options.get("controller_configs")):
        arguments = {"lite_physics": False, **arguments, "old_layout": True}
    # Going by the frames, since env_kwargs may list cameras that were never recorded.
    cameras = {
        key.removesuffix("_image"): list(column.field.shape[:2])
        for key, column in episode.columns.items()
        if key.endswith("_image") and column.field.is_image
    }
    if cameras:
        return f"robosuite/{name}-pixels", arguments | {"cameras": cameras}
    return f"robosuite/{name}", arguments


def env_args(path: Path) -> Record:
    """robomimic's `env_args`, or the same from robosuite's own `env_info`. Empty without either."""
    if not require("h5py", "data").is_hdf5(path):  # A folder may hold several formats.
        return {}
    with hdf5.File(path).indexing() as root:
        attributes = root.get("data", root).attrs
        key = "env_info" if "env_args" not in attributes else "env_args"
        text = hdf5.text(attributes.get(key, "{}"))
        version = hdf5.text(attributes.get("repository_version", ""))
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError):
        stored = None
    if not isinstance(stored, dict):
        raise InputError(f"{path}: {key} must be a JSON object, and is {text!r:.80}.")
    if key == "env_args" or not stored:
        return stored
    name = stored.pop("env_name", None)
    return {"env_name": name, "env_version": version, "type": _ROBOSUITE, "env_kwargs": stored}


def _simulation(path: Path, options: Record) -> Record:
    kept = {key: value for key, value in options.items() if key in _SIMULATION}
    for key, value in kept.items():
        if not _is_plain(value):
            raise InputError(
                f"{path}: {key} in env_args may hold only numbers and plain names, and is "
                f"{value!r:.80}."
            )
    given = (key for key, value in options.items() if value is not None and key not in kept)
    if ignored := [f"{key!r:.40}" for key in given if not re.fullmatch(_IRRELEVANT, key)]:
        _log.warning("%s: the environment is made without its %s.", path, some(ignored))
    return kept


def _is_plain(value: Json, depth: int = 0) -> bool:
    if isinstance(value, list | dict):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return depth < _DEEPEST and all(_is_plain(part, depth + 1) for part in parts)
    if isinstance(value, str):
        return bool(re.fullmatch(_NAME, value))
    return not isinstance(value, float) or math.isfinite(value)


def _is_old(version: Json, controllers: Json) -> bool:
    """Whether it was robosuite before 1.5. The oldest files give no version."""
    if numbers := re.match(r"(\d{1,4})\.(\d{1,4})", str(version)):
        return (int(numbers[1]), int(numbers[2])) < (1, 5)
    each = controllers if isinstance(controllers, list) else [controllers]
    return any(isinstance(config, dict) and "body_parts" not in config for config in each)
