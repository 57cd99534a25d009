"""A grid of settings as it is typed, and the folder that each of its cells gets."""

import contextlib
import functools
import hashlib
import itertools
import json
import math
import operator
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import yaml

from deadreckon import files
from deadreckon.config.files import number, parse_yaml
from deadreckon.config.settings import dotted, override
from deadreckon.config.training import TrainConfig
from deadreckon.errors import InputError
from deadreckon.redaction import redact
from deadreckon.run.config import plain_value
from deadreckon.types import Json

MAX_RUNS = 10_000


def read_grid(axes: Iterable[str], defaults: TrainConfig) -> dict[str, list[Json]]:
    """Words such as "lr=1e-3,3e-4", as each setting's values in that setting's own type."""
    return {name: distinct(name, texts, defaults) for name, texts in read_axes(axes).items()}


def read_axes(axes: Iterable[str]) -> dict[str, list[str]]:
    """Each setting's values as they were typed."""
    grid: dict[str, list[str]] = {}
    for axis in axes:
        typed, equals, listed = axis.partition("=")
        name = typed.strip().replace("-", "_")
        texts = [text.strip() for text in _split(listed)]
        if not equals or not all(texts):
            raise InputError(
                f"Cannot read the grid axis {axis!r}. Write NAME=VALUE,VALUE without spaces, "
                "such as lr=1e-3,3e-4."
            )
        if name == "seed":
            raise InputError("Seeds are not an axis of the grid. Give them as --seeds 0 1 2.")
        if name in grid:
            raise InputError(f"{name} is in the grid twice. List all of its values once.")
        grid[name] = texts
    return grid


def read_values(name: str, texts: Iterable[str], defaults: TrainConfig) -> list[Json]:
    return [_value(defaults, name, text) for text in texts]


def distinct(name: str, texts: list[str], defaults: TrainConfig) -> list[Json]:
    values = read_values(name, texts, defaults)
    shown = [redact({name: value}) for value in values]  # A secret tells no runs apart.
    if any(shown.count(value) > 1 for value in shown):
        listed = redact({name: ",".join(texts)})[name]
        raise InputError(f"The grid repeats a value of {name}: {listed}.")
    return values


def check_size(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InputError(f"That makes {runs:,} runs, and a sweep takes up to {MAX_RUNS:,}.")


def cells(grid: Mapping[str, list[Json]], seeds: int) -> list[dict[str, Json]]:
    """Every combination of the grid's values."""
    check_size(seeds * math.prod(map(len, grid.values())))
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def cell_folder(cell: Mapping[str, Json]) -> Path:
    """Such as batch_size=64/lr=0.001, however the values were spelled or ordered."""
    shown = redact(dict(cell))
    return Path(*(f"{name}={_file_name(shown[name])}" for name in sorted(shown)))


def _split(listed: str) -> list[str]:
    """At each comma that is outside brackets, braces and double quotes."""
    texts, depth = [""], 0
    for token in re.findall(r'"(?:[^"\\]|\\.)*"|.', listed, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth <= 0:
            texts.append("")
        else:
            texts[-1] += token
    return texts


def _value(defaults: TrainConfig, name: str, text: str) -> Json:
    def converted(value: Json) -> Json:
        if [*dotted(defaults, {name: value})] != [name]:
            raise InputError(f"{name} is a group of settings. Name one of them in the grid.")
        settings = plain_value(override(defaults, {name: value}))
        return functools.reduce(operator.getitem, name.split("."), settings)

    if name.startswith("env_kwargs."):  # No type is declared, so the text has to say it.
        with contextlib.suppress(ValueError, RecursionError):
            words = {"true": "true", "false": "false", "none": "null"}
            return converted(json.loads(words.get(text.lower(), text)))
    if text.lower() in ("none", "null"):
        with contextlib.suppress(InputError):
            return converted(None)
    if text.lower() in ("true", "false") or text.startswith("["):
        with contextlib.suppress(ValueError, RecursionError, yaml.YAMLError):
            return converted(parse_yaml(text))
    if not name.startswith("env_kwargs."):
        with contextlib.suppress(ValueError):
            return converted(number(text))
    return converted(text)


def _file_name(value: Json) -> str:
    text = "x".join(map(str, value)) if isinstance(value, list) else str(value)
    name = files.safe_name(text)
    if name == text or isinstance(value, int | float):
        return text
    # Two values may lose what tells them apart, as "a/b" and "a:b" do.
    return f"{name}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:6]}"
