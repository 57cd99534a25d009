"""Episodes that are not files of their own: held in memory, or another one seen differently."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deadreckon.data.demos.episodes import Column, Episode, Field, changes, per_step


def in_memory(source: str, name: str, recorded: Mapping[str, Any], fps: float | None) -> Episode:
    """An episode from what `write` takes."""
    arrays = {key: np.asarray(each) for key, each in recorded.items() if key != "instruction"}
    columns = {key: _Array(Path(source), values) for key, values in arrays.items()}
    length = min(map(len, arrays.values()))
    first, later = changes(per_step(recorded.get("instruction"), length))
    return Episode(Path(source), name, length, columns, first, fps, later_instructions=later)


def at_rate(episode: Episode, fps: float) -> Episode:
    """The episode at `fps` steps a second, each being the recorded one nearest in time."""
    if episode.fps is None or np.isclose(episode.fps, fps, rtol=0.01):
        return episode
    stride = episode.fps / fps
    columns = {
        name: column if isinstance(column, Blank) else _Strided(column, stride)
        for name, column in episode.columns.items()
    }
    length = int((episode.length - 1) / stride) + 1
    texts = episode.instructions
    _, later = changes(texts[round(step * stride)] for step in range(length))
    return dataclasses.replace(
        episode, length=length, columns=columns, fps=fps, later_instructions=later
    )


def in_colour(camera: Column) -> Column:
    """A camera with three channels, whether it recorded grey, RGB or RGBA."""
    return camera if camera.field.shape[2] == 3 else _Coloured(camera)


def coloured(frames: np.ndarray) -> np.ndarray:
    return frames.repeat(3, axis=-1) if frames.shape[-1] == 1 else frames[..., :3]


@dataclasses.dataclass(frozen=True, slots=True)
class Blank:
    """Zeros, in place of a field that was not recorded."""

    file: Path
    field: Field

    def read(self, steps: np.ndarray) -> np.ndarray:
        return np.zeros((len(steps), *self.field.shape), self.field.dtype)


class Joined:
    """Columns concatenated into one vector, such as an action that was stored in parts."""

    def __init__(self, parts: Sequence[Column]) -> None:
        self.file, self._parts = parts[0].file, parts
        width = sum(math.prod(part.field.shape) for part in parts)
        self.field = Field((width,), np.result_type(*(part.field.dtype for part in parts)).name)

    def read(self, steps: np.ndarray) -> np.ndarray:
        values = [part.read(steps).reshape(len(steps), -1) for part in self._parts]
        return np.concatenate(values, axis=1, dtype=self.field.dtype)


class _Array:
    def __init__(self, file: Path, values: np.ndarray) -> None:
        self.file, self._values = file, values
        self.field = Field(values.shape[1:], values.dtype.name)

    def read(self, steps: np.ndarray) -> np.ndarray:
        return self._values[steps]


class _Strided:
    def __init__(self, inner: Column, stride: float) -> None:
        self.file, self.field, self._inner, self._stride = inner.file, inner.field, inner, stride

    def read(self, steps: np.ndarray) -> np.ndarray:
        nearest = (steps * self._stride).round().astype(int)
        distinct, places = np.unique(nearest, return_inverse=True)
        return self._inner.read(distinct)[places]


class _Coloured:
    def __init__(self, inner: Column) -> None:
        self.file, self._inner = inner.file, inner
        self.field = Field((*inner.field.shape[:2], 3), "uint8")

    def read(self, steps: np.ndarray) -> np.ndarray:
        return coloured(self._inner.read(steps))
