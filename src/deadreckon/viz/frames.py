"""Pixels in whatever form they come, as uint8 RGB."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from deadreckon.arrays import host
from deadreckon.errors import InputError

_CHANNELS = (1, 3, 4)
_BORDER_GREY = 40


def as_array(value: object) -> np.ndarray:
    """An array, a tensor on any device, or a list of either, in NumPy. It may be a view."""
    if isinstance(value, list | tuple):
        items = [as_array(item) for item in value]
        if len(shapes := {item.shape for item in items}) > 1:
            raise InputError(f"The items have different shapes: {sorted(shapes)}.")
        return np.array(items)
    return host(value)


def to_rgb(clip: object) -> np.ndarray:
    """A clip [T, H, W], [T, H, W, C] or [T, C, H, W] as uint8 [T, H, W, 3].

    Floats run from 0 to 1, unless the clip plainly uses 0 to 255. Alpha is dropped. The frames
    of a list may differ in size.
    """
    frames = pad_frames(clip) if isinstance(clip, list | tuple) else _three_channels(host(clip))
    if frames.dtype == np.uint8:
        return frames
    values = np.nan_to_num(frames.astype(np.float32), posinf=1, neginf=0)
    unit = frames.dtype.kind == "b" or (frames.dtype.kind == "f" and values.max() <= 2)
    return (values * (255 if unit else 1)).round().clip(0, 255).astype(np.uint8)


def pad_frames(frames: Iterable[object]) -> np.ndarray:
    """Stack frames of any sizes as [T, H, W, 3] in their own dtype, each centred on black."""
    pictures = [_three_channels(as_array(frame)[None])[0] for frame in frames]
    if not pictures:
        raise InputError("A clip needs at least one frame.")
    height, width, _ = np.max([picture.shape for picture in pictures], axis=0)
    dtype = np.result_type(*{picture.dtype for picture in pictures})
    clip = np.zeros((len(pictures), height, width, 3), dtype)
    for canvas, picture in zip(clip, pictures, strict=True):
        top, left = (height - picture.shape[0]) // 2, (width - picture.shape[1]) // 2
        canvas[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    return clip


def _three_channels(frames: np.ndarray) -> np.ndarray:
    """[T, H, W], [T, H, W, C] or [T, C, H, W] -> [T, H, W, 3]"""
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
    return frames.repeat(3, axis=-1) if frames.shape[-1] == 1 else frames[..., :3]


def video_grid(
    clips: Iterable[ArrayLike], columns: int | None = None, border: int = 2
) -> np.ndarray:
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
