"""Cameras in the layouts that people store, brought to one: uint8 [height, width, channels]."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from deadreckon.data.demos.episodes import SMALLEST_IMAGE, Column, Episode, Field

_CHANNELS = 1, 3, 4
# Floats of a picture's shape may as well be depths, points or normals, so the name must agree.
PICTORIAL = re.compile(r"image|img|rgb|cam|pixel|colou?r|view|wrist|front", re.IGNORECASE)
_MEASURED = re.compile(r"depth|point|xyz|normal|flow|feature", re.IGNORECASE)
_ASPECT = 0.05  # The share by which two aspect ratios may differ, and count as the same.
_ROUNDING = 1e-3  # Of the range, by which resizing in floats may overshoot it.


def picture_shape(shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """(height, width, channels), if `shape` is that, or has its channels first, or has none."""
    layouts = {2: [(*shape, 1)], 3: [shape, (*shape[1:], *shape[:1])]}
    for height, width, channels in layouts.get(len(shape), ()):
        if channels in _CHANNELS and min(height, width) >= SMALLEST_IMAGE:
            return height, width, channels
    return None


def same_aspect(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Of two shapes that begin with a height and a width."""
    return abs(shape[0] * other[1] / (shape[1] * other[0]) - 1) <= _ASPECT


def height_axis(shape: tuple[int, ...]) -> int:
    """Of one picture's axes."""
    return int(len(shape) == 3 and shape[0] in _CHANNELS and picture_shape(shape) is not None)


def as_pictures(frames: np.ndarray, white: float | None = None) -> np.ndarray:
    """Frames [N, ...] in any layout of `picture_shape` as uint8 [N, height, width, channels].

    Floats run from 0 to `white`. By default that is 1, or 255 if any of them is larger.
    """
    if height_axis(frames.shape[1:]):
        frames = np.moveaxis(frames, 1, -1)
    if frames.dtype != np.uint8:
        low, high = float(frames.min()), float(frames.max())
        white = white or (_white(high) if frames.dtype.kind in "fb" else 255)
        if not -_ROUNDING <= low / white <= high / white <= 1 + _ROUNDING:
            raise ValueError(f"its pixels run from {low:g} to {high:g}, outside 0 to {white:g}")
        frames = np.rint(frames * np.float32(255 / white)).astype(np.uint8)
    return np.ascontiguousarray(frames.reshape(*frames.shape[:3], -1))


class CameraColumn:
    """A column of pictures that is `stored` in another layout, or as floats."""

    def __init__(self, stored: Column, shape: tuple[int, ...], white: float) -> None:
        self.file, self.field = stored.file, Field(shape, "uint8")
        self.stored, self._white = stored, white

    def read(self, steps: np.ndarray) -> np.ndarray:
        return as_pictures(self.stored.read(steps), self._white)

    def of(self, stored: Column) -> "CameraColumn":
        """Other pictures that are stored as these are."""
        return CameraColumn(stored, self.field.shape, self._white)


def standardised(episodes: Sequence[Episode]) -> list[Episode]:
    """The episodes of one data set, with every camera as uint8 [height, width, channels]."""
    whites: dict[tuple[str, str], float | None] = {}
    changed = []
    for episode in episodes:
        cameras = {}
        for name, column in episode.columns.items():
            shape, kind = picture_shape(column.field.shape), (name, column.field.dtype)
            if shape is None or column.field.is_image or name in ("action", "reward"):
                continue
            if kind not in whites:
                whites[kind] = _white_of(episode, name, shape)
            if white := whites[kind]:
                cameras[name] = CameraColumn(column, shape, white)
        columns = {**episode.columns, **cameras}
        final = {n: cameras[n].of(c) if n in cameras else c for n, c in episode.final.items()}
        changed.append(dataclasses.replace(episode, columns=columns, final=final))
    return changed


def _white_of(episode: Episode, name: str, shape: tuple[int, ...]) -> float | None:
    """A field's brightest possible value, or None if it is no camera."""
    dtype = episode.columns[name].field.dtype
    if dtype == "uint8":
        return 255
    named = PICTORIAL.search(name) and not _MEASURED.search(name)
    if not (named and dtype.startswith("float") and shape[2] > 1):
        return None
    sample = episode.first_middle_last(name)
    white = _white(sample.max())
    channels = np.moveaxis(sample, 1, -1) if height_axis(sample.shape[1:]) else sample
    if shape[2] == 4 and white > 1 and not _is_like_bytes(channels):
        return None  # Colour and depth are in different units.
    return white if sample.min() >= 0 and sample.max() <= white * (1 + _ROUNDING) else None


def _is_like_bytes(frames: np.ndarray) -> bool:
    return min(frames[..., :3].max(), frames[..., 3].max()) > 32


def _white(brightest: float) -> float:
    return 1 if brightest <= 1 + _ROUNDING else 255
