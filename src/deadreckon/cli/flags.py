"""An agent's config as command-line flags: one for each field, with its comment as help."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tyro

from deadreckon.config.files import read_settings
from deadreckon.config.recipe import Recipe
from deadreckon.config.settings import override
from deadreckon.config.training import TrainConfig
from deadreckon.errors import unknown


def configure(
    name: str, recipe: Recipe, flags: list[str], *, file: Path | None = None, smoke: bool = False
) -> TrainConfig:
    """The defaults, then the subject's tuned values, then smoke's, the file's and the flags."""
    values = read_settings(file, name) if file else {}
    # The flags are read twice, because they name the subject whose tuned values they override.
    subject = apply_flags(override(recipe.defaults, values), flags).subject
    return apply_flags(override(recipe.base(subject, smoke=smoke), values), flags)


def apply_flags(config: TrainConfig, flags: list[str]) -> TrainConfig:
    known = list(_names(config, "--"))
    for flag in flags:
        name = flag.partition("=")[0].replace("_", "-")
        if name.startswith("--") and name not in known:
            raise unknown("flag", name, [*known, "--dir", "--config", "--smoke", "--fresh"])
    return tyro.cli(type(config), args=flags, default=config, prog="deadreckon train AGENT")


def show_help(config: TrainConfig, prog: str, description: str) -> None:
    """Print every flag with its value in `config`, and exit."""
    tyro.cli(type(config), args=["--help"], default=config, prog=prog, description=description)


def _names(config: Any, prefix: str) -> Iterator[str]:
    for field in dataclasses.fields(config):
        name, value = field.name.replace("_", "-"), getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            yield from _names(value, f"{prefix}{name}.")
        else:
            yield prefix + name
            if isinstance(value, bool):
                yield f"{prefix}no-{name}"
