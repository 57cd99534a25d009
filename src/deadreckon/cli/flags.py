"""An agent's config as command-line flags: one for each field, with its comment as help."""

import dataclasses
import functools
import json
from collections.abc import Iterator
from pathlib import Path

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from deadreckon.agents.catalogue import CATALOGUE, find_recipe, stored_recipe
from deadreckon.config.files import number, read_settings
from deadreckon.config.settings import HIDDEN, Arguments, dotted, names_of
from deadreckon.config.training import TrainConfig
from deadreckon.errors import InputError, unknown
from deadreckon.types import Record

_COMMAND_FLAGS = "dir", "config", "smoke", "fresh", "trust", "episodes", "json", "sample"
_TYPES = ConstructorRegistry()


@_TYPES.primitive_rule
def _left_to_override(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    """`override` parses JSON and makes 1e6 whole, as it does for a setting from anywhere else."""
    if info.type not in (int, Arguments):
        return None
    is_whole = info.type is int
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT" if is_whole else "JSON",
        instance_from_str=lambda words: number(words[0]) if is_whole else words[0],
        is_instance=lambda value: isinstance(value, int if is_whole else dict),
        str_from_instance=lambda value: [json.dumps(value)],
    )


def _refuse_if_anothers(agent: str, flag: str) -> None:
    if others := [name for name in CATALOGUE if flag in dict(_names(find_recipe(name).defaults))]:
        raise InputError(
            f"Unknown flag {flag!r}. {agent} lacks it, and these have it: {', '.join(others)}."
        )


def typed_settings(
    agent: str, defaults: TrainConfig, flags: list[str], file: Path | None = None
) -> Record:
    """The settings that a file and then some flags give, by their full names."""
    known, words, typed = dict(_names(defaults)), [], []
    for word in flags:
        flag, equals, value = word.partition("=")
        if flag.startswith("--"):
            flag = flag.replace("_", "-")
            flag = f"{flag}.factory" if f"{flag}.factory" in known else flag
            if flag not in known:
                _refuse_if_anothers(agent, flag)
                raise unknown("flag", flag, [*known, *(f"--{name}" for name in _COMMAND_FLAGS)])
            typed.append(known[flag])
        words.append(flag + equals + value)
    with _TYPES:
        parsed = tyro.cli(
            type(defaults), args=words, default=defaults, prog="deadreckon train AGENT"
        )
    values = dotted(defaults, read_settings(file, agent)) if file else {}
    return values | {name: functools.reduce(getattr, name.split("."), parsed) for name in typed}


def policy_settings(path: Path, flags: list[str], trust: bool) -> Record:
    """The settings that some flags give, for the agent whose policy is at `path`."""
    if not flags:
        return {}
    from deadreckon.policy.saved import find_policy

    agent = find_policy(path)[1]["agent"]
    return typed_settings(agent, stored_recipe(agent, path, trust).defaults, flags)


def show_help(config: TrainConfig, prog: str, description: str) -> None:
    """Print every flag with its value in `config`, and exit."""
    hidden = [(name, tyro.conf.Suppress[int], 0) for name in names_of(config, HIDDEN)]
    kind = type(config)
    shown = dataclasses.make_dataclass(
        kind.__name__, hidden, bases=(kind,), frozen=True, kw_only=True
    )
    shown.__module__ = kind.__module__  # The help is in the comments of that class's source.
    with _TYPES:
        tyro.cli(
            shown,
            args=["--help"],
            default=shown(**vars(config) | {name: 0 for name, _, _ in hidden}),
            prog=prog,
            description=description,
        )


def _names(config: object, group: str = "") -> Iterator[tuple[str, str]]:
    """Each flag, with the setting that it sets."""
    for name, value in vars(config).items():
        if dataclasses.is_dataclass(value):
            yield from _names(value, f"{group}{name}.")
        elif name not in names_of(config, HIDDEN):
            for prefix in ("", "no-") if isinstance(value, bool) else ("",):
                yield f"--{group}{prefix}{name}".replace("_", "-"), group + name
