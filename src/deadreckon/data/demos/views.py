"""Episodes that are not files of their own: held in memory, or another one seen differently."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deadreckon.data.demos.episodes import (
    ENDINGS,
    Column,
    Episode,
    Field,
    changes,
    ending_in,
    per_step,
)


def in_memory(source: str, name: str, recorded: Mapping[str, Any], fps: float | None) -> Episode:
    """An episode from what `write` takes."""
    path, arrays = Path(source), {key: np.asarray(recorded[key]) for key in fields_in(recorded)}
    columns = {key: InMemory(path, values) for key, values in arrays.items()}
    after = {} if "final" in arrays else recorded.get("final", {})
    final = {k: InMemory(path, np.asarray(v)[None]) for k, v in after.items()}
    length = min(map(len, arrays.values()))
    first, later = changes(per_step(recorded.get("instruction"), length))
    more = {"later_instructions": later, "final": final, **ending_in(recorded)}
    return Episode(path, name, length, columns, first, fps, **more)


def fields_in(recorded: Mapping[str, Any]) -> list[str]:
    """The keys that have a value for each step."""
    whole = {"instruction", *ending_in(recorded)}
    whole |= {name for name in ENDINGS if recorded.get(name) is None}
    whole |= {"final"} if isinstance(recorded.get("final"), Mapping) else set()
    return [key for key in recorded if key not in whole]


def at_rate(episode: Episode, fps: float) -> Episode:
    """The episode at `fps` steps a second, each being the recorded one nearest in time."""
    if episode.fps is None or np.isclose(episode.fps, fps, rtol=0.01):
        return episode
    stride = episode.fps / fps
    nearest = (np.arange(int((episode.length - 1) / stride) + 1) * stride).round().astype(int)
    return dataclasses.replace(at_steps(episode, nearest), fps=fps)


def at_steps(episode: Episode, steps: np.ndarray) -> Episode:
    """The episode with only these of its steps, which may repeat."""
    columns = {
        name: column if isinstance(column, Blank) else _AtSteps(column, steps)
        for name, column in episode.columns.items()
    }
    first, later = changes(map(episode.instructions.__getitem__, steps))
    return dataclasses.replace(
        episode, length=len(steps), columns=columns, instruction=first, later_instructions=later
    )


def with_columns(episode: Episode, columns: Mapping[str, Column]) -> Episode:
    return dataclasses.replace(episode, columns={**episode.columns, **columns})


def recorded(episode: Episode, field: str) -> bool:
    return field in episode.columns and not isinstance(episode.columns[field], Blank)


class Mapped:
    """A column whose steps pass through a `function` of arrays [N, ...] that can be pickled."""

    def __init__(self, inner: Column, function: Callable[[np.ndarray], np.ndarray]) -> None:
        self.file, self._inner, self._function = inner.file, inner, function
        sample = function(np.zeros((1, *inner.field.shape), inner.field.dtype))
        self.field = Field(sample.shape[1:], sample.dtype.name)

    def read(self, steps: np.ndarray) -> np.ndarray:
        return self._function(self._inner.read(steps))


class InMemory:
    def __init__(self, file: Path, values: np.ndarray) -> None:
        self.file, self._values = file, values
        self.field = Field(values.shape[1:], values.dtype.name)

    def read(self, steps: np.ndarray) -> np.ndarray:
        return self._values[steps]


@dataclasses.dataclass(frozen=True, slots=True)
class Blank:
    """Zeros, in place of a field that was not recorded."""

    file: Path
    field: Field

    def read(self, steps: np.ndarray) -> np.ndarray:
        return np.zeros((len(steps), *self.field.shape), self.field.dtype)


class Concatenated:
    """Columns concatenated into one vector, such as an action that was stored in parts."""

    def __init__(self, parts: Sequence[Column]) -> None:
        self.file, self._parts = parts[0].file, parts
        width = sum(math.prod(part.field.shape) for part in parts)
        self.field = Field((width,), np.result_type(*(part.field.dtype for part in parts)).name)

    def read(self, steps: np.ndarray) -> np.ndarray:
        values = [part.read(steps).reshape(len(steps), -1) for part in self._parts]
        return np.concatenate(values, axis=1, dtype=self.field.dtype)


class _AtSteps:
    def __init__(self, inner: Column, steps: np.ndarray) -> None:
        self.file, self.field, self._inner, self._steps = inner.file, inner.field, inner, steps

    def read(self, steps: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(self._steps[steps], return_inverse=True)
        return self._inner.read(distinct)[places]
