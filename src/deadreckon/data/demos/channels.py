"""Any kind of picture as cameras of three channels: grey, RGB-D, depth maps and frame stacks.

Augmentation and backbones take RGB. So a field with more channels becomes several cameras, and
none of its channels is lost.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deadreckon.data.demos.cameras import PICTORIAL, picture_shape
from deadreckon.data.demos.episodes import SMALLEST_IMAGE, Episode, Field

_NO_READING = 65_535
_SAMPLED = 16  # Episodes that decide what a channel holds.


class View(NamedTuple):
    """Up to three channels of a field, as one camera."""

    field: str
    first: int | None = 0  # Its first channel. None takes all of them, as they are.
    channels: int = 3
    span: Sequence[float] | None = None  # The values that become 0 and 255, unless it has bytes.

    def of(self, values: np.ndarray) -> np.ndarray:
        """uint8 [N, height, width, 3], from the field's values [N, ...]."""
        if self.first is None:
            return values
        chosen = channels_last(values)[..., self.first : self.first + self.channels]
        if self.span:
            low, high = self.span
            chosen = ((chosen - np.float32(low)) * np.float32(255 / (high - low or 1))).round()
        chosen = chosen if chosen.dtype == np.uint8 else chosen.clip(0, 255).astype(np.uint8)
        if not (count := chosen.shape[3]):
            raise ValueError(f"it lacks the channel {self.first} that other episodes have")
        return chosen if count == 3 else chosen[..., np.arange(3).clip(max=count - 1)]


def is_pictorial(name: str, field: Field) -> bool:
    """Whether a field holds pictures: a camera's, a stack of those, a depth map, or RGB-D."""
    shape = field.shape
    if field.dtype == "uint8":
        is_stack = len(shape) > 2 and shape[0] < SMALLEST_IMAGE and picture_shape(shape[1:])
        return field.is_image or bool(is_stack)
    picture = picture_shape(shape)
    is_depth = "depth" in name.lower() or field.dtype == "uint16"
    return picture is not None and (is_depth or bool(picture[2] == 4 and PICTORIAL.search(name)))


def channels_last(values: np.ndarray) -> np.ndarray:
    """[N, height, width, channels], with a stack's frames as channels, oldest first."""
    if values.ndim == 4 and (values.shape[1] >= SMALLEST_IMAGE or values.shape[3] <= 4):
        return values
    height = next(axis for axis in range(1, values.ndim) if values.shape[axis] >= SMALLEST_IMAGE)
    moved = np.moveaxis(values, (height, height + 1), (1, 2))
    return moved.reshape(*moved.shape[:3], math.prod(moved.shape[3:]))


def views_of(episodes: Sequence[Episode], name: str) -> dict[str, View]:
    """The cameras that show all of a field. The first has its name, and the next such as NAME.3."""
    field = episodes[0].columns[name].field
    if field.is_image and field.shape[2] < 4:
        return {name: View(name)}
    alike = [episode for episode in episodes if episode.columns[name].field == field]
    chosen = alike[:: -(-len(alike) // _SAMPLED)]
    sample = np.concatenate([each.first_middle_last(name) for each in chosen])
    sample, views = channels_last(sample), {}
    for first in range(0, sample.shape[3], 3):
        values = sample[..., first : first + 3]
        span = None if field.dtype == "uint8" else _span(values)
        if not first or values.min() < values.max():  # An opaque alpha channel shows nothing.
            views[f"{name}.{first}" if first else name] = View(name, first, values.shape[3], span)
    return views


def _span(depth: np.ndarray) -> list[float]:
    """A sensor marks the pixels that it could not measure by its largest number."""
    measured = depth[depth < _NO_READING]
    return np.quantile(measured if measured.size else depth, [0.001, 0.999]).tolist()


def letterboxed(frames: np.ndarray, aspect: float) -> np.ndarray:
    """With black bars, so that their width is `aspect` times their height."""
    height, width = frames.shape[1:3]
    spare = max(0, round(width / aspect) - height), max(0, round(height * aspect) - width)
    return np.pad(frames, [(0, 0), *((n // 2, n - n // 2) for n in spare), (0, 0)])
