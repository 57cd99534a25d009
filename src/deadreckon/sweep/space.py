"""The ranges and lists of values that trials are drawn from."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping

from deadreckon.config.training import TrainConfig
from deadreckon.errors import InputError
from deadreckon.sweep import grid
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
    """Words such as "lr=1e-4..1e-2:log" and "prioritised=true,false", in order of name."""
    space: dict[str, Interval | Choices] = {}
    for name, texts in grid.read_axes(axes).items():
        found = _RANGE.fullmatch(texts[0]) if len(texts) == 1 else None
        values = grid.read_values(name, [found[1], found[2]] if found else texts, defaults)
        ends = [value for value in values if isinstance(value, int | float)]
        if found and ends:
            space[name] = _interval(name, *ends, scale=found[3])
        else:
            space[name] = Choices(
                dict(zip(texts, grid.distinct(name, texts, defaults), strict=True))
            )
    return dict(sorted(space.items()))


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
