"""Pixels in whatever form they come, as uint8 RGB."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from deadreckon.arrays import host
from deadreckon.errors import InputError

_CHANNELS = (1, 3, 4)
_BORDER_GREY = 40


def as_array(value: Any) -> np.ndarray:
    """An array, a tensor on any device, or a list of either, in NumPy. It may be a view."""
    if isinstance(value, list | tuple):
        items = [as_array(item) for item in value]
        if len(shapes := {item.shape for item in items}) > 1:
            raise InputError(f"The items have different shapes: {sorted(shapes)}.")
        return np.array(items)
    return host(value)


def to_rgb(clip: Any) -> np.ndarray:
    """A clip [T, H, W], [T, H, W, C] or [T, C, H, W] as uint8 [T, H, W, 3].

    Floats run from 0 to 1, unless the clip plainly uses 0 to 255. Alpha is dropped.
    """
    frames = as_array(clip)
    shape = frames.shape
    if frames.ndim == 3:
        frames = frames[..., None]
    elif frames.ndim == 4 and shape[-1] not in _CHANNELS and shape[1] in _CHANNELS:
        frames = frames.transpose(0, 2, 3, 1)
    if frames.ndim != 4 or frames.shape[-1] not in _CHANNELS or frames.size == 0:
        raise InputError(
            f"Cannot show frames of shape {shape}: expected [time, height, width], with 1, 3 or "
            "4 channels if any, and at least one frame."
        )
    if frames.dtype != np.uint8:
        values = np.nan_to_num(frames.astype(np.float32), posinf=1, neginf=0)
        unit = frames.dtype.kind == "b" or (frames.dtype.kind == "f" and values.max() <= 2)
        frames = (values * (255 if unit else 1)).round().clip(0, 255).astype(np.uint8)
    return frames.repeat(3, axis=-1) if frames.shape[-1] == 1 else frames[..., :3]


def video_grid(clips: Iterable[Any], columns: int | None = None, border: int = 2) -> np.ndarray:
    """Tile clips of any lengths and sizes into one video, uint8 [time, height, width, 3].

    Each clip is centred in its cell. One that has finished holds its last frame, dimmed.
    """
    videos = [to_rgb(clip) for clip in clips]
    if not videos or border < 0 or (columns is not None and columns < 1):
        raise InputError("A video grid needs a clip, a column, and a border of 0 or more.")
    columns = min(columns or math.ceil(math.sqrt(len(videos))), len(videos))
    rows = math.ceil(len(videos) / columns)
    length, height, width, _ = np.max([video.shape for video in videos], axis=0)
    shape = (length, rows * (height + border) + border, columns * (width + border) + border, 3)
    grid = np.full(shape, _BORDER_GREY, np.uint8)
    for number, video in enumerate(videos):
        row, column = divmod(number, columns)
        top = border + row * (height + border) + (height - video.shape[1]) // 2
        left = border + column * (width + border) + (width - video.shape[2]) // 2
        cell = grid[:, top : top + video.shape[1], left : left + video.shape[2]]
        cell[: len(video)], cell[len(video) :] = video, video[-1] // 2
    return grid
