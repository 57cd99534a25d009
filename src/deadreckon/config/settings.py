"""Filling in and checking configs, which are frozen dataclasses with annotated fields.

This module loads no numerical library, so that `--help` and bad flags answer at once.
"""

import dataclasses
import json
import math
import os
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from deadreckon.errors import InputError, unknown
from deadreckon.files import is_on_hub
from deadreckon.imports import refer_to
from deadreckon.types import Record, Settings

C = TypeVar("C")
_FIELDS: dict[type, dict[str, tuple[object, list[object]]]] = {}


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


class Arguments(dict[str, object]):
    """The type of a setting that holds keyword arguments, as JSON."""


FREE = "free"
"""Marks a field, or a group of them, that may change between the launches of one run."""

LOCATION = "location"
"""Marks a field that holds paths, which are stored in full however they were typed."""

HIDDEN = "hidden"
"""Marks a field that has no flag."""

ENVIRONMENT, ENCODER, LEARNER, UPLOAD = "environment", "encoder", "learner", "upload"
"""Mark the other fields that can reach outside a run's folder. Any named "env" has the first."""

OBJECT = "object"
"""Marks a field that takes a function or a class, or names one as "module:name"."""

NETWORK = "network"
"""Marks a field, or a group of them, without which trained weights would mean something else."""

OF_THE_DATA = "of the data"
"""Marks such a field in which a run may differ from the policy that it fine-tunes."""

RESOLVED, FINGERPRINT = "env_resolved", "fingerprint"
DERIVED = RESOLVED, FINGERPRINT, "schema", "smoke"
"""The entries of a stored config that are no settings, but say how the run was made."""

Count = Annotated[int, Range(1)]
Natural = Annotated[int, Range(0)]
Positive = Annotated[float, Range(0, exclusive=True)]
NonNegative = Annotated[float, Range(0)]
Share = Annotated[float, Range(0, 1)]
Fraction = Annotated[float, Range(0, 1, exclusive=True)]


def override(config: C, values: Settings, prefix: str = "") -> C:
    """A copy of `config` with some values replaced. Keys nest, or are joined by dots."""
    changes: Record = {}
    for key, value in dotted(config, values, prefix).items():
        name, _, rest = key.partition(".")
        hint, marks = _fields(config)[name]
        current = changes.get(name, getattr(config, name))
        if dataclasses.is_dataclass(current):
            changes[name] = override(current, {rest: value}, f"{prefix}{name}.")
            continue
        if rest:
            value = {**current, rest: value} if hint is Arguments else {rest: value}
        if OBJECT in marks or name == "env":
            value = _referred_to(value)
        changes[name] = _convert(hint, value, prefix + name)
    return dataclasses.replace(config, **changes)  # type: ignore[type-var]


def dotted(config: object, values: Settings, prefix: str = "") -> Record:
    """`values` under the full name of each setting, such as "search.simulations"."""
    flat: Record = {}
    for key, value in values.items():
        head, dot, rest = str(key).partition(".")
        name, fields = head.replace("-", "_"), _fields(config)
        if name in DERIVED:
            continue
        if name not in fields:
            known = [prefix + known for known, _, _ in _walk(config)]
            inner = [each for each in known if each.endswith(f".{name}")]
            hint = f"Unknown setting {prefix + head!r}. Did you mean {' or '.join(inner)!r}?"
            raise InputError(hint) if inner else unknown("setting", prefix + head, known)
        if not dataclasses.is_dataclass(group := getattr(config, name)):
            flat[name + dot + rest] = value
            continue
        if value is None and not dot:  # In YAML, a group whose settings are all commented out.
            continue
        if not (dot or isinstance(value, Mapping)):
            if not hasattr(group, "factory"):
                raise InputError(f"{prefix}{name} is a group of settings, and cannot be {value!r}.")
            value = {"factory": value}  # As in model=MyModel.
        members = dotted(group, {rest: value} if dot else value, f"{prefix}{name}.")
        flat |= {f"{name}.{member}": item for member, item in members.items()}
    return flat


def check_ranges(config: object) -> None:
    for name, value, marks in _walk(config):
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(item, float) and not math.isfinite(item):
                raise InputError(f"{name} must be finite, not {item}.")
            for mark in marks:
                if isinstance(mark, Range) and item is not None and item not in mark:
                    raise InputError(f"{name} must be {mark}, not {item}.")


