"""The ranges and lists of values that `--grid` gives, each in its setting's own type."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping

import yaml

from deadreckon.config.files import number, parse_yaml
from deadreckon.config.settings import dotted, override
from deadreckon.config.training import TrainConfig
from deadreckon.errors import InputError
from deadreckon.redaction import redact
from deadreckon.run.config import plain_value
from deadreckon.types import Json, Settings

_NUMBER = r"[-+]?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"\s*({_NUMBER})\.\.({_NUMBER})(?::(.*?))?\s*")
_DIGITS = 3  # A drawn number is rounded to about a thousandth of its range, so that it reads well.
_CORNERS = 64

Draw = dict[str, str | float]
"""What a trial drew for each setting: a number of its range, or a listed value as it was typed."""


@dataclasses.dataclass(frozen=True)
class Interval:
    """Both ends belong to it. It holds whole numbers if they are ints."""

    low: float
    high: float
    log: bool

    @property
    def size(self) -> float:
        return self.high - self.low + 1 if isinstance(self.low, int) else math.inf

    @property
    def extremes(self) -> list[Json]:
        return [self.low, self.high]

    def rounded(self, value: float) -> float:
        if isinstance(self.low, int):
            return value
        scale = min(self.high - self.low, value if self.log else math.inf)
        value = round(value, _DIGITS - math.floor(math.log10(scale)))
        return min(max(value, self.low), self.high)

    def __str__(self) -> str:
        return f"{self.low}..{self.high}{':log' * self.log}"


@dataclasses.dataclass(frozen=True)
class Choices:
    values: dict[str, Json]  # By the text that was typed for each.

    @property
    def size(self) -> float:
        return len(self.values)

    @property
    def extremes(self) -> list[Json]:
        return list(self.values.values())

    def __str__(self) -> str:
        return ",".join(self.values)


Space = Mapping[str, Interval | Choices]


def read_space(axes: Iterable[str], defaults: TrainConfig) -> Space:
    """Words such as "lr=1e-4..1e-2:log" and "prioritised=true,false"."""
    return {name: _axis(name, texts, defaults) for name, texts in _read_axes(axes).items()}


def settings_of(space: Space, draw: Draw) -> Settings:
    return {
        name: axis.values[str(draw[name])] if isinstance(axis, Choices) else draw[name]
        for name, axis in space.items()
    }


def check_space(space: Space, check: Callable[[Settings], object]) -> None:
    """Raise for an end of a range, or a listed value, that `check` refuses whatever the others are.

    Values that are refused only together are left for their trial to fail on.
    """
    for name, axis in space.items():
        for value in axis.extremes:
            ends = ([value] if other == name else space[other].extremes for other in space)
            errors = []
            for corner in itertools.islice(itertools.product(*ends), _CORNERS):
                try:
                    check(dict(zip(space, corner, strict=True)))
                    break
                except InputError as error:
                    errors.append(error)
            else:
                raise next((error for error in errors if name in str(error)), errors[0])


def _read_axes(axes: Iterable[str]) -> dict[str, list[str]]:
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


def _axis(name: str, texts: list[str], defaults: TrainConfig) -> Interval | Choices:
    if len(texts) == 1 and (found := _RANGE.fullmatch(texts[0])):
        ends = (_value(defaults, name, text) for text in found.group(1, 2))
        if numbers := [end for end in ends if isinstance(end, int | float)]:
            return _interval(name, *numbers, scale=found[3])
    values = [_value(defaults, name, text) for text in texts]
    shown = [redact({name: value}) for value in values]  # A secret tells no runs apart.
    if any(shown.count(value) > 1 for value in shown):
        listed = redact({name: ",".join(texts)})[name]
        raise InputError(f"The grid repeats a value of {name}: {listed}.")
    return Choices(dict(zip(texts, values, strict=True)))


def _interval(name: str, low: float, high: float, *, scale: str | None) -> Interval:
    if scale not in (None, "log"):
        raise InputError(f"Only :log may follow the range of {name}, not :{scale}.")
    if not (isinstance(low, int) and isinstance(high, int)):
        low, high = float(low), float(high)
    if not 0 < high - low < math.inf:
        raise InputError(f"The range of {name} must rise between finite ends, not {low}..{high}.")
    if scale and low <= 0:
        raise InputError(f"A log range starts above 0, and that of {name} starts at {low}.")
    return Interval(low, high, log=bool(scale))
