"""Filling in and checking configs, which are frozen dataclasses with annotated fields.

This module loads no numerical library, so that `--help` and bad flags answer at once.
"""

import contextlib
import dataclasses
import math
import re
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from deadreckon.errors import InputError, unknown
from deadreckon.files import is_on_hub

C = TypeVar("C")


@dataclasses.dataclass(frozen=True)
class Range:
    """Marks the values that a numeric field may take."""

    low: float
    high: float = math.inf
    exclusive: bool = False

    def __contains__(self, value: float) -> bool:
        at_edge = value in (self.low, self.high)
        return self.low <= value <= self.high and not (at_edge and self.exclusive)

    def __str__(self) -> str:
        if self.high == math.inf:
            return f"{'above' if self.exclusive else 'at least'} {self.low}"
        return f"{'strictly ' if self.exclusive else ''}between {self.low} and {self.high}"


FREE = "free"
"""Marks a field, or a group of them, that may change between the launches of one run."""

LOCATION = "location"
"""Marks a field that holds paths, which are stored in full however they were typed."""

ENVIRONMENT, ENCODER, UPLOAD = "environment", "encoder", "upload"
"""Mark the other fields that can reach outside a run's folder. Any named "env" has the first."""

Count = Annotated[int, Range(1)]
Natural = Annotated[int, Range(0)]
Positive = Annotated[float, Range(0, exclusive=True)]
NonNegative = Annotated[float, Range(0)]
Share = Annotated[float, Range(0, 1)]
Fraction = Annotated[float, Range(0, 1, exclusive=True)]


def override(config: C, values: Mapping[str, Any], prefix: str = "") -> C:
    """A copy of `config` with some values replaced. Keys nest, or are joined by dots."""
    hints = typing.get_type_hints(type(config))
    changes: dict[str, Any] = {}
    for key, value in values.items():
        head, dot, rest = str(key).partition(".")
        name = head.replace("-", "_")
        if name not in hints:
            raise unknown("setting", prefix + head, (prefix + known for known in hints))
        current = changes.get(name, getattr(config, name))
        value = {rest: value} if dot else value
        if not dataclasses.is_dataclass(current):
            changes[name] = _convert(hints[name], value, prefix + name)
        elif isinstance(value, Mapping):
            changes[name] = override(current, value, f"{prefix}{name}.")
        else:
            raise InputError(f"{prefix}{name} is a group of settings, and cannot be {value!r}.")
    return dataclasses.replace(typing.cast(Any, config), **changes)


def check_ranges(config: Any) -> None:
    for name, value, marks in _walk(config):
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(item, float) and not math.isfinite(item):
                raise InputError(f"{name} must be finite, not {item}.")
            for mark in marks:
                if isinstance(mark, Range) and item is not None and item not in mark:
                    raise InputError(f"{name} must be {mark}, not {item}.")


def marked(config: Any, mark: str) -> dict[str, Any]:
    """The settings that bear `mark` and are not empty, by name."""
    return {name: value for name, value, marks in _walk(config) if mark in marks and value}


def with_full_paths(config: C) -> C:
    return override(config, {name: _resolved(v) for name, v in marked(config, LOCATION).items()})


def _resolved(path: str | tuple[str, ...]) -> Any:
    if isinstance(path, tuple):
        return [*map(_resolved, path)]
    return path if is_on_hub(Path(path)) else str(Path(path).expanduser().resolve())


def free_settings(config: Any) -> list[str]:
    """The names of the fields marked FREE."""
    return [name for name, _, marks in _walk(config) if FREE in marks]


def _walk(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, list[Any]]]:
    for name, hint in typing.get_type_hints(type(config), include_extras=True).items():
        value = getattr(config, name)
        yield prefix + name, value, [*_marks(hint), *[ENVIRONMENT] * (name == "env")]
        if dataclasses.is_dataclass(value):
            yield from _walk(value, f"{prefix}{name}.")


def _marks(hint: Any) -> Iterator[Any]:
    if typing.get_origin(hint) is Annotated:
        yield from hint.__metadata__
        yield from _marks(hint.__origin__)
    else:
        for inner in typing.get_args(hint):
            yield from _marks(inner)


def _convert(hint: Any, value: Any, name: str) -> Any:
    """`value` as the type `hint`, allowing for how people type it."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        if value is None and type(None) in options:
            return None
        *others, last = (option for option in options if option is not type(None))
        for option in others:
            with contextlib.suppress(InputError):
                return _convert(option, value, name)
        return _convert(last, value, name)
    if origin is Literal:
        if not isinstance(value, str) or value not in options:
            raise unknown(name, str(value), map(str, options))
        return value
    if origin is tuple and isinstance(value, str) and options[0] is str:
        return (value,)
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(_convert(options[0], item, name) for item in value)
    if hint in (int, float) and not isinstance(value, bool):
        # YAML reads 3e-4 and 1e6 as text.
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            whole = isinstance(value, int) or re.fullmatch(r"[+-]?\d+", str(value))
            number = int(value) if whole else float(value)
            if hint is float or number == int(number):
                return hint(number)
    elif hint in (str, bool) and isinstance(value, hint) and "\0" not in str(value):
        return value
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    raise InputError(f"{name} must be {wanted.get(hint, 'a list')}, not {value!r}.")