def marked(config: object, mark: str) -> Record:
    """The settings that bear `mark` and are not empty, by name."""
    return {name: value for name, value, marks in _walk(config) if mark in marks and value}


def names_of(config: object, mark: str) -> list[str]:
    """The names of the settings and groups that bear `mark`."""
    return [name for name, _, marks in _walk(config) if mark in marks]


def network_settings(config: object) -> Record:
    """Those that a pretrained policy's weights depend on, and that a new run so takes over."""
    return {
        name: value
        for name, value, marks in _walk(config)
        if {NETWORK, ENCODER}.intersection(m for m in marks if isinstance(m, str))
        and OF_THE_DATA not in marks
    }


def with_full_paths(config: C) -> C:
    return override(config, {name: _resolved(v) for name, v in marked(config, LOCATION).items()})


def _resolved(path: str | tuple[str, ...]) -> object:
    if isinstance(path, tuple):
        return [*map(_resolved, path)]
    return path if is_on_hub(Path(path)) else str(Path(path).expanduser().resolve())


def _walk(config: object, prefix: str = "") -> Iterator[tuple[str, Any, list[object]]]:
    for name, (_, marks) in _fields(config).items():
        value = getattr(config, name)
        yield prefix + name, value, marks
        if dataclasses.is_dataclass(value):
            yield from _walk(value, f"{prefix}{name}.")


def _fields(config: object) -> dict[str, tuple[object, list[object]]]:
    """Each field's type and marks."""
    if (kind := type(config)) not in _FIELDS:
        annotated = typing.get_type_hints(kind, include_extras=True)
        _FIELDS[kind] = {
            name: (hint, [*_marks(annotated[name]), *[ENVIRONMENT] * (name == "env")])
            for name, hint in typing.get_type_hints(kind).items()
        }
    return _FIELDS[kind]


def _marks(hint: object) -> Iterator[object]:
    for inner in typing.get_args(hint)[: 1 if hasattr(hint, "__metadata__") else None]:
        yield from _marks(inner)
    yield from getattr(hint, "__metadata__", ())


_METHODS = "reset", "legal", "new_initial_state"  # Of environments, our games and OpenSpiel's.


def _referred_to(value: object) -> object:
    if isinstance(value, list | tuple):
        return [*map(_referred_to, value)]
    acts = callable(value) or any(hasattr(value, name) for name in _METHODS)
    return refer_to(value) if acts else value


def _arguments(value: object, name: str) -> Arguments:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
        arguments = Arguments(**({} if parsed is None else parsed))  # type: ignore[arg-type]
        json.dumps(arguments, allow_nan=False, default=lambda number: number.__float__())
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"""{name} must be a JSON object, such as '{{"is_slippery": false}}', not """
            f"{value!r:.80} ({error}). Give other objects to the environment in a factory."
        ) from None
    return arguments


def _convert(hint: Any, value: Any, name: str) -> object:
    """`value` as the type `hint`, allowing for how people type it."""
    if hint is Arguments:
        return _arguments(value, name)
    plain = _builtin(value, name)
    is_list = typing.get_origin(hint) is tuple
    try:
        listed = [plain] if is_list and isinstance(plain, str) else plain
        return msgspec.convert(listed, hint, strict=False)
    except msgspec.ValidationError:
        kind = next((each for each in _options(hint) if each is not type(None)), hint)
        if typing.get_origin(kind) is Literal:
            raise unknown(name, str(value), map(str, typing.get_args(kind))) from None
        if typing.get_origin(kind) is tuple and isinstance(plain, list):
            for item in plain:  # So that the message is about the item that does not fit.
                _convert(typing.get_args(kind)[0], item, name)
        wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
        raise InputError(f"{name} must be {wanted.get(kind, 'a list')}, not {value!r}.") from None


def _options(hint: object) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def _builtin(value: Any, name: str) -> object:
    """Paths, torch's devices and NumPy's numbers as the types that msgspec knows."""
    if isinstance(value, list | tuple):
        return [_builtin(item, name) for item in value]
    if isinstance(value, str) and "\0" in value:
        raise InputError(f"{name} must be text without a NUL character, not {value!r}.")
    if isinstance(value, os.PathLike) or type(value).__name__ == "device":
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else value
